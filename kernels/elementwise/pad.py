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

from gpudnn.descriptors.device import Device

MODES = ("zeros", "reflect", "replicate", "circular")


class Border(NamedTuple):
    axis: int
    size: Index  # of the source
    before: Index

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

    def copy(self, place: Place) -> None:
        source, width = place, place.lanes.width
        for border in self.borders:
            source = source.moved(border.axis, -border.before)
        along = next((border for border in self.borders if border.axis == place.axis and width > 1), None)
        if along is None:
            self.dst.store(place, self._load(source, self.borders))
            return
        one = self._replace(src=self.src._replace(access="scattered"))

        def lane_by_lane() -> Value:
            return vector(
                [one._load(source.moved(place.axis, i)._replace(lanes=Lanes()), self.borders) for i in range(width)]
            )

        first, others = index(source.at[place.axis]), [border for border in self.borders if border is not along]
        whole = partial(self._load, source._replace(lanes=Lanes(width)), others)
        self.dst.store(place, either((first >= 0) & (first + width <= along.size), whole, lane_by_lane))


def pad(p: Pad) -> None:
    for row in p.sweep.rows():
        for column in p.sweep.columns():
            p.copy(p.sweep.locate(row, column))


def launch(
    src: Operand, dst: Operand, before: Sequence[int], device: Device, mode: str = "zeros", fill: Operand | int = 0
) -> Launch:
    """`src` lands at index `before` of `dst`, and is cut off where it does not fit."""
    axes = [axis for axis in range(dst.rank) if before[axis] or src.shape[axis] != dst.shape[axis]]
    borders = tuple(
        Border(axis, argument(src.shape[axis]), argument(before[axis]) if before[axis] else 0) for axis in axes
    )
    axis = dst.order()[0]
    vectors = widest(device, axis, [dst], min(16, power_of_two_above(dst.shape[axis])))
    is_merged = not (src.is_plain(axis) or src.block(axis))  # from axes whose sizes must not change the kernel
    reading = vectors._replace(multiple=1) if before[axis] or is_merged else vectors
    value = reading._replace(width=1).view(fill) if isinstance(fill, Operand) else argument(fill) if fill else 0
    grid = schedule(dst, vectors, work=2)
    return grid.launch(pad, Pad(grid.sweep, reading.view(src), vectors.target(dst), borders, mode, value))
