"""Polynomials for the elementary functions, derived from their Taylor series when a kernel is compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from gpudnn.kernels.language import Value, fma

_LONG = 8  # from this many terms on, two interleaved chains of multiply-adds hide their latency


def polynomial(x: Value, coefficients: Sequence[float]) -> Any:
    """The constant term comes first."""
    if len(coefficients) < _LONG:
        return horner(x, coefficients)
    square = x * x
    rest = fma(horner(square, coefficients[2::2]), x, horner(square, coefficients[1::2]))
    return fma(rest, x, coefficients[0])


def horner(x: Value, coefficients: Sequence[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


class Series(NamedTuple):
    """The sum of `term(k) * x**k` for `low <= x <= high`, with as few terms as the type of `x` needs."""

    term: Callable[[int], Fraction]
    low: float
    high: float
    weight: float  # the most that an error in the sum is multiplied by, as a relative error of the caller's result

    def __call__(self, x: Value) -> Any:
        return polynomial(x, _economized(self, 2.0 ** -(x.dtype.mantissa + 3) / self.weight))


@cache
def _economized(series: Series, tolerance: float) -> list[float]:
    """Chebyshev economization: the top term is traded for lower ones, for as long as the error allows."""
    low, high = (Fraction(end).limit_denominator(1024) for end in (series.low, series.high))
    coefficients = [series.term(0)]
    while abs(coefficients[-1]) * max(-low, high) ** (len(coefficients) - 1) > tolerance / 64:
        coefficients.append(series.term(len(coefficients)))
    zero, middle, quarter = Fraction(0), (low + high) / 2, (high - low) / 4
    monic = [[Fraction(2)], [-middle, Fraction(1)]]  # Chebyshev's, on the interval. That of degree n is within ±2qⁿ.
    while len(monic) < len(coefficients):
        rows = zip([zero, *monic[-1]], [*monic[-1], zero], [*monic[-2], zero, zero], strict=True)
        monic.append([raised - middle * last - quarter**2 * older for raised, last, older in rows])
    while (tolerance := tolerance - abs(coefficients[-1]) * 2 * quarter ** (len(coefficients) - 1)) > 0:
        top = coefficients.pop()
        coefficients = [c - top * m for c, m in zip(coefficients, monic[len(coefficients)], strict=False)]
    return [float(c) for c in coefficients]
