"""Python numbers as operands. A plan knows only a number's class, and each call supplies its value."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpudnn.descriptors.types import DataType, f32, f64

Number = int | float
Numbers = Mapping[str, Number]  # those of one call, by name
NUMBER_TYPES = (int, float, np.integer, np.floating, np.bool_)
# A plan may depend on these very values: a scale of 1 is left out, and a power of 2 is a product.
SPECIAL_NUMBERS = frozenset([-2, -1, 0, 1, 2, 3, 4])
_INTEGER_BITS = (15, 24, 31, 63, 64)
_OVERFLOWS = {f32: 2**128 - 2**103, f64: 2**1024 - 2**970}


def plain(value: Any) -> Any:
    """A NumPy scalar as a Python number, since all numbers promote alike. Anything else as it is."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufV":
        return float(value) if value.dtype.kind == "f" else value.item()  # type: ignore[arg-type]
    return value


def integer_bits(number: int) -> int:
    """How many bits a plan allows for the magnitude. It is 65 for all that are past 64."""
    return next((bits for bits in _INTEGER_BITS if number.bit_length() <= bits), 65)


def number_class(number: Number) -> Any:
    """All that a plan may know of a number. Calls whose numbers have equal classes share one plan."""
    if number in SPECIAL_NUMBERS:
        return repr(number)  # which tells 1 from 1.0 and True, and 0.0 from -0.0
    return integer_bits(number) if isinstance(number, int) else "float" if number == number else "nan"


def nearest(number: Number, dtype: DataType) -> Number:
    """The number for f32 or f64 to round, which may overflow; or else the nearest integer of the type."""
    if dtype.is_float:
        return math.inf * (1 if number > 0 else -1) if abs(number) >= _OVERFLOWS[dtype] else number
    return round(min(max(number, dtype.lowest), dtype.highest))


def in_halves(number: Number, dtype: DataType) -> int:
    """Twice a whole number, or the odd integer next to twice any other. It orders against `2 * n` as it does with n."""
    limited = min(max(number, dtype.lowest), dtype.highest)
    return int(nearest(math.floor(limited) + math.ceil(limited), dtype))


def rounded_to_odd(number: Number, dtype: DataType) -> float:
    """An f32 that rounds to any narrower float as the number would: its last bit records whether bits were lost."""
    fraction, exponent = math.frexp(nearest(number, dtype))
    if not math.isfinite(fraction):
        return fraction
    bits = min(24, exponent + 149)  # fewer in a subnormal
    kept, lost = divmod(math.ldexp(abs(fraction), bits), 1)
    return math.copysign(math.ldexp(int(kept) | (lost > 0), exponent - bits), fraction)


class Scalar(NamedTuple):
    """A number that each call supplies by `name`, and how it becomes a value of `dtype`."""

    name: str
    dtype: DataType
    encode: Callable[[Number, DataType], Number] = nearest
    word: int | None = None  # which 64 bits of an integer that has more

    def value(self, number: Number) -> Number:
        encoded = self.encode(number, self.dtype)
        return encoded if self.word is None else int(encoded) >> 64 * self.word & 2**64 - 1


class Known(NamedTuple):
    """A scalar whose value the plan knows. It is still an argument, so another value compiles nothing."""

    number: Number
    dtype: DataType
