"""Checks on the device that a tensor's values are valid indices, before the kernel that uses them starts."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.kernels.elementwise import take
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.runtime.arrays import Library, Tensor, inspect, read_bytes
from gpudnn.runtime.engine import Data, Engine
from gpudnn.runtime.runner import Runner


def _is_set(flag: Data) -> bool:
    value = ctypes.c_int32()
    flag.library.copy(flag, ctypes.addressof(value), flag.address, 4)
    return bool(value)


class IndexCheck:
    """Only a flag comes back from the device, unless an index is out of range."""

    def __init__(self, engine: Engine, name: str, desc: Desc, size: int) -> None:
        self.engine, self.name, self.size = engine, name, size
        self.plan = Plan(engine.device)
        self.plan.add(take.launch_check(Operand.of(name, desc), size, engine.device))
        self._run = Runner(engine, self.plan, {name: desc, "dst": Desc((1,), "i4")})
        self.alignment = self.plan.alignments().get(name, 1)
        # Calls share a flag. Once set it is replaced, never cleared, so no thread can hide another's finding.
        self._flags: dict[Any, Data] = {}

    def passes(self, address: int, owner: Any, library: Library, depends: Sequence[Any]) -> bool:
        """For a bound call. False if an index may be out of range, or the check must be made the long way."""
        flag = self._flags.get(library)
        if flag is None or address % self.alignment:
            return False
        self._run.program.launch([address, flag.address], [owner, flag.owner], {}, library, depends).wait()
        return not _is_set(flag)

    def __call__(self, indices: Data, depends: Sequence[Any] = ()) -> None:
        library = indices.library
        if (flag := self._flags.get(library)) is None:
            flag = self._flags[library] = inspect(library.upload(self.engine, np.zeros(1, np.int32)))
        self._run({self.name: indices, "dst": flag}, {}, depends, is_fresh=True).wait()
        if not _is_set(flag):
            return
        self._flags.pop(library, None)
        values = Tensor(indices.desc, read_bytes(indices)).numpy().astype(object)
        strays = np.argwhere((values < -self.size) | (values >= self.size))
        if len(strays):
            at = tuple(strays[0].tolist())
            where = f"{self.name}{list(at) if at else ''}"
            raise IndexError(f"{where} is {values[at]}, which is out of range for an axis of size {self.size}")
