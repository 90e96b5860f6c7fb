"""A convolution, and the batch of matrix products that it amounts to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, s8, s32, u8
from gpudnn.descriptors.window import Window

GROUP = 0
CHANNEL, IMAGE, SPATIAL = 1, 2, 3  # the source's axes after GROUP
OC, IC, TAP = 1, 2, 3  # the weights'
POSITION, COLUMN = 2, 3  # the output's, whose axis 1 counts images


def used_taps(weights: Operand, tap_ranges: tuple[range, ...]) -> Operand:
    for axis, taps in enumerate(tap_ranges, TAP):
        weights = weights.sliced(axis, taps[0], len(taps), taps.step)
    return weights


def byte_type(dtype: DataType) -> DataType:
    """The type of byte that holds a small integer type. Unsigned nibbles fit either, and signed weights are faster."""
    return u8 if dtype is u8 else s8


class Factor(NamedTuple):
    """One side of the products: an operand, less a zero point that broadcasts to it."""

    operand: Operand
    zero_point: Operand | int | None = None

    @property
    def largest(self) -> int:
        """The largest magnitude that its types allow, if it is an integer."""
        stored, zero = self.operand.dtype, self.zero_point or 0
        low, high = (zero, zero) if isinstance(zero, int) else (zero.dtype.lowest, zero.dtype.highest)
        return max(stored.highest - low, high - stored.lowest)


def sum_bound(factors: Sequence[Factor], depth: int) -> int | None:
    """On the magnitude of a sum of `depth` products. None unless they are of integers."""
    if any(factor.operand.dtype.is_float for factor in factors):
        return None
    return max(depth, 1) * prod(factor.largest for factor in factors)


class _OfWeights:
    """A problem that multiplies `src`, whose `zero_point` runs along its axis 1, by `weights`."""

    src: Operand
    weights: Operand

    @property
    def factors(self) -> tuple[Factor, Factor]:
        zero_point = getattr(self, "zero_point", None)
        if isinstance(zero_point, Operand):
            zero_point = zero_point.arranged(*range(zero_point.rank), *[()] * (self.src.rank - 2))
        return Factor(self.src, zero_point), Factor(self.weights)

    def with_factors(self: Any, src: Factor, weights: Factor) -> Any:
        """A factor is either the problem's own, or has no zero point."""
        centred = {"zero_point": None} if src.zero_point != self.factors[0].zero_point else {}
        return replace(self, src=src.operand, weights=weights.operand, **centred)

    @property
    def depth(self) -> int:
        return prod(self.weights.shape[IC:])


@dataclass(frozen=True)
class Gemm(_OfWeights):
    """For each group, the source's im2col matrix times a matrix of weights.

    A row is an output position of an image, a column is an output channel, and the sum runs over taps and channels.
    """

    src: Operand
    weights: Operand  # with an axis from TAP on for each window
    windows: tuple[Window, ...]
    output: Output
    dtype: DataType  # of the accumulators. For integer factors, planning chooses it
    zero_point: Operand | int | None = None  # of the source, as (group, channel)
    column_step: int = 0  # how far the output's COLUMN axis advances with each group, where it holds them all
    has_fixed_channels: bool = True  # False for a matmul, whose sizes all vary from call to call
    is_fast: bool = False  # whether math="fast" allows less exact arithmetic
    tap_ranges: tuple[range, ...] = ()  # the taps of `weights` that a stride phase uses; otherwise all of them
    phase: StridePhase | AllPhases | None = None

    @property
    def groups(self) -> int:
        return self.src.shape[GROUP]

    @property
    def rows(self) -> int:
        return self.src.shape[IMAGE] * prod(window.outputs for window in self.windows)

    @property
    def columns(self) -> int:
        return self.weights.shape[OC]

    @property
    def channels(self) -> int:
        return self.weights.shape[IC]

    @property
    def taps(self) -> int:
        return prod(window.kernel for window in self.windows)

    @property
    def depth(self) -> int:
        return self.taps * self.channels

    @property
    def multiplies_bytes(self) -> bool:
        """Whether the factors fit bytes and their sums 32 bits, with one zero point that fits a byte too."""
        stored, zero_point = byte_type(self.src.dtype), self.zero_point
        if self.dtype is not s32 or max(self.src.dtype.bits, self.weights.dtype.bits) > 8:
            return False
        if isinstance(zero_point, Operand):
            is_single = all(size == 1 or not zero_point.stride(axis) for axis, size in enumerate(zero_point.shape))
            return zero_point.dtype is stored and is_single
        return stored.lowest <= (zero_point or 0) <= stored.highest

    def size(self, number: int) -> Index:
        """A size that follows from the weights: compiled in for a convolution, and an argument for a matmul."""
        return number if self.has_fixed_channels else argument(number)

    def flat_weights(self) -> Operand:
        return used_taps(self.weights, self.tap_ranges).arranged(GROUP, OC, IC, range(TAP, self.weights.rank))

    def by_rows(self) -> Output:
        """The output with all of a group's rows along POSITION."""
        return self.output.arranged(GROUP, (), (1, POSITION), COLUMN)

    def vectors(self, device: Device, axis: int, width: int) -> Vectors:
        """Of the output, along POSITION or COLUMN."""
        return Vectors(device, axis, width, gcd(width, self.column_step if axis == COLUMN else 0))

    def epilogue(self, vectors: Vectors) -> Epilogue:
        return self.by_rows().epilogue(vectors)

    @property
    def stores_along_rows(self) -> bool:
        """Whether the output is channels-first."""
        dst = self.output.dst
        if isinstance(self.phase, AllPhases):
            return not self.phase.has_channels_last
        return dst.shape[POSITION] > 1 and (
            dst.shape[COLUMN] == 1 or abs(dst.stride(POSITION)) < abs(dst.stride(COLUMN))
        )

    def subsampled(self) -> Gemm | None:
        """The same problem over just the positions that it reads, if each output reads one and none reads padding."""
        src = self.src
        for axis, window in enumerate(self.windows, SPATIAL):
            if window.kernel > 1 or window.before or window.reach > window.size:
                return None
            if not window.is_pointwise:
                if not src.is_plain(axis):
                    return None
                src = src.sliced(axis, 0, window.outputs, window.stride)
        return replace(self, src=src, windows=tuple(Window(window.outputs, 1) for window in self.windows))

    def flattened(self) -> Gemm:
        """A plain matmul, if every window is pointwise."""
        if not all(window.is_pointwise for window in self.windows):
            return self
        src = self.src.arranged(GROUP, CHANNEL, range(IMAGE, self.src.rank))
        return replace(self, src=src, windows=())


@dataclass(frozen=True)
class Conv(_OfWeights):
    """A convolution. The source and the output are (batch, channel, *spatial); the weights are as in `Gemm`."""

    src: Operand
    weights: Operand
    windows: tuple[Window, ...]
    output: Output
    dtype: DataType
    zero_point: Operand | int | None = None  # as (channel,)
    is_fast: bool = False
    tap_ranges: tuple[range, ...] = ()
    phase: StridePhase | AllPhases | None = None
    has_constant_weights: bool = False  # whether the plan's `constants` name them
    padding_mode: str = "zeros"  # only the kernels that slide a window take any other

    @property
    def groups(self) -> int:
        return self.weights.shape[GROUP]

    def as_gemm(self) -> Gemm:
        """With several groups, the channels of the source and of its zero point must not be blocked."""
        spatial, groups, zero_point = range(2, self.src.rank), self.groups, self.zero_point
        if groups == 1:
            src = self.src.arranged((), 1, 0, *spatial)
        else:
            src = self.src.split(1, groups).arranged(1, 2, 0, *(axis + 1 for axis in spatial))
        if isinstance(zero_point, Operand):
            zero_point = zero_point.split(0, groups)
        output, step = self.output.arranged((), 0, spatial, 1), self.weights.shape[OC] if groups > 1 else 0
        shared: Any = {"is_fast": self.is_fast, "tap_ranges": self.tap_ranges, "phase": self.phase}
        return Gemm(src, self.weights, self.windows, output, self.dtype, zero_point, step, **shared)


@dataclass(frozen=True)
class TransposedConv(_OfWeights):
    """The tensors are as in `Conv`. The windows slide over the result, and have an output for each source position."""

    src: Operand
    weights: Operand
    windows: tuple[Window, ...]
    output: Output
    dtype: DataType
    is_fast: bool = False

    @property
    def products(self) -> int:
        return self.src.size // self.src.shape[1] * self.weights.size


class StridePhase(NamedTuple):
    """Marks a forward convolution as one phase of a transposed one, whose padding is no term of the sums."""

    whole: TransposedConv
    firsts: tuple[int, ...]  # the phase's first output along each spatial axis
    counts: tuple[int, ...]


class AllPhases(NamedTuple):
    """Marks a forward convolution as the whole of a transposed one: it has a column for each channel of each phase.

    A row then makes a cell of outputs, a stride long on every side. Those at the borders may overhang the result.
    """

    whole: TransposedConv

    @property
    def has_channels_last(self) -> bool:
        """Whether the channels change faster than the phases from column to column, as they do in the result."""
        dst = self.whole.output.dst
        return dst.order()[0] == 1

    @property
    def leads(self) -> tuple[int, ...]:
        """Zeros round the kernel up to whole strides. So many go in front, if the cells then start with the result."""
        gaps = ((-window.before % window.stride, -window.kernel % window.stride) for window in self.whole.windows)
        return tuple(wanted if wanted <= zeros else 0 for wanted, zeros in gaps)

    @property
    def firsts(self) -> tuple[int, ...]:
        """The output at which the first cell starts, along each spatial axis."""
        return tuple(-((w.before + lead) % w.stride) for w, lead in zip(self.whole.windows, self.leads, strict=True))

    @property
    def counts(self) -> tuple[int, ...]:
        """Of the cells along each spatial axis."""
        return tuple(-((first - w.size) // w.stride) for first, w in zip(self.firsts, self.whole.windows, strict=True))

    @property
    def overhangs(self) -> bool:
        return any(self.firsts) or any(window.size % window.stride for window in self.whole.windows)
