"""Attention on any GPU: for each block of keys, the GEMM's double-buffered loop runs once for each product.

A team of neighbouring work-items shares a few rows. The weights go to the second product through work-group memory.
"""

from __future__ import annotations

from operator import add
from typing import Any, NamedTuple

from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.softmax import Softmax
from gpudnn.kernels.attention.tiling import Tiling
from gpudnn.kernels.gemm.gpu.loaders import RegisterLoader
from gpudnn.kernels.gemm.gpu.parts import Accumulators
from gpudnn.kernels.gemm.gpu.pipeline import Running
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.units import FmaUnit
from gpudnn.kernels.language import (
    Index,
    Value,
    barrier,
    group_id,
    maximum,
    minimum,
    shared_memory,
    vector,
    work_item_id,
)
from gpudnn.kernels.layout.sweep import Team, ceil_div
from gpudnn.kernels.reduce.merging import merge_team
from gpudnn.kernels.reduce.reducers import pairwise

SIDE = 4  # of a work-item's squares
BLOCK_KEYS = 64


class Sums(NamedTuple):
    values: Accumulators
    softmaxes: list[Softmax]  # for each of a work-item's rows


class Attend(NamedTuple):
    tiling: Tiling
    scoring: Scoring
    q: RegisterLoader
    k: RegisterLoader
    v: RegisterLoader
    of_keys: FmaUnit
    of_values: FmaUnit
    team: Team
    store: TileStore
    corner: Any = None
    memory: Any = None  # for the queries and then the weights; and for the keys and then the values

    def start(self) -> Attend:
        corner, dtype = self.tiling.corner(group_id(), self.scoring), self.q.layout.dtype
        sizes = BLOCK_KEYS * self.q.layout.pitch, 2 * max(self.k.layout.elements, self.v.layout.elements)
        q, v = self.q.start(corner._replace(column=corner.row)), self.v.start(corner)
        return self._replace(q=q, v=v, corner=corner, memory=[shared_memory(dtype, size) for size in sizes])

    def zeros(self) -> Sums:
        values = self.of_values.zeros()
        return Sums(values, [self.scoring.softmax()] * len(values))

    @property
    def depth_steps(self) -> Index:
        return ceil_div(self.k.share.depth.pitch, self.k.layout.lines)

    def with_keys(self, block: Index) -> Running:
        return Running(
            self.corner, [self.q, self.k.start(self.corner._replace(column=block * BLOCK_KEYS))], self.memory
        )

    def with_values(self) -> Running:
        return Running(self.corner, [self.v], self.memory[1:])

    def key_steps(self, block: Index) -> tuple[Index, Index]:
        first, lines = block * BLOCK_KEYS, self.v.layout.lines
        return first // lines, ceil_div(minimum(first + BLOCK_KEYS, self.scoring.keys), lines)

    def _row(self, number: int) -> Index:
        """Of the tile, for one of this work-item's."""
        square, line = divmod(number, SIDE)
        return self.of_keys.position(square * self.of_keys.squares[1] * SIDE + line)[0]

    def _across_team(self, merge: Any, values: list[Value]) -> list[Value]:
        return merge_team(self.team, values, lambda a, b: list(map(merge, a, b)))

    def softmax(self, sums: Sums, products: Accumulators, block: Index) -> Sums:
        """Leaves the weights in work-group memory, once all have read the queries there."""
        first, corner = block * BLOCK_KEYS, self.corner
        keys = [self.of_keys.position(square * SIDE)[1] for square in range(self.of_keys.squares[1])]

        def scores(is_edge: bool) -> Accumulators:
            rows = (self.tiling.existing(corner.row + self._row(number)) for number in range(len(products)))
            return [
                [
                    score
                    for at, key in zip(range(0, len(line), SIDE), keys, strict=True)
                    for score in self.scoring.scores((corner.group, row, first + key), line[at : at + SIDE], is_edge)
                ]
                for row, line in zip(rows, products, strict=True)
            ]

        lines = self.scoring.of_block(corner.row, first + BLOCK_KEYS, scores)
        peaks = self._across_team(maximum, [pairwise(maximum, line) for line in lines])
        softmaxes, shrinks = zip(*map(Softmax.raised, sums.softmaxes, peaks), strict=True)
        weights = [list(map(softmax.weight, line)) for softmax, line in zip(softmaxes, lines, strict=True)]
        barrier()
        for number, column in enumerate(zip(*weights, strict=True)):
            line = self.memory[0] + (keys[number // SIDE] + number % SIDE) * self.q.layout.pitch
            for row in range(0, len(column), SIDE):
                line.store(self._row(row), vector(column[row : row + SIDE]))
        values = [[x * shrink for x in line] for line, shrink in zip(sums.values, shrinks, strict=True)]
        return Sums(values, list(map(Softmax.counting, softmaxes, weights)))

    def weigh(self, sums: Sums, step: Index) -> Sums:
        weights = self.memory[0] + step * self.v.layout.lines % BLOCK_KEYS * self.q.layout.pitch
        values = self.of_values.multiply(sums.values, weights, self.v.stage(self.memory[1], step), lambda: None)
        return sums._replace(values=values)

    def finish(self, sums: Sums) -> None:
        totals, results = self._across_team(add, [x.total for x in sums.softmaxes]), []
        for number, (line, partial, total) in enumerate(zip(*sums, totals, strict=True)):
            softmax, is_first = partial._replace(total=total), work_item_id() % self.team.size == 0
            self.tiling.record(self.corner, self.corner.row + self._row(number), softmax, is_first)
            normalizer = softmax.normalizer()
            results.append([x * normalizer for x in line])
        self.store.finish(self.of_values, results, self.corner)


def tiled_attention(p: Attend) -> None:
    tile = p.start()
    sums, values = tile.zeros(), tile.with_values()
    for block in range(tile.corner.first_step, tile.corner.stop_step):
        keys, products = tile.with_keys(block), p.of_keys.zeros()
        ahead = keys.fetch(0)
        barrier()
        for step in range(p.depth_steps):
            keys.stash(ahead, step)
            barrier()
            ahead = keys.fetch(minimum(step + 1, p.depth_steps - 1))
            products = keys.multiply(p.of_keys, products, step)

        first, stop = tile.key_steps(block)
        sums = tile.softmax(sums, products, block)
        following = values.fetch(first)
        for step in range(first, stop):
            values.stash(following, step)
            barrier()
            following = values.fetch(minimum(step + 1, stop - 1))
            sums = tile.weigh(sums, step)
    tile.finish(sums)
