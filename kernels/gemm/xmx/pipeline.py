"""XMX's pipeline: both factors go from global memory straight to registers, so it needs no barrier."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Corner, Tiling
from gpudnn.kernels.gemm.im2col import Im2col, Spot
from gpudnn.kernels.gemm.xmx.instructions import FRAGMENT, STEP_WORDS
from gpudnn.kernels.gemm.xmx.units import SQUARE, XmxUnit
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Index, Value, either, minimum
from gpudnn.kernels.layout.view import View

from gpudnn.descriptors.types import s32


class Direct(NamedTuple):
    tiling: Tiling
    matrix: Im2col
    zero_point: ZeroPoint  # which the padding holds. The epilogue takes off what it adds
    weights: View
    unit: XmxUnit
    store: TileStore

    def origins(self, corner: Corner) -> list[Spot]:
        """Rows past the end repeat the last, and are never stored."""
        rows = (minimum(corner.row + self.unit.row(own), self.matrix.rows - 1) for own in range(self.unit.own_rows))
        return [self.matrix.origin(corner.group, row) for row in rows]

    def _locate(self, step: Index) -> tuple[Index, Index]:
        """Its tap and its first channel."""
        length = self.tiling.tile[2]
        return self.tiling.depth.locate(step * length, 0, length)[:2]

    def fetch_source(self, origins: list[Spot], step: Index) -> list[Value]:
        shift, padding = self.matrix.shift(*self._locate(step)), self.zero_point.word().spread(STEP_WORDS)

        def fetch(origin: Spot) -> Value:
            words = (self.matrix.src.data + (origin.offset + shift.offset)).view(s32)
            return either(self.matrix.is_inside(origin, shift), lambda: words.load(0, STEP_WORDS), lambda: padding)

        return list(map(fetch, origins))

    def fetch_weights(self, corner: Corner, step: Index) -> list[Value]:
        (tap, channel), length = self._locate(step), self.tiling.tile[2]
        first = self.weights.data + self.weights.offset((corner.group, corner.column, channel, tap))
        return [self.unit.fragment(first + column * length) for column in range(0, SQUARE, FRAGMENT)]


def xmx(p: Direct) -> None:
    corner = p.tiling.corner()
    origins, sums = p.origins(corner), p.unit.zeros()
    for step in range(corner.first_step, corner.stop_step):
        sums = p.unit.multiply(sums, p.fetch_source(origins, step), p.fetch_weights(corner, step))
    p.store.finish(p.unit, sums, corner)
