"""A running sum that stays accurate however long it gets."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.language import Value, constant, select
from gpudnn.kernels.math.floats import is_finite

from gpudnn.descriptors.types import DataType


class Total(NamedTuple):
    """Kahan's summation. Integers need none, and neither do a few terms: then `excess` is None."""

    value: Value
    excess: Value | None

    @staticmethod
    def zero(dtype: DataType, width: int = 1, is_long: bool = True) -> Total:
        zero = constant(0, dtype, width)
        return Total(zero, zero if is_long and dtype.is_float else None)

    def plus(self, term: Value) -> Total:
        if self.excess is None:
            return Total(self.value + term, None)
        term = term - self.excess
        value = self.value + term
        return Total(value, select(is_finite(value), (value - self.value) - term, 0))
