"""A CPU's gradient of the weights with vectors across pixels, for channels that are too few to fill them.

A tile has a vector of sums for each of a few output channels and a few taps. It walks a stretch of the channels-first
images, and then adds up its lanes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Pointer,
    Span,
    Value,
    argument,
    constant,
    fma,
    minimum,
    settled,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div, schedule
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.reduce.merging import merge_lanes
from gpudnn.kernels.reduce.reducers import Sum

from gpudnn.descriptors.device import Device

Accumulators = list[list[Value]]  # for each of a tile's taps, its output channels
_ROW, _PIXEL = 2, 3
_STRETCH_VECTORS = 128  # few enough for plain sums to stay accurate, and for the next tiles to find them in the cache


class Tile(NamedTuple):
    width: int
    outputs: int
    taps: int  # counted over the input channels too


class Stretch(NamedTuple):
    """The rows and the pixels of each that one set of sums covers, and how many stretches share a row."""

    rows: Index
    pixels: Index
    across: Index

    @staticmethod
    def of(pixels: int, width: int) -> Stretch:
        across = ceil_div(pixels, _STRETCH_VECTORS * width)
        vectors = ceil_div(pixels, across * width)
        return Stretch(_STRETCH_VECTORS // vectors, vectors * width, across)


class Lines(NamedTuple):
    """Where the first row of each of a tile's output channels and taps starts."""

    outputs: list[Pointer]
    taps: list[Pointer]


class DirectGradient(NamedTuple):
    sweep: Sweep  # over the parts: (group, output, tap, stretch)
    tile: Tile
    stretch: Stretch
    src: View  # (group, tap, row, pixel)
    diff_dst: View  # (group, output, row, pixel)
    parts: View
    sizes: tuple[Any, Any, Any, Any]  # of the outputs, the taps, the rows and the pixels

    def zeros(self) -> Accumulators:
        return [[constant(0, self.parts.dtype, self.tile.width)] * self.tile.outputs] * self.tile.taps

    def rows(self, own: Place) -> Span:
        first = own.at[3] // self.stretch.across * self.stretch.rows
        return Span(first, minimum(first + self.stretch.rows, self.sizes[_ROW]))

    def pixels(self, own: Place) -> Span:
        first = own.at[3] % self.stretch.across * self.stretch.pixels
        return Span(first, minimum(first + self.stretch.pixels, self.sizes[_PIXEL]), self.tile.width)

    def whole_vectors(self, own: Place) -> Span:
        first, stop, width = self.pixels(own)
        return Span(first, stop & -width, width)

    def last_vector(self, own: Place) -> Span:
        _, stop, width = self.pixels(own)
        return Span(stop & -width, stop, width)

    def lines(self, own: Place) -> Lines:
        """Those past the end repeat the last."""

        def starts(view: View, axis: int, count: int) -> list[Pointer]:
            numbers = (minimum(own.at[axis] + number, self.sizes[axis - 1] - 1) for number in range(count))
            return [view.data + view.offset((own.at[0], number)) for number in numbers]

        return Lines(starts(self.diff_dst, 1, self.tile.outputs), starts(self.src, 2, self.tile.taps))

    def offsets(self, row: Index) -> tuple[Index, Index]:
        return self.diff_dst.along(_ROW, row), self.src.along(_ROW, row)

    def add(self, sums: Accumulators, lines: Lines, offsets: tuple[Index, Index], pixel: Index) -> Accumulators:
        return self._add(sums, lines, offsets, Place((0, 0, 0, pixel), _PIXEL, Lanes(self.tile.width)))

    def add_last(self, sums: Accumulators, lines: Lines, offsets: tuple[Index, Index], pixel: Index) -> Accumulators:
        lanes = Lanes(self.tile.width, self.sizes[_PIXEL] % self.tile.width, only_if=True)
        return self._add(sums, lines, offsets, Place((0, 0, 0, pixel), _PIXEL, lanes))

    def _add(self, sums: Accumulators, lines: Lines, offsets: tuple[Index, Index], place: Place) -> Accumulators:
        """Lanes that do not exist hold zero on both sides."""
        diffs = [self.diff_dst._replace(data=line, start=offsets[0]).load(place) for line in lines.outputs]
        sources = (self.src._replace(data=line, start=offsets[1]).load(place) for line in lines.taps)
        return [
            [settled(fma(x, diff, total)) for diff, total in zip(diffs, totals, strict=True)]
            for x, totals in zip(sources, sums, strict=True)
        ]

    def store(self, own: Place, sums: Accumulators) -> None:
        for tap, totals in enumerate(sums):
            for output, total in enumerate(totals):
                place, (value,) = own.moved(1, output).moved(2, tap), merge_lanes([total], Sum(total.dtype).merge)
                self.parts.store(place, value)


def direct_gradient(p: DirectGradient) -> None:
    for own in p.sweep.places():
        sums, lines = p.zeros(), p.lines(own)
        whole, last = p.whole_vectors(own), p.last_vector(own)
        for row in p.rows(own):
            offsets = p.offsets(row)
            for pixel in whole:
                sums = p.add(sums, lines, offsets, pixel)
            for pixel in last:
                sums = p.add_last(sums, lines, offsets, pixel)
        p.store(own, sums)


def _factors(problem: WeightsGradient) -> tuple[Operand, Operand]:
    src, axes = problem.src.split(1, problem.groups), len(problem.windows)
    for axis, window in reversed(list(enumerate(problem.windows, 3))):
        src = src.unfolded(axis, window)
    *rows, pixel = 0, *range(3, 3 + 2 * axes, 2)
    diff_dst = problem.diff_dst.split(1, problem.groups).arranged(1, 2, problem.positions[:-1], problem.positions[-1])
    return src.arranged(1, (2, *range(4, 4 + 2 * axes, 2)), rows, pixel), diff_dst


def parts_shape(problem: WeightsGradient, tile: Tile) -> tuple[int, ...]:
    """(group, output, tap, stretch), in whole tiles."""
    src, diff_dst = _factors(problem)
    (groups, outputs, rows, pixels), taps = diff_dst.shape, src.shape[1]
    stretch = Stretch.of(pixels, tile.width)
    whole = (ceil_div(size, step) * step for size, step in ((outputs, tile.outputs), (taps, tile.taps)))
    return groups, *whole, ceil_div(rows, stretch.rows) * stretch.across


def launch(problem: WeightsGradient, tile: Tile, parts: Operand, device: Device) -> Launch:
    """Both tensors are channels-first, of the sums' type, and the source holds its padding."""
    (src, diff_dst), scalars, vectors = _factors(problem), Vectors(device), Vectors(device, _PIXEL, tile.width, 1)
    work = _STRETCH_VECTORS * tile.outputs * tile.taps // 4
    grid = schedule(parts, scalars, steps={1: tile.outputs, 2: tile.taps}, work=work, order=(2, 1, 3, 0))
    sizes = diff_dst.shape[1], src.shape[1], *diff_dst.shape[_ROW:]
    stretch: Any = Stretch.of(sizes[_PIXEL], tile.width)
    record = DirectGradient(
        grid.sweep,
        tile,
        Stretch(*map(argument, stretch)),
        vectors.view(src),
        vectors.view(diff_dst),
        scalars.target(parts),
        tuple(map(argument, sizes)),
    )
    return grid.launch(direct_gradient, record)
