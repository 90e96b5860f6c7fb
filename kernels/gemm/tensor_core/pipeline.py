"""The tensor cores' pipeline: asynchronous copies fill a ring of stages, a few steps ahead of the multiplications."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators, AsyncLoader, MultiplyUnit, Store
from gpudnn.kernels.gemm.gpu.tiling import Corner, Tiling
from gpudnn.kernels.gemm.tensor_core import instructions as ptx
from gpudnn.kernels.language import Index, barrier, when


class CopyRing(NamedTuple):
    tiling: Tiling
    loaders: tuple[AsyncLoader, ...]  # left and right
    unit: MultiplyUnit
    store: Store
    stages: int

    def start(self, corner: Corner) -> RunningRing:
        loaders = [loader.start(corner) for loader in self.loaders]
        lead = self.stages - 1 - self.unit.is_async
        tile = RunningRing(corner, loaders, ptx.dynamic_shared_memory(), self.unit.start(), self.stages, lead)
        for step in range(lead):
            tile.fetch(corner.first_step + step)
        return tile


class RunningRing(NamedTuple):
    """The pipeline at work on one tile."""

    corner: Corner
    loaders: list[AsyncLoader]
    memory: Index
    unit: MultiplyUnit
    stages: int
    lead: int  # steps by which the copies run ahead

    def _stages(self, step: Index) -> list[Index]:
        left, right = self.loaders
        first = self.memory + (step - self.corner.first_step) % self.stages * (left.nbytes + right.nbytes)
        return [first, first + left.nbytes]

    def fetch(self, step: Index) -> None:
        def copy() -> None:
            for loader, stage in zip(self.loaders, self._stages(step), strict=True):
                loader.fetch(stage, self.corner, step)

        when(step < self.corner.stop_step, copy)
        ptx.commit_copies()

    def await_step(self) -> None:
        ptx.await_copies(self.lead - 1)
        self.unit.acquire()
        barrier()

    def multiply(self, sums: Accumulators, step: Index) -> Accumulators:
        """Multiply this step, and start fetching the one that is `lead` ahead."""
        left, right = self._stages(step)
        return self.unit.multiply(sums, left, right, partial(self.fetch, step + self.lead))


def tensor_core(p: CopyRing) -> None:
    corner = p.tiling.corner()
    tile = p.start(corner)
    early, sums = p.store.load_early(tile.unit, corner), tile.unit.zeros()
    for step in range(corner.first_step, corner.stop_step):
        tile.await_step()
        sums = tile.multiply(sums, step)
    p.store.finish(tile.unit, sums, corner, early)
