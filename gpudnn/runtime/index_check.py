"""Checks on the device that a tensor's values are valid indices, before the kernel that uses them starts."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import count
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import u64
from gpudnn.kernels.elementwise import check_indices
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.runtime.arrays import Library, Tensor, read_bytes
from gpudnn.runtime.engine import MAILBOX_BYTES, Data, Engine, Event
from gpudnn.runtime.runner import Runner

_WORDS = Desc((check_indices.MOST_GROUPS,), u64)
# Checks take the mailbox's slots in turn. Should two share one, neither sees the other's ticket as a pass.
_SLOTS, _TICKETS = MAILBOX_BYTES // _WORDS.nbytes, count(1)
Verdict = Callable[[], bool]  # waits for a check. It is False if an index may be out of range


class IndexCheck:
    """The indices stay on the device, unless one may be out of range."""

    def __init__(self, engine: Engine, name: str, desc: Desc, size: int) -> None:
        self.engine, self.name, self.size = engine, name, size
        self.plan, self.descs = Plan(engine.device), {name: desc, "dst": _WORDS}
        self.plan.add(check_indices.launch(Operand.of(name, desc), size, engine.device))
        self._run, self._groups = Runner(engine, self.plan, self.descs), self.plan.launches[0].groups
        self._alignment = self.plan.alignments().get(name, 1)

    @cached_property
    def _slots(self) -> list[tuple[int, Any, Any]]:
        """The address of each, its owner, and the words in it that this check fills."""
        (first, owner), words = self.engine.mailbox, ctypes.c_char * u64.nbytes(self._groups)
        return [(at, owner, words.from_address(at)) for at in range(first, first + MAILBOX_BYTES, _WORDS.nbytes)]

    def _verdict(self, ticket: int, words: Any, event: Event) -> bool:
        passed = ticket.to_bytes(8, "little") * self._groups
        self.engine.await_mail(event, lambda: words.raw == passed)
        return words.raw == passed  # type: ignore[no-any-return]

    def start(self, address: int, owner: Any, library: Library, depends: Sequence[Any]) -> Verdict:
        """For a bound call, which can launch more before it asks."""
        if address % self._alignment:
            return lambda: False
        slot, mailbox, words = self._slots[(ticket := next(_TICKETS)) % _SLOTS]
        event = self._run.program.launch([address, slot], [owner, mailbox], {"ticket": ticket}, library, depends)
        return partial(self._verdict, ticket, words, event)

    def __call__(self, indices: Data, depends: Sequence[Any] = ()) -> None:
        slot, mailbox, words = self._slots[(ticket := next(_TICKETS)) % _SLOTS]
        dst = Data(_WORDS, slot, mailbox, self.engine, indices.library)
        event = self._run({self.name: indices, "dst": dst}, {"ticket": ticket}, depends, is_fresh=True)
        if self._verdict(ticket, words, event):
            return
        values = Tensor(indices.desc, read_bytes(indices)).numpy().astype(object)
        strays = np.argwhere((values < -self.size) | (values >= self.size))
        if len(strays):
            at = tuple(strays[0].tolist())
            where = f"{self.name}{list(at) if at else ''}"
            raise IndexError(f"{where} is {values[at]}, which is out of range for an axis of size {self.size}")
