"""A CPU's convolution with vectors across pixels, for channels that are too few to fill them.

A tile is a few vectors of pixels by a few output channels. Each tap loads a row of the channels-first source where it
lies, and each weight is broadcast.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod
from typing import NamedTuple

from gpudnn.kernels.elementwise.short_rows import RowStore
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Conv, used_taps
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Pointer,
    Span,
    Truth,
    Value,
    all_of,
    constant,
    each,
    fma,
    minimum,
    private_memory,
    select,
    settled,
    when,
)
from gpudnn.kernels.layout.sweep import Sweep, schedule, unravel
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.window.blocking import Blocking
from gpudnn.kernels.window.passes import Passes, TapNumber
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Sliding

from gpudnn.descriptors.device import Device

Accumulators = list[list[Value]]  # for each vector of pixels, its channels


class Tile(NamedTuple):
    width: int
    vectors: int
    axis: int  # along which the vectors follow one another
    channels: int
    interleaves: bool  # whether a place has all of the channels, and stores them pixel by pixel


class Direct(NamedTuple):
    sweep: Sweep
    tile: Tile
    sliding: Sliding
    passes: Passes
    weights: View  # (group, output, input, tap), in blocks of a tile's channels
    inputs: int  # of a group
    outputs: int
    channels: int  # of the result
    results: Epilogue | RowStore
    skips_padding: bool  # in a transposed convolution, where a weight that is not finite must not meet it

    @property
    def _place_channels(self) -> int:
        return self.channels if self.tile.interleaves else self.tile.channels

    @property
    def pieces(self) -> int:
        return prod(self.passes.counts)

    def new_buffer(self) -> Pointer:
        return private_memory(self.sliding.dtype, self._place_channels * self.tile.vectors * self.tile.width)

    def _slot(self, buffer: Pointer, channel: Index, vector: Index) -> Pointer:
        return buffer + (channel * self.tile.vectors + vector) * self.tile.width

    def _vector(self, first: Place, number: Index) -> Place:
        place = first.moved(self.tile.axis, number * (self.tile.width if self.tile.axis == first.axis else 1))
        return place._replace(lanes=Lanes(self.tile.width, self.sliding.slides[-1].outputs - place.at[-1]))

    def _exists(self, place: Place) -> Truth:
        return place.at[self.tile.axis] < self.sliding.slides[self.tile.axis - FIRST_SPATIAL].outputs

    def tiles(self) -> Span:
        return Span(0, self._place_channels, self.tile.channels)

    def is_interior(self, first: Place) -> Truth:
        return all_of(self.sliding.is_interior(self._vector(first, number)) for number in (0, self.tile.vectors - 1))

    def zeros(self) -> Accumulators:
        return [[constant(0, self.sliding.dtype, self.tile.width)] * self.tile.channels] * self.tile.vectors

    def add_interior(self, sums: Accumulators, first: Place, channel: Index, number: Index) -> Accumulators:
        return self._add(sums, first, channel, number, True)

    def add_border(self, sums: Accumulators, first: Place, channel: Index, number: Index) -> Accumulators:
        return self._add(sums, first, channel, number, False)

    def _add(self, sums: Accumulators, first: Place, channel: Index, number: Index, is_interior: bool) -> Accumulators:
        """One piece of the window, in one of the group's input channels."""
        group, output = divmod(first.at[1], self.outputs)
        source = first.at_position(1, group * self.inputs + channel)

        def add(sliding: Sliding, tap_number: TapNumber) -> Accumulators:
            reads = (sliding.taps(self._vector(source, vector), is_interior) for vector in range(self.tile.vectors))
            rows = [list(row) for row in sums]
            for tap, found in enumerate(zip(*reads, strict=True)):
                line = self.weights.data + self.weights.offset((group, output, channel, tap_number(tap)))
                for column in range(self.tile.channels):
                    weight = line.load(column)
                    for row, (_, _, read) in zip(rows, found, strict=True):
                        total = fma(read.value, weight, row[column])
                        row[column] = settled(select(not self.skips_padding or read.exists, total, row[column]))
            return rows

        return self.passes.visit(self.sliding, unravel(number, self.passes.counts), add)

    def shifted(self, place: Place, channels: Index) -> Place:
        return place.moved(1, channels)

    def keep(self, buffer: Pointer, channel: Index, sums: Accumulators) -> None:
        for vector, row in enumerate(sums):
            for column, total in enumerate(row):
                self._slot(buffer, channel + column, vector).store(0, total)

    def store(self, first: Place, buffer: Pointer) -> None:
        """In a loop, so that the kernel has few copies of the epilogue."""
        results, width = self.results, self.tile.width

        def store_pixels(vector: Index) -> None:
            assert isinstance(results, RowStore)
            place = self._vector(first, vector)
            rows = Place((place.at[0], *place.at[FIRST_SPATIAL:], 0), place.axis - 1, place.lanes)
            columns = [self._slot(buffer, channel, vector).load(0, width) for channel in range(self.channels)]
            when(self._exists(place), partial(results.store, rows, columns))

        def store_channel(channel: Index) -> None:
            assert isinstance(results, Epilogue)
            for vector in range(self.tile.vectors):
                place, total = self._vector(first.moved(1, channel), vector), self._slot(buffer, channel, vector)
                results.prefetch(place)
                when(self._exists(place), partial(results.store, place, total.load(0, width)))

        if self.tile.interleaves:
            each(Span(0, self.tile.vectors), store_pixels)
        else:
            each(Span(0, minimum(self.tile.channels, self.channels - first.at[1])), store_channel)


def direct(p: Direct) -> None:
    buffer = p.new_buffer()
    for place in p.sweep.places():
        for start in p.tiles():
            sums, first = p.zeros(), p.shifted(place, start)
            if p.is_interior(place):
                for channel in range(p.inputs):
                    for piece in range(p.pieces):
                        sums = p.add_interior(sums, first, channel, piece)
            else:
                for channel in range(p.inputs):
                    for piece in range(p.pieces):
                        sums = p.add_border(sums, first, channel, piece)
            p.keep(buffer, start, sums)
        p.store(place, buffer)


def launch(conv: Conv, tile: Tile, device: Device) -> Launch:
    """The weights must be of the sums' type, in blocks of the tile's channels."""
    dst, last = conv.output.dst, conv.src.rank - 1
    blocking, spatial = Blocking(last, tile.width, (1,) * len(conv.windows)), range(FIRST_SPATIAL, last + 1)
    vectors, channels = blocking.vectors(device), dst.shape[1]
    weights = used_taps(conv.weights, conv.tap_ranges).arranged(GROUP, OC, IC, range(TAP, conv.weights.rank))
    results: Epilogue | RowStore = conv.output.epilogue(vectors)
    if tile.interleaves:
        results = RowStore.of(conv.output.arranged(0, *spatial, 1), device, tile.width)
    steps = {
        1: channels if tile.interleaves else tile.channels,
        tile.axis: tile.vectors * (tile.width if tile.axis == last else 1),
    }
    like = replace(conv.src.arranged(*[()] * dst.rank), shape=dst.shape)
    work = steps[1] * tile.vectors * (conv.depth // 4 + 2)
    grid = schedule(like, vectors, steps=steps, work=work, order=(*reversed(spatial), 1, 0))
    record = Direct(
        grid.sweep,
        tile,
        blocking.sliding(conv.src, conv.windows, device, conv.dtype)._replace(mode=conv.padding_mode),
        Passes.of(conv.windows, blocking, 2),
        Vectors(device).view(weights, range(weights.rank)),
        conv.weights.shape[IC],
        conv.weights.shape[OC],
        channels,
        results,
        conv.phase is not None,
    )
    return grid.launch(direct, record)
