"""Copies a source into a larger tensor, whose border holds a constant or a mirrored, repeated or wrapped image."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Value,
    all_of,
    argument,
    constant,
    either,
    index,
    maximum,
    minimum,
    vector,
    within,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.sliding import Slide

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window

MODES = ("zeros", "reflect", "replicate", "circular")


class Border(NamedTuple):
    axis: int
    size: Index  # of the source
    before: Index
    slide: Slide | None  # if the copy holds just the taps of each window, one window after another

    def source(self, position: Index) -> Index:
        """Where a position of the copy lies, counted from the start of the source."""
        return self.slide.position(*divmod(position, self.slide.kernel)) if self.slide else position - self.before

    def mapped(self, position: Index, mode: str) -> Index:
        """The source position that shows at this one."""
        if mode == "zeros":
            return position
        if mode == "replicate":
            return minimum(maximum(position, 0), self.size - 1)
        period = self.size if mode == "circular" else maximum(2 * self.size - 2, 1)
        phase = (position + period - self.before % period + self.before) % period
        return phase if mode == "circular" else minimum(phase, period - phase)


class Pad(NamedTuple):
    sweep: Sweep
    src: View
    dst: View
    borders: tuple[Border, ...]
    mode: str
    fill: Any  # a number, or a view of one

    def _fill(self) -> Value:
        fill = self.fill.load(Place((0,))) if isinstance(self.fill, View) else self.fill
        return convert(fill, self.dst.dtype) if isinstance(fill, Value) else constant(0, self.dst.dtype)

    def _load(self, place: Place, borders: Sequence[Border]) -> Value:
        at = list(place.at)
        is_inside = self.mode != "zeros" or all_of(within(at[border.axis], border.size) for border in borders)
        for border in borders:
            at[border.axis] = border.mapped(at[border.axis], self.mode)

        def load() -> Value:
            return convert(self.src.load(place._replace(at=tuple(at))), self.dst.dtype)

        return either(is_inside, load, lambda: self._fill().spread(place.lanes.width))

    def _in_source(self, place: Place) -> Place:
        at = list(place.at)
        for border in self.borders:
            at[border.axis] = border.source(at[border.axis])
        return place._replace(at=tuple(at))

    def copy(self, place: Place) -> None:
        source, width = self._in_source(place), place.lanes.width
        along = next((border for border in self.borders if border.axis == place.axis and width > 1), None)
        if along is None:
            self.dst.store(place, self._load(source, self.borders))
            return
        one = self._replace(src=self.src._replace(access="scattered"))

        def lane_by_lane() -> Value:
            places = (self._in_source(place.moved(place.axis, i))._replace(lanes=Lanes()) for i in range(width))
            return vector([one._load(each, self.borders) for each in places])

        first, others = index(source.at[place.axis]), [border for border in self.borders if border is not along]
        whole = partial(self._load, source._replace(lanes=Lanes(width)), others)
        is_whole = along.slide is None and (first >= 0) & (first + width <= along.size)
        self.dst.store(place, either(is_whole, whole, lane_by_lane))


def pad(p: Pad) -> None:
    for place in p.sweep.places():
        p.copy(place)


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
    """`src` lands at index `starts` of `dst`, and is cut off where it does not fit. A window asks for `over_copy`."""
    before = [start.before if isinstance(start, Window) else start for start in starts]
    slides = [Slide.of(x) if isinstance(x, Window) and _is_sparse(x) else None for x in starts]
    borders = tuple(
        Border(axis, argument(src.shape[axis]), argument(before[axis]) if before[axis] else 0, slides[axis])
        for axis in range(dst.rank)
        if before[axis] or slides[axis] or src.shape[axis] != dst.shape[axis]
    )
    axis = dst.order()[0]
    vectors = widest(device, axis, [dst], min(16, power_of_two_above(dst.shape[axis])))
    is_merged = not (src.is_plain(axis) or src.block(axis))  # so that a vector may straddle two of its axes
    reading = vectors._replace(multiple=1) if before[axis] or is_merged else vectors
    value = reading._replace(width=1).view(fill) if isinstance(fill, Operand) else argument(fill) if fill else 0
    grid = schedule(dst, vectors, work=2)
    return grid.launch(pad, Pad(grid.sweep, reading.view(src), vectors.target(dst), borders, mode, value))
