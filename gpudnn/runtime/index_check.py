"""Checks on the device that a tensor's values are valid indices, before the kernel that uses them starts."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.kernels.elementwise import take
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.runtime.arrays import Library, Tensor, inspect, read_bytes
from gpudnn.runtime.engine import Data, Engine, Event
from gpudnn.runtime.runner import Runner

_FLAG = Desc((1,), "i4")


def _stays_clear(flag: Data, event: Event) -> bool:
    event.wait()
    if not isinstance(word := flag.owner, ctypes.c_int32):
        flag.library.copy(flag, ctypes.addressof(word := ctypes.c_int32()), flag.address, 4)
    return not word.value


class IndexCheck:
    """Only a flag comes back from the device, unless an index is out of range."""

    def __init__(self, engine: Engine, name: str, desc: Desc, size: int) -> None:
        self.engine, self.name, self.size = engine, name, size
        self.plan = Plan(engine.device)
        self.plan.add(take.launch_check(Operand.of(name, desc), size, engine.device))
        self._run = Runner(engine, self.plan, {name: desc, "dst": _FLAG})
        self.alignment = self.plan.alignments().get(name, 1)
        # Calls share a flag. Once set it is replaced, never cleared, so no thread can hide another's finding.
        self._flags: dict[Any, Data] = {}

    def start(self, address: int, owner: Any, library: Library, depends: Sequence[Any]) -> Callable[[], bool]:
        """For a bound call. The verdict is False if an index may be out of range, or if it takes the long way to tell.

        Where it can be read without waiting for later launches, it is not waited for until it is asked.
        """
        flag = self._flags.get(library)
        if flag is None or address % self.alignment:
            return lambda: False
        event: Any = self._run.program.launch([address, flag.address], [owner, flag.owner], {}, library, depends)
        if isinstance(flag.owner, ctypes.c_int32):
            return partial(_stays_clear, flag, event.recorded())
        return partial(bool, _stays_clear(flag, event))

    def _new_flag(self, library: Library) -> Data:
        if (word := self.engine.mapped_word()) is None:
            return inspect(library.upload(self.engine, np.zeros(1, np.int32)))
        return Data(_FLAG, ctypes.addressof(word), word, self.engine, library)

    def __call__(self, indices: Data, depends: Sequence[Any] = ()) -> None:
        library = indices.library
        flag = self._flags.get(library) or self._new_flag(library)
        if not hasattr(library, "own_stream"):  # such a library serves one array, and would keep it alive
            self._flags[library] = flag
        if _stays_clear(flag, self._run({self.name: indices, "dst": flag}, {}, depends, is_fresh=True)):
            return
        self._flags.pop(library, None)
        values = Tensor(indices.desc, read_bytes(indices)).numpy().astype(object)
        strays = np.argwhere((values < -self.size) | (values >= self.size))
        if len(strays):
            at = tuple(strays[0].tolist())
            where = f"{self.name}{list(at) if at else ''}"
            raise IndexError(f"{where} is {values[at]}, which is out of range for an axis of size {self.size}")
