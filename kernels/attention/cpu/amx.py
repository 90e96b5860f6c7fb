"""Attention in strips, with both products on AMX. A word holds two bf16 values, which are neighbours in a sum.

So the weights of two keys share a line, and a block of values is transposed as it is copied.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import add

from gpudnn.kernels.attention.cpu.strips import Attend, Strip
from gpudnn.kernels.attention.softmax import Softmax
from gpudnn.kernels.elementwise.transpose import transposed
from gpudnn.kernels.gemm.amx.instructions import SIDE, configure_tiles, release_tiles
from gpudnn.kernels.gemm.amx.units import BLOCK, TileUnit
from gpudnn.kernels.language import Index, Pointer, Span, Truth, Value, constant, each, either, loop, minimum, select
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.types import f32, s32, u16, u32

_HALF_STEP = 0x8000  # of a bf16 value, in the bits of an f32


class AttendOnTiles(Attend):
    """q and k load whole words. A strip is as wide as a block of tiles."""

    @property
    def key_words(self) -> int:
        """Of a block's column of values."""
        return self.tiling.block_keys // 2

    def copy_sizes(self) -> list[int]:
        return [self.tiling.block_keys * self.query_lines, self.sum_lines * self.key_words]

    def clear_values(self) -> None:
        each(Span(0, self.copy_sizes()[1], SIDE), lambda at: self.space.values.store(at, constant(0, f32, SIDE)))

    def has_extreme_queries(self) -> Truth:
        return self.unit.needs_exact([self.space.queries], ceil_div(self.rows, BLOCK) * BLOCK * self.query_lines)

    def copy_block(self, block: Index) -> Truth:
        """Returns whether it holds a value on which AMX could be wrong. Past the last key, the values are zero."""
        (group, *_), (space, keys, size) = self.corner, (self.space, self.scoring.keys, self.tiling.block_keys)
        first = block * size
        count = minimum(size, keys - first + BLOCK - 1 & -BLOCK)

        def copy_key(line: Index) -> None:
            key = minimum(first + line, keys - 1)
            for at in self.k.starts:
                space.keys.store(line * self.query_lines + at // 2, self.k.load(group, key, at).view(f32))
                self.k.prefetch(group, key + size, at, level=2)
            for at in self.v.starts:
                self.v.prefetch(group, key + size, at, level=2)

        def copy_values(line: Index, column: Index) -> None:
            def half(key: Index) -> Value:
                bits = self.v.load(group, minimum(key, keys - 1), column).view(u16).cast(u32)
                return select(key < keys, bits, 0)

            pairs = [half(first + line + key) | half(first + line + key + 1) << 16 for key in range(0, BLOCK, 2)]
            for i, words in enumerate(transposed(pairs)):
                space.values.store((column + i) * self.key_words + line // 2, words.view(f32))

        each(Span(0, count), copy_key)
        each(Span(0, count, BLOCK), lambda line: each(Span(0, self.v.depth, SIDE), partial(copy_values, line)))
        has_extreme_keys = self.unit.needs_exact([space.keys], count * self.query_lines)
        return has_extreme_keys | self.unit.needs_exact([space.values], self.copy_sizes()[1])

    def strip(self, row: Index, block: Index) -> StripOnTiles:
        return StripOnTiles(*self.whole_strip(row, block))


class StripOnTiles(Strip):
    def _multiply(self, left: Pointer, pitch: int, right: Pointer, words: Index, to: Pointer, is_exact: Truth) -> None:
        unit, left, right = TileUnit(self.job.unit, pitch), left.view(s32), right.view(s32)

        def on_tiles() -> None:
            unit.clear()
            each(Span(0, words, SIDE), lambda word: unit.multiply(unit.halves(left + word), right + word * BLOCK))
            unit.save(to)

        either(is_exact, partial(unit.multiply_exactly, left, right, words, to), on_tiles)

    def score(self, is_exact: Truth) -> None:
        space, words, queries = self.job.space, self.job.query_lines, self.job.queries(self.row)

        def tile(key: Index) -> None:
            self._multiply(space.keys + key * words, words, queries, words, space.scores + key * BLOCK, is_exact)

        each(Span(0, self.keys, BLOCK), tile)

    def _weigh(self, softmaxes: Sequence[Softmax]) -> list[Value]:
        """Rounds the weights to bf16, and fills up the last tile with zeros."""
        scores, zeros = self.job.space.scores, [x.total.filled(0) for x in softmaxes]

        def step(totals: list[Value], line: Index) -> list[Value]:
            low, high = (self._weights(softmaxes, 2 * line + half) for half in range(2))
            rounded = zip(*([x.view(u32) + _HALF_STEP for x in half] for half in (low, high)), strict=True)
            self._store(scores, line, [(a >> 16 | b & 0xFFFF0000).view(f32) for a, b in rounded])
            return list(map(add, totals, map(add, low, high)))

        lines = ceil_div(self.keys, 2)
        each(Span(self.keys, 2 * lines), lambda key: self._store(scores, key, [x.filled(-float("inf")) for x in zeros]))
        totals = loop(Span(0, lines), zeros, step)
        each(Span(lines, lines + SIDE - 1 & -SIDE), lambda line: self._store(scores, line, zeros))
        return totals

    def add_values(self, shrinks: list[Value], is_exact: Truth) -> None:
        space, pitch, words = self.job.space, self.job.tiling.block_keys // 2, ceil_div(self.keys, BLOCK) * SIDE

        def tile(first: Index) -> None:
            self._multiply(space.values + first * pitch, pitch, space.scores, words, space.square, is_exact)
            each(Span(0, BLOCK), lambda line: self._add(first + line, self._load(space.square, line), shrinks))

        each(Span(0, self.job.v.depth, BLOCK), tile)


def attention_on_tiles(p: AttendOnTiles) -> None:
    job = p.start()
    for row in range(0, ceil_div(job.rows, BLOCK) * BLOCK, job.width):
        job.begin(row)
    job.clear_values()
    has_extreme_queries = job.has_extreme_queries()
    configure_tiles()
    for block in range(job.corner.first_step, job.corner.stop_step):
        is_exact = job.copy_block(block) or has_extreme_queries
        for row in range(0, job.rows, BLOCK):
            strip = job.strip(row, block)
            if strip.keys > 0:
                strip.score(is_exact)
                strip.add_values(strip.softmax(), is_exact)
    release_tiles()
    for row in range(0, job.rows, job.width):
        job.finish(row)
