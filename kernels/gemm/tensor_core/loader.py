"""`CopyLoader`: `cp.async` copies one step of an operand into shared memory, along its contiguous axis."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Corner, Depth
from gpudnn.kernels.gemm.im2col import Im2col, Spot
from gpudnn.kernels.gemm.tensor_core.instructions import CHUNK_BYTES, LINE_BYTES, copy_async, swizzled
from gpudnn.kernels.language import Index, all_of, maximum, minimum, select, work_item_id

from gpudnn.descriptors.types import DataType


class HalfAddress(NamedTuple):
    """Half of a chunk's address, and how many elements exist from there on, as far as this half can tell."""

    spot: Spot
    count: Index  # type: ignore[assignment]


class CopyLoader(NamedTuple):
    """The operand is an im2col matrix, whose rows or whose depth the product sums over. The other is its outer axis.

    If the summed axis is the contiguous one, a line of shared memory holds a step of it for one outer index.
    Otherwise the stage is transposed: a line holds 64 outer indices, and a slab of 64 lines holds the step.
    """

    matrix: Im2col
    depth: Depth
    sums_rows: bool
    has_contiguous_rows: bool
    is_reused: bool  # whether other taps read the same lines soon
    is_weights: bool
    size: int = 0  # of the tile, along the outer axis
    work_items: int = 0
    run: int = (
        2  # outer indices are shuffled so that a thread's accumulators are this many neighbours; 2 is how they come
    )
    has_whole_tiles: bool = False
    outer: tuple[HalfAddress, ...] = ()  # the halves of this thread's addresses that no step changes

    @property
    def dtype(self) -> DataType:
        return self.matrix.src.dtype

    @property
    def is_transposed(self) -> bool:
        return self.sums_rows != self.has_contiguous_rows

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES * 8 // self.dtype.bits

    @property
    def nbytes(self) -> int:
        return self.size * LINE_BYTES

    def _along_rows(self, group: Index, row: Index) -> HalfAddress:
        """Rows past the end copy nothing. Repeating the last would make every thread queue for one cache line."""
        left = self.matrix.rows - row
        count = minimum(maximum(left, 0), self.chunk) if self.has_contiguous_rows else select(left > 0, self.chunk, 0)
        return HalfAddress(self.matrix.origin(group, row), self.chunk if self.has_whole_tiles else count)

    def _along_depth(self, first: Index, within: Index, span: int) -> HalfAddress:
        tap, channel, exists = self.depth.locate(first, within, span)
        channels, count = self.matrix.channels, self.chunk
        if not (isinstance(channels, int) and channels == self.depth.pitch):
            exists = all_of([exists, channel < channels])
            count = count if self.has_contiguous_rows else minimum(channels - channel, count)
        return HalfAddress(self.matrix.shift(tap, channel), select(exists, count, 0))

    def _spots(self) -> list[tuple[int, int]]:
        """For each of a thread's copies, its first line, and which of the thread's outer indices it takes."""
        firsts = range(0, self.size, self.work_items // 8)
        return [(first, first // 64 if self.is_transposed else number) for number, first in enumerate(firsts)]

    def start(self, corner: Corner) -> CopyLoader:
        origin = corner.column if self.is_weights else corner.row
        if self.is_transposed:
            offsets = [slab + work_item_id() % 8 * self.chunk for slab in range(0, self.size, 64)]
        else:
            lines = [first + work_item_id() // 8 for first, _ in self._spots()]
            offsets = [
                line & -4 * self.run | (line & 6) * (self.run // 2) | (line & 4 * self.run - 8) >> 2 | line & 1
                for line in lines
            ]
        if self.sums_rows:
            return self._replace(outer=tuple(self._along_depth(origin, offset, self.size) for offset in offsets))
        return self._replace(outer=tuple(self._along_rows(corner.group, origin + offset) for offset in offsets))

    def fetch(self, stage: Index, corner: Corner, step: Index) -> None:
        span, outer, own = 8 * self.chunk, self.outer, stage + swizzled(work_item_id() // 8, work_item_id() % 8)
        inner: dict[int, HalfAddress] = {}
        for first, number in self._spots():
            line = first % 64 if self.is_transposed else 0
            if line not in inner:
                within = line + work_item_id() // 8 if self.is_transposed else work_item_id() % 8 * self.chunk
                inner[line] = (
                    self._along_rows(corner.group, step * span + within)
                    if self.sums_rows
                    else self._along_depth(step * span, within, span)
                )
            row, shift = (inner[line], outer[number]) if self.sums_rows else (outer[number], inner[line])
            counts: list[Index] = [x for x in (row.count, shift.count) if not isinstance(x, int)] or [self.chunk]
            count = minimum(*counts) if len(counts) > 1 else counts[0]
            size = select(self.matrix.is_inside(row.spot, shift.spot), count * (self.dtype.bits // 8), 0)
            source = self.matrix.src.data + (row.spot.offset + shift.spot.offset)
            copy_async(own + first * LINE_BYTES, source, size, self.is_reused)
