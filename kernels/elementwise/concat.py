"""Concatenates in one launch: each vector of the result is loaded from the part that holds it."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from gpudnn.kernels.elementwise.gather import Repeats, Unrolled, arrangement, repeated_walk
from gpudnn.kernels.elementwise.interleave import Concatenation
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.language import Index, Launch, Value, argument, either
from gpudnn.kernels.layout.sweep import Sweep, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

_MOST_PARTS = 12


class Concat(NamedTuple):
    """Along axis 0."""

    sweep: Sweep
    repeats: Repeats | Unrolled
    parts: tuple[View, ...]
    starts: tuple[Index, ...]
    dtype: DataType
    epilogue: Epilogue

    def _among(self, low: int, high: int, place: Place) -> Value:
        """A binary search of the parts."""
        if high - low == 1:
            return convert(self.parts[low].load(place.at_position(0, place.at[0] - self.starts[low])), self.dtype)
        middle = (low + high) // 2
        halves = partial(self._among, low, middle, place), partial(self._among, middle, high, place)
        return either(place.at[0] < self.starts[middle], *halves)

    def copy(self, place: Place) -> None:
        self.repeats.store(self.epilogue, place, partial(self._among, 0, len(self.parts)))


def concat(p: Concat) -> None:
    for place in p.sweep.places():
        p.copy(place)


def objection(problem: Concatenation, device: Device) -> str | None:
    if (count := sum(part.size > 0 for part in problem.parts)) > _MOST_PARTS:
        return f"it takes at most {_MOST_PARTS} parts, not {count}"
    return None


def drawback(problem: Concatenation, device: Device) -> str | None:
    fastest = problem.output.dst.order()[0]
    if not device.is_gpu:
        return "a CPU copies part after part faster, and its launches are cheap"
    if any(part.shape[fastest] > 1 and part.stride(fastest) > 1 for part in problem.parts):
        return "a part runs along another axis than the result"
    return None


def launch(problem: Concatenation, device: Device) -> Launch:
    parts, output = [part for part in problem.parts if part.size], problem.output
    groups = arrangement([*output.tensors, *parts], [problem.axis], output.dst.size)
    parts, output = [part.arranged(*groups) for part in parts], output.arranged(*groups)
    axis, lengths = output.dst.order()[0], [part.shape[0] for part in parts]
    vectors = widest(device, axis, [output.dst, *parts], gcd(16, *lengths) if axis == 0 else 16)
    _, grid, repeats = repeated_walk(output.dst, vectors, parts, [0])
    starts = 0, *map(argument, accumulate(lengths[:-1]))
    views = tuple(map(vectors.view, parts))
    return grid.launch(concat, Concat(grid.sweep, repeats, views, starts, problem.dtype, output.epilogue(vectors)))
