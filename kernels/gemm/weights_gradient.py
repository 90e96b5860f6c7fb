"""The gradient of a convolution's weights, and the matrix product over positions that it amounts to."""

from __future__ import annotations

from dataclasses import dataclass, replace

from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Factor, Gemm
from gpudnn.kernels.layout.operand import Operand

from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window


@dataclass(frozen=True)
class WeightsGradient:
    """`src` and `diff_dst` are (batch, channel, *spatial), with plain axes. The output is like `Gemm.weights`."""

    src: Operand
    diff_dst: Operand
    windows: tuple[Window, ...]
    output: Output
    dtype: DataType
    groups: int
    is_fast: bool = False

    @property
    def factors(self) -> tuple[Factor, Factor]:
        return Factor(self.src), Factor(self.diff_dst)

    def with_factors(self, src: Factor, diff_dst: Factor) -> WeightsGradient:
        return replace(self, src=src.operand, diff_dst=diff_dst.operand)

    @property
    def depth(self) -> int:
        return self.diff_dst.size // self.diff_dst.shape[1]

    @property
    def positions(self) -> tuple[int, ...]:
        """The axes that the sum runs over, once the channels are split into groups."""
        return 0, *range(3, 3 + len(self.windows))

    def as_gemm(self, outer: int = 0) -> Gemm:
        """Rows are taps and input channels. The source is read through overlapping strides, padding included.

        The first `outer` axes of the positions count as the GEMM's taps, and the others as its channels.
        """
        src, axes = self.src.split(1, self.groups), len(self.windows)
        for axis, window in reversed(list(enumerate(self.windows, 3))):
            src = src.unfolded(axis, window)
        positions, taps = (0, *range(3, 3 + 2 * axes, 2)), range(4, 4 + 2 * axes, 2)
        src = src.arranged(1, positions[outer:], (*taps, 2), *[positions[:outer]] * bool(outer))
        diff = self.diff_dst.split(1, self.groups).arranged(1, 2, self.positions[outer:], self.positions[:outer])
        lines = (Window(diff.shape[TAP], diff.shape[TAP]),) * bool(outer)
        output = self.output.arranged(GROUP, (), (*range(TAP, TAP + axes), IC), OC)
        return Gemm(src, diff, lines, output, self.dtype, has_fixed_channels=False, is_fast=self.is_fast)
