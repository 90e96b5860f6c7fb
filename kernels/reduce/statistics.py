"""The reducers that find in one pass what usually takes two: a variance, and the logarithm of a sum of exponentials."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gpudnn.kernels.language import Value, constant, fma, maximum, select
from gpudnn.kernels.math.elementary import exp_of_nonpositive, log
from gpudnn.kernels.math.floats import fast_two_sum
from gpudnn.kernels.reduce.reducers import Element, Extreme, Merge, Reducer, State, Sum, pairwise

from gpudnn.descriptors.types import DataType


def _total(terms: Sequence[Any]) -> Any:
    return pairwise(operator.add, terms)


class Variance(Reducer):
    """Chan's updates, which do not cancel. The state is a count, a mean in two parts, and the squared deviations.

    One float for the mean would lose the digits that matter where the mean is far larger than the deviations.
    """

    drifts, cost = True, 5

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return [(0, self.dtype)] * 4

    def empty(self, width: int) -> State:
        """The count stays a scalar for as long as all lanes have seen equally many elements."""
        return [constant(0, self.dtype), *super().empty(width)[1:]]

    def partial(self, elements: Sequence[Element]) -> State:
        """Deviations from the first element, which few elements cannot be far enough from to cancel."""
        first = select(elements[0].exists, elements[0].value, 0)
        deviations = [select(x.exists, x.value - first, 0) for x in elements]
        one = constant(1, self.dtype)
        count, total = _total([select(x.exists, one, 0) for x in elements]), _total(deviations)
        chains = [first.filled(0)] * min(2, len(elements))
        for number, deviation in enumerate(deviations):
            chains[number % 2] = fma(deviation, deviation, chains[number % 2])
        is_whole = len(elements) == 1 or all(x.exists is True for x in elements)
        offset = total * (1 / len(elements) if is_whole else 1 / select(count > 0, count, 1))
        squares = _total(chains)
        overflowed = squares + (offset - offset)  # NaN, if an element was infinite
        return [count, first, offset, select(squares < math.inf, fma(-total, offset, squares), overflowed)]

    def merge(self, a: State, b: State) -> State:
        (n, mean, offset, squares), (m, other_mean, other_offset, other_squares) = a, b
        mean, count = select(n > 0, mean, other_mean), n + m
        gap = (other_mean - mean) + (other_offset - offset)
        step = gap * (m / select(count > 0, count, 1))
        return [count, *fast_two_sum(mean, offset + step), fma(step * n, gap, squares + other_squares)]

    def result(self, state: State, divisor: Any) -> Any:
        return state[3] / divisor


def finite_floor(dtype: DataType) -> float:
    """A maximum that starts here, rather than at minus infinity, can be subtracted from that."""
    return float(np.finfo(dtype.dtype).min)


class LogSumExp(Reducer):
    """The state is the greatest element, and the sum of the exponentials of all the elements less that."""

    drifts, cost = True, 18

    @property
    def fields(self) -> list[tuple[Any, DataType]]:
        return [(finite_floor(self.dtype), self.dtype), (0, self.dtype)]

    def partial(self, elements: Sequence[Element]) -> State:
        values = [select(x.exists, x.value, -math.inf) for x in elements]
        top = maximum(pairwise(maximum, values), finite_floor(self.dtype))
        return [top, _total([exp_of_nonpositive(x - top) for x in values])]

    def merge(self, a: State, b: State) -> State:
        (top, total), (other_top, other_total) = a, b
        decay, is_ahead = exp_of_nonpositive(-abs(top - other_top)), top > other_top
        leading, trailing = select(is_ahead, total, other_total), select(is_ahead, other_total, total)
        return [maximum(top, other_top), fma(trailing, decay, leading)]

    def combined(self, state: State, across: Callable[[State, Merge], State]) -> State:
        """One exponential, where each step of a merge would take one."""
        (top,) = across(state[:1], Extreme(self.dtype).merge)
        return [top, *across([state[1] * exp_of_nonpositive(state[0] - top)], Sum(self.dtype).merge)]

    def result(self, state: State, divisor: Any) -> Value:
        top, total = state
        return select(top < math.inf, top + log(total), top)
