"""`Cells`: where the results lie of a product that computes all phases of a transposed convolution at once."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.gemm.problem import OC, AllPhases, Gemm
from gpudnn.kernels.language import Index, Truth, all_of, argument, divisor, within
from gpudnn.kernels.layout.sweep import unravel


class Cells(NamedTuple):
    """Tuples have an entry for each spatial axis."""

    firsts: tuple[Index, ...]
    counts: tuple[Any, ...]  # to divide by
    strides: tuple[int, ...]
    sizes: tuple[Index, ...]  # of the result
    channels: int  # of a group
    has_channels_last: bool

    @staticmethod
    def of(phases: AllPhases) -> Cells:
        windows = phases.whole.windows
        return Cells(
            tuple(map(argument, phases.firsts)),
            tuple(divisor(count, True) for count in phases.counts),
            tuple(window.stride for window in windows),
            tuple(argument(window.size) for window in windows),
            phases.whole.weights.shape[OC],
            phases.has_channels_last,
        )

    @staticmethod
    def overhanging(gemm: Gemm) -> Cells | None:
        """Those of a product some of whose results must not be stored."""
        return Cells.of(gemm.phase) if isinstance(gemm.phase, AllPhases) and gemm.phase.overhangs else None

    def locate(self, row: Index, column: Index) -> tuple[Index, ...]:
        """A result's image, channel and position. The columns of all groups are counted together."""
        image, *cell = unravel(row, [0, *self.counts])
        if self.has_channels_last:
            group, *phase, channel = unravel(column, [0, *self.strides, self.channels])
        else:
            group, channel, *phase = unravel(column, [0, self.channels, *self.strides])
        axes = zip(self.firsts, cell, self.strides, phase, strict=True)
        return image, group * self.channels + channel, *(first + at * stride + by for first, at, stride, by in axes)

    def has(self, row: Index, column: Index) -> Truth:
        return all_of(map(within, self.locate(row, column)[2:], self.sizes))

    def share_a_position(self, width: int) -> bool:
        """Whether all lanes of an aligned vector do, so that `has` answers for them together."""
        return width == 1 or (self.has_channels_last and self.channels % width == 0)
