"""Division by a number as two multiplications, which take a fifth of the time.

With the reciprocal in two parts, `fma(x, high, x * low)` is the quotient to twice the type's precision, rounded once.
So an exact quotient stays exact, and any other is nearly always the nearest.
"""

from __future__ import annotations

import math
from typing import Any

from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Number, Scalar
from gpudnn.descriptors.types import DataType

_LARGEST = 2.0**40  # of a divisor and of its reciprocal, so that the low part of an f32 is far from underflowing


def is_moderate(divisor: Any) -> bool:
    return bool(1 / _LARGEST < divisor < _LARGEST or -_LARGEST < divisor < -1 / _LARGEST)


def _parts(divisor: Number, dtype: DataType) -> tuple[float, float]:
    """Both have the divisor's sign and neither is zero, or an infinite dividend would give NaN."""
    fraction, exponent = math.frexp(divisor)
    digits = dtype.mantissa + 1
    whole = round(math.ldexp(abs(fraction), digits))  # the divisor, as the type holds it
    high, rest = divmod((1 << 2 * digits - 1) - 1, whole)
    unit = math.copysign(math.ldexp(1, 1 - digits - exponent), divisor)
    return high * unit, (rest + 1) / whole * unit


def _high(divisor: Number, dtype: DataType) -> float:
    return _parts(divisor, dtype)[0]


def _low(divisor: Number, dtype: DataType) -> float:
    return _parts(divisor, dtype)[1]


def quotient(builder: Builder, dividend: int, name: str, dtype: DataType) -> int:
    """By the number of that name, which `is_moderate`."""
    high, low = (builder.scalar(Scalar(name, dtype, part)) for part in (_high, _low))
    return builder.apply("linear", dtype, dividend, high, builder.apply("mul", dtype, dividend, low))
