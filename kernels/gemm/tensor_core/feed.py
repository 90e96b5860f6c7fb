"""`Feed`: copies one operand's share of a step into shared memory, in whichever direction it is contiguous."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Depth
from gpudnn.kernels.gemm.patches import Patches, Spot
from gpudnn.kernels.gemm.tensor_core.instructions import CHUNK_BYTES, LINE_BYTES, copy_async, swizzled
from gpudnn.kernels.language import Index, all_of, lane_id, maximum, minimum, select

from gpudnn.descriptors.types import DataType


class Part(NamedTuple):
    """Half of a chunk's address, and how many elements exist from there on, as far as this half can tell."""

    spot: Spot
    count: Index  # type: ignore[assignment]


class Feed(NamedTuple):
    """The operand is a matrix of patches, whose rows or whose depth the product sums over. The other is its outer axis.

    If the summed axis is the contiguous one, a line of shared memory holds a step of it for one outer index.
    Otherwise the feed is transposed: a line holds 64 outer indices, and a slab of 64 lines holds the step.
    """

    patches: Patches
    depth: Depth
    sums_rows: bool
    has_contiguous_rows: bool
    size: int  # of the tile, along the outer axis
    lanes: int
    run: int  # outer indices are shuffled so that a lane's sums are this many neighbours; 2 is how they come
    is_reused: bool
    has_whole_tiles: bool = False

    @property
    def dtype(self) -> DataType:
        return self.patches.src.dtype

    @property
    def is_transposed(self) -> bool:
        return self.sums_rows != self.has_contiguous_rows

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES * 8 // self.dtype.bits

    @property
    def nbytes(self) -> int:
        return self.size * LINE_BYTES

    def _along_rows(self, group: Index, row: Index) -> Part:
        """Rows past the end copy nothing. Repeating the last would make every lane queue for one line of the cache."""
        left = self.patches.rows - row
        count = minimum(maximum(left, 0), self.chunk) if self.has_contiguous_rows else select(left > 0, self.chunk, 0)
        return Part(self.patches.origin(group, row), self.chunk if self.has_whole_tiles else count)

    def _along_depth(self, first: Index, within: Index, span: int) -> Part:
        tap, channel, exists = self.depth.locate(first, within, span)
        channels, count = self.patches.channels, self.chunk
        if not (isinstance(channels, int) and channels == self.depth.pitch):
            exists = all_of([exists, channel < channels])
            count = count if self.has_contiguous_rows else minimum(channels - channel, count)
        return Part(self.patches.shift(tap, channel), select(exists, count, 0))

    def _spots(self) -> list[tuple[int, int]]:
        """For each of a lane's copies, its first line, and which of the lane's outer indices it takes."""
        firsts = range(0, self.size, self.lanes // 8)
        return [(first, first // 64 if self.is_transposed else number) for number, first in enumerate(firsts)]

    def outer_parts(self, group: Index, corner: Index) -> list[Part]:
        """The halves of this lane's addresses that no step changes."""
        if self.is_transposed:
            offsets = [slab + lane_id() % 8 * self.chunk for slab in range(0, self.size, 64)]
        else:
            lines = [first + lane_id() // 8 for first, _ in self._spots()]
            offsets = [
                line & -4 * self.run | (line & 6) * (self.run // 2) | (line & 4 * self.run - 8) >> 2 | line & 1
                for line in lines
            ]
        if self.sums_rows:
            return [self._along_depth(corner, offset, self.size) for offset in offsets]
        return [self._along_rows(group, corner + offset) for offset in offsets]

    def fetch(self, memory: Index, outer: list[Part], group: Index, step: Index) -> None:
        span, own = 8 * self.chunk, memory + swizzled(lane_id() // 8, lane_id() % 8)
        inner: dict[int, Part] = {}
        for first, number in self._spots():
            line = first % 64 if self.is_transposed else 0
            if line not in inner:
                within = line + lane_id() // 8 if self.is_transposed else lane_id() % 8 * self.chunk
                inner[line] = (
                    self._along_rows(group, step * span + within)
                    if self.sums_rows
                    else self._along_depth(step * span, within, span)
                )
            row, shift = (inner[line], outer[number]) if self.sums_rows else (outer[number], inner[line])
            counts: list[Index] = [x for x in (row.count, shift.count) if not isinstance(x, int)] or [self.chunk]
            count = minimum(*counts) if len(counts) > 1 else counts[0]
            size = select(self.patches.is_inside(row.spot, shift.spot), count * (self.dtype.bits // 8), 0)
            source = self.patches.src.data + (row.spot.offset + shift.spot.offset)
            copy_async(own + first * LINE_BYTES, source, size, self.is_reused)
