"""How a CPU multiplies source by weights: one value at a time, or a 32-bit word of them."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.patches import ZeroPoint
from gpudnn.kernels.language import Index, Lanes, Pointer, Value, constant, fma
from gpudnn.kernels.layout.view import Place
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.dot import dot_bytes, dot_pairs

from gpudnn.descriptors.types import DataType, s8, s32

_SIGN_BITS = 0x80808080 - 2**32


class Product(NamedTuple):
    dtype: DataType  # of the sums
    pack: int  # channels in a word: 4 for bytes, 2 for bf16, and 1 for values that are in the type of the sums
    src_type: DataType
    weights_type: DataType
    zero_point: ZeroPoint

    @property
    def word(self) -> DataType:
        return self.dtype if self.pack == 1 else s32

    @property
    def flips_source(self) -> bool:
        """x86 multiplies unsigned by signed bytes, so a signed source moves up by 128, and its zero point too."""
        return self.pack == 4 and self.src_type is self.weights_type is s8

    @property
    def has_offset(self) -> bool:
        """Whether padding adds to the sums. One row of nothing but padding then measures what to take off."""
        return self.flips_source or self.zero_point.stored is not None

    def padding(self) -> Value:
        """What a word of source holds in the padding."""
        zero_point = self.zero_point.load(Place((0, 0))) if self.zero_point.stored is not None else constant(0, s32)
        return (zero_point & 0xFF) * 0x01010101

    def source(self, row: Pointer, word: Index) -> Value:
        return row.view(self.word).load(word) ^ _SIGN_BITS if self.flips_source else row.view(self.word).load(word)

    def words(self, weights: Pointer, lanes: Lanes) -> Value:
        """Neighbouring words of the weights as they are stored."""
        return convert(weights.load(0, lanes), self.dtype) if self.pack == 1 else weights.view(s32).load(0, lanes)

    def add(self, total: Value, x: Value, w: Value) -> Value:
        if self.pack == 4:
            return dot_bytes(total, x, w, (self.src_type is s8 and not self.flips_source, self.weights_type is s8))
        return dot_pairs(total, x, w) if self.pack == 2 else fma(x, w, total)
