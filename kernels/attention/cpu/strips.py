"""Attention on a CPU. Vectors run along the rows, so a lane is a query and the softmax never crosses lanes.

A job transposes its queries once, and its result once. For each block of keys, a strip of a few vectors goes through
both products as the GEMM's weights would, while the block's keys and values are broadcast one by one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from operator import add
from typing import Any, NamedTuple

from gpudnn.kernels.attention.cpu.rows import Rows
from gpudnn.kernels.attention.problem import KEY, ROW
from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.softmax import Softmax
from gpudnn.kernels.attention.tiling import Tiling
from gpudnn.kernels.elementwise.transpose import transposed
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.cpu.units import Accumulators, MultiplyUnit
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
    index,
    iota,
    loop,
    maximum,
    minimum,
    private_memory,
    select,
)
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Place
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.reduce.rules import either_maximum

from gpudnn.descriptors.types import s32

MOST_LINES = 8  # the keys, or the columns of v, in a tile of accumulators
_UNROLL = 2


class Workspace(NamedTuple):
    queries: Pointer  # these three are (strip, line, row in the strip)
    sums: Pointer
    softmaxes: Pointer  # whose lines are the peaks and the totals
    keys: Pointer  # these two are copies of a block
    values: Pointer
    scores: Pointer  # of one strip, with a line for each key
    square: Pointer  # for a transposition, or one of AMX's blocks of sums


def _pitch(rows: Rows) -> int:
    """Of a block's copy. It is an odd number of vectors, so that rows do not compete for a few sets of the cache."""
    return rows.padded(MOST_LINES) | rows.width


class Attend(NamedTuple):
    tiling: Tiling
    scoring: Scoring
    q: Rows
    k: Rows
    v: Rows
    epilogue: Epilogue
    unit: MultiplyUnit
    mask_axis: int  # along which its vectors run
    vectors: int  # of a whole strip
    lines: int  # of its tile of accumulators
    strips: int  # the most in a job
    corner: Any = None
    space: Any = None

    @property
    def width(self) -> int:
        return self.v.width

    @property
    def span(self) -> int:
        """The rows of a whole strip."""
        return self.vectors * self.width

    @property
    def query_lines(self) -> int:
        return self.q.padded() // self.unit.pack

    @property
    def sum_lines(self) -> int:
        return self.v.padded(max(self.lines, MOST_LINES))

    def copy_sizes(self) -> list[int]:
        """Of a block's keys and values."""
        return [self.tiling.block_keys * _pitch(rows) for rows in (self.k, self.v)]

    def start(self) -> Any:
        of_strips = [self.strips * self.span * lines for lines in (self.query_lines, self.sum_lines, 2)]
        sizes = *of_strips, *self.copy_sizes(), self.tiling.block_keys * self.span, self.span**2
        space = Workspace(*(private_memory(self.unit.dtype, size) for size in sizes))
        return self._replace(corner=self.tiling.corner(group_id(), self.scoring), space=space)

    @property
    def rows(self) -> Index:
        """Of this job."""
        return index(minimum(self.tiling.tile_rows, self.tiling.rows - self.corner.row))

    def whole_strip(self, row: Index, block: Index) -> Strip:
        return Strip(self, row, block * self.tiling.block_keys, self.vectors, self.lines)

    def narrow_strip(self, row: Index, block: Index) -> Strip:
        return Strip(self, row, block * self.tiling.block_keys, 1, MOST_LINES)

    def _first_line(self, memory: Pointer, lines: int, row: Index) -> Pointer:
        strip, within = divmod(row, self.span)
        return memory + (strip * lines * self.span + within)

    def queries(self, row: Index) -> Pointer:
        return self._first_line(self.space.queries, self.query_lines, row)

    def sums(self, row: Index) -> Pointer:
        return self._first_line(self.space.sums, self.sum_lines, row)

    def softmax(self, row: Index) -> Softmax:
        return self.scoring.softmax(self.width).loaded(self._first_line(self.space.softmaxes, 2, row), self.span)

    def keep(self, row: Index, softmax: Softmax) -> None:
        softmax.store(self._first_line(self.space.softmaxes, 2, row), self.span)

    def across(self, row: Index, load: Callable[[Index], Value]) -> list[Value]:
        """The transpose of what `load` gives for each of a vector's rows."""
        square, width, first = self.space.square, self.width, self.corner.row + row
        each(Span(0, width), lambda lane: square.store(lane * width, load(self.tiling.existing(first + lane))))
        return transposed([square.load(lane * width, width) for lane in range(width)])

    def begin(self, row: Index) -> None:
        """Transposes a vector of queries, and clears its sums."""
        zeros = constant(0, self.unit.dtype, self.width)

        def transpose(first: Index) -> None:
            words = self.across(row, lambda at: self.q.load(self.corner.group, at, first).view(zeros.dtype))
            for line, value in enumerate(words):
                self.queries(row).store((first // self.unit.pack + line) * self.span, value)

        each(Span(0, self.q.depth, self.q.width), transpose)
        each(Span(0, self.sum_lines), lambda line: self.sums(row).store(line * self.span, zeros))
        self.keep(row, self.scoring.softmax(self.width))

    def copy(self, block: Index) -> None:
        """A copy has the type of the sums, whole tiles of keys, and strides that the products need no registers for."""
        (group, *_), size, keys = self.corner, self.tiling.block_keys, self.scoring.keys

        def copy_key(line: Index) -> None:
            key = minimum(block * size + line, keys - 1)
            for source, copy in ((self.k, self.space.keys), (self.v, self.space.values)):
                for at in source.starts:
                    copy.store(line * _pitch(source) + at, source.load(group, key, at))
                    source.prefetch(group, key + size, at, level=2)

        each(Span(0, minimum(size, keys - block * size + MOST_LINES - 1 & -MOST_LINES)), copy_key)

    def finish(self, row: Index) -> None:
        """Transposes a vector of rows back, and stores them."""
        corner, square, width, softmax = self.corner, self.space.square, self.width, self.softmax(row)
        own, normalizer = corner.row + row, softmax.normalizer()

        def store(first: Index) -> None:
            def store_row(lane: Index) -> None:
                place = self.v.in_result(corner.group, self.tiling.stored(corner, own + lane), first)
                self.epilogue.store(place, square.load(lane * width, width))

            lines = [self.sums(row).load((first + line) * self.span, width) * normalizer for line in range(width)]
            for lane, value in enumerate(transposed(lines)):
                square.store(lane * width, value)
            each(Span(0, minimum(width, self.tiling.rows - own)), store_row)

        each(Span(0, self.v.depth, width), store)
        self.tiling.record(corner, own, softmax)


class Strip(NamedTuple):
    """Some vectors of rows at one block of keys."""

    job: Attend
    row: Index
    first_key: Index
    vectors: int
    lines: int  # of its tile of accumulators

    @property
    def _starts(self) -> range:
        return range(0, self.vectors * self.job.width, self.job.width)

    @property
    def keys(self) -> Index:
        """Of the block, that its last row sees. It can be negative."""
        last_row = self.job.corner.row + self.row + self._starts.stop - 1
        return index(minimum(self.job.scoring.seen(last_row) - self.first_key, self.job.tiling.block_keys))

    def _load(self, memory: Pointer, line: Index) -> list[Value]:
        return [memory.load(line * self.job.span + at, self.job.width) for at in self._starts]

    def _store(self, memory: Pointer, line: Index, values: list[Value]) -> None:
        for at, value in zip(self._starts, values, strict=True):
            memory.store(line * self.job.span + at, value)

    def _product(self, factors: list[Pointer], step: int, lines: Pointer, count: Index) -> Accumulators:
        unit, span, whole = self.job.unit, self.job.span, count & -_UNROLL

        def multiply(sums: Accumulators, first: Index, several: int = 1) -> Accumulators:
            for line in (first + i for i in range(several)):
                sums = unit.multiply(sums, factors, line * step, lines + line * span, self.vectors)
            return sums

        zeros = unit.zeros(self.lines, self.vectors, self.job.width)
        return loop(
            Span(whole, count), loop(Span(0, whole, _UNROLL), zeros, partial(multiply, several=_UNROLL)), multiply
        )

    def multiply_keys(self) -> None:
        job = self.job

        def tile(first: Index) -> None:
            keys = [job.space.keys + (first + i) * _pitch(job.k) for i in range(self.lines)]
            for i, products in enumerate(self._product(keys, 1, job.queries(self.row), job.k.depth)):
                self._store(job.space.scores, first + i, products)

        each(Span(0, self.keys, self.lines), tile)

    def _score(self, at: Index) -> None:
        """Turns the products of one vector of rows into scores."""
        job, scoring, mask, width = self.job, self.job.scoring, self.job.scoring.mask, self.job.width
        group, row, first, scores = (
            job.corner.group,
            job.corner.row + self.row + at,
            self.first_key,
            job.space.scores + at,
        )

        def change(line: Index, how: Callable[..., Value], operand: Value | None) -> None:
            scores.store(line * job.span, how(scores.load(line * job.span, width), operand))

        def mask_line(line: Index) -> None:
            place = Place((group, row, first + line), ROW, Lanes(width, job.tiling.rows - row))
            change(line, scoring.score, mask.load(place) if mask else None)

        def mask_square(line: Index) -> None:
            def load(own: Index) -> Any:
                place = Place((group, own, first + line), KEY, Lanes(width, self.keys - line))
                return mask and convert(mask.load(place), scores.dtype)

            for i, value in enumerate(job.across(self.row + at, load)):
                change(line + i, scoring.score, value)

        def hide(line: Index) -> None:
            is_seen = iota(width, s32) >= index((first + line) * scoring.sharers - row).cast(s32)
            change(line, lambda x, kept: select(kept, x, -inf), is_seen)

        if mask and job.mask_axis == KEY:
            each(Span(0, self.keys, width), mask_square)
        elif mask or scoring.scale is not None:
            each(Span(0, self.keys), mask_line)
        if scoring.sharers:
            each(Span(maximum(scoring.seen(row) - first, 0), self.keys), hide)

    def _weights(self, softmaxes: Sequence[Softmax], key: Index) -> list[Value]:
        return list(map(Softmax.weight, softmaxes, self._load(self.job.space.scores, key)))

    def _weigh(self, softmaxes: Sequence[Softmax]) -> list[Value]:
        """Puts the weights in place of the scores, and returns their totals."""

        def step(totals: list[Value], key: Index) -> list[Value]:
            self._store(self.job.space.scores, key, weights := self._weights(softmaxes, key))
            return list(map(add, totals, weights))

        return loop(Span(0, self.keys), [x.total.filled(0) for x in softmaxes], step)

    def softmax(self) -> list[Value]:
        """Turns the products into weights, and returns the factors by which the sums must shrink."""
        job, scores, rows = self.job, self.job.space.scores, [self.row + at for at in self._starts]
        each(Span(0, self._starts.stop, job.width), self._score)

        def compare(peaks: list[Value], key: Index) -> list[Value]:
            return list(map(either_maximum, peaks, self._load(scores, key)))

        peaks = loop(Span(1, self.keys), self._load(scores, 0), compare)
        softmaxes, shrinks = zip(*map(Softmax.raised, map(job.softmax, rows), peaks), strict=True)
        for row, softmax, total in zip(rows, softmaxes, self._weigh(softmaxes), strict=True):
            job.keep(row, softmax.counting([total]))
        return list(shrinks)

    def _add(self, column: Index, products: list[Value], shrinks: list[Value]) -> None:
        sums = self.job.sums(self.row)
        self._store(sums, column, list(map(fma, self._load(sums, column), shrinks, products)))

    def multiply_values(self, shrinks: list[Value]) -> None:
        job = self.job

        def tile(first: Index) -> None:
            values = [job.space.values + (first + i) for i in range(self.lines)]
            for i, products in enumerate(self._product(values, _pitch(job.v), job.space.scores, self.keys)):
                self._add(first + i, products, shrinks)

        each(Span(0, job.v.depth, self.lines), tile)


def attention_in_strips(p: Attend) -> None:
    job = p.start()
    rows = ceil_div(job.rows, job.width) * job.width
    in_whole_strips = rows - rows % job.span
    for row in range(0, rows, job.width):
        job.begin(row)
    for block in range(job.corner.first_step, job.corner.stop_step):
        job.copy(block)
        for row in range(0, in_whole_strips, job.span):
            strip = job.whole_strip(row, block)
            if strip.keys > 0:
                strip.multiply_keys()
                strip.multiply_values(strip.softmax())
        for row in range(in_whole_strips, rows, job.width):
            narrow = job.narrow_strip(row, block)
            if narrow.keys > 0:
                narrow.multiply_keys()
                narrow.multiply_values(narrow.softmax())
    for row in range(0, rows, job.width):
        job.finish(row)
