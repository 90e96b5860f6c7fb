"""exp, log, tanh and erf as polynomials, for f32 and f64.

A library's scalar functions, called lane by lane, would make GELU twenty times slower on a CPU.
"""

# `select` and its kin take numbers too, so their results have no one type.
# mypy: no-warn-return-any

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from gpudnn.kernels.language import Value, fma, maximum, minimum, rint, select, shortcut

from gpudnn.descriptors.types import SIGNED, DataType, f32

# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LN2 = 0.693359375, -2.1219444005469058277e-4


def _bias(dtype: DataType) -> int:
    return (1 << dtype.exponent - 1) - 1


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _power_of_two(exponent: Value, dtype: DataType) -> Value:
    return ((exponent + _bias(dtype)) << dtype.mantissa).view(dtype)


@shortcut
def times_power_of_two(x: Value, exponent: Value) -> Value:
    """`x * 2 ** exponent`. Two factors let the result overflow, or become subnormal, as it should."""
    whole = select(exponent == exponent, exponent, 0).cast(SIGNED[x.dtype.bits])
    half = whole >> 1
    return x * _power_of_two(half, x.dtype) * _power_of_two(whole - half, x.dtype)


def _exponent_limit(dtype: DataType, unit: float) -> float:
    """Beyond this, `2 ** (exponent / unit)` is zero or infinite."""
    return (_bias(dtype) + dtype.mantissa + 3) * unit


def _limited(exponent: Value, unit: float = math.log(2)) -> Value:
    limit = _exponent_limit(exponent.dtype, unit)
    return minimum(maximum(exponent, -limit), limit)


def _expm1_near_zero(r: Value) -> Value:
    """For `|r| <= ln(2) / 2`."""
    degree = 7 if r.dtype is f32 else 13
    return fma(r * r, _polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)]), r)


def _reduce(x: Value) -> tuple[Value, Value]:
    """`q` and `n` with `exp(x) == (1 + q) * 2 ** n`, for a limited `x`."""
    n = rint(x * math.log2(math.e))
    return _expm1_near_zero(fma(n, -_LN2[1], fma(n, -_LN2[0], x))), n


def exp(x: Value) -> Value:
    q, n = _reduce(_limited(x))
    return times_power_of_two(q + 1, n)


def expm1(x: Value) -> Value:
    """`exp(x) - 1` without cancellation, for `x <= 0`."""
    q, n = _reduce(_limited(x))
    return select(n == 0, q, times_power_of_two(q + 1, n) - 1)


def _split_log(x: Value) -> tuple[Value, Value]:
    """`e` and `m` with `log(x) == e * ln(2) + m`, for finite `x > 0`."""
    dtype, integer = x.dtype, SIGNED[x.dtype.bits]
    subnormal = x < 2.0 ** (1 - _bias(dtype))
    bits = select(subnormal, x * 2.0**dtype.mantissa, x).view(integer)
    exponent = (bits - int(dtype.dtype.type(math.sqrt(0.5)).view(integer.dtype))) >> dtype.mantissa
    fraction = (bits - (exponent << dtype.mantissa)).view(dtype)  # from sqrt(1/2) to sqrt(2)
    s = (fraction - 1) / (fraction + 1)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if dtype is f32 else 10)])
    return select(subnormal, exponent - dtype.mantissa, exponent).cast(dtype), fma(s * s * s, series, s + s)


def log(x: Value) -> Value:
    e, m = _split_log(x)
    finite = select(x < math.inf, fma(e, _LN2[0], fma(e, _LN2[1], m)), x)
    return select(x > 0, finite, select(x == 0, -math.inf, x.filled(math.nan)))


def log1p(x: Value) -> Value:
    """`log(1 + x)` without cancellation, for `0 <= x <= 1`."""
    rounded = x + 1
    return log(rounded) + (x - (rounded - 1)) / rounded


def pow(x: Value, y: Value | float) -> Value:
    """`x ** y` for a finite `y`, with NumPy's results for a negative, zero or infinite `x`."""
    y, size = y if isinstance(y, Value) else x.filled(y), abs(x)
    e, m = _split_log(size)
    m = m * math.log2(math.e)
    n = rint(_limited(y * (e + m), 1))
    r = minimum(maximum(fma(y, m, fma(y, e, -n)), -1), 1)  # y * e can be large, so it must not be rounded
    result = times_power_of_two(_expm1_near_zero(r * math.log(2)) + 1, n)
    result = select((size > 0) & (size < math.inf), result, select(y < 0, 1 / size, size))
    is_whole, is_even = rint(y) == y, rint(y * 0.5) * 2 == y
    result = select(is_whole & ~is_even, with_sign(result, x), result)
    return select(y == 0, 1, select(~is_whole & (x < 0) & (size < math.inf), math.nan, result))


def with_sign(size: Value, sign: Value) -> Value:
    """`size`, whose own sign bit is clear, with that of `sign`."""
    integer = SIGNED[size.dtype.bits]
    return (size.view(integer) | sign.view(integer) & integer.lowest).view(size.dtype)


def tanh(x: Value) -> Value:
    t = expm1(abs(x) * -2)
    return with_sign(abs(t / (t + 2)), x)


def _scaled_erfc(z: float) -> float:
    """`erfc(z) * exp(z * z)`, from a continued fraction where that product would lose digits."""
    if z < 2:
        return math.erfc(z) * math.exp(z * z)
    tail = z
    for k in range(200, 0, -1):
        tail = z + k / 2 / tail
    return 1 / (tail * math.sqrt(math.pi))


@cache
def _erfc_coefficients(degree: int) -> list[float]:
    """A polynomial in `t - 1/2` for `erfc(z) * exp(z * z) / t`, where `t = 1 / (1 + 0.4 * z)`."""

    def target(points: Any) -> Any:
        return np.array([_scaled_erfc((1 / t - 1) / 0.4) / t for t in (points + 1) / 2])

    chebyshev: Any = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(target, degree)
    # Its own rounding leaves that fit 60 steps of an f64 off, so what remains is fitted too.
    series += chebyshev.chebinterpolate(lambda points: target(points) - chebyshev.chebval(points, series), degree)
    return [float(c * 2**k) for k, c in enumerate(chebyshev.cheb2poly(series))]


def erfc(z: Value, spread: float = 1, factor: float = 1) -> Value:
    """`factor * (1 - erf(z / sqrt(spread)))` without cancellation, for `z >= 0`. The constants cost nothing."""
    t = 1 / fma(z, 0.4 / math.sqrt(spread), 1)
    series = _polynomial(t - 0.5, [factor * c for c in _erfc_coefficients(9 if z.dtype is f32 else 22)])
    q, n = _reduce(maximum(z * (z * (-1 / spread)), -_exponent_limit(z.dtype, math.log(2))))
    return times_power_of_two(fma(q, t, t) * series, n)


def erf(x: Value) -> Value:
    terms = range(6 if x.dtype is f32 else 12)
    series = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in terms]
    return select(abs(x) < 0.5, x * _polynomial(x * x, series), with_sign(1 - erfc(abs(x)), x))
