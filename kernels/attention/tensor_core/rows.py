"""`Rows`: what a warp group does for its 64 rows between the two products, whichever pipeline feeds it.

A thread has a share of two rows. Of every four values, the first two are the upper row's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import add
from typing import NamedTuple

from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.softmax import Softmax, as_terms, weights_of
from gpudnn.kernels.attention.tensor_core.units import GroupProducts, WarpProducts, Words
from gpudnn.kernels.attention.tiling import Tiling
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.language import Index, Value, exchange, maximum, vector, work_item_id
from gpudnn.kernels.reduce.reducers import pairwise

from gpudnn.descriptors.types import u32


class Weighed(NamedTuple):
    """A block of keys after the softmax."""

    softmaxes: list[Softmax]
    shrinks: list[Value]
    weights: list[Value]


class Narrowed(NamedTuple):
    """The same, ready for the second product."""

    softmaxes: list[Softmax]
    words: Words


def _times(values: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
    return [x * factors[number // 2 % 2] for number, x in enumerate(values)]


def _across_row(merge: Callable[[Value, Value], Value], x: Value) -> Value:
    for distance in (1, 2):
        x = merge(x, exchange(x, distance))
    return x


class Rows(NamedTuple):
    tiling: Tiling
    scoring: Scoring
    unit: WarpProducts | GroupProducts
    store: TileStore
    terms: int  # numbers of the narrow type, whose sum is a weight

    def corner(self, number: Index) -> Corner:
        return self.tiling.corner(number, self.scoring)

    def zeros(self) -> list[Value]:
        return self.unit.zeros()[0]

    def new_softmaxes(self) -> list[Softmax]:
        return [self.scoring.softmax(narrow=self.unit.types[0])] * 2

    def _rows(self, corner: Corner) -> list[Index]:
        return [corner.row + self.unit.position(half)[0] for half in range(2)]

    def softmax(self, corner: Corner, block: Index, softmaxes: list[Softmax], products: list[Value]) -> Weighed:
        first, rows = block * self.tiling.block_keys, list(map(self.tiling.existing, self._rows(corner)))
        own = first + work_item_id() % 4 * 2

        def scores(is_edge: bool) -> list[list[Value]]:
            def pair(row: Index, at: int) -> list[Value]:
                return self.scoring.scores((corner.group, row, own + at // 4 * 8), products[at : at + 2], is_edge)

            return [[x for at in range(2 * i, len(products), 4) for x in pair(row, at)] for i, row in enumerate(rows)]

        lines = self.scoring.of_block(corner.row + self.unit.first_slab * 64, first + self.tiling.block_keys, scores)
        peaks = [_across_row(maximum, pairwise(maximum, line)) for line in lines]
        raised, shrinks = zip(*map(Softmax.raised, softmaxes, peaks), strict=True)
        lines = weights_of(raised, lines)
        weights = [x for at in range(0, len(lines[0]), 2) for line in lines for x in line[at : at + 2]]
        return Weighed(list(map(Softmax.counting, raised, lines)), list(shrinks), weights)

    def shrunk(self, sums: list[Value], weighed: Weighed) -> list[Value]:
        return _times(sums, weighed.shrinks)

    def narrowed(self, weighed: Weighed) -> Narrowed:
        slices = (vector(weighed.weights[first : first + 8]) for first in range(0, len(weighed.weights), 8))
        terms = zip(*(as_terms(x, self.unit.types[0], self.terms) for x in slices), strict=True)
        return Narrowed(weighed.softmaxes, [x.view(u32).lanes() for term in terms for x in term])

    def finish(self, corner: Corner, sums: list[Value], shares: list[Softmax]) -> None:
        softmaxes = [x._replace(total=_across_row(add, x.total)) for x in shares]
        for row, softmax in zip(self._rows(corner), softmaxes, strict=True):
            self.tiling.record(corner, row, softmax, work_item_id() % 4 == 0)
        self.store.finish(self.unit, [_times(sums, [x.normalizer() for x in softmaxes])], corner)
