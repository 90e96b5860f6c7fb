"""Windows that slide over a source: what pooling and convolution read for each output."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.language import (
    Index,
    Lanes,
    Truth,
    Value,
    all_of,
    argument,
    constant,
    either,
    iota,
    maximum,
    minimum,
    select,
    within,
)
from gpudnn.kernels.operand import Operand
from gpudnn.kernels.scalar.convert import convert
from gpudnn.kernels.sweep import Schedule, ceil_div, power_of_two_above, schedule, unravel, widest
from gpudnn.kernels.view import Place, Vectors, View

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window

_BYTES_AHEAD = 4096
FIRST_SPATIAL = 2  # tensors are (batch, channel, *spatial)


class Slide(NamedTuple):
    """A `Window`, as a kernel sees it."""

    size: Index  # less what negative padding crops
    outputs: Index
    kernel: Index
    stride: Index
    dilation: Index
    before: Index

    @staticmethod
    def of(window: Window, is_constant: bool = True) -> Slide:
        shape = window.kernel, window.stride, window.dilation
        kernel, stride, dilation = shape if is_constant else map(argument, shape)
        size, outputs, before = map(argument, (window.size + min(window.after, 0), window.outputs, window.before))
        return Slide(size, outputs, kernel, stride, dilation, before)

    def position(self, output: Index, tap: Index = 0) -> Index:
        return output * self.stride - self.before + tap * self.dilation

    def taps_below(self, first: Index, limit: Index) -> Index:
        """How many taps of the window that starts at `first` lie below `limit`."""
        return minimum(ceil_div(maximum(limit - first, 0), self.dilation), self.kernel)


def ravel(entries: Sequence[Index], sizes: Sequence[Index]) -> Index:
    number: Index = 0
    for entry, size in zip(entries, sizes, strict=True):
        number = number * size + entry
    return number


class Tap(NamedTuple):
    """What one tap reads: its values, where they lie in their plane, and which lanes are inside the source."""

    value: Value
    position: Index
    is_inside: Truth


class Sliding(NamedTuple):
    """A place covers a patch of `runs` outputs along each axis, whose windows share their loads."""

    src: View
    slides: tuple[Slide, ...]
    runs: tuple[int, ...]
    dtype: DataType  # that values are converted to
    fill: Any  # the value of padding
    tests_interior: bool  # a CPU skips the bounds checks away from the border; a GPU would diverge
    plane: tuple[Index, ...] = ()  # the source's spatial sizes, where taps must know their position

    @property
    def patch(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*map(range, self.runs)))

    @property
    def tap_count(self) -> Index:
        return prod(slide.kernel for slide in self.slides)

    def is_interior(self, place: Place) -> Truth:
        """Whether every window of this place lies wholly inside the source."""
        conditions: list[Truth] = [self.tests_interior]
        for axis, (slide, run) in enumerate(zip(self.slides, self.runs, strict=True), FIRST_SPATIAL):
            last = place.at[axis] + (place.lanes.width if axis == place.axis else run) - 1
            conditions += [slide.position(place.at[axis]) >= 0, slide.position(last, slide.kernel - 1) < slide.size]
        return all_of(conditions)

    def taps(self, place: Place, is_interior: bool) -> Iterator[tuple[int, int, Tap]]:
        """For constant windows: each output's number in the patch, each tap's in the window, and what it reads.

        They come in the order of memory, so an output sees its taps in order, and few values are live at once.
        """
        window = list(itertools.product(*(range(slide.kernel) for slide in self.slides)))
        readers: dict[tuple[Any, ...], list[tuple[int, int]]] = {}
        for (output, shift), (tap, steps) in itertools.product(enumerate(self.patch), enumerate(window)):
            distances = (o * s.stride + k * s.dilation for s, o, k in zip(self.slides, shift, steps, strict=True))
            readers.setdefault(tuple(distances), []).append((output, tap))
        for distances_from_first in sorted(readers):
            read = self.read(place, distances_from_first, is_interior)
            for output, tap in readers[distances_from_first]:
                yield output, tap, read

    def tap(self, place: Place, number: Index) -> Tap:
        """For any window: what the tap of this number reads for the place's first output."""
        steps = unravel(number, [slide.kernel for slide in self.slides])
        return self.read(place, [k * slide.dilation for slide, k in zip(self.slides, steps, strict=True)], False)

    def read(self, place: Place, distances: Sequence[Index], is_interior: bool) -> Tap:
        firsts = [s.position(o) + d for s, o, d in zip(self.slides, place.at[FIRST_SPATIAL:], distances, strict=True)]
        lanes, checks = (
            place.lanes,
            [within(first, slide.size) for first, slide in zip(firsts, self.slides, strict=True)],
        )
        step: Index = 1
        if (
            place.axis >= FIRST_SPATIAL and lanes.width > 1
        ):  # the lanes are outputs along a row, each with its own window
            along = place.axis - FIRST_SPATIAL
            slide, first, checks[along] = self.slides[along], firsts[along], True
            step = slide.stride
            start, stop = (ceil_div(maximum(edge - first, 0), step) for edge in (0, slide.size))
            lanes = Lanes(lanes.width) if is_interior else Lanes(lanes.width, stop, start)
        is_inside = is_interior or all_of(checks)
        has_lane = lanes.mask() if lanes.start is not None else True

        def load() -> Value:
            source = Place((*place.at[:FIRST_SPATIAL], *firsts), place.axis, lanes)
            loaded = self.src.load(source, step)
            if self._is_new(distances):
                for part in range(step if isinstance(step, int) and step <= 4 else 1):
                    self.src.prefetch(source.moved(place.axis, part * lanes.width), _BYTES_AHEAD)
            return select(has_lane, convert(loaded, self.dtype), self.fill)

        value = either(is_inside, load, lambda: constant(self.fill, self.dtype, lanes.width))
        position = ravel(self.by_lane(place, firsts), self.plane) if self.plane else 0
        return Tap(value, position, all_of([is_inside, has_lane]))

    def _is_new(self, distances: Sequence[Index]) -> bool:
        """Whether no earlier patch has read this far from a patch's first tap, so that it comes from memory."""
        overlaps = ((slide.kernel - 1) * slide.dilation + 1 - slide.stride for slide in self.slides)
        return all(
            isinstance(d, int) and isinstance(o, int) and d >= o for d, o in zip(distances, overlaps, strict=True)
        )

    def by_lane(self, place: Place, firsts: Sequence[Index]) -> list[Index]:
        """Source positions for every lane, from those of the first."""
        pairs = enumerate(zip(self.slides, firsts, strict=True), FIRST_SPATIAL)
        return [
            first + iota(place.lanes.width) * s.stride if axis == place.axis else first for axis, (s, first) in pairs
        ]

    def outputs(self, place: Place) -> Iterator[tuple[Place, Truth]]:
        """The place of each output in the patch, and whether it exists. One that does not repeats the last that does."""
        for shift in self.patch:
            axes = list(zip(place.at[FIRST_SPATIAL:], shift, self.slides, strict=True))
            at = (minimum(o + by, slide.outputs - 1) if by else o for o, by, slide in axes)
            exists = all_of(o + by < slide.outputs for o, by, slide in axes if by)
            yield place._replace(at=(*place.at[:FIRST_SPATIAL], *at)), exists


def window_vectors(src: Operand, tensors: Sequence[Operand], device: Device) -> Vectors:
    """Vectors along the source's fastest axis; but on a GPU not along a spatial one, where windows are unaligned."""
    axis = src.order()[0]
    if axis >= FIRST_SPATIAL:
        is_vector = not device.is_gpu and src.is_plain(axis)
        return widest(device, axis, [src]) if is_vector else Vectors(device, axis)
    return widest(device, axis, [src, *tensors], min(power_of_two_above(src.shape[axis]), 8 if device.is_gpu else 16))


def slide_over(src: Operand, dst: Operand, vectors: Vectors, runs: Sequence[int], work: int) -> Schedule:
    """Visit the patches of `dst` in the order of the source's memory. Each output takes `work` vector operations."""
    steps = {axis: run for axis, run in enumerate(runs, FIRST_SPATIAL) if run > 1}
    like, has_channel_lanes = replace(src, shape=dst.shape), vectors.axis == 1
    return schedule(
        like, vectors, steps=steps, work=work * prod(runs), order=src.order(), is_size_fixed=has_channel_lanes
    )


def pixel_axes(operand: Operand) -> tuple[int, ...]:
    """The last axis, if its stride follows from the channels alone. Compiling it in saves a multiplication a tap."""
    last = operand.rank - 1
    return (last,) if operand.is_plain(last) and operand.stride(last) in (operand.shape[1], operand.block(1)) else ()


def choose_runs(windows: Sequence[Window], device: Device, vector_axis: int, outputs: int) -> tuple[int, ...]:
    """Up to `outputs` neighbours along the last axis that the vectors do not run along, if their windows overlap."""
    runs = [1] * len(windows)
    for axis, window in reversed(list(enumerate(windows))):
        if axis + FIRST_SPATIAL != vector_axis:
            if window.extent > window.stride or not device.is_gpu:
                runs[axis] = outputs
            break
    return tuple(runs)
