"""NVIDIA's multiply units: `mma.sync` from Ampere on, and Hopper's `wgmma`.

Both lay their accumulators out alike. Each warp owns 16 rows of every 64-row slab of its warp group, across the whole
tile. For each slab, a thread holds four values of every 8 columns: two neighbours, and the two 8 rows further down.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import add
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators
from gpudnn.kernels.gemm.tensor_core import instructions as ptx
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES, SLAB_BYTES
from gpudnn.kernels.language import Index, Truth, Value, constant, exchange, select, vector, work_item_id

from gpudnn.descriptors.types import DataType


def own_row(half: Index) -> Index:
    """One of the two rows of each slab that this thread accumulates."""
    return work_item_id() // 32 % 4 * 16 + work_item_id() % 32 // 4 + 8 * half


def sums_by_steps(dtype: DataType) -> bool:
    """The tensor cores keep about 14 bits of a sum of fp8 products. So each step has registers of its own."""
    return dtype.is_float and dtype.bits == 8


class _Fragments(NamedTuple):
    """Pairs are for the left and the right stage."""

    dtype: DataType  # of the accumulators
    types: tuple[DataType, ...]
    transposes: tuple[bool, ...]  # whether a stage's lines run across the depth
    slabs: int  # of each warp group
    columns: int  # of the tile
    width: int  # of the output's vectors
    has_shuffled_columns: bool  # whether the loader has put them so that a thread's values make whole vectors
    is_swapped: bool  # whether the weights are on the left, as they are for a channels-first result
    is_async: bool = False
    first_slab: Index = 0
    step_bytes: int = LINE_BYTES  # of depth. Only `Wgmma` takes fewer

    @property
    def vectors(self) -> int:
        return self.slabs * self.columns // (2 * self.width)

    def start(self) -> Any:
        return self._replace(first_slab=ptx.warp_number(128) * self.slabs)

    def zeros(self) -> Accumulators:
        return [[constant(0, self.dtype)] * (self.columns // 2)] * self.slabs

    def _locate(self, number: Index) -> tuple[Any, ...]:
        """A vector's slab, the first column of its four threads, and its half of the warp's rows."""
        rest, half = divmod(number, 2)
        slab, quad = divmod(rest, self.columns // (4 * self.width))
        return slab, quad * (4 * self.width), half

    def position(self, number: Index) -> tuple[Index, Index]:
        slab, column, half = self._locate(number)
        down = (self.first_slab + slab) * 64 + own_row(half)
        across = column + work_item_id() % 4 * self.width
        return (across, down) if self.is_swapped else (down, across)

    def vector(self, sums: Accumulators, number: int) -> Value:
        """Where the loader could not shuffle the columns, four threads trade pairs of them."""
        slab, column, half = self._locate(number)
        first = column // 2 + 2 * half
        pairs = [sums[slab][at : at + 2] for at in range(first, first + 2 * self.width, 4)]
        for bit in () if self.has_shuffled_columns else (1, 2):
            is_upper = work_item_id() & bit != 0
            for low, high in ((pairs[i], pairs[i | bit]) for i in range(4) if not i & bit):
                for e in range(2):
                    traded = exchange(select(is_upper, low[e], high[e]), bit)
                    low[e], high[e] = select(is_upper, traded, low[e]), select(is_upper, high[e], traded)
        return vector([value for pair in pairs for value in pair])

    def any(self, condition: Truth) -> Truth:
        return ptx.any_in_warp(condition)


class MmaSync(_Fragments):
    """Each warp loads its share of the stages into registers, and multiplies from there."""

    def acquire(self) -> None:
        pass

    def _blocks(self, side: int, stage: Index, outer: Index, quarter: int) -> list[Value]:
        """16 outer indices by a quarter of the step, as four blocks. Each thread addresses a line of one of them."""
        thread = work_item_id() % 32
        halves = thread // 8 % 2, thread // 16
        outer_half, depth_half = halves[::-1] if side else halves
        if self.transposes[side]:
            line, chunk = outer // 64 * 64 + 16 * quarter + 8 * depth_half + thread % 8, outer % 64 // 8 + outer_half
        else:
            line, chunk = outer + 8 * outer_half + thread % 8, 2 * quarter + depth_half
        return ptx.load_matrices(stage + ptx.swizzled(line, chunk), self.transposes[side])

    def _add(self, slab: list[Value], column: int, a: Sequence[Value], b: Sequence[Value]) -> None:
        """To the sums of 16 columns."""
        for half, first in enumerate((column // 2, column // 2 + 4)):
            own = slice(first, first + 4)
            slab[own] = ptx.warp_multiply(slab[own], a, b[2 * half : 2 * half + 2], self.types)

    def multiply(self, sums: Accumulators, left: Index, right: Index, meanwhile: Callable[[], None]) -> Accumulators:
        left, sums = left + self.first_slab * SLAB_BYTES, [list(slab) for slab in sums]
        meanwhile()
        for quarter in range(4):
            rows = (64 * slab + work_item_id() // 32 % 4 * 16 for slab in range(self.slabs))
            lefts = [self._blocks(0, left, row, quarter) for row in rows]
            for column in range(0, self.columns, 16):
                b = self._blocks(1, right, column, quarter)
                for slab, a in zip(sums, lefts, strict=True):
                    self._add(slab, column, a, b)
        return sums

    def finish(self, sums: Accumulators) -> Accumulators:
        return sums


class Wgmma(_Fragments):
    """Four warps multiply straight from the stages, in the background."""

    def acquire(self) -> None:
        ptx.publish_copies()

    def multiply(
        self, sums: Accumulators, left: Index, right: Index, meanwhile: Callable[[], None], quarters: int | None = None
    ) -> Accumulators:
        """Only the first `quarters` of a line, if the others are known to hold zeros."""
        slab_bytes, is_fresh = 64 * self.step_bytes, sums_by_steps(self.types[0])
        stages, parts = (left + self.first_slab * slab_bytes, right), sums if is_fresh else list(map(ptx.pinned, sums))
        ptx.begin_multiplies()
        for quarter in range(quarters or self.step_bytes // 32):
            a, b = (
                stage + quarter * (16 * LINE_BYTES if is_transposed else 32)
                for stage, is_transposed in zip(stages, self.transposes, strict=True)
            )
            how = self.types, self.transposes, slab_bytes, is_fresh and quarter == 0, self.step_bytes
            parts = [ptx.group_multiply(slab, a + i * slab_bytes, b, *how) for i, slab in enumerate(parts)]
        ptx.commit_multiplies()
        meanwhile()
        ptx.await_multiplies(int(self.is_async and not is_fresh))
        if not is_fresh:
            return parts
        return [list(map(add, slab, ptx.pinned(part))) for slab, part in zip(sums, parts, strict=True)]

    def finish(self, sums: Accumulators) -> Accumulators:
        ptx.await_multiplies(0)
        return list(map(ptx.pinned, sums))
