"""A CPU's multiply units. Each keeps a tile of accumulators in vector registers.

In one step, a unit multiplies a word of each row's source by a word of each column's weights. A word is one value in
the accumulators' type, or 32 bits that hold `pack` neighbouring channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add, or_
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.problem import Gemm, byte_type
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Span,
    Truth,
    Value,
    constant,
    either,
    fma,
    index,
    loop,
    maximum,
    minimum,
    settled,
)
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.math.branches import any_lane
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.dot import dot_bytes, dot_pairs, dot_shorts, exact_dot_pairs

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import UNSIGNED, DataType, bf16, f32, holds, s8, s16, s32, u16, u32

Accumulators = list[list[Value]]  # for each row of the tile, its vectors
PART_STEPS = 640  # of the reduction, whose weights all of a job's rows reuse from the L2 cache
_SIGN_BITS, _SHORT_SIGN_BITS = 0x80808080 - 2**32, 0x80008000 - 2**32
# Products of bf16 values from 2**-56 on are multiples of the least normal f32, so nothing is flushed. And with weights
# below 2**40, all that a part can lose to flushing is less than the rounding error of a sum from 2**-50 on.
_LEAST_FACTOR, _MOST_FACTOR, _LEAST_SUM = 127 - 56 << 7, 127 + 40 << 7, 127 - 50 << 23  # as bits


class MultiplyUnit(NamedTuple):
    """The unit that takes any types, by widening them to the accumulators'. The others override what differs."""

    dtype: DataType  # of the problem's sums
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

    @property
    def accumulator(self) -> DataType:
        return self.dtype

    @property
    def sets(self) -> int:
        """The accumulators that each vector of sums takes."""
        return 1

    @property
    def longest_part(self) -> int:
        """The steps that it may take between `zeros` and `totals`."""
        return PART_STEPS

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

    def joined(self, channels: Sequence[Value]) -> Value:
        """Words, from the stored weights of `pack` channels in turn."""
        values, bits = [convert(x, self.weights_type) for x in channels], self.weights_type.bits
        if self.pack == 1:
            return values[0]
        return reduce(or_, [x.view(UNSIGNED[bits]).cast(s32) << i * bits for i, x in enumerate(values)])

    def _for_each_set(self, w: Value) -> list[Value]:
        return [w]

    def _add(self, total: Value, x: Value, w: Value) -> Value:
        return fma(x, w, total)

    def zeros(self, rows: int, vectors: int, width: int) -> Accumulators:
        return [[constant(0, self.accumulator, width)] * (vectors * self.sets)] * rows

    def multiply(
        self, sums: Accumulators, rows: Sequence[Pointer], word: Index, line: Pointer, vectors: int
    ) -> Accumulators:
        """One step: this `word` of each row, times the first `vectors` of a line of the panel."""
        width = sums[0][0].width
        weights = [w for vector in range(vectors) for w in self._for_each_set(line.load(vector * width, width))]
        sources = (row.view(self.word).load(word) for row in rows)
        return [  # `settled` keeps LLVM from loading all the sources first, which would spill accumulators
            [*map(settled, [self._add(s, x, w) for s, w in zip(row, weights, strict=False)]), *row[len(weights) :]]
            for row, x in zip(sums, sources, strict=True)
        ]

    def totals(self, sums: Accumulators) -> list[list[Value]]:
        """For each row, its vectors of sums."""
        return sums

    def exact(self) -> MultiplyUnit | None:
        """A slower unit, if this one is wrong on some values."""
        return None

    def needs_exact(self, runs: Sequence[Pointer], words: Index) -> Truth:
        """Whether these runs of words hold such a value."""
        return False

    def is_doubtful(self, sums: Accumulators) -> Truth:
        """Whether such a value in the source could have changed these sums, given that the weights hold none."""
        return False

    def has_met_finite_weights(self, sums: Accumulators) -> Truth:
        """An infinite or NaN weight shows in every row that it has met."""
        return not self.accumulator.is_float or sum(reduce(add, (value - value for value in sums[0])).lanes()) == 0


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
        return self.zero_point.word()

    def _add(self, total: Value, x: Value, w: Value) -> Value:
        signs = self.src_type is s8 and not self._flips_source, self.weights_type is s8
        return dot_bytes(total, x ^ _SIGN_BITS if self._flips_source else x, w, signs)


class ShortDot(MultiplyUnit):
    """Two products of 16-bit integers to an instruction. Parts are short enough for s32, if the weights fit a byte."""

    @staticmethod
    def operand_types(gemm: Gemm, device: Device) -> tuple[DataType, DataType] | None:
        return _short_types(gemm, device) if gemm.weights.dtype.bits <= 8 or gemm.dtype is s32 else None

    @property
    def accumulator(self) -> DataType:
        return s32

    @property
    def longest_part(self) -> int:
        return PART_STEPS if self.dtype is s32 else 128

    def temporaries(self, vectors: int, device: Device) -> int:
        return vectors * self.sets + 1 + self.has_offset + (not device.has_byte_products)

    @property
    def has_offset(self) -> bool:
        """x86 multiplies signed halves, so an unsigned source moves down by 2**15."""
        return self.src_type is u16

    def _add(self, total: Value, x: Value, w: Value) -> Value:
        return dot_shorts(total, x ^ _SHORT_SIGN_BITS if self.has_offset else x, w)

    def totals(self, sums: Accumulators) -> list[list[Value]]:
        return [[total.cast(self.dtype) for total in row] for row in sums]


class SplitShortDot(ShortDot):
    """For 16-bit weights. One accumulator takes their high bytes, and one the whole products, which wrap.

    What the low bytes add fits 32 bits, so it is the difference of the two.
    """

    @staticmethod
    def operand_types(gemm: Gemm, device: Device) -> tuple[DataType, DataType] | None:
        return _short_types(gemm, device) if gemm.channels >= 8 else None  # with fewer, f64 is as fast

    @property
    def sets(self) -> int:
        return 2

    def _for_each_set(self, w: Value) -> list[Value]:
        biased = w >> 8 & 0x00FF00FF ^ 0x00800080  # each high byte plus 128, which the next line takes off
        return [w, biased + 0x7F807F80 ^ _SHORT_SIGN_BITS]

    def totals(self, sums: Accumulators) -> list[list[Value]]:
        def total(whole: Value, high: Value) -> Any:
            return fma(high.cast(self.dtype), 256, (whole - (high << 8)).cast(self.dtype))

        return [list(map(total, row[::2], row[1::2])) for row in sums]


def _short_types(gemm: Gemm, device: Device) -> tuple[DataType, DataType] | None:
    src = u16 if gemm.src.dtype is u16 else s16
    has_instruction = device.has_byte_products or ("avx2" in device.features and device.vector_bytes == 32)
    fits = holds(src, gemm.src.dtype) and holds(s16, gemm.weights.dtype) and gemm.zero_point is None
    return (src, s16) if has_instruction and fits and gemm.dtype is not f32 else None


class ExactBf16Dot(MultiplyUnit):
    def _add(self, total: Value, x: Value, w: Value) -> Value:
        return exact_dot_pairs(total, x, w)


class Bf16Dot(MultiplyUnit):
    """Two products of bf16 values to an instruction, which flushes subnormals. So extreme values need `exact`."""

    @staticmethod
    def operand_types(gemm: Gemm, device: Device) -> tuple[DataType, DataType] | None:
        is_bf16 = gemm.src.dtype is gemm.weights.dtype is bf16 and gemm.dtype is f32 and gemm.zero_point is None
        return (bf16, bf16) if is_bf16 and "avx512bf16" in device.features else None

    def _add(self, total: Value, x: Value, w: Value) -> Value:
        return dot_pairs(total, x, w)

    def exact(self) -> MultiplyUnit | None:
        return ExactBf16Dot(*self)

    def needs_exact(self, runs: Sequence[Pointer], words: Index) -> Truth:
        def extremes(found: list[Value], first: Index, count: Index | None = None) -> list[Value]:
            halves = [run.view(s32).load(first, Lanes(16, count)).view(u16) for run in runs]
            sizes = [x + x for x in halves]  # without the sign
            return [reduce(minimum, [x - 1 for x in sizes], found[0]), reduce(maximum, sizes, found[1])]  # 0 wraps

        whole = index(words & -16)
        found = loop(Span(0, whole, 16), [constant(x, u16, 32) for x in (u16.highest, 0)], extremes)
        least, most = either(whole < words, lambda: extremes(found, whole, words & 15), lambda: found)
        return any_lane((least < 2 * _LEAST_FACTOR - 1) | (most >= 2 * _MOST_FACTOR))

    def is_doubtful(self, sums: Accumulators) -> Truth:
        least = (reduce(minimum, [total.view(u32) << 1 for total in row]) for row in sums)
        return any_lane(reduce(minimum, least) < 2 * _LEAST_SUM)


UNITS = (ByteDot, ShortDot, SplitShortDot, Bf16Dot, MultiplyUnit)  # the fastest first. The last takes every problem


def choose_unit(gemm: Gemm, device: Device) -> MultiplyUnit:
    kind, types = next((kind, types) for kind in UNITS if (types := kind.operand_types(gemm, device)))
    return kind(gemm.dtype, *types, ZeroPoint.of(gemm.zero_point, Vectors(device), gemm.dtype))
