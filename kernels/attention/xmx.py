"""Attention on the matrix units of Intel's GPUs, straight from global memory, with no barrier and no shuffle.

A work-item owns one row. XMX gives it the products with eight keys at a time, and takes their weights back in the same
order. The keys and the values are the packed operand, which a sub-group reads together.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.attention.problem import DEPTH, KEY, Groups
from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.softmax import Softmax, as_terms
from gpudnn.kernels.attention.tiling import Tiling, cached_groups, tile_store
from gpudnn.kernels.gemm.gpu.parts import Accumulators
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.xmx.instructions import FRAGMENT, STEP_WORDS, multiply_fragments
from gpudnn.kernels.gemm.xmx.units import XmxUnit
from gpudnn.kernels.language import Index, Launch, Value, group_id, index, maximum, vector
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Vectors, View
from gpudnn.kernels.reduce.reducers import pairwise

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Block
from gpudnn.descriptors.types import s32

MOST_COLUMNS = 64  # with more, Intel's compiler spills
STEP = 2 * STEP_WORDS  # elements of a sum, that one instruction takes
_BLOCK_KEYS, _SUB_GROUPS = 32, 4
_SHORTEST_SPLIT = 256  # keys

# How q, k and v must be packed. Their axes are (batch, head, length, depth).
BLOCKS = (
    (Block(STEP, 3),),
    (Block(_BLOCK_KEYS, 2), Block(STEP, 3)),
    (Block(_BLOCK_KEYS // STEP, 2), Block(FRAGMENT, 3), Block(STEP, 2)),
)


class Sums(NamedTuple):
    fragments: list[Value]
    softmax: Softmax


class Attend(NamedTuple):
    tiling: Tiling
    scoring: Scoring
    q: View
    k: View
    v: View
    depth: int
    terms: int  # of a weight
    of_keys: XmxUnit
    of_values: XmxUnit
    store: TileStore
    corner: Any = None

    def start(self) -> Attend:
        return self._replace(corner=self.tiling.corner(group_id(), self.scoring))

    @property
    def row(self) -> Index:
        return index(self.corner.row + self.of_keys.row(0))

    def zeros(self) -> Sums:
        return Sums(self.of_values.zeros()[0], self.scoring.softmax(narrow=self.v.dtype))

    def multiply_keys(self, products: Accumulators, block: Index, depth: Index) -> Accumulators:
        group, q, k, unit = self.corner.group, self.q, self.k, self.of_keys
        query = (q.data + q.offset((group, self.tiling.existing(self.row), depth))).view(s32).load(0, STEP_WORDS)
        first = k.data + k.offset((group, block * _BLOCK_KEYS, depth))
        keys = [unit.fragment(first + key * STEP) for key in range(0, _BLOCK_KEYS, FRAGMENT)]
        return unit.multiply(products, [query], keys)

    def _scores(self, products: Accumulators, first: Index, is_edge: bool) -> list[Value]:
        group, row = self.corner.group, self.tiling.existing(self.row)
        places = (((group, row, first + i * FRAGMENT), x.lanes()) for i, x in enumerate(products[0]))
        return [score for at, lanes in places for score in self.scoring.scores(at, lanes, is_edge)]

    def weigh(self, sums: Sums, products: Accumulators, block: Index) -> Sums:
        """Each fragment of values is read just before it is multiplied, or the compiler would spill."""
        first, unit, v = block * _BLOCK_KEYS, self.of_values, self.v
        scores = self.scoring.of_block(self.corner.row, first + _BLOCK_KEYS, partial(self._scores, products, first))
        softmax, shrink = sums.softmax.raised(pairwise(maximum, scores))
        weights, fragments = list(map(softmax.weight, scores)), [x * shrink for x in sums.fragments]
        for key in range(0, _BLOCK_KEYS, STEP):
            terms = as_terms(vector(weights[key : key + STEP]), v.dtype, self.terms)
            for i in range(len(fragments)):
                values = unit.fragment(v.data + v.offset((self.corner.group, first + key, i * FRAGMENT)))
                for term in terms:
                    fragments[i] = multiply_fragments(values, term.view(s32), fragments[i], unit.types)
        return Sums(fragments, softmax.counting(weights))

    def finish(self, sums: Sums) -> None:
        self.tiling.record(self.corner, self.row, sums.softmax)
        normalizer = sums.softmax.normalizer()
        self.store.finish(self.of_values, [[x * normalizer for x in sums.fragments]], self.corner)


def xmx_attention(p: Attend) -> None:
    tile = p.start()
    sums = tile.zeros()
    for block in range(tile.corner.first_step, tile.corner.stop_step):
        products = p.of_keys.zeros()
        for depth in range(0, p.depth, STEP):
            products = tile.multiply_keys(products, block, depth)
        sums = tile.weigh(sums, products, block)
    tile.finish(sums)


class Tile(NamedTuple):
    rows: int
    splits: int


def tiles(groups: Groups, device: Device) -> dict[Tile, Groups]:
    """With no such GPU to time it on, there is one, in as many parts as give each unit work."""
    rows = _SUB_GROUPS * device.sub_group_sizes[0]
    wanted = ceil_div(4 * device.units, groups.count * ceil_div(groups.rows, rows))
    splits = max(groups.split_counts(_BLOCK_KEYS, min(wanted, ceil_div(groups.keys, _SHORTEST_SPLIT))))
    return {Tile(rows, splits): groups}


def launch(groups: Groups, tile: Tile, device: Device) -> Launch:
    sub_group, columns = device.sub_group_sizes[0], ceil_div(groups.columns, FRAGMENT) * FRAGMENT
    unit = XmxUnit(groups.dtype, (groups.q.dtype, groups.k.dtype), sub_group, FRAGMENT, rows=sub_group)
    units = unit._replace(columns=_BLOCK_KEYS), unit._replace(columns=columns)
    tiling, count = Tiling.of(groups, tile.rows, _BLOCK_KEYS, tile.splits, device, cached_groups(groups))
    scoring, store = Scoring.of(groups, Vectors(device, KEY, FRAGMENT)), tile_store(groups, columns, FRAGMENT, device)
    q, k, v = (Vectors(device, DEPTH, STEP).view(x, (DEPTH,)) for x in groups.factors)
    record = Attend(tiling, scoring, q, k, v, groups.depth, groups.weight_terms, *units, store)
    return Launch.of(xmx_attention, record, count, _SUB_GROUPS * sub_group, sub_group=sub_group)
