"""The portable GPU pipeline: an implicit GEMM through double-buffered work-group memory.

A work-group owns a tile of the output. While one step of the reduction is multiplied, the next is on its way from
global memory.
"""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators, Loader, MultiplyUnit
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Corner, Tiling
from gpudnn.kernels.language import Index, Pointer, Value, barrier, minimum

Fetched = list[list[Value]]


class DoubleBuffer(NamedTuple):
    tiling: Tiling
    loaders: tuple[Loader, ...]  # left and right
    unit: MultiplyUnit
    store: TileStore

    def start(self, corner: Corner) -> Running:
        memory = [loader.new_stages() for loader in self.loaders]
        return Running(corner, [loader.start(corner) for loader in self.loaders], memory)


class Running(NamedTuple):
    """The pipeline at work on one tile."""

    corner: Corner
    loaders: list[Loader]
    memory: list[Pointer]

    def _stages(self, step: Index) -> list[Pointer]:
        return [loader.stage(stages, step) for loader, stages in zip(self.loaders, self.memory, strict=True)]

    def fetch(self, step: Index) -> Fetched:
        return [loader.fetch(self.corner, step) for loader in self.loaders]

    def stash(self, fetched: Fetched, step: Index) -> None:
        for loader, stage, values in zip(self.loaders, self._stages(step), fetched, strict=True):
            loader.stash(stage, values)

    def multiply(self, unit: MultiplyUnit, sums: Accumulators, step: Index) -> Accumulators:
        left, right = self._stages(step)
        return unit.multiply(sums, left, right, lambda: None)


def tiled(p: DoubleBuffer) -> None:
    corner, unit = p.tiling.corner(), p.unit.start()
    tile, sums = p.start(corner), unit.zeros()
    tile.stash(tile.fetch(corner.first_step), corner.first_step)
    for step in range(corner.first_step, corner.stop_step):
        barrier()
        ahead = tile.fetch(minimum(step + 1, corner.stop_step - 1))
        sums = tile.multiply(unit, sums, step)
        tile.stash(ahead, step + 1)
    p.store.finish(unit, sums, corner)
