"""Takes a batch of a CPU job's accumulators through the epilogue, in vectors that run the way the destination does."""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import NamedTuple

from gpudnn.kernels.elementwise.transpose import transposed
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.cpu.tuning import Tile
from gpudnn.kernels.gemm.problem import COLUMN, POSITION, Gemm
from gpudnn.kernels.gemm.transposed.recheck import Recheck, rechecked
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Span,
    Value,
    argument,
    each,
    maximum,
    minimum,
    private_memory,
    when,
)
from gpudnn.kernels.layout.view import Place, Vectors, View

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

_MOST_UNROLLED_STEPS = 4  # of an epilogue that is unrolled across a row
_MOST_STORE_BOUND_STEPS = 48  # a reduction this short costs less than a cache miss on its output


class Batch(NamedTuple):
    """Finished sums: the problem's rows from `first` up to `stop`, and its columns from `column` on."""

    sums: Pointer  # where row 0 would be
    offsets: Pointer | None  # what the unit's offset has added to each column
    group: Index
    first: Index
    stop: Index
    column: Index
    columns: Index  # that the problem has left


class Lines(NamedTuple):
    """`count` vectors of sums. The first goes to `place`, and each next one a column further."""

    sums: Pointer
    place: Place
    count: Index  # type: ignore[assignment]


class AlongColumns(NamedTuple):
    """Channels-last and blocked destinations take the sums as they lie, a tile at a time, while they are in L1."""

    epilogue: Epilogue
    dtype: DataType
    pitch: int  # of a row of sums
    width: int
    batch_rows: int
    column_step: Index
    strip: int  # columns that one call of `fetch` covers
    has_whole_strips: bool
    recheck: Recheck | None
    plane: Index = 0

    def _load(self, batch: Batch, row: Index, column: Index) -> Value:
        value = batch.sums.load(row * self.pitch + column, self.width)
        return value - batch.offsets.load(column, self.width) if batch.offsets else value

    def _at(self, batch: Batch, image: Index, position: Index, column: Index) -> tuple[Index, ...]:
        return batch.group, image, position, batch.group * self.column_step + batch.column + column

    def prefetch(self, batch: Batch, row: Index, tile_rows: int) -> None:
        """Prefetch the cache lines that a tile will write, and a residual's, to arrive while it multiplies."""
        for view in (self.epilogue.dst, *self.epilogue.inputs):
            if len(view.axes[POSITION]) == 1 and isinstance(view.along(POSITION, 1), Value):
                # Counted from the end: where rows start in the middle of a line, the last block has brought the first.
                for i, column in product(range(tile_rows), range(self.pitch - 1, -1, -512 // view.dtype.bits)):
                    view.prefetch(Place(self._at(batch, 0, row + i, column)))

    def new_square(self) -> Pointer:
        return private_memory(self.dtype, self.width**2)

    def finish(self, batch: Batch, square: Pointer) -> None:
        def strip(image: Index, row: Index, first: Index) -> None:
            lines = self.fetch(batch, square, image, row, first)
            each(Span(0, lines.count), lambda line: self.store(lines, line))

        def strips(image: Index, row: Index) -> None:
            each(self.strips(batch), lambda first: strip(image, row, first))

        def rows(image: Index) -> None:
            each(self.rows(batch, image), lambda row: strips(image, row))

        each(self.images(batch), rows)

    def images(self, batch: Batch) -> Span:
        return Span(0, 1)

    def rows(self, batch: Batch, image: Index) -> Span:
        return Span(batch.first, batch.stop)

    def strips(self, batch: Batch) -> Span:
        is_all = self.has_whole_strips and self.strip == self.pitch
        return Span(0, self.pitch if is_all else minimum(self.pitch, batch.columns), self.strip)

    def fetch(self, batch: Batch, square: Pointer, image: Index, row: Index, strip: Index) -> Lines:
        """These sums need no rearranging, so they are stored at once, and no lines are left."""
        columns = [strip + i for i in range(0, self.strip, self.width)]
        lanes = [Lanes(self.width, None if self.has_whole_strips else batch.columns - column) for column in columns]
        places = [Place(self._at(batch, 0, row, x), COLUMN, own) for x, own in zip(columns, lanes, strict=True)]
        sums = rechecked(self.recheck, places, [self._load(batch, row, column) for column in columns])
        for place, value in zip(places, sums, strict=True):
            self.epilogue.store(place, value)
        return Lines(square, places[-1], 0)

    def store(self, lines: Lines, line: Index) -> None:
        pass


class AlongRows(AlongColumns):
    """Channels-first destinations take them transposed, a square at a time, so no reorder has to follow."""

    def prefetch(self, batch: Batch, row: Index, tile_rows: int) -> None:
        """Prefetch a cache line of each column, once for each line's worth of rows."""
        image, position = divmod(row, self.plane)
        first = Place(self._at(batch, image, position, 0))

        def ask(view: View) -> None:
            for column in range(self.pitch):
                view.prefetch(first.moved(COLUMN, column))

        for view in (self.epilogue.dst, *self.epilogue.inputs):
            when(view.access == "vector" and row % (512 // view.dtype.bits) < tile_rows, partial(ask, view))

    def images(self, batch: Batch) -> Span:
        return Span(batch.first // self.plane, (batch.stop - 1) // self.plane + 1)

    def rows(self, batch: Batch, image: Index) -> Span:
        return Span(maximum(image * self.plane, batch.first), minimum((image + 1) * self.plane, batch.stop), self.width)

    def fetch(self, batch: Batch, square: Pointer, image: Index, row: Index, strip: Index) -> Lines:
        for line, value in enumerate(transposed([self._load(batch, row + i, strip) for i in range(self.width)])):
            square.store(line * self.width, value)
        lanes = Lanes(self.width, self.rows(batch, image).stop - row)
        place = Place(self._at(batch, image, row - image * self.plane, strip), POSITION, lanes)
        return Lines(square, place, minimum(self.width, batch.columns - strip))

    def store(self, lines: Lines, line: Index) -> None:
        place, sums = lines.place.moved(COLUMN, line), lines.sums.load(line * self.width, self.width)
        self.epilogue.store(place, *rechecked(self.recheck, [place], [sums]))


def choose_store(gemm: Gemm, tile: Tile, device: Device) -> AlongColumns:
    step, block = argument(gemm.column_step) if gemm.column_step else 0, gemm.output.dst.block(COLUMN)
    width = min(device.lanes(gemm.dtype), block if block in (4, 8) else tile.width)
    recheck = Recheck.of(gemm, device)
    if gemm.stores_along_rows:
        epilogue = gemm.output.epilogue(Vectors(device, POSITION, width, multiple=1))
        plane = argument(gemm.output.dst.shape[POSITION])
        return AlongRows(
            epilogue, gemm.dtype, tile.columns, width, width * tile.rows, step, width, False, recheck, plane
        )
    if block not in (4, 8) and tile.columns == 2 * width <= 16:  # two registers hide a long epilogue's latency
        width = tile.columns
    is_store_bound = gemm.has_fixed_channels and gemm.depth // tile.pack <= _MOST_STORE_BOUND_STEPS
    epilogue = gemm.epilogue(gemm.vectors(device, COLUMN, width)._replace(may_bypass_cache=is_store_bound))
    is_small = len(epilogue.steps) <= _MOST_UNROLLED_STEPS and epilogue.dst.access == "vector"
    strip = tile.columns if is_small and gemm.has_fixed_channels and gemm.columns % tile.columns == 0 else width
    is_whole = gemm.has_fixed_channels and gemm.columns % strip == 0
    return AlongColumns(epilogue, gemm.dtype, tile.columns, width, tile.rows, step, strip, is_whole, recheck)
