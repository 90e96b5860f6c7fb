"""AMX's pipeline: a block of the source stays in the L1 cache, while packed weights stream past it from L2.

A job takes the reduction one part at a time. Between parts, its sums wait in a buffer. The unit is so fast that all
else must arrive while it multiplies, so each step prefetches a little of the next source, weights and output.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gpudnn.kernels.gemm.amx.instructions import SIDE, configure_tiles, release_tiles
from gpudnn.kernels.gemm.amx.loader import BlockLoader, Part
from gpudnn.kernels.gemm.amx.tuning import JOB_COLUMNS, JOB_SUMS
from gpudnn.kernels.gemm.amx.units import BLOCK, TileUnit
from gpudnn.kernels.gemm.cpu.origins import Job, Origins
from gpudnn.kernels.gemm.cpu.store import AlongColumns, Batch
from gpudnn.kernels.gemm.cpu.tuning import Grid
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Span,
    Truth,
    Value,
    all_of,
    either,
    index,
    loop,
    maximum,
    minimum,
    prefetch,
    private_memory,
    select,
    when,
)
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import View

from gpudnn.descriptors.types import s32

_WEIGHT_LINES = 4  # of the next part, that a step prefetches. So eight blocks of rows bring them all


class Workspace(NamedTuple):
    job: Job
    origins: Origins
    padding: Pointer
    source: Pointer  # a block of rows, for one part
    last_step: Pointer  # of a block of weights, if the part does not fill it
    block: Pointer  # of sums, for one part
    kept: Pointer  # the job's sums over the earlier parts, block by block
    offsets: Pointer  # what the zero point adds to each of the job's columns


class Shares(NamedTuple):
    """The rows that each step prefetches."""

    source: Index
    output: Index


class MatrixTiles(NamedTuple):
    loader: BlockLoader
    weights: View
    unit: TileUnit
    store: AlongColumns
    grid: Grid
    columns: Index
    taps: Index
    part_taps: Index
    run: Index  # channels
    is_dense: bool  # see `tuning.is_dense`

    def workspace(self) -> Workspace:
        rows, dtype = self.loader.rows, self.store.dtype
        job = Job.of(self.grid, rows.matrix.rows, self.columns, rows.has_offset)
        has_one_part = isinstance(self.parts, int) and self.parts == 1
        return Workspace(
            job,
            rows.new_origins(job),
            rows.new_padding(self.unit.vectors.padding()),
            private_memory(s32, BLOCK * self.loader.pitch),
            private_memory(s32, SIDE * BLOCK),
            private_memory(dtype, (BLOCK + SIDE) * BLOCK),  # a transposing store reads past the last row
            private_memory(dtype, 0 if has_one_part else JOB_SUMS),
            private_memory(dtype, JOB_COLUMNS),
        )

    @property
    def _runs(self) -> Index:
        return ceil_div(self.loader.rows.matrix.channels, self.run)

    @property
    def parts(self) -> Index:
        return ceil_div(self.taps, self.part_taps) * self._runs

    def part(self, number: Index) -> Part:
        def length(first: Index, most: Index, size: Index) -> Index:
            is_even = isinstance(size, int) and isinstance(most, int) and size % most == 0
            return most if is_even else minimum(most, size - first)

        matrix = self.loader.rows.matrix
        tap, run = divmod(number, self._runs) if matrix.slides else (0, number)
        tap, channel = tap * self.part_taps, run * self.run
        channels, pack = length(channel, self.run, matrix.channels), self.unit.vectors.pack
        channels = channels if self.is_dense else ceil_div(channels, pack) * pack
        return Part(tap, length(tap, self.part_taps, self.taps), channel, channels, pack)

    def row_blocks(self, job: Job) -> Span:
        return Span(0, job.rows, BLOCK)

    def column_blocks(self, job: Job) -> Span:
        return Span(job.column, job.column_stop, BLOCK)

    def _count_blocks(self, job: Job) -> Index:
        return ceil_div(job.column_stop - job.column, BLOCK)

    def panel(self, job: Job, column: Index, part: Part) -> Pointer:
        """For each word of the part, that word of every column in the block."""
        return (self.weights.data + self.weights.offset((job.group, column, part.channel, part.tap))).view(s32)

    def weights_need_exact(self, job: Job, column: Index, part: Part) -> Truth:
        return self.unit.vectors.needs_exact([self.panel(job, column, part)], part.words * BLOCK)

    def source_is_cheaper_to_check(self, job: Job, part: Part) -> Truth:
        """Than the sums are."""
        return part.words <= SIDE * self._count_blocks(job)

    def steps(self, part: Part) -> Span:
        return Span(0, part.words, SIDE)

    def step_weights(self, space: Workspace, panel: Pointer, part: Part, word: Index) -> Pointer:
        """What follows a part's weights may be no memory, or NaN. So a short last step gets a copy, with zeros."""
        start, count = panel + word * BLOCK, (part.words - word) * BLOCK
        is_whole = self.is_dense or (isinstance(part.words, int) and part.words % SIDE == 0) or count >= SIDE * BLOCK

        def move(_: None, first: Index) -> None:
            space.last_step.store(first, start.load(first, Lanes(SIDE, count - first)))

        either(is_whole, lambda: None, lambda: loop(Span(0, SIDE * BLOCK, SIDE), None, move))
        return select(is_whole, start, space.last_step)

    def shares(self, job: Job, part: Part, number: Index) -> Shares:
        output = select(number == self.parts - 1, ceil_div(BLOCK, ceil_div(part.words, SIDE)), 0)
        return Shares(ceil_div(BLOCK, self._count_blocks(job)), output)

    def prefetch(self, space: Workspace, shares: Shares, part: Part, row: Index, column: Index, word: Index) -> None:
        job = space.job
        first = row + BLOCK + (column - job.column) // BLOCK * shares.source
        self.loader.prefetch(space.origins, Span(first, first + shares.source), part, word)

        if not (isinstance(self.parts, int) and self.parts == 1):
            share = row // BLOCK * _WEIGHT_LINES % BLOCK * SIDE
            for line in range(_WEIGHT_LINES):
                prefetch(self.panel(job, column, part) + ((part.words + word) * BLOCK + share + line * SIDE), 2)

        wraps = column + BLOCK >= job.column_stop
        following = self.batch(space, row + select(wraps, BLOCK, 0), select(wraps, job.column, column + BLOCK))
        first = following.first + word // SIDE * shares.output
        rows = Span(first, minimum(first + shares.output, following.stop))
        loop(rows, None, lambda _, each: self.store.prefetch(following, each, 1))

    def batch(self, space: Workspace, row: Index, column: Index) -> Batch:
        job, has_offset = space.job, self.loader.rows.has_offset
        first, stop = job.row + maximum(row, int(has_offset)), job.row + minimum(row + BLOCK, job.rows)
        offsets = space.offsets + (column - job.column) if has_offset else None
        sums = space.block + -(job.row + row) * BLOCK
        return Batch(sums, offsets, job.group, first, stop, column, job.column_stop - column)

    def keep(self, space: Workspace, number: Index, row: Index, column: Index) -> None:
        """After the last part, the block holds the whole sums. Adding part to part keeps long ones accurate."""
        job, block = space.job, space.block
        kept = space.kept + (row * self._count_blocks(job) + column - job.column) * BLOCK

        def fill(target: Pointer, vector: Callable[[Index], Value], words: int = BLOCK * BLOCK) -> None:
            def line(_: None, first: Index) -> None:
                for i in (first, first + SIDE):
                    target.store(i, vector(i))

            loop(Span(0, words, BLOCK), None, line)

        def own(i: Index) -> Value:
            return block.load(i, SIDE)

        def add() -> None:
            fill(select(number == self.parts - 1, block, kept), lambda i: own(i) + kept.load(i, SIDE))

        when(self.parts > 1, lambda: either(number == 0, lambda: fill(kept, own), add))
        is_padding_row = all_of([self.loader.rows.has_offset, row == 0])
        when(is_padding_row, lambda: fill(space.offsets + (column - job.column), own, BLOCK))


def matrix_tiles(p: MatrixTiles) -> None:
    space, square, unit = p.workspace(), p.store.new_square(), p.unit
    job, origins, filled = space.job, space.origins, index(0)
    while filled < origins.rows:
        filled += origins.fill(filled)
    configure_tiles()

    for number in range(p.parts):
        part = p.part(number)
        shares = p.shares(job, part, number)
        # A flushed subnormal cannot change large sums. After a block with small ones, each source is checked.
        checks_source = p.source_is_cheaper_to_check(job, part)
        has_extreme_weights: Truth = False
        for column in p.column_blocks(job):
            has_extreme_weights = has_extreme_weights or p.weights_need_exact(job, column, part)

        for row in p.row_blocks(job):
            p.loader.copy(origins, space.padding, row, part, space.source)
            needs_exact = has_extreme_weights or (checks_source and unit.source_needs_exact(space.source, part.words))
            for column in p.column_blocks(job):
                panel = p.panel(job, column, part)
                if not needs_exact:
                    unit.clear()
                    for word in p.steps(part):
                        unit.multiply(space.source, word, p.step_weights(space, panel, part, word))
                        p.prefetch(space, shares, part, row, column, word)
                    unit.save(space.block)
                    if not checks_source and unit.is_doubtful(space.block):
                        checks_source, needs_exact = True, unit.source_needs_exact(space.source, part.words)
                if needs_exact:
                    unit.multiply_exactly(space.source, panel, part.words, space.block)
                p.keep(space, number, row, column)
                if number == p.parts - 1:
                    p.store.finish(p.batch(space, row, column), square)
    release_tiles()
