"""Image filters: windows that move one element at a time, over a source whose border is read in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import (
    Index,
    Pointer,
    Span,
    Truth,
    Value,
    argument,
    buffer,
    constant,
    either,
    fma,
    index,
    loop,
    maximum,
    minimum,
    select,
    within,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.math.convert import convert, truncate
from gpudnn.kernels.window.sliding import period_of

from gpudnn.descriptors.numbers import Known, Scalar
from gpudnn.descriptors.types import UNSIGNED, DataType, boolean, s32, s64, u8, u32, u64
from gpudnn.descriptors.window import Window

MOST_PLAIN_TERMS = 2048  # whose sum stays accurate in f32
Operation = Literal["dot", "sum", "max", "min"]
Vectors = list[Value]  # that lie side by side, and are computed together
Read = Callable[[Index], Vectors]  # at a position along the filtered axis


class Stage(NamedTuple):
    """The window along one axis. Its mode is one of `pad.MODES`, and "zeros" pads with the filter's `fill`."""

    axis: int
    window: Window
    mode: str = "zeros"
    scale: float = 1.0  # of a sum of floats. A sum of integers is divided by the window's length
    first_weight: int = 0

    def flipped(self) -> Stage:
        return self._replace(window=replace(self.window, before=self.window.after, after=self.window.before))


@dataclass(frozen=True)
class Filter:
    """One pass for each stage, in order; or with `taps`, one pass with a window over all of their axes."""

    src: Operand
    stages: tuple[Stage, ...]
    operation: Operation
    dtype: DataType  # that it computes in
    stored: DataType  # that each pass's result takes. An integer type truncates and wraps, as a C cast does
    fill: Scalar | Known
    output: Output
    # In `dtype`: one for each tap of each stage, or for each of `taps`. "max" and "min" add them, and integers wrap.
    weights: Operand | None = None
    taps: Operand | None = None  # s32 (tap, stage): the positions in the window that take part
    commutes: bool = False  # whether the stages may run in any order
    is_bounded: bool = False  # whether every sum is known to be within the range of s32


def extreme(operation: Operation, dtype: DataType) -> float:
    """The value that changes no result."""
    if operation in ("dot", "sum"):
        return 0
    if dtype.is_float:
        return -math.inf if operation == "max" else math.inf
    return dtype.lowest if operation == "max" else dtype.highest


class Edge(NamedTuple):
    """A stage's geometry in a kernel. All of it is passed at launch, so no size or mode compiles anything."""

    size: Index
    outputs: Index
    kernel: Index
    before: Index
    is_filled: Index
    # A position is clamped, moved up by whole periods, wrapped, and mirrored if it is then past the end.
    lowest: Index
    highest: Index
    shift: Index | None  # None where no position is more than a period away, which spares a GPU the division
    period: Index
    mirror: Index

    @staticmethod
    def of(stage: Stage, is_gpu: bool = False) -> Edge:
        window, size = stage.window, stage.window.size
        period = period_of(stage.mode, size)
        mapping = (0, size - 1, 0, size, 0)
        if period:
            shift = ceil_div(window.before, period) * period
            mapping = -window.before, window.reach, shift, period, period - (stage.mode == "symmetric")
        geometry = size, window.outputs, window.kernel, window.before, int(stage.mode == "zeros")
        edge = Edge(*map(argument, (*geometry, *mapping)))
        is_near = not period or (window.before <= period and window.reach < 2 * period)
        return edge._replace(shift=None) if is_gpu and is_near else edge

    def source(self, position: Index) -> Index:
        """The position in the source that shows at this one. It always exists."""

        def outside() -> Index:
            at = minimum(maximum(position, self.lowest), self.highest)
            if self.shift is None:
                at = select(at < 0, at + self.period, select(at < self.period, at, at - self.period))
            else:
                at = (at + self.shift) % self.period
            return index(select(at < self.size, at, self.mirror - at))

        return index(either(self.shift is not None and within(position, self.size), lambda: index(position), outside))

    def shows_source(self, position: Index) -> Truth:
        return within(position, self.size) | (self.is_filled == 0)

    def is_interior(self, first: Index, count: int) -> Truth:
        """Whether the windows of `count` outputs lie wholly inside the source."""
        return (first >= self.before) & (first - self.before + self.kernel + (count - 1) <= self.size)


class Reciprocal(NamedTuple):
    """Divides by a window's length, as a multiplication. It is exact for sums that leave their top bit clear."""

    multiplier: Value
    shift: Value

    @staticmethod
    def of(length: int, dtype: DataType) -> Reciprocal:
        shift = (length - 1).bit_length() - 1
        return Reciprocal(argument(ceil_div(1 << dtype.bits + shift, length), u32), argument(shift, u32))

    def times(self, total: Value) -> Value:
        dtype, wide = total.dtype, UNSIGNED[2 * total.dtype.bits]
        # The top bit is zero. It keeps LLVM from widening the multiplier outside the loop, and so missing `pmulhuw`.
        product = total.cast(wide) * (self.multiplier.cast(dtype) | total >> dtype.bits - 1).cast(wide)
        return (product >> dtype.bits).cast(dtype) >> self.shift.cast(dtype)


class Arithmetic(NamedTuple):
    """What a pass does with the values under its window."""

    operation: Operation
    dtype: DataType
    stored: DataType
    weights: Pointer | None
    first_weight: Index
    scale: Value | Reciprocal | None
    is_bounded: bool

    @staticmethod
    def of(problem: Filter, stage: Stage) -> Arithmetic:
        weights = buffer(problem.weights.name, problem.dtype, problem.weights.reach) if problem.weights else None
        first_weight = argument(stage.first_weight) if weights else 0
        scale, dtype = None, problem.dtype
        if problem.operation == "sum":
            scale = argument(stage.scale, dtype) if dtype.is_float else Reciprocal.of(stage.window.kernel, dtype)
        return Arithmetic(problem.operation, dtype, problem.stored, weights, first_weight, scale, problem.is_bounded)

    def start(self, count: int, width: int) -> Vectors:
        return [constant(extreme(self.operation, self.dtype), self.dtype, width)] * count

    def add(self, totals: Vectors, values: Vectors, tap: Index = 0) -> Vectors:
        if self.weights is not None:
            weight = self.weights.load(self.first_weight + tap)
            if self.operation == "dot":
                return [fma(x, weight, total) for total, x in zip(totals, values, strict=True)]
            values = [x + weight for x in values]
        combine = {"sum": Value.__add__, "max": maximum, "min": minimum}[self.operation]
        return list(map(combine, totals, values))

    def over(self, totals: Vectors, taps: Span, read: Read) -> Vectors:
        return loop(taps, totals, lambda totals, tap: self.add(totals, read(tap), tap))

    def finish(self, total: Value) -> Value:
        if isinstance(self.scale, Reciprocal):
            return self.scale.times(total).cast(self.stored)
        total = total if self.scale is None else total * self.scale
        if self.stored.is_float or self.stored is self.dtype:
            return convert(total, self.stored)
        total = total.cast(s32) if self.is_bounded else total
        return convert(truncate(total, u8 if self.stored is boolean else self.stored), self.stored)

    def sliding(self, read: Read, kernel: Index, run: int, start: Vectors) -> list[Vectors]:
        """`run` neighbouring windows. Their values move through registers, so each is loaded once."""

        def step(state: tuple[list[Vectors], list[Vectors]], tap: Index) -> tuple[list[Vectors], list[Vectors]]:
            totals, values = state[0], [*state[1], read(tap + (run - 1))]
            return [self.add(total, x, tap) for total, x in zip(totals, values, strict=True)], values[1:]

        return loop(Span(0, kernel), ([start] * run, [read(tap) for tap in range(run - 1)]), step)[0]

    def sharing(self, read: Read, kernel: Index, run: int, start: Vectors) -> list[Vectors]:
        """The same without weights, for `run <= kernel`. Each window is a suffix, their common taps, and a prefix."""
        totals, prefix = [self.over(start, Span(run - 1, kernel), read)], start
        for tap in reversed(range(run - 1)):
            totals.insert(0, self.add(totals[0], read(tap)))
        for output in range(1, run):
            prefix = self.add(prefix, read(kernel + (output - 1)))
            totals[output] = self.add(totals[output], prefix)
        return totals


class Taps(NamedTuple):
    """A window of any shape, as a list of positions."""

    table: Pointer
    total: Index
    columns: tuple[int, ...]  # of the table, for the kernel's axes in its own order

    @staticmethod
    def of(problem: Filter, stages: Sequence[Stage]) -> Taps | None:
        if problem.taps is None:
            return None
        table = buffer(problem.taps.name, s32, problem.taps.reach)
        return Taps(table, argument(problem.taps.shape[0]), tuple(map(problem.stages.index, stages)))

    def position(self, tap: Index) -> list[Index]:
        return [index(self.table.load(tap * len(self.columns) + column)) for column in self.columns]


def fill_type(dtype: DataType) -> DataType:
    """In which a kernel that computes in `dtype` is passed its fill."""
    return dtype if dtype.is_float or dtype is u64 else s64


def slowest_first(operand: Operand) -> list[int]:
    return operand.order()[::-1]
