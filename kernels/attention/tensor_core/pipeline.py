"""The pipeline for any tensor cores. A work-group takes one tile, and copies k and v ahead by `cp.async`.

It does one thing at a time, and so needs few registers: other work-groups multiply during its softmax.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.attention.tensor_core.loader import RowLoader, Stage
from gpudnn.kernels.attention.tensor_core.rows import Rows
from gpudnn.kernels.gemm.tensor_core import instructions as ptx
from gpudnn.kernels.language import Index, barrier, group_id, when


class Pipeline(NamedTuple):
    rows: Rows
    q: RowLoader
    k: RowLoader
    v: RowLoader
    stages: int
    corner: Any = None

    def start(self) -> Pipeline:
        corner = self.rows.corner(group_id())
        tile = self._replace(rows=self.rows._replace(unit=self.rows.unit.start()), corner=corner)
        self.q.fetch(self.queries().address, corner.group, corner.row)
        for ahead in range(self.stages - 1):
            tile.fetch(corner.first_step + ahead)
        return tile

    def queries(self) -> Stage:
        return self.q.stage.at(ptx.dynamic_shared_memory())

    def block(self, step: Index) -> tuple[Stage, Stage]:
        """Its keys and its values."""
        k, v, slot = self.k.stage, self.v.stage, (step - self.corner.first_step) % self.stages
        first = self.queries().address + self.q.stage.nbytes + slot * (k.nbytes + v.nbytes)
        return k.at(first), v.at(first + k.nbytes)

    def fetch(self, step: Index) -> None:
        def copy() -> None:
            for loader, stage in zip((self.k, self.v), self.block(step), strict=True):
                loader.fetch(stage.address, self.corner.group, step * stage.lines)

        when(step < self.corner.stop_step, copy)
        ptx.commit_copies()

    def await_step(self) -> None:
        ptx.await_copies(self.stages - 2)
        self.rows.unit.acquire()
        barrier()


def tensor_core_attention(p: Pipeline) -> None:
    tile = p.start()
    rows, unit, corner = tile.rows, tile.rows.unit, tile.corner
    sums, softmaxes = rows.zeros(), rows.new_softmaxes()
    for step in range(corner.first_step, corner.stop_step):
        keys, values = tile.block(step)
        tile.await_step()
        products = unit.products(tile.queries(), keys)
        tile.fetch(step + p.stages - 1)
        weighed = rows.softmax(corner, step, softmaxes, unit.awaited(products))
        sums = unit.awaited(unit.weigh(rows.shrunk(sums, weighed), rows.narrowed(weighed).words, values))
        softmaxes = weighed.softmaxes
    rows.finish(corner, sums, softmaxes)
