"""Takes a CPU job's sums through the epilogue, in vectors that run the way the destination does."""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import NamedTuple

from gpudnn.kernels.convolution.cpu_tuning import Tile
from gpudnn.kernels.convolution.problem import COLUMN, POSITION, Gemm
from gpudnn.kernels.elementwise.transpose import transposed
from gpudnn.kernels.epilogue import Epilogue
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Span,
    Value,
    argument,
    maximum,
    minimum,
    prefetch,
    private_memory,
    when,
)
from gpudnn.kernels.view import Place, Vectors, View

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType


class Job(NamedTuple):
    group: Index
    row: Index
    rows: Index
    column: Index
    column_stop: Index


class Lines(NamedTuple):
    """`count` vectors of sums. The first goes to `place`, and each next one a column further."""

    sums: Pointer
    place: Place
    count: Index  # type: ignore[assignment]


class Buffer(NamedTuple):
    """How a job's sums lie: `pitch` to a row. With `has_offset`, the row after the last is to be taken off the others."""

    dtype: DataType
    pitch: int
    width: int
    has_offset: bool
    tile_rows: int

    def load(self, sums: Pointer, job: Job, row: Index, strip: Index) -> Value:
        value = sums.load(row * self.pitch + strip, self.width)
        return value - sums.load(job.rows * self.pitch + strip, self.width) if self.has_offset else value


class AlongColumns(NamedTuple):
    """Channels-last and blocked destinations take the sums as they lie."""

    epilogue: Epilogue
    buffer: Buffer
    column_step: Index
    has_whole_vectors: bool

    def new_square(self) -> Pointer:
        return private_memory(self.buffer.dtype, self.buffer.width)

    def prefetch(self, job: Job, row: Index, column: Index) -> None:
        """Ask for the lines that a tile will write, and for a residual's, so that they arrive while it multiplies."""
        for view in (self.epilogue.dst, *self.epilogue.inputs):
            if view.access == "vector" and len(view.axes[POSITION]) == 1 and isinstance(view.along(POSITION, 1), Value):
                for i, strip in product(
                    range(self.buffer.tile_rows), range(0, self.buffer.pitch, 512 // view.dtype.bits)
                ):
                    prefetch(view.data + view.offset(self._at(job, row + i, column + strip)))

    def _at(self, job: Job, row: Index, column: Index) -> tuple[Index, ...]:
        return job.group, 0, job.row + row, job.group * self.column_step + column

    def images(self, job: Job) -> Span:
        return Span(0, 1)

    def rows(self, job: Job, image: Index) -> Span:
        return Span(0, job.rows)

    def strips(self, job: Job, column: Index) -> Span:
        return Span(0, minimum(self.buffer.pitch, job.column_stop - column), self.buffer.width)

    def fetch(
        self, sums: Pointer, square: Pointer, job: Job, image: Index, row: Index, column: Index, strip: Index
    ) -> Lines:
        square.store(0, self.buffer.load(sums, job, row, strip))
        lanes = Lanes(self.buffer.width, None if self.has_whole_vectors else job.column_stop - column - strip)
        return Lines(
            square,
            Place(
                self._at(job, row, column + strip), COLUMN, Lanes(self.buffer.width, job.column_stop - column - strip)
            ),
            1,
        )

    def store(self, lines: Lines, line: Index) -> None:
        self.epilogue.store(
            lines.place.moved(COLUMN, line), lines.sums.load(line * self.buffer.width, self.buffer.width)
        )


class AlongRows(NamedTuple):
    """Channels-first destinations take them transposed, a square at a time, so no reorder has to follow."""

    epilogue: Epilogue
    buffer: Buffer
    column_step: Index
    plane: Index

    def new_square(self) -> Pointer:
        return private_memory(self.buffer.dtype, self.buffer.width**2)

    def prefetch(self, job: Job, row: Index, column: Index) -> None:
        """Ask for one line of each column whenever the tiles have moved on by that much."""
        image, position = divmod(job.row + row, self.plane)

        def ask(view: View) -> None:
            first = job.group, image, position, job.group * self.column_step + column
            for line in range(self.buffer.pitch):
                prefetch(view.data + view.offset(Place(first).moved(COLUMN, line).at))

        for view in (self.epilogue.dst, *self.epilogue.inputs):
            if view.access == "vector":
                when(row % (512 // view.dtype.bits) < self.buffer.tile_rows, partial(ask, view))

    def images(self, job: Job) -> Span:
        return Span(job.row // self.plane, (job.row + job.rows - 1) // self.plane + 1)

    def rows(self, job: Job, image: Index) -> Span:
        first = image * self.plane - job.row
        return Span(maximum(first, 0), minimum(first + self.plane, job.rows), self.buffer.width)

    def fetch(
        self, sums: Pointer, square: Pointer, job: Job, image: Index, row: Index, column: Index, strip: Index
    ) -> Lines:
        width = self.buffer.width
        for line, value in enumerate(transposed([self.buffer.load(sums, job, row + i, strip) for i in range(width)])):
            square.store(line * width, value)
        at = job.group, image, job.row + row - image * self.plane, job.group * self.column_step + column + strip
        place = Place(at, POSITION, Lanes(width, self.rows(job, image).stop - row))
        return Lines(square, place, minimum(width, job.column_stop - column - strip))

    strips, store = AlongColumns.strips, AlongColumns.store


def choose_drain(gemm: Gemm, tile: Tile, device: Device, has_offset: bool) -> AlongColumns | AlongRows:
    step = argument(gemm.column_step) if gemm.column_step else 0
    block = gemm.output.dst.block(COLUMN)
    buffer = Buffer(
        gemm.dtype, tile.columns, min(tile.width, block) if block in (4, 8) else tile.width, has_offset, tile.rows
    )
    if gemm.stores_along_rows:
        epilogue = gemm.output.epilogue(Vectors(device, POSITION, buffer.width, multiple=1))
        return AlongRows(epilogue, buffer, step, argument(gemm.output.dst.shape[POSITION]))
    return AlongColumns(gemm.by_rows().epilogue(gemm.vectors(device, COLUMN, buffer.width)), buffer, step, gemm.has_fixed_channels and gemm.columns % buffer.width == 0)
