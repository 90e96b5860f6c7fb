"""Exact integer arithmetic where 64 bits are too few: a sign beside an unsigned magnitude."""

from __future__ import annotations

from typing import Any

from gpudnn.kernels.language import Value, constant, select

from gpudnn.descriptors.types import MASK, s64, u64


class Wide:
    """An integer that saturates at ±(2**64 - 1), and so covers every 64-bit type. Zero is never negative."""

    def __init__(self, negative: Value, size: Value) -> None:
        self.negative, self.size = negative & (size != 0), size

    @staticmethod
    def of(x: Wide | Value | int) -> Wide:
        if isinstance(x, Wide):
            return x
        if isinstance(x, int):
            return Wide(constant(x < 0, MASK), constant(abs(x), u64))
        return Wide(x < 0, abs(x.cast(s64)).view(u64)) if x.dtype.kind == "signed" else Wide(x != x, x.cast(u64))

    def where(self, mask: Value, otherwise: Any) -> Wide:
        other = Wide.of(otherwise)
        return Wide(select(mask, self.negative, other.negative), select(mask, self.size, other.size))

    def __neg__(self) -> Wide:
        return Wide(~self.negative, self.size)

    def __abs__(self) -> Wide:
        return Wide.of(self.size)

    def __add__(self, addend: Any) -> Wide:
        other = Wide.of(addend)
        a, b = self.size, other.size
        total, difference = select(a + b < a, u64.highest, a + b), select(a < b, b - a, a - b)
        size = select(self.negative ^ other.negative, difference, total)
        return Wide(select(a < b, other.negative, self.negative), size)

    def __sub__(self, other: Any) -> Wide:
        return self + -Wide.of(other)

    def __mul__(self, factor: Any) -> Wide:
        other = Wide.of(factor)
        (a_high, a_low), (b_high, b_low) = ((x.size >> 32, x.size & 0xFFFFFFFF) for x in (self, other))
        middle = a_high * b_low + b_high * a_low + (a_low * b_low >> 32)
        overflows = (a_high != 0) & (b_high != 0) | (middle >> 32 != 0)
        return Wide(self.negative ^ other.negative, select(overflows, u64.highest, self.size * other.size))

    __radd__, __rmul__ = __add__, __mul__

    def __lt__(self, other: Any) -> Value:
        return (self - other).negative

    def __gt__(self, other: Any) -> Value:
        return Wide.of(other) < self

    def __le__(self, other: Any) -> Value:
        return ~(self > other)

    def __ge__(self, other: Any) -> Value:
        return ~(self < other)

    def __eq__(self, other: Any) -> Any:
        return (self - other).size == 0

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)
