"""The CPU's convolution: a tile of sums stays in vector registers while pointers walk the source in place.

A job is a run of rows and a range of column blocks. Its sums gather in a buffer, one part of the reduction at a time,
so that a part's weights serve all of the job's rows before the next are fetched. A part consists of segments: runs of
channels at one tap. A tap that falls in the padding points at a row of zeros, so there is no padded copy of the source.
If it does so for all of a tile's rows, the tile may skip it.
"""

from __future__ import annotations

from functools import reduce
from operator import add, or_
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.cpu.drain import AlongColumns, Batch, choose_drain
from gpudnn.kernels.gemm.cpu.origins import Job, Origins
from gpudnn.kernels.gemm.cpu.panel import Copied, Interleaved, Packed, Slice, Transposed
from gpudnn.kernels.gemm.cpu.product import Product
from gpudnn.kernels.gemm.cpu.tuning import (
    Grid,
    Tile,
    choose_grid,
    choose_prefetches,
    gains_by_skipping,
    gains_by_sorting,
    part_segments,
)
from gpudnn.kernels.gemm.patches import Patches, ZeroPoint
from gpudnn.kernels.gemm.problem import CHANNEL, IC, OC, TAP, Gemm
from gpudnn.kernels.language import (
    Index,
    Launch,
    Pointer,
    Span,
    Truth,
    Value,
    all_of,
    argument,
    constant,
    either,
    group_id,
    index,
    maximum,
    minimum,
    prefetch,
    private_memory,
    select,
    settled,
    when,
)
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import s32

Sums = list[list[Value]]


class Workspace(NamedTuple):
    sums: Pointer
    origins: Origins
    padding: Pointer
    panel: Pointer


class Segment(NamedTuple):
    """Where each row's values and the weights start, how many trips they take, and which weights to prefetch."""

    rows: list[Pointer]
    weights: Pointer
    trips: Index
    ahead: Pointer | None


class RegisterTile(NamedTuple):
    patches: Patches
    panel: Packed
    taps: Index
    part_segments: Index
    product: Product
    tile: Tile
    grid: Grid
    drain: AlongColumns
    sorts: Index
    stretches: int  # of the inner loop, each after a share of the prefetches. A burst of them would stall it
    prefetches_source: Index

    def job(self) -> Job:
        rest, row_job = divmod(group_id(), self.grid.row_jobs)
        group, column_job = divmod(rest, self.grid.column_jobs)
        row, column = row_job * self.grid.rows, column_job * self.grid.columns
        stop = minimum(column + self.grid.columns, self.panel.columns)
        spare = int(self.product.has_offset)
        return Job(group, row - spare, minimum(self.grid.rows, self.patches.rows - row) + spare, column, stop)

    def workspace(self, job: Job) -> Workspace:
        tile, words = self.tile, ceil_div(self.tile.run * self.tile.joined * self.product.src_type.bits, 512) * 16
        padding = private_memory(s32, words)
        for word in range(0, words if self.patches.is_padded or self.product.has_offset else 0, 16):
            padding.store(word, self.product.padding().spread(16))
        sums = private_memory(self.product.dtype, (tile.job_rows + tile.width) * tile.columns)
        origins = Origins.new(self.patches, tile, job, self.product.has_offset)
        return Workspace(sums, origins, padding.view(self.product.src_type), self.panel.new_memory())

    @property
    def _batch_rows(self) -> Index:
        """Of sorted rows, none is sure to be done before the last tile."""
        return select(self.sorts != 0, self.tile.job_rows, self.drain.batch_rows)

    def batch_starts(self, job: Job) -> Span:
        return Span(0, job.rows, self._batch_rows)

    def tile_starts(self, job: Job, start: Index) -> Span:
        return Span(start, minimum(start + self._batch_rows, job.rows), self.tile.rows)

    def batch(self, space: Workspace, job: Job, column: Index, start: Index) -> Batch:
        """Sums that are done after one part need not be kept, so every batch of them can use the same memory."""
        has_offset = self.product.has_offset
        origin = job.row + start if self._has_one_part and not has_offset else job.row
        first, stop = job.row + maximum(start, int(has_offset)), job.row + self.tile_starts(job, start).stop
        sums, offsets = space.sums + -origin * self.tile.columns, space.sums if has_offset else None
        return Batch(sums, offsets, job.group, first, stop, column, job.column_stop - column)

    def trips(self, segment: Segment, stretch: Index) -> Span:
        return Span(stretch * segment.trips // self.stretches, (stretch + 1) * segment.trips // self.stretches)

    def prefetch_output(self, batch: Batch, job: Job, first_row: Index, stretch: Index) -> None:
        count = self.tile.rows // self.stretches
        self.drain.prefetch(batch, maximum(job.row + first_row + stretch * count, 0), count)

    def prefetch_source(self, space: Workspace, job: Job, first_row: Index, piece: Slice, stretch: Index) -> None:
        """This segment of the next tile."""
        count, shift = self.tile.rows // self.stretches, self.patches.shift(piece.at[TAP], piece.at[IC])

        def ask() -> None:
            ahead = minimum(first_row + stretch * count + self.tile.rows, space.origins.rows - count)
            for origin in space.origins.spots(ahead)[:count]:
                first = self.patches.src.data + shift.offset + origin.offset
                for channel in range(0, self.tile.run * self.tile.joined, 512 // first.dtype.bits):
                    prefetch(first + channel)

        when(self.prefetches_source != 0, ask)

    def blocks(self, job: Job) -> Span:
        return Span(job.column, job.column_stop, self.tile.columns)

    def _runs(self) -> Index:
        return ceil_div(self.patches.channels, self.tile.run)

    @property
    def parts(self) -> Index:
        return ceil_div(self.taps * self._runs(), self.part_segments)

    @property
    def _has_one_part(self) -> bool:
        return isinstance(self.parts, int) and self.parts == 1

    def segment_range(self, part: Index) -> tuple[Index, Index]:
        return part * self.part_segments, minimum((part + 1) * self.part_segments, self.taps * self._runs())

    def slice(self, space: Workspace, job: Job, column: Index, part: Index, segment: Index) -> Slice:
        tile, channels = self.tile, self.patches.channels
        tap, run = divmod(segment, self._runs()) if self.patches.slides else (0, segment)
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
        shift = self.patches.shift(tap, channel)

        def pointers(is_whole: bool) -> list[Any]:
            rows, insides = [], []
            for i, origin in enumerate(space.origins.spots(first_row)):
                is_real = not self.product.has_offset or i > 0 or first_row > 0
                insides.append(is_whole or all_of([self.patches.is_inside(origin, shift), is_real]))
                rows.append(select(insides[-1], self.patches.src.data + shift.offset + origin.offset, space.padding))
            return [index(reduce(or_, insides)), *rows]

        reads_source, *rows = either(cuts == 0, lambda: pointers(True), lambda: pointers(False))
        weights, ahead = self.panel.words(piece), None
        if type(self.panel) is Packed and tile.prefetches_weights:
            # Each of the first few tiles fetches a share of the next part, a vector a step.
            part_words = self.part_segments * piece.steps * tile.columns
            ahead = weights + (part_words + first_row // tile.rows % tile.vectors * tile.width)
        trips = piece.steps * (joined if tile.joined > 1 else 1) // tile.unroll
        skips = all_of([tile.skips_padding, may_skip, reads_source == 0])
        return Segment(rows, weights, select(skips, 0, trips), ahead)

    def zeros(self) -> Sums:
        return [[constant(0, self.product.dtype, self.tile.width)] * self.tile.vectors] * self.tile.rows

    def is_short(self, job: Job, column: Index) -> Truth:
        return self.tile.tail > 0 and job.column_stop - column <= self.tile.tail * self.tile.width

    def multiply(self, sums: Sums, segment: Segment, trip: Index) -> Sums:
        return self._multiply(sums, segment, trip, self.tile.vectors)

    def multiply_tail(self, sums: Sums, segment: Segment, trip: Index) -> Sums:
        return self._multiply(sums, segment, trip, self.tile.tail) if self.tile.tail else sums

    def _multiply(self, sums: Sums, segment: Segment, trip: Index, vectors: int) -> Sums:
        tile, product = self.tile, self.product
        apart = 1 if tile.joined > 1 else self.patches.src.along(CHANNEL, 1)  # a lone channel's stride means nothing
        for i in range(tile.unroll):
            step = trip * tile.unroll + i
            line = segment.weights + step * tile.columns
            weights = [line.load(vector * tile.width, tile.width) for vector in range(vectors)]
            sources = (product.source(row, step * apart) for row in segment.rows)
            sums = [  # were all sources loaded first, as LLVM sometimes would, some sums would have to leave registers
                [*map(settled, [product.add(s, x, w) for s, w in zip(row, weights, strict=False)]), *row[vectors:]]
                for row, x in zip(sums, sources, strict=True)
            ]
            if segment.ahead:
                prefetch(segment.ahead + step * tile.columns, 2)
            if tile.lookahead and i * tile.lookahead % 16 == 0:
                prefetch(segment.rows[-1].view(product.word) + step * tile.lookahead)
        return sums

    def allows_skipping(self, sums: Sums) -> Truth:
        """Padding times an infinite or NaN weight is NaN. Any row that such a weight has met shows it."""
        if not (self.tile.skips_padding and self.product.dtype.is_float):
            return self.tile.skips_padding
        return sum(reduce(add, (value - value for value in sums[0])).lanes()) == 0

    def keep(self, space: Workspace, batch: Batch, job: Job, sums: Sums, first_row: Index, part: Index) -> None:
        """Adding part to part, and not term to term, also keeps very long sums accurate."""

        def store(adds: bool) -> None:
            lines = space.origins.lines(batch.sums + job.row * self.tile.columns, self.tile.columns, first_row)
            for line, values in zip(lines, sums, strict=True):
                for column, value in zip(range(0, self.tile.columns, self.tile.width), values, strict=True):
                    line.store(column, value + line.load(column, value.width) if adds else value)

        either(self._has_one_part or part == 0, lambda: store(False), lambda: store(True))


def register_tile(p: RegisterTile) -> None:
    job = p.job()
    space, square = p.workspace(job), p.drain.new_square()
    origins, noted = space.origins, index(0)
    while noted < origins.rows:
        noted += origins.note(noted)
    for row in origins.rows_to_sort(p.sorts != 0):
        origins.take_slot(row)
    origins.reserve_slots()
    for row in origins.rows_to_sort(p.sorts != 0):
        origins.seat(row)

    for column in p.blocks(job):
        for part in range(p.parts):
            (first, stop), is_last = p.segment_range(part), part == p.parts - 1
            for copied in range(first, stop):
                piece = p.slice(space, job, column, part, copied)
                for strip in p.panel.strips():
                    for step in p.panel.chunks(piece):
                        p.panel.fill(piece, strip, step)

            may_skip: Truth = False  # until the first tile has met all of this part's weights
            for start in p.batch_starts(job):
                batch = p.batch(space, job, column, start)
                for row in p.tile_starts(job, start):
                    sums, number, cuts = p.zeros(), first, origins.cuts(row)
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
                    p.keep(space, batch, job, sums, row, part)
                    if row == 0:
                        may_skip = p.allows_skipping(sums)

                if is_last:
                    for image in p.drain.images(batch):
                        for row in p.drain.rows(batch, image):
                            for strip in p.drain.strips(batch):
                                lines = p.drain.fetch(batch, square, image, row, strip)
                                for line in range(lines.count):
                                    p.drain.store(lines, line)


def panel_kind(gemm: Gemm, tile: Tile) -> type[Packed] | None:
    """How panels come from these weights. None if they must be packed first."""
    weights = gemm.flat_weights()
    if weights.dtype.bits == 4 or not (weights.is_plain(OC) and weights.is_plain(IC)):
        return None
    if weights.stride(OC) == 1 and tile.pack == 1:
        return Copied
    if tile.taps_together > 1:
        return Interleaved
    has_words = tile.pack == 1 or (gemm.channels % tile.pack == 0 and weights.dtype.bits * tile.pack == 32)
    return (
        Transposed if weights.stride(IC) == 1 and has_words and gemm.channels >= tile.width * tile.pack // 2 else None
    )


def launch(gemm: Gemm, tile: Tile, kind: type[Packed], device: Device) -> Launch:
    """The source's channels must lie evenly, in runs of `tile.run`."""
    scalars, weights = Vectors(device), gemm.flat_weights()
    zero_point = ZeroPoint.of(gemm.zero_point, scalars, gemm.dtype)
    product = Product(gemm.dtype, tile.pack, gemm.src.dtype, weights.dtype, zero_point)
    tile = tile._replace(skips_padding=gains_by_skipping(gemm, tile) and not product.has_offset)
    grid, jobs = choose_grid(gemm, tile, device, product.has_offset)
    panel = kind(scalars.view(weights), product, argument(gemm.columns), tile)
    taps, segments = (
        size if gemm.has_fixed_channels else argument(size) for size in (gemm.taps, part_segments(gemm, tile))
    )
    patches, drain = Patches.of(gemm, scalars), choose_drain(gemm, tile, device)
    sorts = argument(int(gains_by_sorting(gemm))) if tile.skips_padding else 0
    prefetches = choose_prefetches(gemm, tile)
    record = RegisterTile(patches, panel, taps, segments, product, tile, grid, drain, sorts, *prefetches)
    return Launch.of(register_tile, record, jobs)
