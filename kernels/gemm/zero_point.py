"""`ZeroPoint`: turns a quantized source's stored values into those that are multiplied."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.language import Value, argument, constant
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.types import DataType, s32


class ZeroPoint(NamedTuple):
    stored: View | Value | None
    dtype: DataType

    @staticmethod
    def of(zero_point: Operand | int | None, vectors: Vectors, dtype: DataType) -> ZeroPoint:
        if isinstance(zero_point, Operand):
            return ZeroPoint(vectors.view(zero_point), dtype)
        return ZeroPoint(None if zero_point is None else argument(zero_point, s32), dtype)

    def load(self, place: Place) -> Any:
        if self.stored is None:
            return 0
        return convert(self.stored.load(place) if isinstance(self.stored, View) else self.stored, self.dtype)

    def word(self) -> Value:
        """32 bits of a source of bytes, each at its one zero point. Without a zero point, zero in any type."""
        return constant(0, s32) if self.stored is None else (self.load(Place((0, 0))) & 0xFF) * 0x01010101

    def centred(self, stored: Value, place: Place) -> Value:
        return convert(stored, self.dtype) - self.load(place)
