"""Attention on a CPU for too few rows to fill a vector. They take turns at each block of keys, where it lies."""

from __future__ import annotations

from math import inf
from operator import add
from typing import Any, NamedTuple

from gpudnn.kernels.attention.cpu.rows import Rows
from gpudnn.kernels.attention.problem import KEY
from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.softmax import Softmax
from gpudnn.kernels.attention.tiling import Tiling
from gpudnn.kernels.elementwise.transpose import transposed
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Span,
    Value,
    constant,
    each,
    fma,
    group_id,
    loop,
    minimum,
    private_memory,
    select,
)
from gpudnn.kernels.layout.view import Place
from gpudnn.kernels.reduce.merging import merge_lanes
from gpudnn.kernels.reduce.reducers import pairwise
from gpudnn.kernels.reduce.rules import either_maximum

_ACCUMULATORS = 8
_KEYS_AHEAD = 16  # that it prefetches


class Workspace(NamedTuple):
    sums: Pointer  # (row, column)
    softmaxes: Pointer  # (peak or total, row)
    scores: Pointer  # of one row and one block


class Attend(NamedTuple):
    tiling: Tiling
    scoring: Scoring
    q: Rows
    k: Rows
    v: Rows
    epilogue: Epilogue
    corner: Any = None
    space: Any = None

    def start(self) -> Attend:
        sizes = self.q.width * self.v.padded(), self.q.width * 2, self.tiling.block_keys
        space = Workspace(*(private_memory(self.q.dtype, size) for size in sizes))
        return self._replace(corner=self.tiling.corner(group_id(), self.scoring), space=space)

    def _sums(self, row: Index) -> Pointer:
        return self.space.sums + row * self.v.padded()

    def _softmax(self, row: Index) -> Softmax:
        return self.scoring.softmax().loaded(self.space.softmaxes + row, self.q.width)

    def begin(self, row: Index) -> None:
        zeros = constant(0, self.v.dtype, self.v.width)
        each(Span(0, self.v.depth, self.v.width), lambda first: self._sums(row).store(first, zeros))
        self.scoring.softmax().store(self.space.softmaxes + row, self.q.width)

    def score(self, row: Index, first: Index, count: Index) -> Value:
        """Keeps the scores of `count` keys, and returns the greatest."""
        (group, *_), scoring, width = self.corner, self.scoring, self.k.width
        query = [self.q.load(group, row, at) for at in self.q.starts]

        def products(key: Index) -> Value:
            """Its lanes add up to the product."""
            total = query[0].filled(0)
            for at, factor in zip(self.k.starts, query, strict=True):
                self.k.prefetch(group, key + _KEYS_AHEAD, at)
                total = fma(self.k.load(group, key, at), factor, total)
            return total

        def step(peaks: Value, line: Index) -> Value:
            key, lanes = first + line, Lanes(width, count - line)
            square = transposed([products(minimum(key + lane, scoring.keys - 1)) for lane in range(width)])
            mask = scoring.mask and scoring.mask.load(Place((group, row, key), KEY, lanes))
            scores = select(lanes.mask(), scoring.score(pairwise(add, square), mask), -inf)
            self.space.scores.store(line, scores)
            return either_maximum(peaks, scores)

        peaks = loop(Span(0, count, width), constant(-inf, self.k.dtype, width), step)
        return merge_lanes([peaks], lambda a, b: [either_maximum(*a, *b)])[0]

    def weigh(self, row: Index, count: Index, peak: Value) -> Value:
        """Turns the scores into weights, and returns the factor by which the sums must shrink."""
        (softmax, shrink), scores, width = self._softmax(row).raised(peak), self.space.scores, self.k.width

        def step(totals: Value, line: Index) -> Value:
            scores.store(line, weights := softmax.weight(scores.load(line, width)))
            return totals + weights

        totals = loop(Span(0, count, width), constant(0, self.k.dtype, width), step)
        softmax.counting(totals.lanes()).store(self.space.softmaxes + row, width)
        return shrink

    def add_values(self, row: Index, first: Index, count: Index, shrink: Value) -> None:
        for skipped in range(0, len(self.v.starts), _ACCUMULATORS):
            self._add_columns(row, first, count, shrink, self.v.starts[skipped : skipped + _ACCUMULATORS])

    def _add_columns(self, row: Index, first: Index, count: Index, shrink: Value, starts: range) -> None:
        (group, *_), v, kept = self.corner, self.v, self._sums(row)

        def step(sums: list[Value], line: Index) -> list[Value]:
            for at in starts:
                v.prefetch(group, first + line + _KEYS_AHEAD, at)
            weight = self.space.scores.load(line)
            return [fma(v.load(group, first + line, at), weight, total) for at, total in zip(starts, sums, strict=True)]

        sums = loop(Span(0, count), [constant(0, v.dtype, v.width)] * len(starts), step)
        for at, total in zip(starts, sums, strict=True):
            kept.store(at, fma(kept.load(at, v.width), shrink, total))

    def finish(self, row: Index) -> None:
        corner, softmax, v = self.corner, self._softmax(row), self.v

        def store(first: Index) -> None:
            place = v.in_result(corner.group, self.tiling.stored(corner, row), first)
            self.epilogue.store(place, self._sums(row).load(first, v.width) * softmax.normalizer())

        each(Span(0, v.depth, v.width), store)
        self.tiling.record(corner, row, softmax)


def attention_of_few_rows(p: Attend) -> None:
    job, rows = p.start(), p.tiling.rows
    for row in range(rows):
        job.begin(row)
    for block in range(job.corner.first_step, job.corner.stop_step):
        for row in range(rows):
            first = block * p.tiling.block_keys
            count = minimum(p.scoring.seen(row) - first, p.tiling.block_keys)
            shrink = job.weigh(row, count, job.score(row, first, count))
            job.add_values(row, first, count, shrink)
    for row in range(rows):
        job.finish(row)
