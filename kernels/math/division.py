"""Rounding to whole numbers, and quotients and remainders as NumPy has them, for floats and integers."""

from __future__ import annotations

from gpudnn.kernels.language import Value, fma, maximum, rint, select
from gpudnn.kernels.math.branches import while_any
from gpudnn.kernels.math.floats import bits, copysign, normalized, times_sign

from gpudnn.descriptors.types import UNSIGNED


def floor(x: Value) -> Value:
    nearest = rint(x)
    return select(nearest > x, nearest - 1, nearest) if x.dtype.is_float else x


def ceil(x: Value) -> Value:
    return -floor(-x) if x.dtype.is_float else x


def trunc(x: Value) -> Value:
    return times_sign(floor(abs(x)), x) if x.dtype.is_float else x


def _small_remainder(a: Value, b: Value) -> Value:
    """Exact, for positive floats whose quotient is a few bits short of the mantissa. The division need not be."""
    rest = fma(-rint(a / b), b, a)
    return select(a < b, a, select(rest < 0, rest + b, rest))


def _float_remainder(a: Value, b: Value) -> Value:
    """Long division of positive floats. Each round divides by `b` times a power of two; most calls need none."""
    dtype = a.dtype
    mantissa, step = (1 << dtype.mantissa) - 1, 2.0 ** (dtype.mantissa - 5)

    def shortened(rest: Value) -> list[Value]:
        normal, is_subnormal = normalized(rest)
        aligned = (bits(normal) & ~mantissa | bits(normalized(b)[0]) & mantissa).view(dtype)
        divisor = aligned * select(is_subnormal, 2.0**-dtype.mantissa / step, a.filled(1 / step))
        return [select(is_long(rest), _small_remainder(rest, maximum(divisor, b)), rest)]

    def is_long(rest: Value) -> Value:
        return (rest > b * (2 * step)) & (b > 0)

    return _small_remainder(while_any(is_long, shortened, a)[0], b)


def _truncated(a: Value, b: Value) -> tuple[Value, Value]:
    """C's quotient and remainder of integers, or zeros where `b` is. Dividing the magnitudes cannot trap."""
    size, divisor = (abs(x).view(UNSIGNED[a.dtype.bits]) for x in (a, b))
    quotient = (size // maximum(divisor, 1)).view(a.dtype)
    quotient = select(b == 0, 0, select((a < 0) ^ (b < 0), -quotient, quotient))
    return quotient, select(b == 0, 0, a - quotient * b)


def fmod(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`."""
    return copysign(_float_remainder(abs(a), abs(b)), a) if a.dtype.is_float else _truncated(a, b)[1]


def _has_other_sign(rest: Value, b: Value) -> Value:
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def remainder(a: Value, b: Value) -> Value:
    """The remainder with the sign of `b`."""
    rest = fmod(a, b)
    rest = select(_has_other_sign(rest, b), rest + b, rest)
    return copysign(rest, b) if a.dtype.is_float else rest


def floor_divide(a: Value, b: Value) -> Value:
    if not a.dtype.is_float:
        quotient, rest = _truncated(a, b)
        return select(_has_other_sign(rest, b), quotient - 1, quotient)
    rest = fmod(a, b)
    quotient = select(b == 0, a, a - rest) / b
    quotient = select(_has_other_sign(rest, b), quotient - 1, quotient)
    whole = floor(quotient)
    return times_sign(copysign(select(quotient - whole > 0.5, whole + 1, whole), a), b)


def reciprocal(x: Value) -> Value:
    return 1 / x if x.dtype.is_float else select(abs(x) == 1, x, 0)
