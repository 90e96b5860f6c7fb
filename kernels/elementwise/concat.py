"""Concatenates in one launch: each vector of the result is loaded from the part that holds it."""

from __future__ import annotations

from functools import partial
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from gpudnn.kernels.elementwise.gather import Repeats, Unrolled, arrangement, repeated_walk
from gpudnn.kernels.elementwise.interleave import Concatenation
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Launch, Value, argument, either
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

_MOST_PARTS = 12
_LAUNCH_VECTORS = 1024  # that a CPU copies in about the time of a launch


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


def _arranged(problem: Concatenation, device: Device) -> tuple[list[Operand], Output, Vectors]:
    """No vector straddles two parts."""
    parts, output = [part for part in problem.parts if part.size], problem.output
    groups = arrangement([*output.tensors, *parts], [problem.axis], output.dst.size)
    parts, output = [part.arranged(*groups) for part in parts], output.arranged(*groups)
    axis, lengths = output.dst.order()[0], [part.shape[0] for part in parts]
    tensors, dtype = [*output.tensors, *parts], output.dst.dtype
    is_copy = not output.steps and all(x.dtype is dtype and x.is_plain(0) and x.stride(0) == 1 for x in tensors)
    if is_copy and axis == 0 and dtype.bits > 4 and not device.is_gpu:  # a cache line at a time, whatever the type
        return parts, output, Vectors(device, axis, gcd(512 // dtype.bits, *lengths))
    return parts, output, widest(device, axis, [output.dst, *parts], gcd(16, *lengths) if axis == 0 else 16)


def drawback(problem: Concatenation, device: Device) -> str | None:
    dst = problem.output.dst
    if any(part.shape[dst.order()[0]] > 1 and part.stride(dst.order()[0]) > 1 for part in problem.parts):
        return "a part runs along another axis than the result"
    vectors = _arranged(problem, device)[2]
    is_narrow = dst.dtype.nbytes(vectors.width) < device.vector_bytes
    if not device.is_gpu and is_narrow and dst.size > _LAUNCH_VECTORS * len(problem.parts) * vectors.width:
        return f"vectors of {vectors.width} would cost a CPU more than a launch for each part"
    return None


def launch(problem: Concatenation, device: Device) -> Launch:
    parts, output, vectors = _arranged(problem, device)
    lengths, vectors = [part.shape[0] for part in parts], vectors._replace(may_bypass_cache=True)
    _, grid, repeats = repeated_walk(output.dst, vectors, parts, [0])
    starts = 0, *map(argument, accumulate(lengths[:-1]))
    views = tuple(map(vectors.view, parts))
    return grid.launch(concat, Concat(grid.sweep, repeats, views, starts, problem.dtype, output.epilogue(vectors)))
