"""Division by a number that is known at launch, as a multiplication. A GPU takes twenty instructions to divide."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.language.records import argument
from gpudnn.kernels.language.target import current_target
from gpudnn.kernels.language.value import Index, Value, index

from gpudnn.descriptors.types import INDEX, u32, u64


class Divisor(NamedTuple):
    value: Value
    multiplier: Value
    shift: Value

    def __rdivmod__(self, dividend: Index) -> tuple[Index, Index]:
        if isinstance(dividend, int) and dividend == 0:
            return 0, 0
        if current_target().index_bits > 32:
            return divmod(index(dividend), self.value)
        product = (index(dividend) * 2).view(u32).cast(u64) * self.multiplier.cast(u64)
        quotient = ((product >> 32).cast(u32) >> self.shift).cast(INDEX)
        return quotient, dividend - quotient * self.value


def divisor(number: int, multiplies: bool) -> Any:
    """An argument for `divmod` to divide by. The product is exact for every dividend below 2**31."""
    if not multiplies:
        return argument(number)
    shift = max(number - 1, 0).bit_length()
    multiplier = -(-(1 << 31 + shift) // max(number, 1))
    return Divisor(argument(number), argument(multiplier & u32.highest, u32), argument(shift, u32))
