"""Storing values in a type: one rounding, to the nearest value, with ties to the even code."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpudnn.descriptors.types import DataType, boolean, e8m0, f4_e3m0, f64
from gpudnn.reference.values import Array, is_integer, load, real, settle


@np.errstate(all="ignore")
def convert(values: Any, dtype: DataType) -> Array:
    """`values` as an array of `dtype.dtype`. A type without infinity saturates, and one without NaN gives 0 for it."""
    x = settle(values)
    if dtype is boolean:
        return np.asarray(x != 0)
    flat = x.ravel()
    stored = _to_float(flat, dtype) if dtype.is_float else _to_integer(flat, dtype)
    return stored.astype(dtype.dtype).reshape(x.shape)


@np.errstate(all="ignore")
def truncate(values: Any, dtype: DataType) -> Array:
    """As `astype` into an integer type: a float loses its fraction, and an integer wraps."""
    x = load(values)
    if x.dtype == object:
        x = np.asarray(x % 2**64, np.uint64)
    return x if dtype.bits > 64 else x.astype(dtype.dtype)


def decode(code: int, dtype: DataType) -> float:
    """The value of a float type's code, which must be finite and have no sign bit."""
    exponent, fraction = divmod(code, 1 << dtype.mantissa)
    if exponent == 0 and dtype is not e8m0:
        return math.ldexp(fraction, 1 - _bias(dtype) - dtype.mantissa)
    return math.ldexp(fraction + (1 << dtype.mantissa), exponent - _bias(dtype) - dtype.mantissa)


def spacing(x: Array, dtype: DataType) -> Array:
    """The distance between the two values of `dtype` that enclose each `x`."""
    if not dtype.is_float:
        return np.ones(x.shape)
    smallest_normal = decode(0 if dtype is e8m0 else 1 << dtype.mantissa, dtype)
    _, exponent = np.frexp(np.fmax(np.abs(x), smallest_normal))
    return real(np.ldexp(1.0, exponent - 1 - dtype.mantissa))


def _bias(dtype: DataType) -> int:
    return (1 << dtype.exponent - 1) - 1


def _largest(dtype: DataType) -> float:
    specials = {"ieee": 1 << dtype.mantissa, "nan": 1, "none": 0}[dtype.specials]
    return decode((1 << dtype.exponent + dtype.mantissa) - 1 - specials, dtype)


def _to_float(x: Array, dtype: DataType) -> Array:
    """Values that a cast to `dtype` rounds correctly. ml_dtypes casts by way of float32, so it gets exact ones."""
    if is_integer(x) and dtype is not f64:
        x = np.array([_round_to_odd(integer) for integer in x], np.float64)
    x = real(x)
    if dtype.is_native:
        return x
    if dtype.specials != "ieee":
        x = np.clip(x, decode(0, dtype) if dtype is e8m0 else -_largest(dtype), _largest(dtype))
    if dtype.specials == "none":
        x = np.nan_to_num(x, nan=0)
    step = spacing(x, dtype)
    steps = np.abs(x) / step
    if dtype is f4_e3m0:  # With no mantissa, the code is the exponent: it is even for 0.5, 2 and 8.
        steps[(steps == 1.5) & (np.log2(step) % 2 == 1)] = 1
    return real(np.copysign(np.rint(steps) * step, x))


def _round_to_odd(integer: int) -> float:
    """The leading 53 bits, the last of them set if any were lost. Rounding this again is like rounding once."""
    lost = max(0, integer.bit_length() - 53)
    kept, rest = divmod(abs(integer), 1 << lost)
    return math.copysign(math.ldexp(kept | bool(rest), lost), integer)


def _to_integer(x: Array, dtype: DataType) -> Array:
    if not is_integer(x):
        x = np.rint(np.nan_to_num(x, nan=0))
    too_high = x >= dtype.highest  # Set apart, since float64 does not hold the largest 64-bit integers.
    stored: Array = np.where(too_high, 0, np.maximum(x, dtype.lowest)).astype(np.int64 if dtype.lowest else np.uint64)
    stored[too_high] = dtype.highest
    return stored
