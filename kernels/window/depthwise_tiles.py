"""Depthwise convolution on a CPU, from a padded copy of one tile of one vector of channels at a time.

In the source, the pixels of such a tile share a few sets of the cache, and every load near the border needs a test.
The copy has neither fault. Under a dilated window, a tile's outputs lie as far apart as the taps, so its copy is dense.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple, cast

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import Conv
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import (
    Index,
    Launch,
    Pointer,
    Span,
    Value,
    all_of,
    constant,
    each,
    either,
    fma,
    minimum,
    private_memory,
    when,
    within,
)
from gpudnn.kernels.layout.sweep import Box, Sweep, ceil_div, schedule, unravel
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.depthwise import channel_views
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Slide, ravel, shown

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window

_BYTES_AHEAD = 128  # the next channels, which are the next tiles


class Tile(NamedTuple):
    width: int
    run: int  # outputs along a row that are summed together
    outputs: tuple[int, ...]  # along each spatial axis, at most. The last is a whole number of runs

    def extents(self, windows: Any, outputs: Any = None) -> list[Any]:
        """Of the copy that these outputs read."""
        return [(count - 1) * w.stride + w.kernel for count, w in zip(outputs or self.outputs, windows, strict=True)]


class DepthwiseTiles(NamedTuple):
    sweep: Sweep  # over (image, channel, *tiles)
    tile: Tile
    slides: tuple[Slide, ...]
    mode: str
    src: View
    zero_point: ZeroPoint
    weights: View
    epilogue: Epilogue

    def new_copy(self) -> Pointer:
        return private_memory(self.zero_point.dtype, prod(self.tile.extents(self.slides)) * self.tile.width)

    def _in_copy(self, copy: Pointer, at: list[Index]) -> Pointer:
        return copy + ravel(at, self.tile.extents(self.slides)) * self.tile.width

    def first_output(self, numbered: Place) -> Place:
        firsts = (
            number // slide.dilation * slide.dilation * count + number % slide.dilation
            for number, slide, count in zip(numbered.at[FIRST_SPATIAL:], self.slides, self.tile.outputs, strict=True)
        )
        return numbered._replace(at=(*numbered.at[:FIRST_SPATIAL], *firsts))

    def runs(self, first: Place) -> Box:
        """The tile's outputs that exist, with the last axis counted in runs."""
        axes = zip(first.at[FIRST_SPATIAL:], self.slides, self.tile.outputs, strict=True)
        *rows, columns = (minimum(ceil_div(slide.outputs - at, slide.dilation), most) for at, slide, most in axes)
        return Box([0] * len(self.slides), [*rows, ceil_div(columns, self.tile.run)])

    def copied_rows(self, runs: Box) -> Box:
        *rows, _ = self.tile.extents(self.slides, runs.stops)
        return Box(runs.starts, [*rows, 1])

    def copy_row(self, copy: Pointer, first: Place, runs: Box, row: list[Index]) -> None:
        length = self.tile.extents(self.slides, [*runs.stops[:-1], runs.stops[-1] * self.tile.run])[-1]
        zero = partial(constant, 0, copy.dtype, self.tile.width)

        def copy_pixel(column: Index) -> None:
            at = [*row[:-1], column]
            positions = list(map(Slide.position, self.slides, first.at[FIRST_SPATIAL:], at))
            axes = list(zip(positions, self.slides, strict=True))
            is_inside = self.mode != "zeros" or all_of(within(x, slide.size) for x, slide in axes)
            positions = positions if self.mode == "zeros" else [shown(x, slide.size, self.mode) for x, slide in axes]
            source = first._replace(at=(*first.at[:FIRST_SPATIAL], *positions))

            def load() -> Value:
                self.src.prefetch(source, _BYTES_AHEAD, 2)
                return self.zero_point.centred(self.src.load(source), source)

            self._in_copy(copy, at).store(0, either(is_inside, load, zero))

        each(Span(0, length), copy_pixel)

    @property
    def window_rows(self) -> Index:
        return prod(slide.kernel for slide in self.slides[:-1])

    def zeros(self) -> list[Value]:
        return [constant(0, self.zero_point.dtype, self.tile.width)] * self.tile.run

    def add(self, sums: list[Value], copy: Pointer, first: Place, run: list[Index], window_row: Index) -> list[Value]:
        """One row of the window. Each pixel is loaded once, for all the outputs that read it."""
        *others, along = cast(Any, self.slides)
        steps, sums = [*unravel(window_row, [slide.kernel for slide in others]), 0], list(sums)
        outputs = [*run[:-1], run[-1] * self.tile.run]
        line = self._in_copy(copy, [o * s.stride + k for o, s, k in zip(outputs, self.slides, steps, strict=True)])
        taps = (first._replace(at=(*first.at, 0, window_row * along.kernel + tap)) for tap in range(along.kernel))
        weights = [convert(self.weights.load(tap), copy.dtype) for tap in taps]
        pairs = product(range(self.tile.run), range(along.kernel))
        for pixel, output, tap in sorted((output * along.stride + tap, output, tap) for output, tap in pairs):
            sums[output] = fma(line.load(pixel * self.tile.width, self.tile.width), weights[tap], sums[output])
        return sums

    def store(self, first: Place, run: list[Index], sums: list[Value]) -> None:
        for axis, (slide, count) in enumerate(zip(self.slides, [*run[:-1], run[-1] * self.tile.run], strict=True)):
            first = first.moved(FIRST_SPATIAL + axis, count * slide.dilation)
        for output, total in enumerate(sums):
            place = first.moved(len(first.at) - 1, output * self.slides[-1].dilation)
            self.epilogue.dst.prefetch(place, _BYTES_AHEAD, 2)
            when(output == 0 or place.at[-1] < self.slides[-1].outputs, partial(self.epilogue.store, place, total))


def depthwise_in_tiles(p: DepthwiseTiles) -> None:
    copy = p.new_copy()
    for numbered in p.sweep.places():
        first = p.first_output(numbered)
        runs = p.runs(first)
        rows = p.copied_rows(runs)
        row, run = rows.first(), runs.first()
        for _ in range(rows.size):
            p.copy_row(copy, first, runs, row)
            row = rows.after(row)
        for _ in range(runs.size):
            sums = p.zeros()
            for window_row in range(p.window_rows):
                sums = p.add(sums, copy, first, run, window_row)
            p.store(first, run, sums)
            run = runs.after(run)


def _tile_count(window: Window, outputs: int) -> int:
    """Along one axis, for tiles of so many outputs."""
    whole, rest = divmod(window.outputs, window.dilation * outputs)
    return whole * window.dilation + min(rest, window.dilation)


def launch(conv: Conv, tile: Tile, device: Device) -> Launch:
    """No window may have both a stride and a dilation."""
    vectors, dst = Vectors(device, 1, tile.width), conv.output.dst
    src, zero_point, weights = channel_views(conv, vectors)
    like = replace(
        dst.arranged(*[()] * dst.rank), shape=(*dst.shape[:2], *map(_tile_count, conv.windows, tile.outputs))
    )
    order = 1, *range(dst.rank - 1, 1, -1), 0
    grid = schedule(like, vectors, work=prod(tile.outputs) * conv.depth // 2, order=order, is_size_fixed=True)
    slides, epilogue = tuple(map(Slide.of, conv.windows)), conv.output.epilogue(vectors)
    record = DepthwiseTiles(
        grid.sweep, tile, slides, conv.padding_mode, vectors.view(src), zero_point, weights, epilogue
    )
    return grid.launch(depthwise_in_tiles, record)
