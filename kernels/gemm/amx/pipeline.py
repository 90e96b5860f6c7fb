"""AMX's pipeline: a block of the source stays in the L1 cache, while the weights stream past it from L2.

A job takes the reduction one part at a time. Between parts, its sums wait in a buffer. The vector units would idle
while the tiles multiply, so each step also settles a few rows of the block before: it adds them up, or stores them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gpudnn.kernels.gemm.amx.instructions import SIDE, configure_tiles, release_tiles
from gpudnn.kernels.gemm.amx.loader import BlockLoader, Part
from gpudnn.kernels.gemm.amx.tuning import JOB_COLUMNS, JOB_SUMS
from gpudnn.kernels.gemm.amx.units import BLOCK, TileUnit
from gpudnn.kernels.gemm.cpu.origins import Job, Origins
from gpudnn.kernels.gemm.cpu.panel import CopiedPanel, PackedPanel, Slice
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
    each,
    either,
    index,
    maximum,
    minimum,
    private_memory,
    select,
    when,
)
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.types import INDEX, s32


class Workspace(NamedTuple):
    job: Job
    origins: Origins
    padding: Pointer
    source: Pointer  # a block of rows, for one part
    distances: Pointer  # of the part's steps, in a source that is read in place
    panels: Pointer  # a part of each of the job's blocks of weights, unless they came packed
    last_step: Pointer  # of a block of weights, if the part does not fill it
    block: Pointer  # of sums, for one part
    kept: Pointer  # the job's sums over the earlier parts, block by block
    offsets: Pointer  # what the zero point adds to each of the job's columns
    square: Pointer  # that a transposing store works in


class Unsettled(NamedTuple):
    """The block that was multiplied last, whose sums have yet to be kept or stored."""

    number: Value  # of its part
    row: Value
    column: Value
    rows: Value  # none, before the first block


class MatrixTiles(NamedTuple):
    loader: BlockLoader
    weights: PackedPanel
    unit: TileUnit
    store: AlongColumns
    grid: Grid
    taps: Index
    part_taps: Index
    run: Index  # channels
    is_dense: bool  # see `tuning.is_dense`

    def workspace(self) -> Workspace:
        rows, dtype = self.loader.rows, self.store.dtype
        job = Job.of(self.grid, rows.matrix.rows, self.weights.columns, rows.has_offset)
        has_one_part = isinstance(self.parts, int) and self.parts == 1
        return Workspace(
            job,
            rows.new_origins(job),
            rows.new_padding(self.unit.vectors.padding()),
            private_memory(s32, BLOCK * self.loader.pitch),
            private_memory(INDEX, self.loader.pitch // SIDE),
            private_memory(s32, 0 if self._is_packed else self.loader.pitch * JOB_COLUMNS),
            private_memory(s32, SIDE * BLOCK),
            private_memory(dtype, (BLOCK + SIDE) * BLOCK),  # a transposing store reads past the last row
            private_memory(dtype, 0 if has_one_part else JOB_SUMS),
            private_memory(dtype, JOB_COLUMNS),
            self.store.new_square(),
        )

    @property
    def _is_packed(self) -> bool:
        return type(self.weights) is PackedPanel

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

    def _slice(self, space: Workspace, column: Index, part: Part) -> Slice:
        copy = space.panels + (column - space.job.column) * self.loader.pitch
        return Slice((space.job.group, column, part.channel, part.tap), part.words, copy)

    def panel(self, space: Workspace, column: Index, part: Part) -> Pointer:
        """For each word of the part, that word of every column in the block."""
        return self.weights.words(self._slice(space, column, part))

    def fill_panels(self, space: Workspace, part: Part) -> None:
        """Packs a part of the job's weights, reading them in the order of memory."""
        weights, blocks = self.weights, self.column_blocks(space.job)

        def fill(column: Index, strip: Index, word: Index) -> None:
            weights.fill(self._slice(space, column, part), strip, word)

        def down(column: Index, strip: Index) -> None:
            each(Span(0, part.words, SIDE), lambda word: fill(column, strip, word))

        if type(weights) is CopiedPanel:
            each(Span(0, part.words), lambda word: each(blocks, lambda x: fill(x, 0, word)))
        elif not self._is_packed:
            each(blocks, lambda column: each(weights.strips(), lambda strip: down(column, strip)))

    def source_is_cheaper_to_check(self, job: Job, part: Part) -> Truth:
        """Than the sums are."""
        return self.unit.vectors.exact() is not None and part.words <= SIDE * self._count_blocks(job)

    def places(self, space: Workspace, row: Index, needs_copy: Truth) -> tuple[Value, ...]:
        return self.loader.places(space.origins, row, select(needs_copy, index(0), self._count_blocks(space.job)))

    def steps(self, part: Part) -> Span:
        return Span(0, part.words, SIDE)

    def step_weights(self, space: Workspace, panel: Pointer, part: Part, word: Index) -> Pointer:
        """What follows a part's weights may be no memory, or NaN. So a short last step gets a copy, with zeros."""
        start, count = panel + word * BLOCK, (part.words - word) * BLOCK
        is_whole = self.is_dense or (isinstance(part.words, int) and part.words % SIDE == 0) or count >= SIDE * BLOCK

        def move(first: Index) -> None:
            space.last_step.store(first, start.load(first, Lanes(SIDE, count - first)))

        either(is_whole, lambda: None, lambda: each(Span(0, SIDE * BLOCK, SIDE), move))
        return select(is_whole, start, space.last_step)

    def share(self, part: Part) -> Index:
        """The rows of the last block that each step settles."""
        multiple = self.store.batch_rows
        return ceil_div(BLOCK // multiple, ceil_div(part.words, SIDE)) * multiple

    def _batch(self, space: Workspace, row: Index, column: Index, first: Index, stop: Index) -> Batch:
        job, has_offset = space.job, self.loader.rows.has_offset
        first, stop = job.row + maximum(row + first, int(has_offset)), job.row + minimum(row + stop, job.rows)
        offsets = space.offsets + (column - job.column) if has_offset else None
        sums = space.block + -(job.row + row) * BLOCK
        return Batch(sums, offsets, job.group, first, stop, column, job.column_stop - column)

    def unsettled(self, number: Index, row: Index, column: Index, rows: Index = BLOCK) -> Unsettled:
        return Unsettled(*map(index, (number, row, column, rows)))

    def settle(self, space: Workspace, last: Unsettled, first: Index, count: Index) -> None:
        """Adds some rows to the earlier parts' sums, which keeps long ones accurate. The last part's are stored."""
        job, block, (number, row, column, rows) = space.job, space.block, last
        kept = space.kept + (row * self._count_blocks(job) + column - job.column) * BLOCK
        stop, is_last = minimum(first + count, rows), number == self.parts - 1

        def fill(target: Pointer, vector: Callable[[Index], Value], stop: Index = stop) -> None:
            def line(at: Index) -> None:
                for i in (at, at + SIDE):
                    target.store(i, vector(i))

            each(Span(first * BLOCK, stop * BLOCK, BLOCK), line)

        def own(i: Index) -> Value:
            return block.load(i, SIDE)

        def add() -> None:
            fill(select(is_last, block, kept), lambda i: own(i) + kept.load(i, SIDE))

        def store() -> None:
            is_padding_row = all_of([self.loader.rows.has_offset, row == 0])
            when(is_padding_row, lambda: fill(space.offsets + (column - job.column), own, 1))
            self.store.finish(self._batch(space, row, column, first, stop), space.square)

        when(self.parts > 1, lambda: either(number == 0, lambda: fill(kept, own), add))
        when(is_last & (first < stop), store)


def matrix_tiles(p: MatrixTiles) -> None:
    space, unit = p.workspace(), p.unit
    job, origins, filled, last = space.job, space.origins, index(0), p.unsettled(0, 0, 0, 0)
    while filled < origins.rows:
        filled += origins.fill(filled)
    configure_tiles()

    for number in range(p.parts):
        part = p.part(number)
        p.fill_panels(space, part)
        p.loader.list_steps(part, space.distances)
        # A flushed subnormal cannot change large sums. A block with small ones starts again, and from then on each
        # source is copied and checked. The first block of rows checks the weights as it meets them.
        checks_source, share = p.source_is_cheaper_to_check(job, part), p.share(part)
        has_extreme_weights: Truth = False

        for row in p.row_blocks(job):
            column, places, is_loaded = job.column, p.places(space, row, True), False
            needs_exact: Truth = False
            while column < job.column_stop:
                if not is_loaded:
                    places, is_loaded = p.places(space, row, checks_source), True
                    p.loader.copy(origins, space.padding, row, part, places, space.source)
                    needs_exact = has_extreme_weights or (
                        checks_source and unit.source_needs_exact(space.source, part.words)
                    )
                tiles, panel = p.loader.tiles(origins, row, places, space.source), p.panel(space, column, part)
                unit.clear()
                for word in p.steps(part):
                    weights = p.step_weights(space, panel, part, word)
                    has_extreme_weights = has_extreme_weights or (row == 0 and unit.weights_need_exact(weights))
                    unit.multiply(p.loader.step(tiles, space.distances, word), weights)
                    p.settle(space, last, word // SIDE * share, share)
                unit.save(space.block)
                if needs_exact:
                    unit.multiply_exactly(space.source, panel, part.words, space.block)
                elif has_extreme_weights or (not checks_source and unit.is_doubtful(space.block)):
                    checks_source, is_loaded, last = True, False, p.unsettled(0, 0, 0, 0)
                    continue
                last = p.unsettled(number, row, column)
                column += BLOCK
    release_tiles()
    p.settle(space, last, 0, BLOCK)
