"""The CPU's convolution: a tile of sums stays in vector registers while pointers walk the source in place.

A job is a run of rows and a range of column blocks. Its sums gather in a buffer that fits the L1 cache, one part of
the reduction at a time, so that a part's weights serve all of the job's rows before the next are fetched.
A tap that falls in the padding points at a row of zeros, so there is no padded copy of the source.
"""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import INDEX, DataType, s8, s32, u8
from gpudnn.kernels.convolution.cpu_tuning import Grid, Tile, choose_grid, part_segments
from gpudnn.kernels.convolution.drain import AlongColumns, AlongRows, Job, choose_drain
from gpudnn.kernels.convolution.patches import Patches, Spot, ZeroPoint
from gpudnn.kernels.convolution.problem import CHANNEL, IC, OC, TAP, Gemm
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Pointer,
    Span,
    Value,
    all_of,
    argument,
    constant,
    either,
    fma,
    group_id,
    index,
    minimum,
    private_memory,
    select,
)
from gpudnn.kernels.scalar.convert import convert
from gpudnn.kernels.scalar.dot import dot_bytes
from gpudnn.kernels.sweep import ceil_div
from gpudnn.kernels.view import Place, Vectors, View

Sums = list[list[Value]]


class Product(NamedTuple):
    """How source and weights multiply. With `pack` above 1, that many channels travel together in a 32-bit word."""

    dtype: DataType
    pack: int
    src_type: DataType
    weights_type: DataType
    zero_point: ZeroPoint

    @property
    def flips_source(self) -> bool:
        """x86 multiplies unsigned by signed bytes, so a signed source moves up by 128, and its zero point too."""
        return self.pack == 4 and self.src_type is self.weights_type is s8

    @property
    def has_offset(self) -> bool:
        """Whether padding adds to the sums. One row of nothing but padding then measures what to take off."""
        return self.flips_source or self.zero_point.stored is not None

    def padding(self) -> Value:
        """What a word of source holds in the padding."""
        zero_point = self.zero_point.load(Place((0, 0))) if self.zero_point.stored is not None else constant(0, s32)
        return (zero_point & 0xFF) * 0x01010101  # type: ignore[no-any-return]

    def source(self, row: Pointer, k: Index) -> Value:
        if self.pack == 1:
            return convert(row.load(k), self.dtype)
        return row.view(s32).load(k) ^ (-0x7F7F7F80 if self.flips_source else 0)

    def weights(self, first: Pointer, lanes: Lanes) -> Value:
        return convert(first.load(0, lanes), self.dtype) if self.pack == 1 else first.view(s32).load(0, lanes)

    def add(self, total: Value, x: Value, w: Value) -> Value:
        if self.pack == 1:
            return fma(x, w, total)  # type: ignore[no-any-return]
        return dot_bytes(total, x, w, (self.src_type is s8 and not self.flips_source, self.weights_type is s8))


class Workspace(NamedTuple):
    sums: Pointer
    origins: Pointer
    padding: Pointer


class Segment(NamedTuple):
    """A run of channels at one tap: where each row's values and the weights start, and how many steps they take."""

    rows: list[Pointer]
    weights: Pointer
    columns: Index
    steps: Index


class RegisterTile(NamedTuple):
    patches: Patches
    weights: View
    is_padded: bool  # whether the weights have whole blocks of columns
    columns: Index
    taps: Index
    part_segments: Index
    product: Product
    tile: Tile
    grid: Grid
    drain: AlongColumns | AlongRows

    def job(self) -> Job:
        rest, row_job = divmod(group_id(), self.grid.row_jobs)
        group, column_job = divmod(rest, self.grid.column_jobs)
        row, column = row_job * self.grid.rows, column_job * self.grid.columns
        rows, stop = minimum(self.grid.rows, self.patches.rows - row), minimum(column + self.grid.columns, self.columns)
        return Job(group, row, rows, column, stop)

    def workspace(self) -> Workspace:
        tile, words = self.tile, ceil_div(self.tile.run * self.product.src_type.bits, 512) * 16
        padding = private_memory(s32, words)
        for word in range(0, words if self.patches.is_padded or self.product.has_offset else 0, 16):
            padding.store(word, self.product.padding().spread(16))
        sums = private_memory(self.product.dtype, (tile.job_rows + tile.width) * tile.columns)
        origins = private_memory(INDEX, tile.job_rows * (1 + len(self.patches.slides)))
        return Workspace(sums, origins, padding.view(self.product.src_type))

    def tile_starts(self, job: Job) -> Span:
        return Span(0, job.rows + self.product.has_offset, self.tile.rows)

    def tiled_rows(self, job: Job) -> Span:
        return Span(0, ceil_div(self.tile_starts(job).stop, self.tile.rows) * self.tile.rows)

    def note_origin(self, space: Workspace, job: Job, row: Index) -> None:
        """Rows past the job's end repeat its last."""
        origin = self.patches.origin(job.group, job.row + minimum(row, job.rows - 1))
        for field, value in enumerate([origin.offset, *origin.positions]):
            space.origins.store(field * self.tile.job_rows + row, index(value))

    def _origin(self, space: Workspace, row: Index) -> Spot:
        fields = [space.origins.load(field * self.tile.job_rows + row) for field in range(1 + len(self.patches.slides))]
        return Spot(fields[0], tuple(fields[1:]))

    def blocks(self, job: Job) -> Span:
        return Span(job.column, job.column_stop, self.tile.columns)

    def _runs(self) -> Index:
        return ceil_div(self.patches.channels, self.tile.run)  # type: ignore[no-any-return]

    def parts(self) -> Span:
        return Span(0, ceil_div(self.taps * self._runs(), self.part_segments))

    def segments(self, part: Index) -> Span:
        return Span(part * self.part_segments, minimum((part + 1) * self.part_segments, self.taps * self._runs()))

    def locate(self, space: Workspace, job: Job, column: Index, first_row: Index, segment: Index) -> Segment:
        tap, run = divmod(segment, self._runs()) if self.patches.slides else (0, segment)
        channel, channels = run * self.tile.run, self.patches.channels
        shift, rows = self.patches.shift(tap, channel), []
        for row in (first_row + i for i in range(self.tile.rows)):
            origin = self._origin(space, row)
            is_inside = all_of([self.patches.is_inside(origin, shift), not self.product.has_offset or row < job.rows])
            rows.append(select(is_inside, self.patches.src.data + (origin.offset + shift.offset), space.padding))
        is_even = isinstance(channels, int) and channels % self.tile.run == 0
        length = self.tile.run if is_even else minimum(self.tile.run, channels - channel)
        weights = self.weights.data + self.weights.offset((job.group, column, channel, tap))
        return Segment(rows, weights, self.columns - column, ceil_div(length, self.product.pack * self.tile.unroll))

    def zeros(self) -> Sums:
        return [[constant(0, self.product.dtype, self.tile.width)] * self.tile.vectors] * self.tile.rows

    def multiply(self, sums: Sums, segment: Segment, step: Index) -> Sums:
        tile, product = self.tile, self.product
        for k in (step * tile.unroll + i for i in range(tile.unroll)):
            line, weights = segment.weights + k * self.weights.along(IC, product.pack), []
            for column in range(0, tile.columns, tile.width):
                lanes = Lanes(tile.width, None if self.is_padded else segment.columns - column)
                weights.append(product.weights(line + column * product.pack, lanes))
            sources = (product.source(row, k * self.patches.src.along(CHANNEL, 1)) for row in segment.rows)
            sums = [[product.add(s, x, w) for s, w in zip(row, weights, strict=True)] for row, x in zip(sums, sources, strict=True)]
        return sums

    def keep(self, space: Workspace, sums: Sums, first_row: Index, part: Index) -> None:
        """Adding part to part, and not term to term, also keeps very long sums accurate."""
        first, values = space.sums + first_row * self.tile.columns, [value for row in sums for value in row]

        def store(adds: bool) -> None:
            for position, value in enumerate(values):
                offset = position * self.tile.width
                first.store(offset, value + first.load(offset, value.width) if adds else value)

        stop = self.parts().stop
        either((isinstance(stop, int) and stop == 1) or part == 0, lambda: store(False), lambda: store(True))


def register_tile(p: RegisterTile) -> None:
    job, space = p.job(), p.workspace()
    square = p.drain.new_square()
    for row in p.tiled_rows(job):
        p.note_origin(space, job, row)
    for column in p.blocks(job):
        for part in p.parts():
            for row in p.tile_starts(job):
                sums = p.zeros()
                for number in p.segments(part):
                    segment = p.locate(space, job, column, row, number)
                    for step in range(segment.steps):
                        sums = p.multiply(sums, segment, step)
                p.keep(space, sums, row, part)
        for image in p.drain.images(job):
            for row in p.drain.rows(job, image):
                for strip in p.drain.strips(job, column):
                    piece = p.drain.fetch(space.sums, square, job, image, row, column, strip)
                    for line in range(piece.lines):
                        p.drain.store(piece, line)


def launch(gemm: Gemm, tile: Tile, device: Device) -> Launch:
    """The source's channels must be neighbours in runs of `tile.run`, and the weights' columns in blocks of the tile's."""
    scalars, weights = Vectors(device), gemm.flat_weights()
    is_packed = weights.block(OC) == tile.columns
    zero_point = ZeroPoint.of(gemm.zero_point, scalars, gemm.dtype)
    product = Product(gemm.dtype, tile.pack, gemm.src.dtype, weights.dtype, zero_point)
    grid, jobs = choose_grid(gemm, tile, device, product.has_offset)
    record = RegisterTile(
        Patches.of(gemm, scalars),
        scalars.view(weights, (IC,) if is_packed else ()),
        is_packed,
        argument(gemm.columns),
        *(x if gemm.has_fixed_channels else argument(x) for x in (gemm.taps, part_segments(gemm, tile))),
        product,
        tile,
        grid,
        choose_drain(gemm, tile, device, product.has_offset),
    )
    return Launch.of(register_tile, record, jobs)
