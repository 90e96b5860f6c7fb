"""Exponentials, logarithms and powers as polynomials, for f32 and f64.

A library's scalar functions, called lane by lane, would make GELU twenty times slower on a CPU.
"""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

from gpudnn.kernels.language import Value, fma, maximum, minimum, rint, select, shortcut
from gpudnn.kernels.math.branches import rarely
from gpudnn.kernels.math.floats import (
    bias,
    bits,
    fast_two_sum,
    is_finite,
    normalized,
    parts,
    power_of_two,
    rounder,
    times_power_of_two,
    times_sign,
    two_product,
)
from gpudnn.kernels.math.series import Series

from gpudnn.descriptors.types import DataType

LN2, LOG2_E = math.log(2), math.log2(math.e)


def _exact_log(x: int) -> Fraction:
    """To 100 bits, for `1 <= x <= 10`."""
    return 2 * sum((Fraction(x - 1, x + 1) ** k / k for k in range(1, 36 * x, 2)), Fraction(0))


# (exp(r) - 1 - r) / r², and (log((1 + s) / (1 - s)) - 2s) / s³ in s²; then the latter without its first term.
_EXP = Series(lambda k: Fraction(1, math.factorial(k + 2)), -0.35, 0.35, weight=0.3)
_LOG = Series(lambda k: Fraction(2, 2 * k + 3), 0, 0.03, weight=0.015)
_LOG_TAIL = Series(lambda k: Fraction(2, 2 * k + 5), 0, 0.03, weight=0.3)
# (2 ** r - 1) / r
_EXP2 = Series(lambda k: _exact_log(2) ** (k + 1) / math.factorial(k + 1), -0.5, 0.5, weight=0.2)


@cache
def _ln2_parts(dtype: DataType) -> tuple[float, float]:
    """The first has few bits, so its product with an exponent is exact."""
    grid = 2 ** (dtype.mantissa - dtype.exponent)
    high = round(LN2 * grid) / grid
    return high, float(_exact_log(2) - Fraction(high))


@cache
def _log10_e_parts(dtype: DataType) -> list[float]:
    return parts(1 / _exact_log(10), dtype)


def exponent_limit(dtype: DataType, unit: float = LN2) -> float:
    """Beyond this, `2 ** (exponent / unit)` is zero or infinite."""
    return (bias(dtype) + dtype.mantissa + 3) * unit


def _limited(exponent: Value, unit: float = LN2) -> Value:
    limit = exponent_limit(exponent.dtype, unit)
    return minimum(maximum(exponent, -limit), limit)


def split_exp(x: Value, low: Value | None = None) -> tuple[Value, Value]:
    """`q` and `n` with `exp(x + low) == (1 + q) * 2 ** n`, for an `x` within the exponent limit."""
    n, (ln2, ln2_low) = rint(x * LOG2_E), _ln2_parts(x.dtype)
    r = fma(n, -ln2, x)
    if low is None:
        r = fma(n, -ln2_low, r)
        return fma(r * r, _EXP(r), r), n
    r, low = fast_two_sum(r, fma(n, -ln2_low, low))
    return r + fma(r * r, _EXP(r), fma(r, low, low)), n


@shortcut
def exp(x: Value) -> Value:
    q, n = split_exp(_limited(x))
    return times_power_of_two(q + 1, n)


@shortcut
def times_exp(factor: Value | float, x: Value) -> Value:
    """`factor * exp(x)`, for the activations. A target may trade two units in the last place for speed."""
    q, n = split_exp(_limited(x))
    return times_power_of_two(fma(q, factor, factor), n)


@shortcut
def exp_of_nonpositive(x: Value) -> Value:
    """`exp(x)` for `x <= 0`, in two thirds of the instructions. The power of two is raised so that it stays normal."""
    dtype, (ln2, ln2_low) = x.dtype, _ln2_parts(x.dtype)
    raised = dtype.mantissa + 2
    x = maximum(x, -(bias(dtype) + raised) * LN2)  # where the power's exponent field, and so the power, is zero
    shifted = fma(x, LOG2_E, offset := rounder(dtype) + bias(dtype) + raised)
    n = shifted - offset
    r = fma(n, -ln2_low, fma(n, -ln2, x))
    lowered = fma(fma(r * r, _EXP(r), r), 2.0**-raised, 2.0**-raised)
    return lowered * (bits(shifted) << dtype.mantissa).view(dtype)


def exp2(x: Value) -> Value:
    x = _limited(x, 1)
    r = (x - (n := rint(x))) * LN2
    return times_power_of_two(fma(r * r, _EXP(r), r) + 1, n)


@shortcut
def quick_exp2(x: Value) -> Value:
    """`2 ** x` within a few units in the last place, where that does not overflow. A subnormal result may be zero."""
    x = maximum(x, -bias(x.dtype))  # where the power's exponent field, and so the power, is zero
    shifted = x + (offset := rounder(x.dtype) + bias(x.dtype))
    r = x - (shifted - offset)
    return fma(r, _EXP2(r), 1) * (bits(shifted) << x.dtype.mantissa).view(x.dtype)


def moderate_expm1(q: Value, n: Value) -> Value:
    """`exp(x) - 1` from `split_exp(x)`, where `2 ** n` is a normal number."""
    scale = power_of_two(n)
    return fma(q, scale, scale - 1)


def negative_expm1(x: Value) -> Value:
    """`exp(x) - 1` for `x <= 0`."""
    return moderate_expm1(*split_exp(maximum(x, -40)))


def expm1(x: Value) -> Value:
    q, n = split_exp(minimum(maximum(x, -40), exponent_limit(x.dtype)))
    return select(x > 40, times_power_of_two(q + 1, n), select(x == 0, x, moderate_expm1(q, n)))


def _split_exponent(x: Value) -> tuple[Value, Value]:
    """`e` and `f` with `x == 2 ** e * (1 + f)` and `1 + f` from `sqrt(1/2)` to `sqrt(2)`, for finite `x > 0`."""
    dtype, (x, is_subnormal) = x.dtype, normalized(x)
    one, lowest, magic = (bits(x.filled(number)) for number in (1, math.sqrt(0.5), rounder(dtype)))
    shifted = bits(x) + (one - lowest)
    offset = rounder(dtype) + bias(dtype)
    e = (shifted >> dtype.mantissa | magic).view(dtype) - select(
        is_subnormal, offset + dtype.mantissa, x.filled(offset)
    )
    return e, ((shifted & (1 << dtype.mantissa) - 1) + lowest).view(dtype) - 1


def _split_log(x: Value) -> tuple[Value, Value]:
    """`e` and `m` with `log(x) == e * ln(2) + m`, for finite `x > 0`."""
    e, f = _split_exponent(x)
    s = f / (f + 2)
    return e, fma(s, fma(s * s, _LOG(s * s), -f), f)  # 2s is f - sf, which hides most of the quotient's error


def _precise_log(x: Value) -> tuple[Value, Value]:
    """`log(x)` as the sum of two floats, with ten more bits than one has, for finite `x > 0`."""
    e, f = _split_exponent(x)
    (ln2, ln2_low), (third, third_low) = _ln2_parts(x.dtype), parts(Fraction(2, 3), x.dtype)
    inverse = 1 / (f + 2)
    s = fma(f, inverse, 0)
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    square, square_low = two_product(s, s)
    cube, cube_low = two_product(square, s)
    term, low = two_product(cube, third)
    low = fma(fma(square_low, s, cube_low), third, fma(s_low, fma(square, 2, 2), low))
    low = fma(cube, fma(square, _LOG_TAIL(square), third_low), fma(e, ln2_low, low))
    high, first_error = fast_two_sum(fma(e, ln2, 0), s + s)
    high, second_error = fast_two_sum(high, term)
    return fast_two_sum(high, low + (first_error + second_error))


def _with_log_specials(x: Value, result: Value) -> Value:
    return select(x > 0, select(x < math.inf, result, x), select(x == 0, -math.inf, x.filled(math.nan)))


def _joined(e: Value, m: Value) -> Value:
    ln2, ln2_low = _ln2_parts(e.dtype)
    return fma(e, ln2, fma(e, ln2_low, m))


def log(x: Value) -> Value:
    return _with_log_specials(x, _joined(*_split_log(x)))


def log2(x: Value) -> Value:
    e, m = _split_log(x)
    return _with_log_specials(x, fma(m, LOG2_E, e))


def log10(x: Value) -> Value:
    """Precise enough that a power of ten gives a whole number."""
    (high, low), (factor, factor_low) = _precise_log(x), _log10_e_parts(x.dtype)
    return _with_log_specials(x, fma(high, factor, fma(high, factor_low, low * factor)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    e, m = _split_log(rounded)
    return select(x == 0, x, _with_log_specials(rounded, _joined(e, m + (x - (rounded - 1)) / rounded)))


def logaddexp(a: Value, b: Value) -> Value:
    return maximum(a, b) + log1p(exp(_gap(a, b)))


def logaddexp2(a: Value, b: Value) -> Value:
    return fma(log1p(exp2(_gap(a, b))), LOG2_E, maximum(a, b))


def _gap(a: Value, b: Value) -> Value:
    """`-abs(a - b)`, which is zero for equal infinities."""
    return select(a == b, 0, -abs(a - b))


def pow(x: Value, y: Value) -> Value:
    """`x ** y`, with C's special cases."""
    size = abs(x)
    logarithm, logarithm_low = _precise_log(size)
    high, low = two_product(logarithm, y)
    limited = _limited(high)
    q, n = split_exp(limited, select(limited == high, fma(logarithm_low, y, low), 0))
    ordinary = times_power_of_two(q + 1, n)

    def special() -> list[Value]:
        result = select((size > 0) & (size < math.inf), ordinary, select(y < 0, 1 / size, size))
        is_whole, is_even = rint(y) == y, rint(y * 0.5) * 2 == y
        result = select(is_whole & ~is_even, times_sign(result, x), result)
        result = select(~is_whole & (x < 0) & (size < math.inf) | (y != y), math.nan, result)
        return [select((y == 0) | (x == 1) | (x == -1) & is_even, 1, result)]

    return rarely(~((x > 0) & (x < math.inf) & is_finite(y)), special, [ordinary])[0]


def cbrt(x: Value) -> Value:
    """An estimate and one Newton step. Tiny arguments are scaled, or the step's residual would underflow."""
    is_tiny, digits = abs(x) < 2.0**-64, x.dtype.mantissa
    size = select(is_tiny, abs(x) * 2.0 ** (3 * digits), abs(x))
    e, m = _split_log(size)
    root = exp2(fma(m, LOG2_E, e) * (1 / 3))
    square, square_low = two_product(root, root)
    root -= fma(square_low, root, fma(square, root, -size)) / (square * 3)
    return select((x != 0) & is_finite(x), times_sign(select(is_tiny, root * 2.0**-digits, root), x), x)
