"""`Im2col`: the source read in place as a matrix, with a row for each window."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.gemm.problem import CHANNEL, SPATIAL, Gemm
from gpudnn.kernels.language import Index, Truth, all_of, argument, divisor, index, within
from gpudnn.kernels.layout.sweep import unravel
from gpudnn.kernels.layout.view import Vectors, View
from gpudnn.kernels.window.sliding import Slide


class Spot(NamedTuple):
    """A row's first tap, or one tap's distance from the first: as an offset, and along each spatial axis."""

    offset: Index
    positions: tuple[Index, ...]


class Im2col(NamedTuple):
    src: View
    slides: tuple[Slide, ...]
    outputs: tuple[Any, ...]  # along each spatial axis, to divide by
    is_padded: bool
    rows: Index
    channels: Index

    @staticmethod
    def of(gemm: Gemm, vectors: Vectors, is_constant: bool = True) -> Im2col:
        is_padded = not is_constant or any(window.reads_padding for window in gemm.windows)
        is_constant = is_constant and gemm.has_fixed_channels
        slides = tuple(Slide.of(window, is_constant) for window in gemm.windows)
        channels = gemm.channels if is_constant else argument(gemm.channels)
        outputs = tuple(divisor(window.outputs, vectors.device.is_gpu) for window in gemm.windows)
        return Im2col(vectors.view(gemm.src), slides, outputs, is_padded, argument(gemm.rows), channels)

    def locate(self, row: Index) -> tuple[Index, list[Index]]:
        """A row's image, and the position of its first tap."""
        image, *outputs = unravel(row, [0, *self.outputs])
        return image, list(map(Slide.position, self.slides, outputs))

    def distances(self, tap: Index) -> list[Index]:
        steps = unravel(tap, [slide.kernel for slide in self.slides])
        return [step * slide.dilation for step, slide in zip(steps, self.slides, strict=True)]

    def origin(self, group: Index, row: Index) -> Spot:
        """Offsets add up only along plain axes, so the spatial ones must be."""
        image, firsts = self.locate(row)
        return Spot(index(self.src.offset((group, 0, image, *firsts))), tuple(firsts))

    def shift(self, tap: Index, channel: Index) -> Spot:
        distances = self.distances(tap)
        along = (self.src.along(axis, distance) for axis, distance in enumerate(distances, SPATIAL))
        return Spot(sum(along, self.src.along(CHANNEL, channel)), tuple(distances))

    def is_inside(self, origin: Spot, shift: Spot) -> Truth:
        positions = zip(origin.positions, shift.positions, self.slides, strict=True)
        return not self.is_padded or all_of(within(first + by, slide.size) for first, by, slide in positions)


def has_plain_windows(gemm: Gemm) -> bool:
    return gemm.src.dtype.bits > 4 and all(map(gemm.src.is_plain, range(SPATIAL, gemm.src.rank)))
