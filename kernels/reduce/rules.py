"""The rules of softmax and the norms. Each finds a line's centre, then its spread, and gives `term * scale + shift`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from gpudnn.kernels.language import Value, maximum, shortcut, sqrt
from gpudnn.kernels.math.elementary import exp_of_nonpositive, log
from gpudnn.kernels.reduce.reducers import Element, Extreme, Mean, Reducer, State, Sum, SumOfSquares
from gpudnn.kernels.reduce.statistics import LogSumExp, Variance

from gpudnn.descriptors.types import DataType

Coefficients = tuple[Any, Any]  # a scale and a shift, or None for one that is left out


@shortcut
def either_maximum(a: Value, b: Value) -> Value:
    """The greater, or either one if there is a NaN."""
    return b.where(b > a, a)


class _Top(Extreme):
    """It may miss a NaN, which reaches the sum anyway."""

    def merge(self, a: State, b: State) -> State:
        return [either_maximum(a[0], b[0])]


class _SumOfExponentials(Sum):
    def lift(self, element: Element) -> State:
        return [exp_of_nonpositive(element.value)]


class _TwoMoments(Sum):
    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return super().fields * 2

    def lift(self, element: Element) -> State:
        return [element.value, element.value * element.value]


@dataclass(frozen=True)
class Rule:
    dtype: DataType
    is_long: bool = True  # whether its sums need compensation

    cost: ClassVar[int] = 6  # in vector operations for each vector of elements, roughly

    @property
    def centre(self) -> Reducer | None:
        """Of the elements."""
        return None

    def term(self, x: Value, centre: Any) -> Value:
        return x - centre

    @property
    def spread(self) -> Reducer:
        """Of the terms."""
        raise NotImplementedError

    def coefficients(self, spread: State, count: Value, eps: Value) -> Coefficients:
        raise NotImplementedError

    @property
    def one_pass(self) -> Reducer:
        """Of the elements, for both the centre and the spread."""
        return self.spread

    def split(self, state: State) -> tuple[Any, State]:
        """Those two, from its state."""
        return None, state


class LogSoftmax(Rule):
    cost = 20

    @property
    def centre(self) -> Reducer:
        return _Top(self.dtype)

    @property
    def spread(self) -> Reducer:
        return _SumOfExponentials(self.dtype, self.is_long)

    def coefficients(self, spread: State, count: Value, eps: Value) -> Coefficients:
        return None, -log(spread[0])

    @property
    def one_pass(self) -> Reducer:
        return LogSumExp(self.dtype)

    def split(self, state: State) -> tuple[Any, State]:
        return state[0], state[1:]


class Softmax(LogSoftmax):
    def term(self, x: Value, centre: Any) -> Value:
        return exp_of_nonpositive(x - centre)

    @property
    def spread(self) -> Reducer:
        return Sum(self.dtype, self.is_long)

    def coefficients(self, spread: State, count: Value, eps: Value) -> Coefficients:
        return 1 / spread[0], None


class Standardize(Rule):
    """To mean 0 and variance 1. The mean of the terms is what rounding took from the centre."""

    @property
    def centre(self) -> Reducer:
        return Mean(self.dtype, self.is_long)

    @property
    def spread(self) -> Reducer:
        return _TwoMoments(self.dtype, self.is_long)

    def coefficients(self, spread: State, count: Value, eps: Value) -> Coefficients:
        offset, mean_square = (x * (1 / count) for x in spread)
        scale = 1 / sqrt(maximum(mean_square - offset * offset, 0) + eps)
        return scale, -offset * scale

    @property
    def one_pass(self) -> Reducer:
        return Variance(self.dtype)

    def split(self, state: State) -> tuple[Any, State]:
        count, mean, offset, squares = state
        return mean, [offset * count, squares + offset * offset * count]


class RootMeanSquare(Rule):
    def term(self, x: Value, centre: Any) -> Value:
        return x

    @property
    def spread(self) -> Reducer:
        return SumOfSquares(self.dtype, self.is_long)

    def coefficients(self, spread: State, count: Value, eps: Value) -> Coefficients:
        return 1 / sqrt(spread[0] * (1 / count) + eps), None
