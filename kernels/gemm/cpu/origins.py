"""`Origins`: a CPU job's table of where each of its rows' windows starts.

A tile can skip a tap that all of its rows have in the padding. Neighbours seldom do, so on a small image the tiles take
the rows sorted by how the border cuts them: the uncut ones first, then those along each edge.
"""

from __future__ import annotations

from functools import reduce
from math import prod
from operator import or_
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.cpu.tuning import Grid, Tile
from gpudnn.kernels.gemm.im2col import Im2col, Spot
from gpudnn.kernels.gemm.problem import IMAGE, SPATIAL
from gpudnn.kernels.language import (
    Index,
    Pointer,
    Span,
    Truth,
    Value,
    all_of,
    constant,
    either,
    group_id,
    index,
    iota,
    maximum,
    minimum,
    private_memory,
    select,
)
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.math.branches import any_lane

from gpudnn.descriptors.types import INDEX, MASK

_ORDER, _KIND, _CUTS, _OFFSET, _POSITIONS = range(5)  # the table's fields
_LANES = 8  # rows that one vector fills in


class Job(NamedTuple):
    """One work-group's block of the output. If the unit `has_offset`, its first row is an extra one of padding."""

    group: Index
    row: Index
    rows: Index
    column: Index
    column_stop: Index

    @staticmethod
    def of(grid: Grid, rows: Index, columns: Index, has_offset: bool) -> Job:
        """This work-group's, in a problem of these sizes."""
        rest, row_job = divmod(group_id(), grid.row_jobs)
        group, column_job = divmod(rest, grid.column_jobs)
        row, column, extra = row_job * grid.rows, column_job * grid.columns, int(has_offset)
        stop = minimum(column + grid.columns, columns)
        return Job(group, row - extra, minimum(grid.rows, rows - row) + extra, column, stop)


class Origins(NamedTuple):
    """A tile takes consecutive slots, each of which names a row. Rows past the job's end repeat its last."""

    matrix: Im2col
    tile: Tile
    job: Job
    has_offset: bool
    table: Pointer
    next_slots: Pointer  # for each kind of row

    @staticmethod
    def new(matrix: Im2col, tile: Tile, job: Job, has_offset: bool) -> Origins:
        table = private_memory(INDEX, (tile.job_rows + _LANES) * (_POSITIONS + len(matrix.slides)))
        next_slots = private_memory(INDEX, _kinds(matrix, tile))
        for kind in range(_kinds(matrix, tile)):
            next_slots.store(kind, index(0))
        return Origins(matrix, tile, job, has_offset, table, next_slots)

    @property
    def rows(self) -> Index:
        return ceil_div(self.job.rows, self.tile.rows) * self.tile.rows

    def _start(self, field: int) -> int:
        return field * (self.tile.job_rows + _LANES)

    def fill(self, row: Index) -> Index:
        """Fill in the next few rows within a line of the image, which share one division. Returns how many."""
        job, matrix, slides = self.job, self.matrix, self.matrix.slides
        real_row, is_even = maximum(job.row + minimum(row, job.rows - 1), 0), len(matrix.src.axes[IMAGE]) == 1
        lanes = iota(count := _LANES if slides or is_even else 1)
        (offset, positions), along = matrix.origin(job.group, real_row), minimum(lanes, maximum(job.rows - 1 - row, 0))
        if slides:
            offset += matrix.src.along(SPATIAL + len(slides) - 1, along * slides[-1].stride)
            positions = (*positions[:-1], positions[-1] + along * slides[-1].stride)
            count = minimum(slides[-1].outputs - real_row % slides[-1].outputs, _LANES)
        elif is_even:
            offset += matrix.src.along(IMAGE, along)
        cuts = sum(
            select(all_of([first >= 0, first + (slide.kernel - 1) * slide.dilation < slide.size]), 0, 1 << axis)
            for axis, (first, slide) in enumerate(zip(positions[::-1], slides[::-1], strict=True))
        )
        if self.has_offset:
            cuts, count = cuts | select(row == 0, 2, 0), select(row == 0, 1, count)
        for field, value in enumerate([row + lanes, self._kind(positions), cuts, offset, *positions]):
            self.table.store(self._start(field) + row, index(value).spread(lanes.width))
        return count

    def _kind(self, positions: tuple[Index, ...]) -> Index:
        """The counting sort's key: along each axis, how many taps the border cuts off, and at which end."""
        if not self.tile.skips_padding:
            return 0
        kind: Index = 0
        for first, slide in zip(positions, self.matrix.slides, strict=True):
            ends = slide.taps_below(first, 0) + slide.taps_below(first, slide.size)
            kind = kind * slide.kernel + minimum(ends - select(ends < slide.kernel, 0, slide.kernel), slide.kernel - 1)
        return kind

    def rows_to_sort(self, sorts: Truth) -> Span:
        return Span(0, select(sorts, self.rows, 0))

    def take_slot(self, row: Index) -> Index:
        counter = self.next_slots + self.table.load(self._start(_KIND) + row)
        slot = counter.load()
        counter.store(0, slot + 1)
        return slot

    def reserve_slots(self) -> None:
        """The counting sort's prefix sum: turns each kind's count into its first slot."""
        first = index(0)
        for kind in range(_kinds(self.matrix, self.tile)):
            count = self.next_slots.load(kind)
            self.next_slots.store(kind, first)
            first += count

    def place_sorted(self, row: Index) -> None:
        self.table.store(self._start(_ORDER) + self.take_slot(row), index(row))

    def _read(self, field: int, first_slot: Index) -> list[Value]:
        """A field of each row of a tile."""
        slots = [self.table + first_slot + i for i in range(self.tile.rows)]
        if self.tile.skips_padding and field != _ORDER:
            slots = [self.table + slot.load(self._start(_ORDER)) for slot in slots]
        return [slot.load(self._start(field)) for slot in slots]

    def lines(self, matrix: Pointer, pitch: int, first_slot: Index) -> list[Pointer]:
        """Where a tile's rows lie in a matrix of the job's."""
        if self.tile.skips_padding:
            return [matrix + row * pitch for row in self._read(_ORDER, first_slot)]
        return [matrix + first_slot * pitch + i * pitch for i in range(self.tile.rows)]

    def spots(self, first_slot: Index) -> list[Spot]:
        fields = (self._read(field, first_slot) for field in range(_OFFSET, _POSITIONS + len(self.matrix.slides)))
        return [Spot(offset, tuple(positions)) for offset, *positions in zip(*fields, strict=True)]

    def cuts(self, first_slot: Index) -> Index:
        """A bit for each spatial axis, from the last on, whose border cuts one of this tile's windows."""
        return reduce(or_, self._read(_CUTS, first_slot)) if self.matrix.is_padded or self.has_offset else 0

    def lie_evenly(self, first_row: Index, count: int, spacing: Index) -> Truth:
        """Whether the job has these rows, and their windows are whole and this far apart. They must not be sorted."""

        def check() -> Value:
            cuts, offsets = (self.table.load(self._start(field) + first_row, count) for field in (_CUTS, _OFFSET))
            return ~any_lane(cuts | offsets - offsets[0] - iota(count) * spacing != 0)

        return either(first_row + count <= self.job.rows, check, lambda: constant(0, MASK))


def _kinds(matrix: Im2col, tile: Tile) -> Any:
    return prod(slide.kernel for slide in matrix.slides) if tile.skips_padding else 0
