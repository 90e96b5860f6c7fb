"""NumPy's elementwise functions that need no series: signs, tests, logic, shifts and whole powers."""

from __future__ import annotations

import math
from typing import Any

from gpudnn.kernels.language import Value, alike, constant, select, sqrt, within
from gpudnn.kernels.math import elementary
from gpudnn.kernels.math.branches import while_any
from gpudnn.kernels.math.floats import is_finite

from gpudnn.descriptors.types import MASK

# Exponents for which `power` only multiplies, divides and takes a square root.
SIMPLE_EXPONENTS = (-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 5, 6)


def positive(x: Any) -> Any:
    return x


def sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, abs(x)))


def heaviside(x: Value, at_zero: Value) -> Value:
    return select(x > 0, 1, select(x < 0, 0, select(x == 0, at_zero, x)))


def fmax(a: Value, b: Value) -> Value:
    return select((a >= b) | (b != b), a, b)


def fmin(a: Value, b: Value) -> Value:
    return select((a <= b) | (b != b), a, b)


def deg2rad(x: Value) -> Value:
    return x * (math.pi / 180)


def rad2deg(x: Value) -> Value:
    return x * (180 / math.pi)


def isnan(x: Value) -> Value:
    return x != x if x.dtype.is_float else constant(False, MASK, x.width)


def isinf(x: Value) -> Value:
    return abs(x) == math.inf if x.dtype.is_float else constant(False, MASK, x.width)


def isfinite(x: Value) -> Value:
    return is_finite(x) if x.dtype.is_float else constant(True, MASK, x.width)


def _truth(x: Any) -> Any:
    return x if getattr(x, "dtype", None) is MASK else x != 0


def logical_and(a: Any, b: Any) -> Value:
    return _truth(a) & _truth(b)


def logical_or(a: Any, b: Any) -> Value:
    return _truth(a) | _truth(b)


def logical_xor(a: Any, b: Any) -> Value:
    return _truth(a) ^ _truth(b)


def logical_not(x: Any) -> Value:
    return ~_truth(x)


def where(condition: Any, a: Any, b: Any) -> Any:
    return select(_truth(condition), a, b)


def left_shift(x: Value, count: Value) -> Value:
    return select(within(count, x.dtype.bits), x << (count & x.dtype.bits - 1), 0)


def right_shift(x: Value, count: Value) -> Value:
    last = x.dtype.bits - 1
    return select(within(count, x.dtype.bits), x >> (count & last), x >> last >> 1)


def power(x: Any, y: Any) -> Value:
    """A negative power of an integer, which NumPy refuses, is truncated toward zero."""
    if not isinstance(y, Value) and y in SIMPLE_EXPONENTS and (x.dtype.is_float or y >= 0):
        return _simple_power(x, y)
    x, y = alike(x, y)
    return elementary.pow(x, y) if x.dtype.is_float else _integer_power(x, y)


def _simple_power(x: Value, y: float) -> Value:
    if y == int(y):
        return x ** int(y)
    root = select(x == -math.inf, math.inf, abs(sqrt(x)))
    result = root * abs(x) if abs(y) > 1 else root
    return 1 / result if y < 0 else result


def _integer_power(x: Value, y: Value) -> Value:
    def square_and_multiply(result: Value, base: Value, rest: Value) -> list[Value]:
        return [select(rest & 1 == 0, result, result * base), base * base, rest >> 1]

    start = x.filled(1), x, select(y < 0, y & 1, y)
    result, _, _ = while_any(lambda result, base, rest: rest != 0, square_and_multiply, *start)
    return select((y < 0) & (abs(x) != 1), 0, result)
