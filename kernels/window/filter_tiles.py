"""A filter on a CPU, a tile at a time: a pass down the columns into the cache, and a pass along the rows out of it.

A row holds its pixels' channels too, so vectors are full however few those are. Without weights, neither pass costs
the window's length, and neither subtracts, so a sum does not drift and a NaN ends with its window.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Span,
    Truth,
    Value,
    either,
    group_id,
    index,
    loop,
    maximum,
    minimum,
    select,
    when,
)
from gpudnn.kernels.layout.sweep import unravel
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.filters import Arithmetic, Edge, Taps, Vectors

LINE = 3  # tensors are (image, plane, row, line)
RADIX_BITS = 2  # each level of partial results covers four times as many taps as the one below
_BYTES_AHEAD = 512


class Tiling(NamedTuple):
    """Lengths count elements. The last strip of a row also takes what is left over."""

    total: Index  # of tiles
    each: Index  # for a work-group
    bands: Index  # of rows, in a plane
    strips: Index
    rows: Index  # of outputs, in a tile
    held_rows: Index  # in scratch memory, for each plane of the window
    strip: Index
    pixel: Index
    lead: Index  # the columns that are held before a strip's first
    pitch: Index  # between rows of scratch memory
    area: Index  # of a work-group's scratch memory
    levels: Index  # of partial results along a row. A constant 0 compiles them away
    wraps: Index  # 1 where a strip must read the other end of its row


class Tile(NamedTuple):
    image: Index
    plane: Index
    row: Index
    rows: Index
    start: Index
    stop: Index
    origin: Pointer  # where column 0 of the first row would be held


def each(span: Span, action: Callable[[Index], Any]) -> None:
    loop(span, (), lambda _, i: action(i) or ())


class Tiles(NamedTuple):
    src: View
    scratch: Pointer
    tiling: Tiling
    planes: Edge
    down: Edge
    along: Edge
    vertical: Arithmetic | None  # None copies the rows
    horizontal: Arithmetic | None
    taps: Taps | None
    width: int
    count: int  # type: ignore[assignment]  # of vectors that are computed together
    block: int  # the columns that the vertical pass takes together
    run: int  # the rows of a tile, if the vertical pass keeps them in registers; else 0
    fill: Any
    epilogue: Epilogue

    def tiles(self) -> Span:
        first = group_id() * self.tiling.each
        return Span(first, minimum(first + self.tiling.each, self.tiling.total))

    def locate(self, number: Index) -> Tile:
        t = self.tiling
        image, strip, plane, band = unravel(number, [0, t.strips, self.planes.outputs, t.bands])
        row, start = band * t.rows, strip * t.strip
        stop = select(strip == t.strips - 1, self.along.outputs * t.pixel, start + t.strip)
        origin = self.scratch + (group_id() * t.area + t.lead + self.block - start)
        return Tile(image, plane, row, minimum(t.rows, self.down.outputs - row), start, stop, origin)

    def _load(self, at: Pointer, count: int) -> Vectors:
        return [at.load(number * self.width, self.width) for number in range(count)]

    def _store(self, at: Pointer, values: Vectors) -> None:
        for number, value in enumerate(values):
            at.store(number * self.width, convert(value, at.dtype))

    # Down the columns.

    def copies(self) -> Span:
        """Of the row: itself, and under circular padding the one before it and the one after."""
        return Span(-self.tiling.wraps, self.tiling.wraps + 1)

    def columns(self, tile: Tile, copy: Index) -> Span:
        t, length = self.tiling, self.along.size * self.tiling.pixel
        reach = tile.stop + (self.along.kernel - 1 - self.along.before) * t.pixel
        return Span(maximum(tile.start - t.lead - copy * length, 0), minimum(reach - copy * length, length), self.block)

    def _read(self, tile: Tile, column: Index, plane_tap: Index | None, tap: Index) -> Vectors:
        row, plane, dtype = tile.row - self.down.before + tap, tile.plane, self.scratch.dtype
        is_shown: Truth = self.down.shows_source(row)
        if plane_tap is not None:
            plane = plane - self.planes.before + plane_tap
            is_shown, plane = is_shown & self.planes.shows_source(plane), self.planes.source(plane)
        first = Place((tile.image, plane, self.down.source(row), column), LINE, Lanes(self.width))
        places = [first.moved(LINE, offset) for offset in range(0, self.block, self.width)]

        def load() -> Vectors:
            for offset in range(0, self.block, 512 // self.src.dtype.bits):
                self.src.prefetch(first.moved(LINE, offset), _BYTES_AHEAD)
            return [convert(self.src.load(place), dtype) for place in places]

        values: Vectors = either(is_shown, load, lambda: [convert(self.fill, dtype).spread(self.width)] * len(places))
        return values

    def pass_down(self, tile: Tile, copy: Index, column: Index) -> None:
        """The last block of a row overlaps the one before it, so that no load needs a mask."""
        t, vertical, length = self.tiling, self.vertical, self.along.size * self.tiling.pixel
        column = minimum(column, length - self.block)
        top, read = tile.origin + (column + copy * length), partial(self._read, tile, column, None)
        if vertical is None:

            def copy_plane(plane: Index) -> None:
                first, rows = top + plane * t.held_rows * t.pitch, Span(0, tile.rows + self.down.kernel - 1)
                each(rows, lambda row: self._store(first + row * t.pitch, self._read(tile, column, plane, row)))

            return each(Span(0, self.planes.kernel), copy_plane)
        start = vertical.start(self.block // self.width, self.width)
        if self.run:
            for row, totals in enumerate(vertical.sliding(read, self.down.kernel, self.run, start)):
                self._store(top + row * t.pitch, list(map(vertical.finish, totals)))
            return None

        # As van Herk, Gil and Werman do: a window is a suffix of the first window, and a prefix of what follows.
        def suffix(totals: Vectors, done: Index) -> Vectors:
            row = tile.rows - 1 - done
            self._store(top + row * t.pitch, totals := vertical.add(totals, read(row)))
            return totals

        def prefix(totals: Vectors, row: Index) -> Vectors:
            window = vertical.add(self._load(top + row * t.pitch, len(start)), totals)
            self._store(top + row * t.pitch, list(map(vertical.finish, window)))
            following = partial(read, self.down.kernel + row)
            return either(row + 1 < tile.rows, lambda: vertical.add(totals, following()), lambda: totals)

        loop(Span(0, tile.rows), vertical.over(start, Span(tile.rows, self.down.kernel), read), suffix)
        loop(Span(0, tile.rows), start, prefix)
        return None

    def extend(self, tile: Tile) -> None:
        """Pad the held rows at the ends of the image."""
        t, along = self.tiling, self.along
        rows = Span(0, self.planes.kernel * t.held_rows * t.pitch, t.pitch)

        def extend_pixel(position: Index) -> None:
            source, fill = along.source(position), convert(self.fill, self.scratch.dtype)

            def extend_channel(channel: Index) -> None:
                to, shown = (tile.origin + (at * t.pixel + channel) for at in (position, source))
                each(rows, lambda row: to.store(row, select(along.is_filled == 0, shown.load(row), fill)))

            each(Span(0, t.pixel), extend_channel)

        if self.horizontal is not None:
            is_first, is_last = tile.start == 0, tile.stop == along.outputs * t.pixel
            reach = along.outputs + along.kernel - 1 - along.before
            each(Span(select(is_first & (t.wraps == 0), -along.before, 0), 0), extend_pixel)
            each(Span(along.size, select(is_last & (t.wraps == 0), reach, 0)), extend_pixel)

    # Along the rows.

    def _level(self, tile: Tile, row: Index, level: Index) -> Pointer:
        """Element `x` of a level combines `4**level` taps, from the first of the window at `tile.start + x`."""
        t = self.tiling
        own = tile.start + row * t.pitch - self.along.before * t.pixel
        above = tile.start - t.lead + (t.held_rows + level - 1) * t.pitch
        return tile.origin + (own if isinstance(level, int) and level == 0 else select(level == 0, own, above))

    def combine_levels(self, tile: Tile, row: Index) -> None:
        t, horizontal = self.tiling, self.horizontal
        if horizontal is None or isinstance(t.levels, int):
            return

        def combine(level: Index) -> None:
            below, above = self._level(tile, row, level), self._level(tile, row, level + 1)
            step = t.pixel << level * RADIX_BITS

            def block(x: Index) -> None:
                a, b, c, d = (self._load(below + (x + part * step), self.count) for part in range(4))
                self._store(above + x, horizontal.add(horizontal.add(a, b), horizontal.add(c, d)))

            length = tile.stop - tile.start + self.along.kernel * t.pixel - (step << RADIX_BITS)
            each(Span(0, length, self.count * self.width), block)

        each(Span(0, t.levels), combine)

    def _totals(self, tile: Tile, row: Index, x: Index) -> Vectors:
        t, horizontal, taps, first = self.tiling, self.horizontal, self.taps, self._level(tile, row, 0) + x
        count = self.count
        if horizontal is None:
            return self._load(first, count)
        start = horizontal.start(count, self.width)
        if taps is not None:

            def read(tap: Index) -> Vectors:
                steps = t.pixel, t.pitch, t.held_rows * t.pitch
                offset = sum(at * step for at, step in zip(taps.position(tap)[::-1], steps, strict=False))
                return self._load(first + offset, count)

            return horizontal.over(start, Span(0, taps.total), read)
        if isinstance(t.levels, int):
            return horizontal.over(start, Span(0, self.along.kernel), lambda k: self._load(first + k * t.pixel, count))

        def add_level(state: tuple[Vectors, Value], done: Index) -> tuple[Vectors, Value]:
            (totals, covered), level = state, t.levels - done
            values, shift = self._level(tile, row, level) + x, level * RADIX_BITS
            stop = index(self.along.kernel) >> shift << shift
            parts = Span(covered * t.pixel, stop * t.pixel, t.pixel << shift)
            return horizontal.over(totals, parts, lambda at: self._load(values + at, count)), index(stop)

        return loop(Span(0, t.levels + 1), (start, index(0)), add_level)[0]

    def _finish(self, place: Place, total: Value) -> None:
        self.epilogue.store(place, self.horizontal.finish(total) if self.horizontal else total)

    def blocks(self, tile: Tile) -> Span:
        return Span(tile.start, tile.stop, self.count * self.width)

    def pass_along(self, tile: Tile, row: Index, first: Index) -> None:
        for number, total in enumerate(self._totals(tile, row, first - tile.start)):
            column = first + number * self.width
            place = Place((tile.image, tile.plane, tile.row + row, column), LINE, Lanes(self.width, tile.stop - column))
            when(number == 0 or column < tile.stop, partial(self._finish, place, total))


def filter_in_tiles(p: Tiles) -> None:
    for number in p.tiles():
        tile = p.locate(number)
        for copy in p.copies():
            for column in p.columns(tile, copy):
                p.pass_down(tile, copy, column)
        p.extend(tile)
        for row in range(tile.rows):
            p.combine_levels(tile, row)
            for column in p.blocks(tile):
                p.pass_along(tile, row, column)
