"""Conversion between any two types: round to nearest even, once, and saturate where there is no infinity."""

# `select` and its kin take numbers too, so their results have no one type.
# mypy: no-warn-return-any

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

from gpudnn.kernels.language import Value, constant, maximum, minimum, rint, select, shortcut
from gpudnn.kernels.math import floats
from gpudnn.kernels.math.wide import Wide

from gpudnn.descriptors.types import MASK, UNSIGNED, DataType, bf16, boolean, e8m0, f32, f64, s32, s64, u8, u32, u64

_INFINITY = 0x7F800000


def is_narrow_float(dtype: DataType) -> bool:
    return dtype.is_float and dtype.bits < 32


def convert(x: Value | Wide, dtype: DataType) -> Any:
    if x.dtype is dtype:
        return x
    if isinstance(x, Wide):
        return _from_wide(x, dtype)
    if is_narrow_float(x.dtype):
        return convert(widen_float(x), dtype)
    if dtype is MASK:
        return x != 0
    if x.dtype is MASK:
        return convert(x.cast(f32), dtype) if dtype.is_float else truncate(x.cast(u8), dtype)
    if boolean in (x.dtype, dtype):
        return convert(x != 0, dtype)
    if is_narrow_float(dtype):
        return narrow_float(_round_to_odd(x), dtype)
    if dtype.is_float:
        return to_double(x) if x.dtype is f32 else x.cast(dtype)
    if dtype.bits > 64:
        return _float_to_wide(x, dtype) if x.dtype.is_float else Wide.of(x, dtype)
    return round_to_integer(x, dtype) if x.dtype.is_float else _saturate(x, dtype)


@shortcut
def to_double(x: Value) -> Value:
    """From f32."""
    return x.cast(f64)


@shortcut
def whole_part(x: Value, dtype: DataType) -> Value:
    """In at least 32 bits. C leaves open what lies out of range, so each target does as its array library does."""
    via = s32 if dtype.bits < 32 or dtype is s32 else s64
    fits = abs(x) < via.highest + 1  # x86 gives the least integer for all others, and NumPy leaves it at that
    whole = select(fits, select(fits, x, 0).cast(via), via.lowest)
    return select(x >= 2**63, round_to_integer(x, u64), whole.view(u64)) if dtype is u64 else whole


def truncate(x: Value, dtype: DataType) -> Any:
    """As `astype` into an integer type: a float loses its fraction, and an integer wraps."""
    if x.dtype.is_float:
        x = whole_part(convert(x, f64 if x.dtype is f64 else f32), dtype)
    elif x.dtype in (boolean, MASK):
        x = convert(x, MASK).cast(u8)
    return Wide.of(x, dtype) if dtype.bits > 64 else x.cast(dtype)


def _saturate(x: Value, dtype: DataType) -> Value:
    if x.dtype.lowest < dtype.lowest:
        x = maximum(x, dtype.lowest)
    if x.dtype.highest > dtype.highest:
        x = minimum(x, dtype.highest)
    return x.cast(dtype)


@shortcut
def round_to_integer(x: Value, dtype: DataType) -> Value:
    if dtype.bits <= 16:
        x = select(x == x, x, 0) if dtype.lowest else x  # or else the next line takes NaN to 0
        x = select(x > dtype.lowest, x, dtype.lowest)
        x = select(x < dtype.highest, x, dtype.highest)
        return (x + 1.5 * 2.0**x.dtype.mantissa).view(UNSIGNED[x.dtype.bits]).cast(dtype)  # rounds into the low bits
    x = maximum(rint(select(x == x, x, 0)), dtype.lowest)
    too_high = x >= dtype.highest + 1  # the highest value itself may not be a float
    return select(too_high, dtype.highest, select(too_high, 0, x).cast(dtype))


def _float_to_wide(x: Value, dtype: DataType) -> Wide:
    """It saturates just short of 2**127."""
    size = minimum(abs(rint(select(x == x, x, 0))), 2.0**127 - 2.0 ** (126 - x.dtype.mantissa))
    high = (size * 2.0**-64).cast(u64)
    found = Wide.of(Wide([(size - high.cast(x.dtype) * 2.0**64).cast(u64), high]), dtype)
    return select(x < 0, -found, found)


def _from_wide(x: Wide, dtype: DataType) -> Any:
    if dtype in (boolean, MASK):
        return convert(x != 0, dtype)
    if dtype.is_float:
        size = _wide_size(abs(x), f64 if dtype is f64 else f32, is_narrow_float(dtype))
        return convert(select(x < 0, -size, size), dtype)
    if dtype.bits < x.dtype.bits:
        x = minimum(maximum(x, dtype.lowest), dtype.highest)
    return Wide.of(x, dtype) if dtype.bits > 64 else x.words[0].cast(dtype)


def _wide_size(x: Wide, dtype: DataType, rounds_to_odd: bool) -> Value:
    """The float nearest to an unsigned integer: that of its top 64 bits, the last of which is set if any were lost."""
    top, below, lost = x.words[0], x.words[0].filled(0), x.words[0].filled(0)
    scale = constant(1, dtype)
    for count, word in enumerate(x.words[1:], 1):
        leads, rest = word != 0, reduce(operator.or_, x.words[: count - 1], word.filled(0))
        top, below, lost = select(leads, word, top), select(leads, x.words[count - 1], below), select(leads, rest, lost)
        scale = select(leads, 2.0 ** (64 * count), scale)
    for shift in (32, 16, 8):  # which leaves at least 57 leading bits
        has_room = top >> 64 - shift == 0
        top, below = select(has_room, top << shift | below >> 64 - shift, top), select(has_room, below << shift, below)
        scale = select(has_room, scale * 2.0**-shift, scale)
    top |= (below | lost != 0).cast(u64)
    return (_round_to_odd(top) if rounds_to_odd else top.cast(dtype)) * scale


def _round_to_odd(x: Value) -> Value:
    """An f32 that rounds to any narrower float just as `x` would: its last bit records whether bits were lost."""
    if x.dtype is f64:
        nearest = x.cast(f32)
        back, bits = nearest.cast(f64), nearest.view(u32)
        towards_zero = select(abs(back) > abs(x), bits - 1, bits)
        return select(back != x, towards_zero | 1, bits).view(f32)
    if not x.dtype.is_float:
        size = abs(x).view(UNSIGNED[x.dtype.bits])
        for top in range(24, x.dtype.bits, 8):  # keep from 16 to 24 leading bits
            lost = (1 << top - 16) - 1
            x = select(size >> top != 0, (x | (x & lost) + lost) & ~lost, x)
    return x.cast(f32)


def _format(dtype: DataType) -> tuple[int, int, int]:
    """The exponent's bias, the mask of all but the sign, and the code of infinity or else of the largest number."""
    ones = (1 << dtype.bits - 1) - 1
    top = {"ieee": ones >> dtype.mantissa << dtype.mantissa, "nan": ones - 1, "none": ones}[dtype.specials]
    return floats.bias(dtype), ones, top


@shortcut
def widen_float(x: Value) -> Value:
    """The f32 that a narrow float's bits stand for."""
    dtype, code = x.dtype, x.view(UNSIGNED[max(x.dtype.bits, 8)]).cast(u32)
    if dtype is bf16:
        return (code << 16).view(f32)
    if dtype is e8m0:
        return select(code == 255, math.nan, maximum(code << 23, 1 << 22).view(f32))
    bias, ones, top = _format(dtype)
    size = code & ones
    bits = (size << 23 - dtype.mantissa) + (127 - bias << 23)
    subnormal = size.view(s32).cast(f32) * 2.0 ** (1 - bias - dtype.mantissa)
    bits = select(size >> dtype.mantissa == 0, subnormal.view(u32), bits)
    if dtype.specials != "none":
        bits = select(size >= top + (dtype.specials == "nan"), bits | _INFINITY, bits)
    return (bits | code >> dtype.bits - 1 << 31).view(f32)


@shortcut
def narrow_float(x: Value, dtype: DataType) -> Value:
    """The bits of the narrow float that is nearest to an f32."""
    bits = x.view(u32)
    if dtype is e8m0:  # ties go up, as in ml_dtypes; the first of them is a subnormal f32
        code = select(bits >= 3 << 21, minimum(bits + (1 << 22) >> 23, 254), 0)
        return select(x == x, select(x > 0, code, 0), 255).cast(u8).view(dtype)
    bias, ones, top = _format(dtype)
    if dtype is bf16:  # no carry reaches the sign, so that need not be taken off
        return select(x == x, bits + 0x7FFF + (bits >> 16 & 1) >> 16, ones).cast(UNSIGNED[16]).view(dtype)
    shift, size = 23 - dtype.mantissa, (bits & 0x7FFFFFFF) - (127 - bias << 23)
    code = size + ((1 << shift - 1) - 1) + (size >> shift & 1) >> shift
    # Adding this number makes the processor round to a multiple of the least subnormal.
    magic = x.filled(2.0 ** (shift + 1 - bias))
    subnormal = (abs(x) + magic).view(u32) - magic.view(u32)
    code = minimum(select(abs(x) < 2.0 ** (1 - bias), subnormal, code), top)
    code = select(x == x, code | bits >> 31 << dtype.bits - 1, 0 if dtype.specials == "none" else ones)
    return code.cast(UNSIGNED[max(dtype.bits, 8)]).view(dtype)
