"""The online softmax, which weighs a row's scores block by block, against the greatest so far."""

from __future__ import annotations

from collections.abc import Sequence
from operator import add
from typing import Any, NamedTuple

import numpy as np
from gpudnn.kernels.language import Pointer, Value, all_of, constant, either, fma, maximum, select
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.elementary import quick_exp2
from gpudnn.kernels.math.floats import quotient
from gpudnn.kernels.reduce.reducers import pairwise

from gpudnn.descriptors.types import DataType, f16

_MODERATE = 256  # an exponent whose rounding error is negligible
_F16_LIFT = 14  # so weights down to 2 ** -28 of the greatest are normal numbers


class Softmax(NamedTuple):
    """Of one row, or of one in each lane. A score's weight is `2 ** (rate * (score - peak) + lift)`."""

    peak: Value
    total: Value  # of the weights
    rate: Any  # which is positive
    lift: int = 0  # keeps small weights out of the subnormal range of a narrow type

    @staticmethod
    def start(dtype: DataType, rate: Any, width: int = 1, narrow: DataType | None = None) -> Softmax:
        """The peak is finite, so that a row of nothing but `-inf` gets weights of zero rather than NaN."""
        lift = _F16_LIFT if narrow is f16 else 0
        return Softmax(constant(np.finfo(dtype.dtype).min, dtype, width), constant(0, dtype, width), rate, lift)

    def store(self, memory: Pointer, distance: int) -> None:
        memory.store(0, self.peak)
        memory.store(distance, self.total)

    def loaded(self, memory: Pointer, distance: int) -> Softmax:
        return self._replace(peak=memory.load(0, self.peak.width), total=memory.load(distance, self.peak.width))

    def raised(self, peak: Value) -> tuple[Softmax, Value]:
        """Ready for scores up to `peak`; and the factor by which all that was weighed so far must shrink."""
        peak = maximum(self.peak, peak)
        shrink = quick_exp2((self.peak - peak) * self.rate)
        return self._replace(peak=peak, total=self.total * shrink), shrink

    def weight(self, score: Value) -> Value:
        return quick_exp2((score - self.peak) * self.rate + self.lift)

    def counting(self, weights: Sequence[Value]) -> Softmax:
        return self._replace(total=self.total + pairwise(add, weights))

    def normalizer(self) -> Value:
        """What turns a weighted sum into the result. It is zero for a row that saw no key."""
        return select(self.total == 0, 0, quotient(1, self.total))


def weights_of(softmaxes: Sequence[Softmax], rows: Sequence[list[Value]]) -> list[list[Value]]:
    """The weights of several rows. An exponent takes one multiply-add, unless a peak is too large for that."""
    is_moderate = all_of(abs(x.peak * x.rate) < _MODERATE for x in softmaxes)
    pairs = list(zip(softmaxes, rows, strict=True))
    rows = either(
        is_moderate,
        lambda: [[x.lift - x.peak * x.rate, *row] for x, row in pairs],
        lambda: [[x.peak.filled(x.lift), *(score - x.peak for score in row)] for x, row in pairs],
    )
    return [[quick_exp2(fma(score, softmaxes[0].rate, offset)) for score in row] for offset, *row in rows]


def as_terms(weights: Value, narrow: DataType, count: int) -> list[Value]:
    """Narrow numbers that add up to the weights. All are positive, so that an infinite value does not become NaN."""
    if count == 1:
        return [convert(weights, narrow)]
    term = convert(weights * (1 - 2.0**-narrow.mantissa), narrow)
    return [term, *as_terms(weights - convert(term, weights.dtype), narrow, count - 1)]
