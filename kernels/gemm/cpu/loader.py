"""`RowLoader`: a pointer for each row of a tile, which walks the source in place.

A tap that falls in the padding points at a row of padding, so there is no padded copy of the source.
"""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.cpu.origins import Job, Origins
from gpudnn.kernels.gemm.cpu.tuning import Tile
from gpudnn.kernels.gemm.im2col import Im2col
from gpudnn.kernels.gemm.problem import CHANNEL
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Span,
    Value,
    all_of,
    each,
    either,
    index,
    minimum,
    prefetch,
    private_memory,
    select,
    when,
)
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.types import DataType, s32


class RowLoader(NamedTuple):
    matrix: Im2col
    tile: Tile
    has_offset: bool  # whether a job's first row is one of nothing but padding
    prefetches: Index

    def new_origins(self, job: Job) -> Origins:
        return Origins.new(self.matrix, self.tile, job, self.has_offset)

    def new_padding(self, word: Value) -> Pointer:
        """A segment's worth of padding."""
        words = ceil_div(self.tile.run * self.tile.joined * self.matrix.src.dtype.bits, 512) * 16
        padding = private_memory(s32, words)
        for first in range(0, words if self.matrix.is_padded or self.has_offset else 0, 16):
            padding.store(first, word.spread(16))
        return padding.view(self.matrix.src.dtype)

    def step(self) -> Index:
        """The words between a row's steps. Where taps are joined, a lone channel's stride means nothing."""
        return 1 if self.tile.joined > 1 else self.matrix.src.along(CHANNEL, 1)

    def rows(
        self, origins: Origins, padding: Pointer, first_row: Index, tap: Index, channel: Index, cuts: Index
    ) -> tuple[list[Pointer], Value]:
        """Where a segment starts for each row of a tile, and whether they all lie in the padding."""
        shift = self.matrix.shift(tap, channel)

        def pointers(is_whole: bool) -> list[Any]:
            rows, insides = [], []
            for i, origin in enumerate(origins.spots(first_row)):
                is_real = not self.has_offset or i > 0 or first_row > 0
                insides.append(is_whole or all_of([self.matrix.is_inside(origin, shift), is_real]))
                rows.append(select(insides[-1], self.matrix.src.data + shift.offset + origin.offset, padding))
            return [index(reduce(or_, insides)), *rows]

        reads_source, *rows = either(cuts == 0, lambda: pointers(True), lambda: pointers(False))
        return rows, reads_source == 0

    def new_copy(self, dtype: DataType) -> Pointer:
        """For a segment of each row, if the unit multiplies another type than the source has."""
        return private_memory(dtype, 0 if dtype is self.matrix.src.dtype else self.tile.rows * self._copy_pitch)

    @property
    def _copy_pitch(self) -> int:
        return ceil_div(self.tile.run * self.tile.joined, self.tile.width) * self.tile.width

    def widened(self, rows: list[Pointer], count: Index, copy: Pointer) -> list[Pointer]:
        """The rows themselves, or else their first `count` values in the type of `copy`, which stays in L1."""
        if copy.dtype is self.matrix.src.dtype:
            return rows
        lines, width = [copy + i * self._copy_pitch for i in range(len(rows))], self.tile.width

        def widen(first: Index, stop: Index | None = None) -> None:
            for row, line in zip(rows, lines, strict=True):
                line.store(first, convert(row.load(first, Lanes(width, stop)), copy.dtype))

        whole = count & -width
        each(Span(0, whole, width), widen)
        when(whole < count, lambda: widen(whole, count % width))
        return lines

    def prefetch(self, origins: Origins, first_row: Index, count: int, tap: Index, channel: Index) -> None:
        """A segment of `count` rows."""
        shift = self.matrix.shift(tap, channel)

        def ask() -> None:
            for origin in origins.spots(minimum(first_row, origins.rows - count))[:count]:
                first = self.matrix.src.data + shift.offset + origin.offset
                for along in range(0, self.tile.run * self.tile.joined, 512 // first.dtype.bits):
                    prefetch(first + along)

        when(self.prefetches != 0, ask)
