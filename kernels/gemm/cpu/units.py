"""A CPU's multiply units. Each keeps a tile of accumulators in vector registers.

In one step, a unit multiplies a word of each row's source by a word of each column's weights. A word is one value in
the accumulators' type, or 32 bits that hold `pack` neighbouring channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

from gpudnn.kernels.gemm.problem import Gemm, byte_type
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Index, Lanes, Pointer, Truth, Value, constant, fma, settled
from gpudnn.kernels.layout.view import Place, Vectors
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.dot import dot_bytes, dot_pairs

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, bf16, f32, s8, s32

Accumulators = list[list[Value]]  # for each row of the tile, its vectors
_SIGN_BITS = 0x80808080 - 2**32


class MultiplyUnit(NamedTuple):
    """The unit that takes any types, by widening them to the accumulators'. The others override what differs."""

    dtype: DataType  # of the accumulators
    src_type: DataType
    weights_type: DataType
    zero_point: ZeroPoint

    @staticmethod
    def operand_types(gemm: Gemm, device: Device) -> tuple[DataType, DataType] | None:
        """The types in which it would read this problem's source and weights. None if it cannot take the problem."""
        return gemm.dtype, gemm.dtype

    @property
    def pack(self) -> int:
        return max(1, 32 // self.src_type.bits)

    @property
    def word(self) -> DataType:
        return self.dtype if self.pack == 1 else s32

    def temporaries(self, vectors: int, device: Device) -> int:
        """The vector registers that a step needs beside the accumulators."""
        return vectors + 1

    @property
    def has_offset(self) -> bool:
        """Whether padding adds to the accumulators. One row of nothing but padding then measures what to take off."""
        return False

    def padding(self) -> Value:
        """What 32 bits of source hold in the padding."""
        return constant(0, s32)

    def words(self, weights: Pointer, lanes: Lanes) -> Value:
        """Neighbouring words, from weights as they are stored."""
        return convert(weights.load(0, lanes), self.dtype) if self.pack == 1 else weights.view(s32).load(0, lanes)

    def _add(self, total: Value, x: Value, w: Value) -> Value:
        return fma(x, w, total)

    def zeros(self, rows: int, vectors: int, width: int) -> Accumulators:
        return [[constant(0, self.dtype, width)] * vectors] * rows

    def multiply(
        self, sums: Accumulators, rows: Sequence[Pointer], word: Index, line: Pointer, vectors: int
    ) -> Accumulators:
        """One step: this `word` of each row, times the first `vectors` of a line of the panel."""
        width = sums[0][0].width
        weights = [line.load(vector * width, width) for vector in range(vectors)]
        sources = (row.view(self.word).load(word) for row in rows)
        return [  # `settled` keeps LLVM from loading all the sources first, which would spill accumulators
            [*map(settled, [self._add(s, x, w) for s, w in zip(row, weights, strict=False)]), *row[vectors:]]
            for row, x in zip(sums, sources, strict=True)
        ]

    def has_met_finite_weights(self, sums: Accumulators) -> Truth:
        """An infinite or NaN weight shows in every row that it has met."""
        return not self.dtype.is_float or sum(reduce(add, (value - value for value in sums[0])).lanes()) == 0


class ByteDot(MultiplyUnit):
    """Four products of bytes to an instruction."""

    @staticmethod
    def operand_types(gemm: Gemm, device: Device) -> tuple[DataType, DataType] | None:
        return (byte_type(gemm.src.dtype), byte_type(gemm.weights.dtype)) if gemm.multiplies_bytes else None

    def temporaries(self, vectors: int, device: Device) -> int:
        return (vectors + 1) * (1 if device.has_byte_products else 2) + 1

    @property
    def _flips_source(self) -> bool:
        """x86 multiplies unsigned by signed bytes, so a signed source moves up by 128, and its zero point too."""
        return self.src_type is self.weights_type is s8

    @property
    def has_offset(self) -> bool:
        return self._flips_source or self.zero_point.stored is not None

    def padding(self) -> Value:
        zero_point = self.zero_point.load(Place((0, 0))) if self.zero_point.stored is not None else constant(0, s32)
        return (zero_point & 0xFF) * 0x01010101

    def _add(self, total: Value, x: Value, w: Value) -> Value:
        signs = self.src_type is s8 and not self._flips_source, self.weights_type is s8
        return dot_bytes(total, x ^ _SIGN_BITS if self._flips_source else x, w, signs)


class Bf16Dot(MultiplyUnit):
    """Two products of bf16 values to an instruction."""

    @staticmethod
    def operand_types(gemm: Gemm, device: Device) -> tuple[DataType, DataType] | None:
        is_bf16 = gemm.src.dtype is gemm.weights.dtype is bf16 and gemm.dtype is f32 and gemm.zero_point is None
        return (bf16, bf16) if is_bf16 and "avx512bf16" in device.features else None

    def _add(self, total: Value, x: Value, w: Value) -> Value:
        return dot_pairs(total, x, w)


UNITS = (ByteDot, Bf16Dot, MultiplyUnit)  # the fastest first. The last takes every problem


def choose_unit(gemm: Gemm, device: Device) -> MultiplyUnit:
    kind, types = next((kind, types) for kind in UNITS if (types := kind.operand_types(gemm, device)))
    return kind(gemm.dtype, *types, ZeroPoint.of(gemm.zero_point, Vectors(device), gemm.dtype))
