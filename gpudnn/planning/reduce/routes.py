"""Chooses how a launch walks its lines: the axis of its vectors, its bundles, and how many workers share a line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.layout.sweep import (
    ALONE,
    GROUP_LANES,
    Schedule,
    Team,
    ceil_div,
    cpu_groups,
    power_of_two_above,
    schedule,
)
from gpudnn.kernels.layout.view import MOST_INTERLEAVED, Vectors
from gpudnn.kernels.reduce.walk import Walk

_MOST_BUNDLES = 256  # that one worker adds in turn, which bounds the error of the reducers that are not compensated
_FEW_BUNDLES = 32  # whose plain sum is accurate
_BUNDLE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # that a GPU compiles short lines for
_HELD_BYTES = 128  # of a line, in the registers of each work-item
_RESIDENT_ITEMS = 1024  # work-items for each multiprocessor, whose loads keep the memory busy
_COSTLY = 7  # operations for each vector, from which on a reducer keeps many values in registers
_GATHERED_LINE = 24  # elements, which a CPU gathers in less time than it merges the lanes of a costly reducer
_SMALL = 1 << 20  # elements, below which a GPU is short of work-items rather than of bandwidth
_DENSE_BYTES = 256 << 10  # of a segment, so that it and the next, which is being prefetched, fit in a core's L2
_STRIDED_ROWS = 64  # that a CPU reads side by side before it moves on along them
Groups = Sequence[Sequence[int]]


class Route(NamedTuple):
    walk: Walk
    schedule: Schedule
    elements: Vectors  # for the tensors that have the lines
    results: Vectors  # for those that have an element for each line, or for each of its segments
    segments: int
    is_long: bool  # whether a worker adds so many bundles in turn that a sum needs compensation


@dataclass(frozen=True)
class Lines:
    """Tensors whose last axis is to be walked."""

    tensors: tuple[Operand, ...]
    order: tuple[int, ...]  # of the axes that a sweep visits, and of the last, from fastest to slowest
    device: Device
    dtype: DataType  # of the arithmetic
    cost: int  # in vector operations for each vector
    widest: int = 16
    short: int = MOST_INTERLEAVED  # the longest line that a CPU takes across, to fill its lanes

    @staticmethod
    def of(
        tensors: Sequence[Operand], groups: Groups, order: Sequence[int], device: Device, dtype: DataType, cost: int
    ) -> Lines:
        """From tensors whose axes, which run from fastest to slowest in `order`, are first merged into `groups`."""
        places = [min(map(order.index, group), default=len(order)) for group in groups]
        merged = tuple(sorted(range(len(groups)), key=places.__getitem__))
        return Lines(tuple(x.arranged(*groups) for x in tensors), merged, device, dtype, cost)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensors[0].shape

    @property
    def last(self) -> int:
        return len(self.shape) - 1

    @property
    def streams(self) -> list[Operand]:
        """The tensors that come from memory. A broadcast one is read many times, and so from the cache."""
        return [x for x in self.tensors if not x.is_broadcast]

    @cached_property
    def vectors(self) -> Vectors:
        """Along the axis where neighbours lie closest."""
        least = 2 if self.device.is_gpu else self.short + 1
        axes = [axis for axis in self.order if self.shape[axis] >= (least if axis == self.last else 2)]
        gaps = {axis: sum(min(max(abs(x.stride(axis)), 1), 64) for x in self.tensors) for axis in axes}
        axis = min(gaps, key=gaps.__getitem__, default=self.last)
        found = (_gpu_vectors if self.device.is_gpu else _cpu_vectors)(self.tensors, axis, self.device)
        return found._replace(width=min(found.width, self.widest))

    @property
    def is_along(self) -> bool:
        return self.vectors.axis == self.last

    @property
    def steps(self) -> int:
        """The vectors in a line."""
        return ceil_div(self.shape[-1], self.vectors.width if self.is_along else 1)  # type: ignore[no-any-return]

    @property
    def columns(self) -> int:
        """The vectors across neighbouring lines."""
        return 1 if self.is_along else ceil_div(self.shape[self.vectors.axis], self.vectors.width)

    @property
    def places(self) -> int:
        return self.columns * prod(self.shape[axis] for axis in set(self.order) - {self.last, self.vectors.axis})

    def route(
        self, bundle: int, team: Team = ALONE, neighbours: int = 1, segments: int = 1, may_be_short: bool = True
    ) -> Route:
        device, elements, length = self.device, self.vectors, self.shape[-1]
        width = elements.width if self.is_along else 1
        step, whole = team.size * width, None
        segment = ceil_div(length, segments * bundle * step) * bundle * step
        segments = ceil_div(length, segment) if segments > 1 else 1
        if may_be_short and 0 < length <= (bundle if device.is_gpu else min(bundle, 4)) * step:
            bundle = next(size for size in _BUNDLE_SIZES if size * step >= length)
            whole = max(size for size in (0, *_BUNDLE_SIZES) if size * step <= length)
        ahead = self._bytes_ahead(neighbours)
        walk = Walk(
            argument(length), argument(segment) if segments > 1 else None, width, bundle, whole, team, neighbours, ahead
        )

        order = [axis for axis in self.order if axis != self.last or segments > 1] or [self.last]
        results = Vectors(device, order[0]) if self.is_along else elements
        # With nothing to stream, a CPU stays with the vectors that it has loaded, and sweeps the other axes first.
        stays = not (device.is_gpu or self.streams or self.is_along) and length >= 32
        order.sort(key=lambda axis: axis != results.axis, reverse=stays)
        shape = (*self.shape[:-1], segments)
        like = replace(self.tensors[0], shape=shape, axes=tuple((Digit(size, 1),) for size in shape))
        work = self.cost * neighbours * ceil_div(prod(self.shape), max(self.places * segments * elements.width, 1)) + 8
        steps = {results.axis: neighbours * results.width}
        sweep = schedule(like, results, steps=steps, work=work, team=team, order=order, is_size_fixed=True)
        return Route(walk, sweep, elements, results, segments, segment > _FEW_BUNDLES * bundle * step)

    def is_strided(self, neighbours: int) -> bool:
        """Whether a place reads short runs that lie far apart."""
        run = neighbours * self.vectors.width
        return not self.is_along and any(abs(x.stride(self.last)) > 2 * run for x in self.streams)

    def _bytes_ahead(self, neighbours: int) -> int | None:
        return None if self.device.is_gpu or not self.streams else 512 if self.is_strided(neighbours) else 8192


def _cpu_vectors(tensors: Sequence[Operand], axis: int, device: Device) -> Vectors:
    width = min(
        device.vector_bytes * 8 // max(32, *(x.dtype.bits for x in tensors)), power_of_two_above(tensors[0].shape[axis])
    )
    if not any(0 < x.stride(axis) <= _GATHERED_LINE for x in tensors):
        width = min(width, 4)
    return Vectors(device, axis, min(width, *(x.block(axis) if x.block(axis) in (4, 8) else width for x in tensors)))  # type: ignore[type-var, arg-type]


def _gpu_vectors(tensors: Sequence[Operand], axis: int, device: Device) -> Vectors:
    """They tile the axis, and are aligned in the first tensor that runs along it."""
    streams = [x for x in tensors if x.stride(axis) == 1]
    if not streams:
        return Vectors(device, axis)
    width = min(device.vector_bytes * 8 // streams[0].dtype.bits, 8 if axis == streams[0].rank - 1 else 4)
    while width > 1 and (streams[0].shape[axis] % width or Vectors(device, axis, width).access(streams[0]) != "vector"):
        width //= 2
    return Vectors(device, axis, width)


def cpu_neighbours(lines: Lines, most: int) -> int:
    is_plain = all(x.is_plain(lines.vectors.axis) and x.stride(lines.vectors.axis) in (0, 1) for x in lines.tensors)
    return min(most, 1 << max(lines.columns.bit_length() - 1, 0)) if is_plain and lines.steps > 4 else 1


def _dense_row_bytes(lines: Lines) -> int:
    """Of a row across the lines, if such rows follow one another and a few of them fit in the cache. Else 0."""
    axis, first = lines.vectors.axis, lines.tensors[0]
    is_dense = all(
        x.is_plain(axis) and (x.stride(axis), x.stride(lines.last)) == (1, x.shape[axis]) for x in lines.tensors
    )
    row_bytes = first.dtype.nbytes(first.shape[axis])
    return row_bytes if is_dense and row_bytes * _STRIDED_ROWS <= 2 * _DENSE_BYTES and not lines.is_along else 0


def _cpu_route(lines: Lines, fields: int) -> Route:
    """Lines are cut into segments where they are too few for the threads, or where rows would be read too far apart."""
    device, unrolled = lines.device, max(1, min(16, 320 // lines.cost))
    neighbours = cpu_neighbours(lines, max(1, min(unrolled // 4, device.registers // 4 // fields)))
    bundle = min(8 if lines.steps >= 32 else 4, 1 << (unrolled // neighbours).bit_length() - 1)
    groups = min(cpu_groups(device, lines.places * lines.steps * lines.cost), 4 * device.units)
    segments = min(ceil_div(groups * neighbours, lines.places), lines.steps // 64)
    longest = (
        _STRIDED_ROWS if lines.is_strided(neighbours) and lines.steps >= 2 * _STRIDED_ROWS else _MOST_BUNDLES * bundle
    )
    row_bytes = _dense_row_bytes(lines)
    if row_bytes:
        longest = min(_MOST_BUNDLES * bundle, max(_DENSE_BYTES // row_bytes, _STRIDED_ROWS))
    route = lines.route(bundle, ALONE, neighbours, max(segments, ceil_div(lines.steps, longest), 1))
    if not row_bytes:
        return route
    walk = route.walk._replace(is_dense=True)
    if lines.is_strided(neighbours):
        walk = walk._replace(bytes_ahead=argument(ceil_div(lines.steps, route.segments) * row_bytes), cache_level=2)
    return route._replace(walk=walk)


def _filling(lines: Lines, size: int, most: int) -> int:
    """A team's size, raised towards `most` while the device would be short of work."""
    return max(size, min(most, power_of_two_above(_RESIDENT_ITEMS * lines.device.units // lines.places)))


def _gpu_route(lines: Lines) -> Route:
    """Lines are cut into segments only where the wait for them would outlast another launch."""
    device, steps, group = lines.device, lines.steps, min(GROUP_LANES, lines.device.group_lanes)
    bundle = max(1, min(4 if lines.vectors.width * lines.tensors[0].dtype.bits >= 128 else 8, 160 // lines.cost))
    one_trip = power_of_two_above(ceil_div(steps, bundle))
    if lines.is_along:  # a team within a sub-group needs no barrier, and larger bundles save it a second trip
        size = min(one_trip, max(32, one_trip // (2 if lines.cost < _COSTLY else 4)), group)
        size = _filling(lines, size, min(group, power_of_two_above(steps)))
        bundle *= 2 if lines.cost < _COSTLY and steps <= 2 * size * bundle else 1
    else:
        side_by_side = min(8 if prod(lines.shape) <= _SMALL else 32, power_of_two_above(lines.columns))
        size = _filling(lines, 1, min(group // side_by_side, one_trip))
    groups, trips = ceil_div(lines.places * size, group), ceil_div(steps, size * bundle)
    filled = _RESIDENT_ITEMS // group * device.units
    segments = min(ceil_div(2 * filled, groups), trips // 2) if groups < filled and trips > 8 else 1
    team = Team(size, group // size, not lines.is_along)
    return lines.route(bundle, team, segments=max(segments, ceil_div(trips, _MOST_BUNDLES)))


def reducing_route(lines: Lines, fields: int) -> Route:
    """For a reducer whose state has this many fields."""
    if lines.device.is_gpu:
        return _gpu_route(lines)
    is_one_stream = len(lines.streams) == len(lines.tensors) == 1
    return _cpu_route(replace(lines, short=_GATHERED_LINE) if fields > 1 and is_one_stream else lines, fields)


TUNE = dict(team=8, least=4, count=32, most=512)


def _held(lines: Lines) -> int:
    """How many vectors a work-item holds at most."""
    return min(_HELD_BYTES * 8 // (lines.dtype.bits * lines.vectors.width), _BUNDLE_SIZES[-1])


def _holding_along(lines: Lines, usual: int) -> Team:
    """A work-item holds half of what it can, until teams are as large as the usual work-group."""
    size = power_of_two_above(ceil_div(lines.steps, _held(lines)))
    size = size if size >= usual else power_of_two_above(ceil_div(2 * lines.steps, _held(lines)))
    size = _filling(lines, size, min(usual, power_of_two_above(lines.steps)))
    return Team(size, max(usual // size, 1))


def _holding_across(lines: Lines, usual: int) -> Team:
    size = power_of_two_above(ceil_div(lines.steps, _held(lines)))
    size = _filling(lines, size, min(usual // 8, power_of_two_above(lines.steps)))
    side_by_side = min(TUNE["count"], power_of_two_above(lines.columns), max(TUNE["most"] // size, 8))
    return Team(size, max(usual // size, side_by_side), is_interleaved=True)


def holding_route(lines: Lines) -> Route | None:
    """One on which each line stays in registers, if there is one."""
    device, usual = lines.device, min(GROUP_LANES, lines.device.group_lanes)
    if not device.is_gpu:
        return lines.route(4) if lines.steps <= 4 else None
    # Each lane of a vector across lines has its own states to merge, so longer lines get narrower vectors.
    while (
        not lines.is_along
        and lines.steps > TUNE["team"] * _held(lines)
        and lines.tensors[0].dtype.nbytes(lines.vectors.width) > TUNE["least"]
        and lines.vectors.width > 1
    ):
        lines = replace(lines, widest=lines.vectors.width // 2)
    team = (_holding_along if lines.is_along else _holding_across)(lines, usual)
    largest = min(device.group_lanes, 1024 if lines.is_along and device.sub_group_sizes == (32,) else 512)
    return lines.route(_held(lines), team) if team.size * team.count <= largest else None
