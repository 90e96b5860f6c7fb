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
from gpudnn.kernels.layout.sweep import power_of_two_above
from gpudnn.kernels.plan import Plan
from gpudnn.runtime.arrays import Library, Tensor, read_bytes
from gpudnn.runtime.engine import MAILBOX_BYTES, Data, Engine, Event
from gpudnn.runtime.runner import Runner

_TICKETS = count(1)
Verdict = Callable[[], bool]  # waits for a check. It is False if an index may be out of range


class IndexCheck:
    """The indices stay on the device, unless one may be out of range."""

    def __init__(self, engine: Engine, name: str, desc: Desc, size: int) -> None:
        self.engine, self.name, self.size = engine, name, size
        launch, self.plan = check_indices.launch(Operand.of(name, desc), size, engine.device), Plan(engine.device)
        self.plan.add(launch)
        self.descs = {name: desc, "dst": Desc((launch.groups,), u64)}
        self._run, self._groups = Runner(engine, self.plan, self.descs), launch.groups
        self._alignment = self.plan.alignments().get(name, 1)
        self._slot_bytes = u64.nbytes(power_of_two_above(launch.groups))

    @cached_property
    def _mailbox(self) -> tuple[int, Any, Any]:
        """Its address, its owner and its bytes."""
        address, owner = self.engine.mailbox
        return address, owner, (ctypes.c_char * MAILBOX_BYTES).from_address(address)

    def _draw(self) -> tuple[int, int]:
        """A ticket, and where its slot starts. Should two checks' slots overlap, neither can pass by the other."""
        ticket = next(_TICKETS)
        return ticket, ticket * self._slot_bytes % MAILBOX_BYTES

    def _verdict(self, ticket: int, slot: int, event: Event) -> bool:
        content, passed = self._mailbox[2], ticket.to_bytes(8, "little") * self._groups
        words = slice(slot, slot + len(passed))
        self.engine.await_mail(event, lambda: content[words] == passed)
        return content[words] == passed  # type: ignore[no-any-return]

    def start(self, address: int, owner: Any, library: Library, depends: Sequence[Any]) -> Verdict:
        """For a bound call, which can launch more before it asks."""
        if address % self._alignment:
            return lambda: False
        (first, mailbox, _), (ticket, slot) = self._mailbox, self._draw()
        addresses, owners = [address, first + slot], [owner, mailbox]
        event = self._run.program.launch(addresses, owners, {"ticket": ticket}, library, depends)
        return partial(self._verdict, ticket, slot, event)

    def __call__(self, indices: Data, depends: Sequence[Any] = ()) -> None:
        (first, mailbox, _), (ticket, slot) = self._mailbox, self._draw()
        dst = Data(self.descs["dst"], first + slot, mailbox, self.engine, indices.library)
        event = self._run({self.name: indices, "dst": dst}, {"ticket": ticket}, depends, is_fresh=True)
        if self._verdict(ticket, slot, event):
            return
        values = Tensor(indices.desc, read_bytes(indices)).numpy().astype(object)
        strays = np.argwhere((values < -self.size) | (values >= self.size))
        if len(strays):
            at = tuple(strays[0].tolist())
            where = f"{self.name}{list(at) if at else ''}"
            raise IndexError(f"{where} is {values[at]}, which is out of range for an axis of size {self.size}")
