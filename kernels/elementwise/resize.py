"""Resizes some axes in one pass: each output is a weighted sum of the source positions that tables list."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, prod
from typing import Any, NamedTuple

from gpudnn.kernels.elementwise.gather import (
    FEW_CHANNELS,
    Repeats,
    Unrolled,
    arrangement,
    gather,
    permute,
    streamed,
    walk,
)
from gpudnn.kernels.elementwise.resize_table import Formula, Table, add_tables
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Lanes, Span, Value, argument, constant, fma, index, loop, maximum, select
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.plan import Plan

from gpudnn.descriptors.resampling import Resampling
from gpudnn.descriptors.types import DataType

_WINDOWS = (1, 2, 3, 5)  # how many vectors a CPU may load and permute, before loading lane by lane is faster


class Resizing(NamedTuple):
    src: Operand
    axes: dict[int, Resampling]  # those that change
    dtype: DataType  # of the sums
    output: Output


class Taps(NamedTuple):
    axis: int
    table: Table | Formula
    count: Index  # type: ignore[assignment]  # the taps are unrolled if it is a constant

    def total(self, output: Index, width: int, value_at: Callable[[Value], Value], zero: Value) -> Value:
        """For `width` neighbouring outputs. An antialiasing filter's spare taps must not bring in a NaN."""

        def add(total: Any, tap: Index) -> Any:
            positions, weight = self.table.tap(tap, output, width)
            value = value_at(positions)
            if weight is None:
                return value
            if isinstance(self.count, Value):
                return select(weight == 0, total, fma(weight, value, total))
            return weight * value if total is None else fma(weight, value, total)

        if isinstance(self.count, Value):
            return loop(Span(0, self.count), zero, add)
        total = None
        for tap in range(self.count):
            total = add(total, tap)
        return total  # type: ignore[return-value]


class SourceVectors(NamedTuple):
    """The vectors of the source that hold all the taps of a vector of outputs."""

    vectors: int
    lead: Index  # how far before the first lane's first tap another lane's may lie
    size: Index  # of the source


class Resize(NamedTuple):
    sweep: Sweep
    repeats: Repeats | Unrolled
    src: View
    across: tuple[Taps, ...]  # the axes along which all lanes of a vector have one position
    along: Taps | None  # and the vector's own
    window: SourceVectors | None
    shrinks: bool  # otherwise most taps read what an earlier output has, and need no prefetch
    dtype: DataType
    epilogue: Epilogue

    def _blend(self, place: Place, load: Callable[[Place], Value], axes: Sequence[Taps]) -> Value:
        if not axes:
            return convert(load(place), self.dtype)
        taps, *rest = axes

        def value_at(position: Value) -> Value:
            return self._blend(place.at_position(taps.axis, index(position)), load, rest)

        return taps.total(place.at[taps.axis], 1, value_at, constant(0, self.dtype, place.lanes.width))

    def _value(self, place: Place) -> Value:
        if self.along is None:
            return self._blend(place, partial(streamed, self.src) if self.shrinks else self.src.load, self.across)
        output, width = place.at[place.axis], place.lanes.width

        def gathered(positions: Value) -> Value:
            return self._blend(place, partial(gather, self.src, positions=positions), self.across)

        value_at = self._from_window(place) if self.window else gathered
        return self.along.total(output, width, value_at, constant(0, self.dtype, width))

    def _from_window(self, place: Place) -> Callable[[Value], Value]:
        """Blends whole vectors of the source across the other axes, and then only permutes for each tap."""
        assert self.along and self.window
        (count, lead, size), width = self.window, place.lanes.width
        start = maximum(index(self.along.table.tap(0, place.at[place.axis], 1)[0]) - lead, 0)
        parts = (
            place.at_position(place.axis, start + k * width)._replace(lanes=Lanes(width, size - start - k * width))
            for k in range(count)
        )
        window = [self._blend(part, partial(streamed, self.src), self.across) for part in parts]
        return lambda wanted: permute(window, wanted - start.cast(wanted.dtype))

    def compute(self, place: Place) -> None:
        self.repeats.store(self.epilogue, place, self._value)


def resize(p: Resize) -> None:
    for place in p.sweep.places():
        p.compute(place)


def _window(axis: Resampling, pixel: int, src: Operand, vectors: Vectors) -> SourceVectors | None:
    if vectors.device.is_gpu or vectors.width < 4 or src.dtype.bits == 4 or vectors.access(src) != "vector":
        return None
    distance = ceil(ceil_div(vectors.width - 1, pixel) * axis.step) + 2 * axis.has_rounding_errors
    span = (distance + axis.taps) * pixel + pixel - 1
    count = next((count for count in _WINDOWS if count * vectors.width >= span), None)
    return SourceVectors(count, argument(pixel - 1), argument(axis.size * pixel)) if count else None


def add_pass(plan: Plan, problem: Resizing) -> None:
    src, changes, dtype, output = problem
    groups = arrangement([*output.tensors, src], list(changes), 0 if plan.device.is_gpu else FEW_CHANNELS)
    axes = list(changes.values())
    pixels = [prod(src.shape[axis] for axis in group[1:]) for group in groups[: len(axes)]]
    src, output = src.arranged(*groups), output.arranged(*groups)
    loads = prod(axis.taps for axis in axes)
    vectors, grid, repeats = walk(output.dst, src, range(len(axes)), plan.device, loads)

    counts = (argument(axis.taps) if axis.is_antialiased else axis.taps for axis in axes)
    taps = list(map(Taps, range(len(axes)), add_tables(plan, axes, pixels, dtype), counts))
    along, window, reading = None, None, vectors
    if vectors.axis < len(axes):
        reading = vectors._replace(multiple=1)
        along, window = taps.pop(vectors.axis), _window(axes[vectors.axis], pixels[vectors.axis], src, reading)
    shrinks, epilogue = output.dst.size < 2 * src.size and not plan.device.is_gpu, output.epilogue(vectors)
    record = Resize(grid.sweep, repeats, reading.view(src), tuple(taps), along, window, shrinks, dtype, epilogue)
    plan.add(grid.launch(resize, record))
