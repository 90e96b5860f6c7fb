"""The CPU's pipeline: a tile of accumulators stays in registers while the loaders feed it.

A job is a run of rows and a range of column blocks. Its sums gather in a buffer, one part of the reduction at a time,
so that a part's weights serve all of the job's rows before the next are fetched. A part consists of segments: runs of
channels at one tap. A tile may skip a segment that lies in the padding for all of its rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.cpu.loader import RowLoader
from gpudnn.kernels.gemm.cpu.origins import Job, Origins
from gpudnn.kernels.gemm.cpu.panel import PackedPanel, Slice
from gpudnn.kernels.gemm.cpu.store import AlongColumns, Batch
from gpudnn.kernels.gemm.cpu.tuning import Grid, Tile
from gpudnn.kernels.gemm.cpu.units import Accumulators, MultiplyUnit
from gpudnn.kernels.gemm.problem import IC, TAP
from gpudnn.kernels.language import (
    Index,
    Pointer,
    Span,
    Truth,
    Value,
    all_of,
    constant,
    each,
    either,
    index,
    loop,
    maximum,
    minimum,
    prefetch,
    private_memory,
    select,
)
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.types import MASK


class Workspace(NamedTuple):
    sums: Pointer
    origins: Origins
    padding: Pointer
    panel: Pointer
    source: Pointer  # a segment of a tile, widened


class Segment(NamedTuple):
    """Where each row's values and the weights start, how many trips they take, and which weights to prefetch."""

    rows: list[Pointer]
    weights: Pointer
    trips: Index
    ahead: Pointer | None
    last_row: Pointer  # in the source itself


TilePart = tuple[Workspace, Job, Index, Index, Index]  # and the first column, the part and the first row


class RegisterTile(NamedTuple):
    loader: RowLoader
    panel: PackedPanel
    unit: MultiplyUnit
    store: AlongColumns
    tile: Tile
    grid: Grid
    taps: Index
    part_segments: Index
    sorts: Index  # whether to sort the rows by how the border cuts their windows
    stretches: int  # of the inner loop, with prefetches between them. A burst of those would stall it

    def job(self) -> Job:
        return Job.of(self.grid, self.loader.matrix.rows, self.panel.columns, self.unit.has_offset)

    def workspace(self, job: Job) -> Workspace:
        padding = self.loader.new_padding(self.unit.padding())
        sums = private_memory(self.store.dtype, (self.tile.job_rows + self.tile.width) * self.tile.columns)
        source = self.loader.new_copy(self.unit.src_type)
        return Workspace(sums, self.loader.new_origins(job), padding, self.panel.new_memory(), source)

    @property
    def _batch_rows(self) -> Index:
        """Sorted rows finish out of order, so they are all stored as one batch."""
        return select(self.sorts != 0, self.tile.job_rows, self.store.batch_rows)

    def batch_starts(self, job: Job) -> Span:
        return Span(0, job.rows, self._batch_rows)

    def tile_starts(self, job: Job, start: Index) -> Span:
        return Span(start, minimum(start + self._batch_rows, job.rows), self.tile.rows)

    def batch(self, space: Workspace, job: Job, column: Index, start: Index) -> Batch:
        """Sums that are done after one part need not be kept, so every batch of them can use the same memory."""
        has_offset = self.unit.has_offset
        origin = job.row + start if self._has_one_part and not has_offset else job.row
        first, stop = job.row + maximum(start, int(has_offset)), job.row + self.tile_starts(job, start).stop
        sums, offsets = space.sums + -origin * self.tile.columns, space.sums if has_offset else None
        return Batch(sums, offsets, job.group, first, stop, column, job.column_stop - column)

    def trips(self, segment: Segment, stretch: Index) -> Span:
        return Span(stretch * segment.trips // self.stretches, (stretch + 1) * segment.trips // self.stretches)

    def prefetch_output(self, batch: Batch, job: Job, first_row: Index, stretch: Index) -> None:
        count = self.tile.rows // self.stretches
        self.store.prefetch(batch, maximum(job.row + first_row + stretch * count, 0), count)

    def prefetch_source(self, space: Workspace, job: Job, first_row: Index, piece: Slice, stretch: Index) -> None:
        """This segment of the next tile."""
        count = self.tile.rows // self.stretches
        ahead = first_row + stretch * count + self.tile.rows
        self.loader.prefetch(space.origins, ahead, count, piece.at[TAP], piece.at[IC])

    def blocks(self, job: Job) -> Span:
        return Span(job.column, job.column_stop, self.tile.columns)

    def _runs(self) -> Index:
        return ceil_div(self.loader.matrix.channels, self.tile.run)

    @property
    def parts(self) -> Index:
        return ceil_div(self.taps * self._runs(), self.part_segments)

    @property
    def _has_one_part(self) -> bool:
        return isinstance(self.parts, int) and self.parts == 1

    def segment_range(self, part: Index) -> tuple[Index, Index]:
        return part * self.part_segments, minimum((part + 1) * self.part_segments, self.taps * self._runs())

    def slice(self, space: Workspace, job: Job, column: Index, part: Index, segment: Index) -> Slice:
        tile, channels = self.tile, self.loader.matrix.channels
        tap, run = divmod(segment, self._runs()) if self.loader.matrix.slides else (0, segment)
        if tile.taps_together > 1:
            run, tap = divmod(segment, tile.taps_together)
        channel, longest = run * tile.run, minimum(tile.run, channels)
        length = (
            longest if isinstance(channels, int) and channels % longest == 0 else minimum(longest, channels - channel)
        )
        copy = space.panel + (segment - part * self.part_segments) * ceil_div(longest, tile.pack) * tile.columns
        return Slice((job.group, column, channel, tap), ceil_div(length, tile.pack), copy)

    def joined(self, cuts: Index) -> Index:
        """Few channels make short segments. Away from the left and right borders, a row of taps can be one."""
        return select(self.tile.joined == 1 or cuts & 1 == 0, self.tile.joined, 1)

    def locate(
        self, space: Workspace, job: Job, first_row: Index, piece: Slice, cuts: Index, may_skip: Truth
    ) -> Segment:
        (_, _, channel, tap), tile, joined = piece.at, self.tile, self.joined(cuts)
        rows, is_padding = self.loader.rows(space.origins, space.padding, first_row, tap, channel, cuts)
        weights, ahead = self.panel.words(piece), None
        if type(self.panel) is PackedPanel and tile.prefetches_weights:
            # Each of the first few tiles fetches a share of the next part, a vector a step.
            part_words = self.part_segments * piece.steps * tile.columns
            ahead = weights + (part_words + first_row // tile.rows % tile.vectors * tile.width)
        steps = piece.steps * (joined if tile.joined > 1 else 1)
        skips = all_of([tile.skips_padding, may_skip, is_padding])
        widened = self.loader.widened(rows, steps, space.source)
        return Segment(widened, weights, select(skips, 0, steps // tile.unroll), ahead, rows[-1])

    def zeros(self) -> Accumulators:
        return self.unit.zeros(self.tile.rows, self.tile.vectors, self.tile.width)

    def is_short(self, job: Job, column: Index) -> Truth:
        return self.tile.tail > 0 and job.column_stop - column <= self.tile.tail * self.tile.width

    def multiply(self, sums: Accumulators, segment: Segment, trip: Index) -> Accumulators:
        return self._multiply(sums, segment, trip, self.tile.vectors)

    def multiply_tail(self, sums: Accumulators, segment: Segment, trip: Index) -> Accumulators:
        return self._multiply(sums, segment, trip, self.tile.tail) if self.tile.tail else sums

    def _multiply(self, sums: Accumulators, segment: Segment, trip: Index, vectors: int) -> Accumulators:
        tile, apart = self.tile, self.loader.step()
        for i in range(tile.unroll):
            step = trip * tile.unroll + i
            sums = self.unit.multiply(sums, segment.rows, step * apart, segment.weights + step * tile.columns, vectors)
            if segment.ahead:
                prefetch(segment.ahead + step * tile.columns, 2)
            if tile.lookahead and i * tile.lookahead % 16 == 0:
                prefetch(segment.last_row + step * (tile.lookahead * tile.pack))
        return sums

    def allows_skipping(self, sums: Accumulators) -> Truth:
        """Padding times an infinite or NaN weight is NaN, so it cannot be skipped."""
        return self.tile.skips_padding and self.unit.has_met_finite_weights(sums)

    def keep(self, at: TilePart, batch: Batch, sums: Accumulators, first_column: Index) -> None:
        """Adding part to part, and not term to term, also keeps very long sums accurate."""
        space, job, _, part, first_row = at

        def store(adds: bool) -> None:
            lines = space.origins.lines(batch.sums + job.row * self.tile.columns, self.tile.columns, first_row)
            for line, values in zip(lines, self.unit.totals(sums), strict=True):
                for vector, value in enumerate(values):
                    column = first_column + vector * value.width
                    line.store(column, value + line.load(column, value.width) if adds else value)

        either(self._has_one_part or part == 0, lambda: store(False), lambda: store(True))

    # For a unit that is wrong on some values. All of this stays out of the main loop, whose registers it would take.

    def weights_need_exact(self, piece: Slice) -> Truth:
        return self.unit.needs_exact([self.panel.words(piece)], piece.steps * self.tile.columns)

    def _over_segments(self, at: TilePart, state: Any, step: Callable[[Any, Segment], Any]) -> Any:
        space, job, column, part, first_row = at
        cuts = space.origins.cuts(first_row)

        def segment(number: Index) -> Segment:
            return self.locate(space, job, first_row, self.slice(space, job, column, part, number), cuts, False)

        return loop(Span(*self.segment_range(part), self.joined(cuts)), state, lambda x, i: step(x, segment(i)))

    def source_needs_exact(self, at: TilePart) -> Any:
        def check(found: Value, segment: Segment) -> Value:
            return found | self.unit.needs_exact(segment.rows, segment.trips * self.tile.unroll)

        return self.unit.exact() is not None and self._over_segments(at, constant(0, MASK), check)

    def keep_exact(self, at: TilePart, batch: Batch) -> None:
        """One vector of columns at a time, so that this path needs few registers."""
        unit, tile = self.unit.exact(), self.tile
        if unit is None:
            return

        def vector(column: Index) -> None:
            def multiply(sums: Accumulators, segment: Segment) -> Accumulators:
                def step(sums: Accumulators, i: Index) -> Accumulators:
                    return unit.multiply(sums, segment.rows, i, segment.weights + (i * tile.columns + column), 1)

                return loop(Span(0, segment.trips * tile.unroll), sums, step)

            self.keep(at, batch, self._over_segments(at, unit.zeros(tile.rows, 1, tile.width), multiply), column)

        each(Span(0, tile.columns, tile.width), vector)


def register_tile(p: RegisterTile) -> None:
    job = p.job()
    space, square = p.workspace(job), p.store.new_square()
    origins, filled = space.origins, index(0)
    while filled < origins.rows:
        filled += origins.fill(filled)
    for row in origins.rows_to_sort(p.sorts != 0):
        origins.take_slot(row)
    origins.reserve_slots()
    for row in origins.rows_to_sort(p.sorts != 0):
        origins.place_sorted(row)

    # A flushed subnormal cannot change large sums. After a tile with small ones, each tile checks its source.
    checks_source: Truth = False
    has_extreme_weights: Truth = False
    for column in p.blocks(job):
        for part in range(p.parts):
            (first, stop), is_last = p.segment_range(part), part == p.parts - 1
            for copied in range(first, stop):
                piece = p.slice(space, job, column, part, copied)
                for strip in p.panel.strips():
                    for step in p.panel.chunks(piece):
                        p.panel.fill(piece, strip, step)
                has_extreme_weights = has_extreme_weights or p.weights_need_exact(piece)

            may_skip: Truth = False  # until the first tile has met all of this part's weights
            for start in p.batch_starts(job):
                batch = p.batch(space, job, column, start)
                for row in p.tile_starts(job, start):
                    at = space, job, column, part, row
                    needs_exact = has_extreme_weights or (checks_source and p.source_needs_exact(at))
                    sums, number, cuts = p.zeros(), stop if needs_exact else first, origins.cuts(row)
                    while number < stop:
                        piece = p.slice(space, job, column, part, number)
                        segment = p.locate(space, job, row, piece, cuts, may_skip)
                        for stretch in range(p.stretches):
                            if is_last and number == first:
                                p.prefetch_output(batch, job, row, stretch)
                            if column == job.column:
                                p.prefetch_source(space, job, row, piece, stretch)
                            if p.is_short(job, column):
                                for trip in p.trips(segment, stretch):
                                    sums = p.multiply_tail(sums, segment, trip)
                            else:
                                for trip in p.trips(segment, stretch):
                                    sums = p.multiply(sums, segment, trip)
                        number += p.joined(cuts)
                    if needs_exact or (not checks_source and p.unit.is_doubtful(sums)):
                        p.keep_exact(at, batch)
                        checks_source = True
                        continue
                    p.keep(at, batch, sums, 0)
                    if row == 0:
                        may_skip = p.allows_skipping(sums)

                if is_last:
                    p.store.finish(batch, square)
