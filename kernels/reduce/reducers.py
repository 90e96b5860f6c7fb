"""What pooling makes of a window's taps. Each reducer starts a state, adds taps to it, and stores the result."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Value, all_of, argument, constant, index, maximum, select
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.total import Total
from gpudnn.kernels.window.sliding import Slide, Tap

from gpudnn.descriptors.types import INDEX, DataType, boolean, f32, f64, u8
from gpudnn.descriptors.window import Window

State = list[Value]


class Max(NamedTuple):
    """Its state is the greatest value so far, and with `indices` where that lies. PyTorch decides ties."""

    dtype: DataType
    epilogue: Epilogue
    indices: View | None

    @property
    def fill(self) -> Any:
        return -math.inf if self.dtype.is_float else self.dtype.lowest

    def start(self, width: int) -> State:
        return [constant(self.fill, self.dtype, width), constant(-1, INDEX, width)][: 2 if self.indices else 1]

    def add(self, state: State, tap: Tap) -> State:
        if not self.indices:
            return [maximum(state[0], tap.value)]
        best, position = state
        wins = all_of([tap.is_inside, (tap.value > best) | (tap.value != tap.value) | (position < 0)])
        return [select(wins, tap.value, best), select(wins, index(tap.position), position)]

    def add_all(self, state: State, taps: Sequence[Tap]) -> State:
        if self.indices:
            return reduce(self.add, taps, state)
        return [maximum(state[0], reduce(maximum, (tap.value for tap in taps)))]

    def merge(self, a: State, b: State) -> State:
        if not self.indices:
            return [maximum(a[0], b[0])]
        (x, i), (y, j) = a, b
        is_tie_won = (x == y) & (j >= 0) & ((j < i) | (i < 0))
        wins = (y > x) | is_tie_won | (y != y) & ((x == x) | (j > i))
        return [select(wins, y, x), select(wins, j, i)]

    def store(self, place: Place, state: State, slides: Sequence[Slide], firsts: Sequence[Index]) -> None:
        self.epilogue.store(place, state[0])
        if self.indices:
            self.indices.store(place, state[1].cast(self.indices.dtype))


class Mean(NamedTuple):
    """Divides by the number of taps between `bounds`, which take in the padding or leave it out."""

    dtype: DataType
    epilogue: Epilogue
    bounds: tuple[tuple[Index, Index], ...] | None  # None where every window has all of its taps between them
    is_long: bool

    @property
    def fill(self) -> Any:
        return 0

    def start(self, width: int) -> State:
        return [x for x in Total.zero(self.dtype, width, self.is_long) if x is not None]

    def add(self, state: State, tap: Tap) -> State:
        return [x for x in Total(state[0], state[-1] if self.is_long else None).plus(tap.value) if x is not None]

    def add_all(self, state: State, taps: Sequence[Tap]) -> State:
        """For a few taps, whose plain sum is accurate."""
        return self.add(state, taps[0]._replace(value=reduce(operator.add, (tap.value for tap in taps))))

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0], *a[1:]]

    def store(self, place: Place, state: State, slides: Sequence[Slide], firsts: Sequence[Index]) -> None:
        self.epilogue.store(place, state[0] / divisor(slides, firsts, self.bounds, self.dtype) if slides else state[0])


def divisor(slides: Sequence[Slide], firsts: Sequence[Index], bounds: Any, dtype: DataType) -> Value:
    """The number of taps that an average divides by, for the window that starts at `firsts`. It is never 0."""
    counts = [slide.kernel for slide in slides]
    if bounds:
        edges = zip(slides, firsts, bounds, strict=True)
        counts = [slide.taps_below(first, high) - slide.taps_below(first, low) for slide, first, (low, high) in edges]
    return index(maximum(math.prod(counts), 1)).cast(dtype)


def counted_bounds(windows: Sequence[Window], counts_padding: bool) -> tuple[tuple[Index, Index], ...] | None:
    bounds = [(-w.before, w.size + w.after) if counts_padding else (0, w.size + min(w.after, 0)) for w in windows]
    if all(low <= -w.before and w.reach <= high for w, (low, high) in zip(windows, bounds, strict=True)):
        return None
    return tuple((argument(low), argument(high)) for low, high in bounds)


@dataclass(frozen=True)
class Pooling:
    """A pooling problem. It is an average unless `counts_padding` is None."""

    src: Operand
    windows: tuple[Window, ...]
    output: Output
    indices: Operand | None = None
    counts_padding: bool | None = None

    @property
    def taps(self) -> int:
        return math.prod(window.kernel for window in self.windows)

    def reducer(self, vectors: Vectors, is_long: bool) -> Max | Mean:
        dtype, epilogue = self.src.dtype, self.output.epilogue(vectors)
        floating = f64 if dtype is f64 else f32
        if self.counts_padding is not None:
            return Mean(floating, epilogue, counted_bounds(self.windows, self.counts_padding), is_long)
        dtype = floating if dtype.is_float else u8 if dtype is boolean else dtype
        return Max(dtype, epilogue, vectors.target(self.indices) if self.indices else None)
