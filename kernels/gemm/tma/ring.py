"""`Ring`: slots of shared memory that one side fills and the other drains, in order."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.gemm.tma import instructions as ptx
from gpudnn.kernels.language import Index, Span, each, index, select, when, work_item_id

MOST_SLOTS = 16
BARRIER_BYTES = 16 * MOST_SLOTS  # each slot has a barrier for either side


class Ring(NamedTuple):
    """One side's place in the ring. It knows its lap only by parity, so it must never be a whole lap ahead."""

    memory: Index
    barriers: Index
    slots: Index
    slot_bytes: Index
    slot: Any = 0
    parity: Any = 0

    def start(self) -> Ring:
        return self._replace(slot=index(0), parity=index(0))

    def init_barriers(self, draining_warps: int) -> None:
        def init(slot: Index) -> None:
            ptx.init_barrier(self._replace(slot=slot).filled, 1)
            ptx.init_barrier(self._replace(slot=slot).drained, draining_warps)

        each(Span(0, self.slots), init)

    @property
    def address(self) -> Index:
        return self.memory + self.slot * self.slot_bytes

    @property
    def end(self) -> Index:
        return self.memory + self.slots * self.slot_bytes

    @property
    def filled(self) -> Index:
        return self.barriers + 16 * self.slot

    @property
    def drained(self) -> Index:
        return self.filled + 8

    def await_filled(self) -> None:
        ptx.await_phase(self.filled, self.parity)

    def await_drained(self, laps_ago: int = 0) -> None:
        ptx.await_phase(self.drained, self.parity ^ laps_ago)

    def release(self) -> None:
        """This warp has finished with the slot."""
        arrive_as_warp(self.drained)

    def advanced(self) -> Ring:
        wraps = self.slot + 1 == self.slots
        return self._replace(slot=select(wraps, 0, self.slot + 1), parity=self.parity ^ index(wraps))

    def skipped(self, count: Index) -> Ring:
        laps, slot = divmod(self.slot + count, self.slots)
        return self._replace(slot=slot, parity=self.parity ^ laps & 1)


def arrive_as_warp(barrier: Index) -> None:
    when(work_item_id() % 32 == 0, lambda: ptx.arrive(barrier))
