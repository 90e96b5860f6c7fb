"""Reducers: what a reduction or a pooling window makes of its elements.

A reducer is a frozen value. It turns a few elements into a partial result, its *state*, and merges two states into one.
Merging is associative, so vector lanes, work-items and launches can each take a part, in an order that the plan fixes.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeVar

from gpudnn.kernels.language import (
    Truth,
    Value,
    all_of,
    argument,
    constant,
    index,
    maximum,
    minimum,
    rint,
    select,
    sqrt,
)
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.total import Total
from gpudnn.kernels.math.wide import Wide

from gpudnn.descriptors.types import DataType, f32, s64, s128, u32, u64

State = list[Value]
Merge = Callable[[State, State], State]
Thing = TypeVar("Thing")


class Element(NamedTuple):
    """A vector of elements in the reducer's type, and where they lie, for the reducers that ask."""

    value: Value
    position: Any = 0
    exists: Truth = True


def pairwise(combine: Callable[[Thing, Thing], Thing], things: Sequence[Thing]) -> Thing:
    """Combines them as a balanced tree, which is more accurate than a chain and has less latency."""
    half = len(things) // 2
    return combine(pairwise(combine, things[:half]), pairwise(combine, things[half:])) if half else things[0]


@dataclass(frozen=True)
class Reducer:
    dtype: DataType  # that elements are converted to

    needs_positions: ClassVar[bool] = False
    drifts: ClassVar[bool] = False  # whether its error grows with the number of states that it merges in turn
    cost: ClassVar[int] = 1  # in vector operations for each vector of elements, roughly

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        """The state of no elements, and the type of each of its fields."""
        raise NotImplementedError

    @property
    def parts(self) -> tuple[Reducer, ...]:
        """One for each term of an element."""
        return (self,)

    def for_length(self, is_long: bool) -> Any:
        """The same, knowing whether a worker adds many states in turn."""
        return self

    def divisor_argument(self, divisor: Any) -> Any:
        return argument(float(divisor), self.dtype) if self.dtype.is_float else None

    def lift(self, element: Element) -> State:
        """The state of one element that exists."""
        return [element.value]

    def merge(self, a: State, b: State) -> State:
        raise NotImplementedError

    def result(self, state: State, divisor: Any) -> Any:
        """`divisor` is the number of elements, less any correction, for the reducers that average."""
        return state[0]

    def empty(self, width: int) -> State:
        return [constant(number, dtype, width) for number, dtype in self.fields]

    def masked(self, state: State, exists: Truth) -> State:
        return [select(exists, x, number) for x, (number, _) in zip(state, self.fields, strict=True)]

    def partial(self, elements: Sequence[Element]) -> State:
        """The state of a few elements. They come in the order of their positions, and any that do not exist last."""
        return pairwise(self.merge, [self.masked(self.lift(x), x.exists) for x in elements])

    def append(self, state: State, element: Element) -> State:
        """Add a later element. One that does not exist must hold the value that the first field starts from."""
        return self.merge(state, self.lift(element))

    def combined(self, state: State, across: Callable[[State, Merge], State]) -> State:
        """The state of many workers together. `across` merges what they each give it, and gives all the result."""
        return across(state, self.merge)

    # A long loop carries a *running* state, which may have more fields so as to stay accurate.

    def start(self, width: int) -> State:
        return self.empty(width)

    def accumulate(self, running: State, state: State) -> State:
        return self.merge(running, state)

    def settle(self, running: State) -> State:
        return running


@dataclass(frozen=True)
class Sum(Reducer):
    """Integers wrap. A long sum of floats is compensated."""

    is_long: bool = True

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return [(0, self.dtype)]

    def for_length(self, is_long: bool) -> Any:
        return replace(self, is_long=is_long)

    def merge(self, a: State, b: State) -> State:
        return list(map(operator.add, a, b))

    def start(self, width: int) -> State:
        return self.empty(width) * (2 if self.is_long and self.dtype.is_float else 1)

    def accumulate(self, running: State, state: State) -> State:
        if len(running) == len(state):
            return self.merge(running, state)
        totals: Any = list(map(Total.plus, map(Total, running, running[len(state) :]), state))
        return [total.value for total in totals] + [total.excess for total in totals]

    def settle(self, running: State) -> State:
        count = len(self.fields)
        return running if len(running) == count else list(map(operator.sub, running, running[count:]))


class Mean(Sum):
    def result(self, state: State, divisor: Any) -> Any:
        return state[0] / divisor


class SumOfSquares(Sum):
    def lift(self, element: Element) -> State:
        return [element.value * element.value]


class L2Norm(SumOfSquares):
    def result(self, state: State, divisor: Any) -> Any:
        return sqrt(state[0])


class L1Norm(Sum):
    def lift(self, element: Element) -> State:
        return [abs(element.value)]


@dataclass(frozen=True)
class WideSum(Reducer):
    """The exact sum of s64 or u64 values, or of their magnitudes, in 128 bits."""

    of_magnitudes: bool = False

    cost = 4

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return [(0, u64)] * 2

    def lift(self, element: Element) -> State:
        x = element.value
        return Wide.of(abs(x).view(u64) if self.of_magnitudes else x, s128).words

    def merge(self, a: State, b: State) -> State:
        return (Wide(a) + Wide(b)).words

    def result(self, state: State, divisor: Any) -> Any:
        return Wide(state)


class Product(Reducer):
    """Integers wrap."""

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return [(1, self.dtype)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] * b[0]]


class WideProduct(Reducer):
    """The product of s64 or u64 values, exact as far as `BOUND`, which it then does not pass by much.

    Its state is the low 64 bits, and an estimate in f32 that is close enough to tell the higher ones.
    """

    BOUND: ClassVar[int] = 2**66
    cost = 8

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return [(1, u64), (1, f32)]

    def lift(self, element: Element) -> State:
        return [element.value.view(u64), element.value.cast(f32)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] * b[0], minimum(maximum(a[1] * b[1], -self.BOUND), self.BOUND)]

    def result(self, state: State, divisor: Any) -> Any:
        low, estimate = state
        return Wide([low, rint((estimate - low.cast(f32)) * 2.0**-64).cast(s64).view(u64)])


@dataclass(frozen=True)
class Extreme(Reducer):
    """The greatest element, or the least. NaN beats everything."""

    is_max: bool = True

    cost = 2

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        lowest, highest = (-math.inf, math.inf) if self.dtype.is_float else (self.dtype.lowest, self.dtype.highest)
        return [(lowest if self.is_max else highest, self.dtype)]

    def merge(self, a: State, b: State) -> State:
        return [(maximum if self.is_max else minimum)(a[0], b[0])]


@dataclass(frozen=True)
class ArgExtreme(Extreme):
    """Where the first of the extremes lies. Its state is the value and the position, which is all ones for none."""

    position_type: DataType = u32

    needs_positions, cost = True, 5

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return [*super().fields, (self.position_type.highest, self.position_type)]

    def lift(self, element: Element) -> State:
        x = element.value
        return [x, index(element.position).cast(self.position_type).spread(x.width)]

    def _beats(self, y: Value, x: Value, wins_among_nans: Truth) -> Any:
        beats = y > x if self.is_max else y < x
        return beats | (y != y) & ((x == x) | wins_among_nans) if x.dtype.is_float else beats

    def _replaces(self, state: State, element: Element) -> Any:
        return self._beats(element.value, state[0], False)

    def _nan_order(self, j: Value, i: Value) -> Value:
        return j < i

    def append(self, state: State, element: Element) -> State:
        wins = all_of([element.exists, self._replaces(state, element)])
        return [select(wins, new, old) for new, old in zip(self.lift(element), state, strict=True)]

    def partial(self, elements: Sequence[Element]) -> State:
        state = super().partial(elements[:1])
        for element in elements[1:]:
            state = self.append(state, element)
        return state

    def merge(self, a: State, b: State) -> State:
        (x, i), (y, j) = a, b
        wins = self._beats(y, x, self._nan_order(j, i)) | (x == y) & (j < i)
        return [select(wins, y, x), select(wins, j, i)]

    def position(self, state: State) -> Value:
        """As an s64, which is -1 for none."""
        return select(state[1] == self.position_type.highest, -1, convert(state[1], s64))

    def result(self, state: State, divisor: Any) -> Any:
        return self.position(state)


class MaxWithPosition(ArgExtreme):
    """Max pooling's. Its result is the value. As in PyTorch, the last NaN wins; and any tap may be missing."""

    def _replaces(self, state: State, element: Element) -> Any:
        return self._beats(element.value, state[0], True) | (state[1] == self.position_type.highest)

    def _nan_order(self, j: Value, i: Value) -> Value:
        return j > i

    def result(self, state: State, divisor: Any) -> Any:
        return state[0]


def position_type(count: int) -> DataType:
    return u32 if count < u32.highest else u64
