"""The portable GPU pipeline: an implicit GEMM through double-buffered work-group memory.

A work-group owns a tile of the output. While one step of the reduction is multiplied, the next is on its way from
global memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators, Loader, MultiplyUnit, Store
from gpudnn.kernels.gemm.gpu.tiling import Corner, Tiling
from gpudnn.kernels.language import Index, Value, barrier, either

Fetched = list[list[Value]]


class DoubleBuffer(NamedTuple):
    tiling: Tiling
    loaders: tuple[Loader, ...]  # left and right
    unit: MultiplyUnit
    store: Store

    def start(self, corner: Corner) -> Running:
        memory = [loader.new_stages() for loader in self.loaders]
        return Running(corner, [loader.start(corner) for loader in self.loaders], memory)


class Running(NamedTuple):
    """The pipeline at work on one tile."""

    corner: Corner
    loaders: list[Loader]
    memory: list[Any]

    def _stages(self, step: Index) -> list[Any]:
        return [loader.stage(stages, step) for loader, stages in zip(self.loaders, self.memory, strict=True)]

    def fetch(self, step: Index) -> Fetched:
        return [loader.fetch(self.corner, step) for loader in self.loaders]

    def fetch_next(self, fetched: Fetched, step: Index) -> Fetched:
        """If there is a next step."""
        following: Fetched = either(step + 1 < self.corner.stop_step, lambda: self.fetch(step + 1), lambda: fetched)
        return following

    def stash(self, fetched: Fetched, step: Index) -> None:
        for loader, stage, values in zip(self.loaders, self._stages(step), fetched, strict=True):
            loader.stash(stage, values)

    def multiply(self, unit: MultiplyUnit, sums: Accumulators, step: Index) -> Accumulators:
        left, right = self._stages(step)
        return unit.multiply(sums, left, right, lambda: None)


def tiled(p: DoubleBuffer) -> None:
    corner, unit = p.tiling.corner(), p.unit.start()
    tile, sums = p.start(corner), unit.zeros()
    fetched = tile.fetch(corner.first_step)
    for step in range(corner.first_step, corner.stop_step):
        tile.stash(fetched, step)
        unit.acquire()
        barrier()
        fetched = tile.fetch_next(fetched, step)
        sums = tile.multiply(unit, sums, step)
    p.store.finish(unit, sums, corner)
