"""The gradient of max pooling on a CPU: a thread owns whole planes, and adds each gradient where its index points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.language import Index, Lanes, Launch, Span, argument, constant, index, iota, select, when, within
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, schedule, unravel, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.sliding import Slide

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, s64
from gpudnn.descriptors.window import Window

_CHECKED = 8  # indices at a time


class Scatter(NamedTuple):
    """Tensors are (plane, position, channel). A plane has one channel, unless the channels are last."""

    sweep: Sweep
    diff_dst: View
    indices: View
    index_vectors: View
    sums: View
    flat_sums: View  # (plane, element)
    rows: Index  # of windows
    columns: Index
    inputs: Index
    channels: Index
    width: int
    dtype: DataType  # of an addition
    slides: tuple[Slide, ...]
    pitches: tuple[Index, ...]  # of an index, which counts what negative padding crops

    def vectors(self) -> Span:
        return Span(0, self.inputs * self.channels, self.width)

    def clear(self, plane: Place, element: Index) -> None:
        place = Place((plane.at[0], element), 1, Lanes(self.width, self.inputs * self.channels - element))
        self.flat_sums.store(place, convert(constant(0, self.dtype, self.width), self.sums.dtype))

    def outputs(self, row: Index) -> list[Index]:
        """Of this row of windows, on all but the last axis."""
        return unravel(row, [slide.outputs for slide in self.slides[:-1]])

    def stretches(self) -> Span:
        return Span(0, self.columns, _CHECKED)

    def _are_taps(self, outputs: list[Index], positions: Index) -> Any:
        """Each axis takes away the window's start, and then its tap by bisection: vectors have no division."""
        are_taps = within(positions, self.inputs)
        rest = select(are_taps, positions, 0)
        for slide, output, pitch in zip(self.slides, outputs, self.pitches, strict=True):
            are_taps &= within(rest, slide.size * pitch)
            rest, further_taps = rest - slide.position(output) * pitch, slide.kernel - 1
            while further_taps:
                step = (further_taps - further_taps // 2) * slide.dilation * pitch
                rest, further_taps = select(rest >= step, rest - step, rest), further_taps // 2
        return (rest == 0) & are_taps

    def _add(self, source: Place) -> None:
        target = source.at_position(1, index(convert(self.indices.load(source), s64)))
        total, gradient = (convert(x, self.dtype) for x in (self.sums.load(target), self.diff_dst.load(source)))
        self.sums.store(target, convert(total + gradient, self.sums.dtype))

    def add(self, plane: Place, row: Index, outputs: list[Index], column: Index, channel: Index) -> None:
        """An index outside its window adds nothing. Checked one by one, they would triple the time."""
        window, columns = row * self.columns + column, column + iota(_CHECKED)
        stretch = Place((plane.at[0], window, channel), 1, Lanes(_CHECKED, self.columns - column))
        positions = index(convert(self.index_vectors.load(stretch), s64))
        are_taps = self._are_taps([*outputs, columns], positions) & (columns < self.columns)
        for lane, is_tap in enumerate(are_taps.lanes()):
            when(is_tap, partial(self._add, Place((plane.at[0], window + lane, channel))))


def scatter_planes(p: Scatter) -> None:
    for plane in p.sweep.places():
        for element in p.vectors():
            p.clear(plane, element)
        for row in range(p.rows):
            outputs = p.outputs(row)
            for column in p.stretches():
                for channel in range(p.channels):
                    p.add(plane, row, outputs, column, channel)


def as_planes(x: Operand, like: Operand) -> Operand:
    spatial = range(2, x.rank)
    return x.arranged(0, spatial, 1) if like.order()[0] == 1 else x.arranged((0, 1), spatial, ())


def launch(
    diff_dst: Operand, indices: Operand, sums: Operand, geometry: Sequence[Window], dtype: DataType, device: Device
) -> Launch:
    diff_dst, indices, sums = (as_planes(x, sums) for x in (diff_dst, indices, sums))
    (_, inputs, channels), windows, flat = sums.shape, diff_dst.shape[1], sums.arranged(0, (1, 2))
    scalars, vectors = Vectors(device), widest(device, 1, [flat])
    grid = schedule(sums, scalars, work=channels * (4 * windows + inputs // vectors.width), order=(0,))
    sources = scalars.view(diff_dst), scalars.view(indices), Vectors(device, 1, _CHECKED, multiple=1).view(indices)
    targets = scalars.target(sums), vectors.target(flat)
    rows, columns = argument(prod(window.outputs for window in geometry[:-1])), argument(geometry[-1].outputs)
    sizes = rows, columns, argument(inputs), 1 if channels == 1 else argument(channels)
    pitches = *(argument(prod(window.size for window in geometry[axis:])) for axis in range(1, len(geometry))), 1
    slides = tuple(map(Slide.of, geometry))
    scatter = Scatter(grid.sweep, *sources, *targets, *sizes, vectors.width, dtype, slides, pitches)
    return grid.launch(scatter_planes, scatter)
