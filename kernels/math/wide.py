"""Integers of more than 64 bits, in two's complement, as words of 64."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any, NamedTuple

from gpudnn.kernels.language import Value, constant, select

from gpudnn.descriptors.types import WIDE, DataType, s64, u64

_HALF = 2**32 - 1


def _high_product(a: Value, b: Value) -> Value:
    """The upper 64 bits of an unsigned product."""
    (a_high, a_low), (b_high, b_low) = ((x >> 32, x & _HALF) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & _HALF)
    return a_high * b_high + (first >> 32) + (second >> 32)


class Wide(NamedTuple):
    """It has the operators of an integer `Value`, and wraps as one does. A kernel's loop can carry it."""

    words: list[Value]  # u64, the least significant first

    @staticmethod
    def of(x: Wide | Value | int, dtype: DataType) -> Wide:
        """An integer, extended or cut to `dtype`."""
        count = dtype.bits // 64
        if isinstance(x, int):
            return Wide([constant(x >> 64 * word & u64.highest, u64) for word in range(count)])
        if isinstance(x, Wide):
            return Wide([*x.words, *[x.sign_word()] * count][:count])
        is_signed = x.dtype.kind == "signed"
        low = x.cast(s64 if is_signed else u64).view(u64)
        return Wide([low, *[Wide([low]).sign_word() if is_signed else low.filled(0)] * (count - 1)])

    @property
    def dtype(self) -> DataType:
        return WIDE[64 * len(self.words)]

    def sign_word(self) -> Value:
        """All ones if it is negative, and else zero."""
        return (self.words[-1].view(s64) >> 63).view(u64)

    def _pairs(self, other: Any) -> list[tuple[Value, Value]]:
        return list(zip(self.words, Wide.of(other, self.dtype).words, strict=True))

    def where(self, mask: Value, otherwise: Any) -> Wide:
        return Wide([select(mask, a, b) for a, b in self._pairs(otherwise)])

    def _plus(self, other: Any, carry: Any) -> Wide:
        words = []
        for a, b in self._pairs(other):
            partial = a + b
            words.append(partial + carry)
            carry = ((partial < a) | (words[-1] < partial)).cast(u64)
        return Wide(words)

    def __add__(self, other: Any) -> Wide:
        return self._plus(other, 0)

    def __sub__(self, other: Any) -> Wide:
        return self._plus(Wide([word ^ u64.highest for word in Wide.of(other, self.dtype).words]), 1)

    def __neg__(self) -> Wide:
        return Wide.of(0, self.dtype) - self

    def __abs__(self) -> Wide:
        return (-self).where(self < 0, self)

    def __mul__(self, other: Any) -> Wide:
        count, zero, rows = len(self.words), constant(0, u64), []
        for shift, b in enumerate(Wide.of(other, self.dtype).words):
            rows.append([*[zero] * shift, *(a * b for a in self.words[: count - shift])])
            rows.append([*[zero] * (shift + 1), *(_high_product(a, b) for a in self.words[: count - shift - 1])])
        return reduce(operator.add, map(Wide, rows[:-1]))

    def __radd__(self, other: Any) -> Wide:
        return self + other

    def __rmul__(self, other: Any) -> Wide:
        return self * other

    def __lt__(self, other: Any) -> Any:
        (a, b), *middle, (top_a, top_b) = self._pairs(other)
        is_less = a < b
        for a, b in [*middle, (top_a.view(s64), top_b.view(s64))]:
            is_less = (a < b) | (a == b) & is_less
        return is_less

    def __gt__(self, other: Any) -> Any:
        return Wide.of(other, self.dtype) < self

    def __le__(self, other: Any) -> Any:
        return ~(self > other)

    def __ge__(self, other: Any) -> Any:
        return ~(self < other)

    def __eq__(self, other: Any) -> Any:
        return reduce(operator.or_, (a ^ b for a, b in self._pairs(other))) == 0

    def __ne__(self, other: Any) -> Any:
        return ~(self == other)
