"""The CPU's convolution: a tile of sums stays in vector registers while pointers walk the source in place.

A job is a run of rows and a range of column blocks. Its sums gather in a buffer, one part of the reduction at a time,
so that a part's weights serve all of the job's rows before the next are fetched. A part consists of segments: runs of
channels at one tap. A tap that falls in the padding points at a row of zeros, so there is no padded copy of the source.
"""

from __future__ import annotations

from functools import reduce
from operator import or_
from typing import NamedTuple

from gpudnn.kernels.convolution.cpu_tuning import Grid, Tile, choose_grid, choose_prefetches, part_segments
from gpudnn.kernels.convolution.drain import AlongColumns, Batch, choose_drain
from gpudnn.kernels.convolution.panel import Copied, Interleaved, Packed, Slice, Transposed
from gpudnn.kernels.convolution.patches import Patches, Spot, ZeroPoint
from gpudnn.kernels.convolution.problem import CHANNEL, IC, OC, TAP, Gemm
from gpudnn.kernels.convolution.product import Product
from gpudnn.kernels.language import (
    Index,
    Launch,
    Pointer,
    Span,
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
from gpudnn.kernels.sweep import ceil_div
from gpudnn.kernels.view import Vectors

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import INDEX, s32

Sums = list[list[Value]]


class Job(NamedTuple):
    """If the product has an offset, the job's first row is not the problem's, but the one that measures it."""

    group: Index
    row: Index
    rows: Index
    column: Index
    column_stop: Index


class Workspace(NamedTuple):
    sums: Pointer
    origins: Pointer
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
    stretches: int  # of the inner loop, each after a share of the prefetches. A burst of them would stall it
    prefetches_source: Index

    def job(self) -> Job:
        rest, row_job = divmod(group_id(), self.grid.row_jobs)
        group, column_job = divmod(rest, self.grid.column_jobs)
        row, column = row_job * self.grid.rows, column_job * self.grid.columns
        stop = minimum(column + self.grid.columns, self.panel.columns)
        spare = int(self.product.has_offset)
        return Job(group, row - spare, minimum(self.grid.rows, self.patches.rows - row) + spare, column, stop)

    def workspace(self) -> Workspace:
        tile, words = self.tile, ceil_div(self.tile.run * self.tile.joined * self.product.src_type.bits, 512) * 16
        padding = private_memory(s32, words)
        for word in range(0, words if self.patches.is_padded or self.product.has_offset else 0, 16):
            padding.store(word, self.product.padding().spread(16))
        sums = private_memory(self.product.dtype, (tile.job_rows + tile.width) * tile.columns)
        origins = private_memory(INDEX, tile.job_rows * (2 + len(self.patches.slides)))
        return Workspace(sums, origins, padding.view(self.product.src_type), self.panel.new_memory())

    def tiled_rows(self, job: Job) -> Span:
        return Span(0, ceil_div(job.rows, self.tile.rows) * self.tile.rows)

    def batch_starts(self, job: Job) -> Span:
        return Span(0, job.rows, self.drain.batch_rows)

    def tile_starts(self, job: Job, start: Index) -> Span:
        return Span(start, minimum(start + self.drain.batch_rows, job.rows), self.tile.rows)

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
            for row in range(self.tile.rows, self.tile.rows + count):
                ahead = minimum(first_row + row + stretch * count, job.rows - 1)
                first = self.patches.src.data + shift.offset + space.origins.load(self.tile.job_rows + ahead)
                for channel in range(0, self.tile.run, 512 // first.dtype.bits):
                    prefetch(first + channel)

        when(self.prefetches_source != 0, ask)

    def note_origin(self, space: Workspace, job: Job, row: Index) -> None:
        """Rows past the job's end repeat its last."""
        origin = self.patches.origin(job.group, maximum(job.row + minimum(row, job.rows - 1), 0))
        cuts = sum(
            select(all_of([first >= 0, first + (slide.kernel - 1) * slide.dilation < slide.size]), 0, 1 << axis)
            for axis, (first, slide) in enumerate(zip(origin.positions[::-1], self.patches.slides[::-1], strict=True))
        )
        if self.product.has_offset:
            cuts = cuts | select(row == 0, 2, 0)
        for field, value in enumerate([cuts, origin.offset, *origin.positions]):
            space.origins.store(field * self.tile.job_rows + row, index(value))

    def _origins(self, space: Workspace, first_row: Index) -> list[Spot]:
        fields = [field * self.tile.job_rows for field in range(1, 2 + len(self.patches.slides))]
        rows = ([space.origins.load(first_row + (field + i)) for field in fields] for i in range(self.tile.rows))
        return [Spot(offset, tuple(positions)) for offset, *positions in rows]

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

    def cuts(self, space: Workspace, first_row: Index) -> Index:
        """A bit for each spatial axis, from the last on, whose border cuts one of this tile's windows."""
        if not (self.patches.is_padded or self.product.has_offset):
            return 0
        return reduce(or_, (space.origins.load(first_row + i) for i in range(self.tile.rows)))

    def joined(self, cuts: Index) -> Index:
        """Few channels make short segments. Away from the left and right borders, a row of taps can be one."""
        return select(self.tile.joined == 1 or cuts & 1 == 0, self.tile.joined, 1)

    def locate(self, space: Workspace, job: Job, first_row: Index, piece: Slice, cuts: Index) -> Segment:
        (_, _, channel, tap), tile, joined = piece.at, self.tile, self.joined(cuts)
        shift = self.patches.shift(tap, channel)

        def pointers(is_whole: bool) -> list[Pointer]:
            rows = []
            for i, origin in enumerate(self._origins(space, first_row)):
                is_real = not self.product.has_offset or i > 0 or first_row > 0
                row = self.patches.src.data + shift.offset + origin.offset
                rows.append(
                    select(is_whole or all_of([self.patches.is_inside(origin, shift), is_real]), row, space.padding)
                )
            return rows

        rows = either(cuts == 0, lambda: pointers(True), lambda: pointers(False))
        weights, ahead = self.panel.words(piece), None
        if type(self.panel) is Packed:  # each of the first few tiles fetches a share of the next part, a vector a step
            part_words = self.part_segments * piece.steps * tile.columns
            ahead = weights + (part_words + first_row // tile.rows % tile.vectors * tile.width)
        return Segment(rows, weights, piece.steps * (joined if tile.joined > 1 else 1) // tile.unroll, ahead)

    def zeros(self) -> Sums:
        return [[constant(0, self.product.dtype, self.tile.width)] * self.tile.vectors] * self.tile.rows

    def multiply(self, sums: Sums, segment: Segment, trip: Index) -> Sums:
        tile, product = self.tile, self.product
        apart = 1 if tile.joined > 1 else self.patches.src.along(CHANNEL, 1)  # a lone channel's stride means nothing
        for step in (trip * tile.unroll + i for i in range(tile.unroll)):
            line = segment.weights + step * tile.columns
            weights = [line.load(column, tile.width) for column in range(0, tile.columns, tile.width)]
            sources = (product.source(row, step * apart) for row in segment.rows)
            sums = [  # were all sources loaded first, as LLVM sometimes would, some sums would have to leave registers
                list(map(settled, [product.add(s, x, w) for s, w in zip(row, weights, strict=True)]))
                for row, x in zip(sums, sources, strict=True)
            ]
            if segment.ahead:
                prefetch(segment.ahead + step * tile.columns, 2)
        return sums

    def keep(self, batch: Batch, job: Job, sums: Sums, first_row: Index, part: Index) -> None:
        """Adding part to part, and not term to term, also keeps very long sums accurate."""
        first, values = batch.sums + (job.row + first_row) * self.tile.columns, [value for row in sums for value in row]

        def store(adds: bool) -> None:
            for position, value in enumerate(values):
                offset = position * self.tile.width
                first.store(offset, value + first.load(offset, value.width) if adds else value)

        either(self._has_one_part or part == 0, lambda: store(False), lambda: store(True))


def register_tile(p: RegisterTile) -> None:
    job, space, square = p.job(), p.workspace(), p.drain.new_square()
    for row in p.tiled_rows(job):
        p.note_origin(space, job, row)
    for column in p.blocks(job):
        for part in range(p.parts):
            (first, stop), is_last = p.segment_range(part), part == p.parts - 1
            for copied in range(first, stop):
                piece = p.slice(space, job, column, part, copied)
                for strip in p.panel.strips():
                    for step in p.panel.chunks(piece):
                        p.panel.fill(piece, strip, step)

            for start in p.batch_starts(job):
                batch = p.batch(space, job, column, start)
                for row in p.tile_starts(job, start):
                    sums, number, cuts = p.zeros(), first, p.cuts(space, row)
                    while number < stop:
                        piece = p.slice(space, job, column, part, number)
                        segment = p.locate(space, job, row, piece, cuts)
                        for stretch in range(p.stretches):
                            if is_last and number == first:
                                p.prefetch_output(batch, job, row, stretch)
                            if column == job.column:
                                p.prefetch_source(space, job, row, piece, stretch)
                            for trip in p.trips(segment, stretch):
                                sums = p.multiply(sums, segment, trip)
                        number += p.joined(cuts)
                    p.keep(batch, job, sums, row, part)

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
    grid, jobs = choose_grid(gemm, tile, device, product.has_offset, kind is Packed)
    panel = kind(scalars.view(weights), product, argument(gemm.columns), tile)
    taps, segments = (
        size if gemm.has_fixed_channels else argument(size) for size in (gemm.taps, part_segments(gemm, tile))
    )
    patches, drain = Patches.of(gemm, scalars), choose_drain(gemm, tile, device)
    record = RegisterTile(patches, panel, taps, segments, product, tile, grid, drain, *choose_prefetches(gemm, tile))
    return Launch.of(register_tile, record, jobs)
