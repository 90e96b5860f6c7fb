"""Arithmetic for processors that have no instruction for it. LLVM would call the C library, once for each lane."""

from __future__ import annotations

from typing import Any

from gpudnn.kernels.language import Value, select

from gpudnn.descriptors.types import f32, f64, u32, u64


def rint(x: Value) -> Any:
    """From 2**23 on, or 2**52, a float has no fraction. So adding that much rounds to the nearest even."""
    whole, bits = (2.0**23, u32) if x.dtype is f32 else (2.0**52, u64)
    sign = x.view(bits) & (1 << bits.bits - 1)
    size = (x.view(bits) ^ sign).view(x.dtype)
    return (select(size < whole, size + whole - whole, size).view(bits) | sign).view(x.dtype)


def fma(a: Value, b: Value, c: Value) -> Any:
    """The product is exact. The sum rounds twice, so it is one ulp from the instruction's where it nearly ties."""
    if a.dtype is f32:
        return (a.cast(f64) * b.cast(f64) + c.cast(f64)).cast(f32)
    (a_high, a_low), (b_high, b_low), product = _split(a), _split(b), a * b
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low  # Dekker's
    total = product + c
    c_part = total - product
    error = (product - (total - c_part)) + (c - c_part) + product_error  # Knuth's two-sum
    return select((error - error == 0) & (error != 0), total + error, total)  # keeps infinities, and the sign of zero


def _split(x: Value) -> tuple[Value, Value]:
    """Two halves of 26 bits, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
