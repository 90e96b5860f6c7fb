"""Copies a source into a larger tensor, whose border holds a constant or a mirrored, repeated or wrapped image."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.elementwise.gather import (
    FEW_CHANNELS,
    Repeats,
    Unrolled,
    Walk,
    arrangement,
    gather,
    permute,
    streamed,
    walk,
)
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.evaluation import scalar_argument
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Span,
    Value,
    all_of,
    argument,
    constant,
    current_target,
    each,
    either,
    index,
    iota,
    minimum,
    select,
    within,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.sliding import Slide, period_of, shown

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.numbers import Known, Scalar
from gpudnn.descriptors.types import DataType, s32
from gpudnn.descriptors.window import Window

MODES = ("zeros", "reflect", "symmetric", "replicate", "circular")
_THIN_BORDERS, _LONGEST_ROW = 8, 4096  # elements


def check_mode(mode: str, image: Sequence[int]) -> None:
    if mode not in MODES or (mode != "zeros" and 0 in image):
        raise ValueError(f"padding_mode must be one of {MODES}, and 'zeros' for an empty image; got {mode!r}")


class Padding(NamedTuple):
    """`src` lands at index `before` of the destination, which may be negative. "zeros" fills with `fill`."""

    src: Operand
    before: tuple[int, ...]
    mode: str
    fill: Scalar | Known
    output: Output


class Border(NamedTuple):
    """Sizes and positions count elements. Where the axis has taken in faster ones, a pixel has several."""

    axis: int
    size: Index  # of the source
    before: Index
    pixel: int
    slide: Slide | None  # if the copy holds just the taps of each window, one window after another
    # If the padding is longer than the source: the period of its images, and a multiple of that beyond `before`.
    period: tuple[Index, Index] | None

    @staticmethod
    def of(axis: int, size: int, length: int, start: int | Window, mode: str, pixel: int = 1) -> Border:
        """`length` is that of the destination."""
        before = start.before if isinstance(start, Window) else start
        slide = Slide.of(start) if isinstance(start, Window) and _is_sparse(start) else None
        period = period_of(mode, size, pixel)
        is_far = slide or max(before, length - before - size) >= size
        periods = (argument(period), argument(ceil_div(max(before, 0), period) * period)) if period and is_far else None
        pixel = 1 if mode == "zeros" else pixel
        return Border(axis, argument(size), argument(before) if before else 0, pixel, slide, periods)

    def source(self, position: Index) -> Index:
        """Where a position of the copy lies, counted from the start of the source."""
        return self.slide.position(*divmod(position, self.slide.kernel)) if self.slide else position - self.before

    def mapped(self, position: Index, mode: str) -> Index:
        """The source position that shows at this one of the copy. It always exists."""
        channel = position % self.pixel if self.pixel > 1 else 0
        at = self.source(position) - channel
        if self.period:
            at = (at + self.period[1]) % self.period[0]
        return shown(at, self.size, mode, self.pixel) + channel


class Pad(NamedTuple):
    sweep: Sweep
    repeats: Repeats | Unrolled
    src: View
    borders: tuple[Border, ...]
    mode: str
    fill: Any  # a number, or a view of one
    dtype: DataType  # that holds both the source's values and the fill
    epilogue: Epilogue

    def _fill(self, width: int) -> Value:
        fill = self.fill.load(Place((0,))) if isinstance(self.fill, View) else self.fill
        return (convert(fill, self.dtype) if isinstance(fill, Value) else constant(0, self.dtype)).spread(width)

    def value(self, place: Place) -> Value:
        along, is_inside = None, []
        for border in self.borders:
            position = place.at[border.axis]
            if border.axis == place.axis and place.lanes.width > 1:
                along = border
            elif self.mode == "zeros":
                is_inside.append(within(source := border.source(position), border.size))
                place = place.at_position(border.axis, source)
            else:
                place = place.at_position(border.axis, border.mapped(position, self.mode))
        load = partial(self._across, along, place) if along else partial(self._load, place)
        return either(all_of(is_inside), load, partial(self._fill, place.lanes.width))

    def _load(self, place: Place) -> Value:
        return convert(streamed(self.src, place), self.dtype)

    def _across(self, border: Border, place: Place) -> Value:
        """A vector along an axis that has a border."""
        width, is_vector = place.lanes.width, self.src.access == "vector" and border.slide is None
        first = index(border.source(place.at[place.axis]))
        start = place.at_position(place.axis, first)

        def masked() -> Value:
            lanes = Lanes(width, border.size - first, -first)
            return select(lanes.mask(), self._load(start._replace(lanes=lanes)), self._fill(width))

        def mirrored() -> Value:
            """All that the lanes show lies within one vector of the source, whose lowest position is at an end."""
            ends = (border.mapped(place.at[place.axis] + lane, self.mode) for lane in (0, width - 1))
            lowest = select(within(-first, width), 0, minimum(*ends))
            window = place.at_position(place.axis, lowest)._replace(lanes=Lanes(width, border.size - lowest))
            picks = index(border.mapped(iota(width) + place.at[place.axis], self.mode) - lowest)
            return permute([self._load(window)], picks.cast(s32))

        def gathered() -> Value:
            positions = iota(width) + place.at[place.axis]
            value = convert(gather(self.src, place, index(border.mapped(positions, self.mode))), self.dtype)
            is_inside = self.mode != "zeros" or within(border.source(positions), border.size)
            return select(is_inside, value, self._fill(width))

        is_whole = is_vector and (first >= 0) & (first + width <= border.size)
        whole = partial(self._load, start._replace(lanes=Lanes(width)))
        if is_vector and self.mode == "zeros":
            return either(is_whole, whole, masked)
        is_near = is_vector and border.pixel == 1 and not border.period and not current_target().device.is_gpu
        return either(is_whole, whole, mirrored if is_near and self.mode != "circular" else gathered)

    def copy(self, place: Place) -> None:
        self.repeats.store(self.epilogue, place, self.value)


def pad(p: Pad) -> None:
    for place in p.sweep.places():
        p.copy(place)


class PadRows(NamedTuple):
    """For a CPU and thin borders: a place is a whole row, whose ends are cheaper one by one than as vectors."""

    pad: Pad
    border: Border  # of the rows
    length: Index
    width: int

    def copy(self, row: Place) -> None:
        pad, (axis, size, before, *_) = self.pad, self.border
        across = pad._replace(borders=tuple(x for x in pad.borders if x.axis != axis))

        def end(position: Index) -> None:
            place = row.at_position(axis, position)._replace(lanes=Lanes())
            pad.epilogue.store(place, across.value(place.at_position(axis, self.border.mapped(position, pad.mode))))

        def middle(position: Index) -> None:
            source = row.at_position(axis, position)._replace(lanes=Lanes(self.width, size - position))
            pad.epilogue.prefetch(place := source.moved(axis, before))
            pad.epilogue.store(place, across.value(source))

        each(Span(0, before), end)
        each(Span(0, size, self.width), middle)
        each(Span(before + size, self.length), end)


def pad_rows(p: PadRows) -> None:
    for row in p.pad.sweep.places():
        p.copy(row)


def _is_sparse(window: Window) -> bool:
    """Whether strides and dilations skip most of the span that the windows cover, as they may with huge padding."""
    return window.before + window.reach > 2 * max(window.outputs * window.kernel, window.size)


def over_copy(window: Window) -> Window:
    """The same window over a copy that holds all that it reads, padding included."""
    if _is_sparse(window):
        return Window(window.outputs * window.kernel, window.kernel, window.kernel)
    return window.on_padded()


def launch(
    src: Operand,
    dst: Operand,
    starts: Sequence[int | Window],
    device: Device,
    mode: str = "zeros",
    fill: Operand | int = 0,
) -> Launch:
    """A copy for another kernel to read. `src` lands at index `starts` of `dst`, and is cut off where it does not fit.

    A window asks for `over_copy`.
    """
    borders = [Border.of(axis, *row, mode) for axis, row in enumerate(zip(src.shape, dst.shape, starts, strict=True))]
    moved = [x for x in borders if x.slide or isinstance(x.before, Value) or src.shape[x.axis] != dst.shape[x.axis]]
    axis = dst.order()[0]
    vectors = widest(device, axis, [dst], min(16, power_of_two_above(dst.shape[axis])))
    value = vectors._replace(width=1).view(fill) if isinstance(fill, Operand) else argument(fill) if fill else 0
    route = Walk(vectors, schedule(dst, vectors, work=2), Unrolled())
    return route.grid.launch(pad, _record(src, Output(dst), moved, mode, value, dst.dtype, route))


def launch_padding(problem: Padding, device: Device, dtype: DataType | None = None) -> Launch:
    """The fill takes the source's type, unless another is given."""
    src, before, mode, fill, output = problem
    moved = [axis for axis in range(src.rank) if before[axis] or src.shape[axis] != output.dst.shape[axis]]
    groups = arrangement(
        [*output.tensors, src], moved, 0 if device.is_gpu else src.size if mode == "zeros" else FEW_CHANNELS
    )
    pixels = [prod(src.shape[axis] for axis in group[1:]) for group in groups]
    src, output = src.arranged(*groups), output.arranged(*groups)
    borders = [
        Border.of(axis, src.shape[axis], output.dst.shape[axis], before[old] * pixels[axis], mode, pixels[axis])
        for axis, old in enumerate(moved)
    ]
    route = walk(output.dst, src, range(len(moved)), device)
    axis, width = route.vectors.axis, route.vectors.width
    size, length = src.shape[axis], output.dst.shape[axis]
    is_thin = axis < len(moved) and 0 <= before[moved[axis]] * pixels[axis] <= length - size <= _THIN_BORDERS
    is_flat = all(x.is_plain(axis) and x.dtype.bits > 4 for x in (src, *output.tensors))
    if device.is_gpu or mode == "zeros" or not (is_thin and is_flat and length <= _LONGEST_ROW):
        return route.grid.launch(
            pad, _record(src, output, borders, mode, scalar_argument(fill), dtype or src.dtype, route)
        )
    vectors, rows = route.vectors._replace(may_bypass_cache=False), output.dst.sliced(axis, 0, 1)
    grid = schedule(rows, Vectors(device, axis), work=2 * ceil_div(length, width) + length - size)
    record = _record(src, output, borders, mode, 0, src.dtype, Walk(vectors, grid, Unrolled()))
    return grid.launch(pad_rows, PadRows(record, borders[axis], argument(length), width))


def _record(
    src: Operand, output: Output, borders: Sequence[Border], mode: str, fill: Any, dtype: DataType, route: Walk
) -> Pad:
    vectors, grid, repeats = route
    is_shifted = any(border.axis == vectors.axis and isinstance(border.before, Value) for border in borders)
    is_merged = not (src.is_plain(vectors.axis) or src.block(vectors.axis))  # so a vector may straddle two of its axes
    view = (vectors._replace(multiple=1) if is_shifted or is_merged else vectors).view(src)
    return Pad(grid.sweep, repeats, view, tuple(borders), mode, fill, dtype, output.epilogue(vectors))
