"""`Lines`: tensors whose last axis a launch is to walk, and the `Route` on which it does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.elementwise.gather import doubled
from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.layout.sweep import ALONE, Schedule, Team, ceil_div, power_of_two_above, schedule
from gpudnn.kernels.layout.view import MOST_INTERLEAVED, Vectors
from gpudnn.kernels.reduce.walk import Walk

BUNDLE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # that short lines are compiled for
MOST_BUNDLES = 256  # that one worker adds in turn, if its reducer drifts
GATHERED_LINE = 24  # elements, which a CPU gathers in less time than it merges the lanes of a state of several fields
_PEELED_STEPS, _LEAST_PEELED = 12, 1 << 19  # the vectors in a line, and the elements in all, for which peeling pays
_FEW_BUNDLES = 32  # whose plain sum is accurate
Groups = Sequence[Sequence[int]]


class Route(NamedTuple):
    walk: Walk
    schedule: Schedule
    elements: Vectors  # for the tensors that have the lines
    results: Vectors  # for those that have an element for each line, or for each of its segments
    segments: int
    is_long: bool  # whether a worker adds so many bundles in turn that a sum needs compensation

    def prefetching(self, bytes_ahead: int, cache_level: int = 1, is_dense: bool = False) -> Route:
        walk = self.walk._replace(bytes_ahead=argument(bytes_ahead), cache_level=cache_level, is_dense=is_dense)
        return self._replace(walk=walk)


@dataclass(frozen=True)
class Lines:
    tensors: tuple[Operand, ...]
    order: tuple[int, ...]  # of the axes that a sweep visits, and of the last, from fastest to slowest
    device: Device
    dtype: DataType  # of the arithmetic
    cost: int  # in vector operations for each vector
    widest: int = 16
    short: int = MOST_INTERLEAVED  # the longest line that a CPU takes across, to fill its lanes
    few: int = 1  # neighbouring lines that are too few to take across
    lengths_vary: bool = False  # with the image, so that a GPU prefers kernels that serve many of them

    @staticmethod
    def of(
        tensors: Sequence[Operand], groups: Groups, order: Sequence[int], device: Device, dtype: DataType, cost: int
    ) -> Lines:
        """From tensors whose axes, which run from fastest to slowest in `order`, are first merged into `groups`."""
        ranks = [min(map(order.index, group), default=len(order)) for group in groups]
        merged = tuple(sorted(range(len(groups)), key=ranks.__getitem__))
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
        short = 1 if self.device.is_gpu else self.short
        axes = [axis for axis in self.order if self.shape[axis] > (short if axis == self.last else self.few)]
        gaps = {axis: sum(min(max(abs(x.stride(axis)), 1), 64) for x in self.tensors) for axis in axes}
        axis = min(gaps, key=gaps.__getitem__, default=self.last)
        if self.device.is_gpu:
            return self._gpu_vectors(axis)
        return Vectors(self.device, axis, min(self._cpu_width(axis), self.widest))

    def _cpu_width(self, axis: int) -> int:
        device = doubled(self.device) if self.shape[axis] >= 32 else self.device
        full = device.vector_bytes * 8 // max(32, *(x.dtype.bits for x in self.tensors))
        is_near = any(0 < x.stride(axis) <= GATHERED_LINE for x in self.tensors)
        blocks = [block for x in self.tensors if (block := x.block(axis)) and block in (4, 8)]
        return min(full if is_near else min(full, 4), power_of_two_above(self.shape[axis]), *blocks)

    def _gpu_vectors(self, axis: int) -> Vectors:
        """They are aligned in the first tensor that runs along the axis. They tile it, or else its ends are peeled."""
        first = next((x for x in self.tensors if x.stride(axis) == 1), None)
        if first is None:
            return Vectors(self.device, axis)
        width = widest = min(self.device.lanes(first.dtype), 8 if axis == self.last else 4, self.widest)
        while width > 1 and (first.shape[axis] % width or Vectors(self.device, axis, width).access(first) != "vector"):
            width //= 2
        width = 1 if (width, first.dtype.bits) == (2, 32) else width  # which gains too little to be worth its kernels
        widest = min(widest, power_of_two_above(first.shape[axis] // _PEELED_STEPS + 1) // 2)
        is_dense = axis == self.last and first.is_plain(axis) and first.dtype.bits > 4 and not first.skew
        if is_dense and widest > 1 and (self.lengths_vary or (widest >= 4 * width and first.size >= _LEAST_PEELED)):
            return Vectors(self.device, axis, widest, aligned_in=first)
        return Vectors(self.device, axis, width)

    @property
    def is_along(self) -> bool:
        return self.vectors.axis == self.last

    @property
    def steps(self) -> int:
        """The vectors in a line."""
        return -(-self.shape[-1] // (self.vectors.width if self.is_along else 1))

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
        """A line that fits in one bundle gets a smaller one if it can. There may be fewer segments than are asked."""
        length, width = self.shape[-1], self.vectors.width if self.is_along else 1
        step, whole, aligned_in = team.size * width, None, self.vectors.aligned_in
        bundles = ceil_div(length, segments * bundle * step)
        segment = bundles * bundle * step if segments > 1 else None
        segments = ceil_div(length, segment) if segment else 1
        if may_be_short and 0 < length <= bundle * step:
            bundle = next(size for size in BUNDLE_SIZES if size * step >= length)
            body = length - (2 * width - 2 if aligned_in else 0)
            whole = max(size for size in (0, *BUNDLE_SIZES) if size * step <= body)
        shared = argument(segment) if segment and segments > 1 else None
        walk = Walk(argument(length), shared, width, bundle, whole, team, neighbours)
        walk = walk._replace(aligned_in=self.vectors.view(aligned_in)) if aligned_in else walk
        results, sweep = self._schedule(team, neighbours, segments)
        return Route(walk, sweep, self.vectors, results, segments, bundles > _FEW_BUNDLES)

    def _schedule(self, team: Team, neighbours: int, segments: int) -> tuple[Vectors, Schedule]:
        """Over the lines and their segments."""
        order = [axis for axis in self.order if axis != self.last or segments > 1] or [self.last]
        results = Vectors(self.device, order[0]) if self.is_along else self.vectors
        # With nothing to stream, a CPU stays with the long lines that it has in its cache, and sweeps the rest first.
        stays = not (self.device.is_gpu or self.streams or self.is_along) and self.steps >= 32
        order.sort(key=lambda axis: axis != results.axis, reverse=stays)
        shape = (*self.shape[:-1], segments)
        like = replace(self.tensors[0], shape=shape, axes=tuple((Digit(size, 1),) for size in shape))
        vectors = neighbours * ceil_div(prod(self.shape), self.places * segments * self.vectors.width)
        steps, work = {results.axis: neighbours * results.width}, self.cost * (vectors + 2)
        return results, schedule(like, results, steps=steps, work=work, team=team, order=order, is_size_fixed=True)
