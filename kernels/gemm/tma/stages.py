"""`Stages`: the operands in shared memory, on their way from the producer to the consumers.

The taps along a row of a convolution's window read nearly the same pixels. If few output channels share them, the L2
cache cannot supply them anew for each tap. So the source can come with a *halo*: the tile runs over rows as wide as
the padded source's, and each of those taps multiplies the same copy, shifted by some lines. The outputs in the gaps
are dropped. Then the ring's slots hold only weights, one for each shift, and the source has slots of its own.
"""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.gemm.tma import instructions as ptx
from gpudnn.kernels.gemm.tma.loader import BoxLoader
from gpudnn.kernels.gemm.tma.ring import Ring
from gpudnn.kernels.language import Index, select, when
from gpudnn.kernels.layout.sweep import ceil_div


class Halo(NamedTuple):
    """Its slots need no barriers. One is filled with the first weights that it meets, and there are `halo_slots`."""

    slots: Index
    slot_bytes: Index
    shift_bytes: Index


def halo_slots(ring_slots: int, shifts: int) -> int:
    """So many that the producer, a lap of the ring ahead at most, finds each drained when its turn comes again."""
    return ceil_div(ring_slots - 1, shifts) + 1


class Stages(NamedTuple):
    loaders: tuple[BoxLoader, ...]  # left and right
    ring: Ring
    sources: Ring | None  # with a halo
    shift_bytes: Index

    @staticmethod
    def of(loaders: tuple[BoxLoader, ...], memory: Index, barriers: Index, slots: Index, halo: Halo | None) -> Stages:
        left, right = loaders
        ring = Ring(memory, barriers, slots, left.nbytes + (0 if halo else right.nbytes)).start()
        if halo is None:
            return Stages(loaders, ring, None, 0)
        return Stages(loaders, ring, Ring(ring.end, 0, halo.slots, halo.slot_bytes).start(), halo.shift_bytes)

    @property
    def shifts(self) -> Index:
        """The slots of the ring that each step takes."""
        return self.loaders[0].shifts

    @property
    def end(self) -> Index:
        return (self.sources or self.ring).end

    def addresses(self, shift: Index) -> tuple[Index, Index]:
        left = self.ring.address
        return left, self.sources.address + shift * self.shift_bytes if self.sources else left + self.loaders[0].nbytes

    def fetch(self, corner: Corner, step: Index, shift: Index) -> Stages:
        (left, right), (to_left, to_right), filled = self.loaders, self.addresses(0), self.ring.filled
        is_first = self.sources is None or shift == 0
        self.ring.await_drained(laps_ago=1)
        ptx.arrive_expecting(
            filled, left.copied_bytes(corner.row) + select(is_first, right.copied_bytes(corner.column), 0)
        )
        when(is_first, lambda: right.fetch(to_right, filled, corner.group, corner.column, step))
        left.fetch(to_left, filled, corner.group, corner.row, step, shift)
        return self.advanced(shift)

    def advanced(self, shift: Index) -> Stages:
        sources = self.sources
        if sources:
            sources = sources._replace(slot=select(shift + 1 == self.shifts, sources.advanced().slot, sources.slot))
        return self._replace(ring=self.ring.advanced(), sources=sources)

    def skipped(self, steps: Index) -> Stages:
        return self._replace(
            ring=self.ring.skipped(steps * self.shifts), sources=self.sources and self.sources.skipped(steps)
        )
