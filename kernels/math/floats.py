"""The sign, exponent and mantissa of f32 and f64, and sums and products that keep their rounding errors."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from gpudnn.kernels.language import Value, fma, select, shortcut

from gpudnn.descriptors.types import SIGNED, UNSIGNED, DataType


def bias(dtype: DataType) -> int:
    return (1 << dtype.exponent - 1) - 1


def bits(x: Value) -> Value:
    return x.view(UNSIGNED[x.dtype.bits])


def rounder(dtype: DataType) -> float:
    """Adding this rounds a number to a whole one, and leaves that in the low bits. AVX2 cannot convert f64 to s64."""
    return float(3 << dtype.mantissa - 1)


def power_of_two(exponent: Value) -> Value:
    """For a whole exponent that gives a normal number."""
    dtype = exponent.dtype
    return (bits(exponent + (rounder(dtype) + bias(dtype))) << dtype.mantissa).view(dtype)


@shortcut
def times_power_of_two(x: Value, exponent: Value) -> Any:
    """`x * 2 ** exponent`, for a whole exponent. Two factors let the result overflow, or become subnormal."""
    dtype = x.dtype
    both = bits(exponent + (rounder(dtype) + 2 * bias(dtype)))
    half = both >> 1
    return x * (half << dtype.mantissa).view(dtype) * (both - half << dtype.mantissa).view(dtype)


@shortcut
def quotient(dividend: Value | float, divisor: Value) -> Value:
    """For a divisor of at least 1. A target may miss the nearest float, and take a divisor past 2**126 for infinite."""
    return dividend / divisor


def normalized(size: Value) -> tuple[Value, Value]:
    """`size`, times `2 ** mantissa` if it is subnormal; and whether it is."""
    is_subnormal = size < 2.0 ** (1 - bias(size.dtype))
    return select(is_subnormal, size * 2.0**size.dtype.mantissa, size), is_subnormal


def signbit(x: Value) -> Value:
    return x.view(SIGNED[x.dtype.bits]) < 0


def times_sign(x: Value, sign: Value) -> Value:
    """`x`, negated where `sign` has its sign bit set."""
    return (bits(x) ^ bits(sign) & 1 << x.dtype.bits - 1).view(x.dtype)


def copysign(x: Value, sign: Value) -> Value:
    return times_sign(abs(x), sign)


def nextafter(x: Value, toward: Value) -> Any:
    stepped = select((x < toward) ^ (x < 0), bits(x) + 1, bits(x) - 1).view(x.dtype)
    stepped = select(x == 0, times_sign(bits(x).filled(1).view(x.dtype), toward), stepped)
    return select((x < toward) | (x > toward), stepped, select(x == x, toward, x))


def parts(number: Fraction, dtype: DataType, count: int = 2) -> list[float]:
    """Values of `dtype`, the largest first, whose sum is `number` to `count` times that type's precision."""
    part = float(dtype.dtype.type(float(number)))
    return [part, *(parts(number - Fraction(part), dtype, count - 1) if count > 1 else ())]


def two_product(a: Value, b: Value | float) -> tuple[Value, Value]:
    """The rounded product and its error. A GPU's compiler would fuse a plain product into the sums that use it."""
    product = fma(a, b, 0)
    return product, fma(a, b, -product)


def fast_two_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """The rounded sum and its error. `larger` may also be zero."""
    total = larger + smaller
    return total, smaller - (total - larger)


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """The rounded sum and its error, whichever is larger."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf
