"""The tensor-core main loop: asynchronous copies fill a ring of stages, a few steps ahead of the multiplications.

The right-hand operand is the one along which the destination is contiguous, so a channels-first result swaps the two.
Each warp owns 16 rows of every slab of its warp group, across the whole tile, on Hopper and Ampere alike.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Corner, Tiling
from gpudnn.kernels.gemm.problem import POSITION
from gpudnn.kernels.gemm.tensor_core import instructions as ptx
from gpudnn.kernels.gemm.tensor_core.feed import Feed, Part
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES, SLAB_BYTES
from gpudnn.kernels.language import Index, Truth, Value, barrier, constant, lane_id, select, vector, when
from gpudnn.kernels.layout.view import Place

from gpudnn.descriptors.types import DataType

Sums = list[list[Value]]  # for each slab, four for every 8 columns: two neighbours, and the two 8 rows further down
_BATCH_WORDS = 64  # registers for the epilogue's inputs that are loaded together


class Work(NamedTuple):
    corner: Corner
    memory: Index
    first_slab: Index
    outer: list[list[Part]]


class Pipeline(NamedTuple):
    feeds: tuple[Feed, ...]
    tiling: Tiling
    dtype: DataType
    slabs: int  # of 64 rows, for each warp group
    stages: int
    is_hopper: bool
    early_inputs: tuple[bool, ...]  # which of the epilogue's to load before the main loop

    @property
    def in_flight(self) -> int:
        """The steps whose multiplications may still be running while the next stage is filled."""
        return int(self.is_hopper and self.stages > 3)

    @property
    def lead(self) -> int:
        return self.stages - 1 - self.in_flight

    def _stage(self, work: Work, step: Index) -> list[Index]:
        left, right = self.feeds
        first = work.memory + (step - work.corner.first_step) % self.stages * (left.nbytes + right.nbytes)
        return [first, first + left.nbytes]

    def start(self) -> Work:
        corner = self.tiling.corner()
        starts = (corner.column, corner.row) if self.tiling.axis == POSITION else (corner.row, corner.column)
        outer = [feed.outer_parts(corner.group, start) for feed, start in zip(self.feeds, starts, strict=True)]
        work = Work(corner, ptx.dynamic_shared_memory(), ptx.warp_number(128) * self.slabs, outer)
        for step in range(self.lead):
            self.fetch(work, corner.first_step + step)
        return work

    def fetch(self, work: Work, step: Index) -> None:
        def copy() -> None:
            for feed, memory, outer in zip(self.feeds, self._stage(work, step), work.outer, strict=True):
                feed.fetch(memory, outer, work.corner.group, step)

        when(step < work.corner.stop_step, copy)
        ptx.commit_copies()

    def await_step(self) -> None:
        ptx.await_copies(self.lead - 1)
        if self.is_hopper:
            ptx.publish_copies()
        barrier()

    def zeros(self) -> Sums:
        return [[constant(0, self.dtype)] * (self.feeds[1].size // 2)] * self.slabs

    def multiply(self, sums: Sums, work: Work, step: Index) -> Sums:
        """Multiply this step, and start fetching the one that is `lead` ahead."""
        (left, right), fetch = self._stage(work, step), partial(self.fetch, work, step + self.lead)
        left += work.first_slab * SLAB_BYTES
        if not self.is_hopper:
            fetch()
            return self._multiply_by_warps(sums, left, right)
        sums, (types, transposes) = (
            list(map(ptx.pinned, sums)),
            zip(*((x.dtype, x.is_transposed) for x in self.feeds), strict=True),
        )
        ptx.begin_multiplies()
        for quarter in range(4):
            a, b = (
                first + quarter * (16 * LINE_BYTES if flip else 32)
                for first, flip in zip((left, right), transposes, strict=True)
            )
            sums = [ptx.group_multiply(slab, a + i * SLAB_BYTES, b, types, transposes) for i, slab in enumerate(sums)]
        ptx.commit_multiplies()
        fetch()
        ptx.await_multiplies(self.in_flight)
        return sums

    def _multiply_by_warps(self, sums: Sums, left: Index, right: Index) -> Sums:
        lane, types, sums = lane_id() % 32, [feed.dtype for feed in self.feeds], [list(slab) for slab in sums]

        def blocks(
            feed: Feed, memory: Index, outer: Index, quarter: int, outer_half: Index, depth_half: Index
        ) -> list[Value]:
            """16 outer indices by a quarter of the step. The halves say which block this lane addresses."""
            if feed.is_transposed:
                line, chunk = outer // 64 * 64 + 16 * quarter + 8 * depth_half + lane % 8, outer % 64 // 8 + outer_half
            else:
                line, chunk = outer + 8 * outer_half + lane % 8, 2 * quarter + depth_half
            return ptx.load_matrices(memory + ptx.swizzled(line, chunk), feed.is_transposed)

        for quarter in range(4):
            rows = (64 * slab + lane_id() // 32 % 4 * 16 for slab in range(self.slabs))
            lefts = [blocks(self.feeds[0], left, row, quarter, lane // 8 % 2, lane // 16) for row in rows]
            for column in range(0, self.feeds[1].size, 16):
                b = blocks(self.feeds[1], right, column, quarter, lane // 16, lane // 8 % 2)
                for slab, a in zip(sums, lefts, strict=True):
                    for half, first in enumerate((column // 2, column // 2 + 4)):
                        slab[first : first + 4] = ptx.warp_multiply(
                            slab[first : first + 4], a, b[2 * half : 2 * half + 2], types
                        )
        return sums

    def _vectors(self) -> list[tuple[int, int, int]]:
        """The slab, the column and the half of the rows of each of a lane's vectors."""
        columns = range(0, self.feeds[1].size, 4 * self.tiling.width)
        return [(slab, column, half) for slab in range(self.slabs) for column in columns for half in range(2)]

    def _place(self, work: Work, slab: int, column: int, half: int) -> tuple[Place, Truth]:
        down = (work.first_slab + slab) * 64 + lane_id() // 32 % 4 * 16 + lane_id() % 32 // 4 + 8 * half
        across = column + lane_id() % 4 * self.tiling.width
        return self.tiling.place(work.corner, *((across, down) if self.tiling.axis == POSITION else (down, across)))

    def load_early(self, work: Work) -> list[list[Value | None]]:
        """A short main loop is too short to hide a residual's latency behind other work-groups, so ask for it now."""
        views = list(zip(self.tiling.epilogue.inputs, self.early_inputs, strict=True))
        places = (self._place(work, *spot)[0] for spot in self._vectors())
        return [[view.load(place) if is_early else None for view, is_early in views] for place in places]

    def _neighbours(self, sums: Sums, slab: int, column: int, half: int) -> Value:
        """A vector of the output. Where the feed could not shuffle the columns, four lanes trade pairs of them."""
        first, width = column // 2 + 2 * half, self.tiling.width
        pairs = [sums[slab][at : at + 2] for at in range(first, first + 2 * width, 4)]
        for bit in (1, 2) if self.feeds[1].run != width else ():
            is_upper = lane_id() & bit != 0
            for low, high in ((pairs[i], pairs[i | bit]) for i in range(4) if not i & bit):
                for e in range(2):
                    traded = ptx.exchange(select(is_upper, low[e], high[e]), bit)
                    low[e], high[e] = select(is_upper, traded, low[e]), select(is_upper, high[e], traded)
        return vector([value for pair in pairs for value in pair])

    def finish(self, sums: Sums, work: Work, early: list[list[Value | None]]) -> None:
        if self.is_hopper:
            ptx.await_multiplies(0)
            sums = list(map(ptx.pinned, sums))
        spots = self._vectors()
        bits = (32 if view.access == "scattered" else view.dtype.bits for view in self.tiling.epilogue.inputs)
        words = sum(bits) * self.tiling.width // 32
        count = max(2, _BATCH_WORDS // max(words, 8) & -2)
        for first in range(0, len(spots), count):
            batch = spots[first : first + count]
            places, values = (
                [self._place(work, *spot) for spot in batch],
                [self._neighbours(sums, *spot) for spot in batch],
            )
            self.tiling.store(places, values, early[first : first + count])


def tensor_core(p: Pipeline) -> None:
    work = p.start()
    early, sums = p.load_early(work), p.zeros()
    for step in range(work.corner.first_step, work.corner.stop_step):
        p.await_step()
        sums = p.multiply(sums, work, step)
    p.finish(sums, work, early)
