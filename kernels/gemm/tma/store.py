"""`BoxStore`: the epilogue runs in place on chunks of a tile in shared memory, which TMA loads and stores.

A chunk is a slab's 64 rows by a few columns. The destination is contiguous along the rows, so each column is a line of
the buffer. Each warp group that multiplies has one more thread as its *porter*, which loads the streamed inputs
into a ring of buffers, well ahead, and stores the buffers that the warp group has finished.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.gpu.parts import Accumulators
from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.gemm.tensor_core.instructions import (
    CHUNK_BYTES,
    LINE_BYTES,
    any_in_warp,
    load_matrices,
    publish_copies,
    swizzled,
)
from gpudnn.kernels.gemm.tensor_core.units import own_row
from gpudnn.kernels.gemm.tma import instructions as ptx
from gpudnn.kernels.gemm.tma.loader import SLAB, Planes
from gpudnn.kernels.gemm.tma.matrix import Matrix
from gpudnn.kernels.gemm.tma.ring import Ring
from gpudnn.kernels.gemm.tma.schedule import Portion
from gpudnn.kernels.gemm.transposed.recheck import Recheck, may_hold_nan
from gpudnn.kernels.language import (
    Index,
    Span,
    Value,
    each,
    either,
    index,
    loop,
    minimum,
    select,
    vector,
    when,
    work_item_id,
)
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Place

from gpudnn.descriptors.types import DataType, u32

FRAGMENT = 16  # columns, of which each thread holds 8 accumulators
Early = Sequence[Sequence[Value | None]]  # for each slab, a fragment of the inputs that no column changes


def _position(number: Index) -> tuple[Index, Index]:
    """The row and the column within a slab of one of this thread's accumulators."""
    return own_row(number // 2 % 2), work_item_id() % 4 * 2 + number % 2 + number // 4 * 8


class Streamed(NamedTuple):
    """A tensor that passes through the buffers."""

    matrix: Matrix
    dtype: DataType
    offset: int  # of its part of a buffer
    columns: int  # of a chunk

    @property
    def line_bytes(self) -> int:
        return min(self.dtype.nbytes(SLAB), LINE_BYTES)

    def boxes(self, buffer: Index, column: Index) -> list[tuple[Index, int]]:
        """The address and the first row of each. A slab of a 32-bit type takes two lines."""
        rows = self.line_bytes // self.dtype.nbytes(1)
        first = buffer + (self.offset + column * self.line_bytes)
        return [(first + row // rows * self.columns * LINE_BYTES, row) for row in range(0, SLAB, rows)]

    def element(self, buffer: Index, number: Index) -> Index:
        """The address of one of this thread's accumulators. The swizzle repeats after 8 columns."""
        (row, column), size = _position(number % 4), self.line_bytes
        box, byte = divmod(row * self.dtype.nbytes(1), LINE_BYTES)
        twist = column * size // LINE_BYTES * CHUNK_BYTES
        return (
            buffer
            + (box * self.columns * LINE_BYTES + column * size + (byte ^ twist))
            + (number // 4 * 8 * size + self.offset)
        )

    def _matrices(self, buffer: Index, column: int) -> Index:
        thread = work_item_id()
        own = swizzled(thread // 16 % 2 * 8 + thread % 8, thread // 32 % 4 * 2 + thread // 8 % 2)
        return buffer + own + (self.offset + column * LINE_BYTES)

    def load(self, buffer: Index, column: int) -> Value:
        """The fragment that starts at this column of the chunk."""
        if self.dtype.bits == 16:
            return vector(load_matrices(self._matrices(buffer, column), True)).view(self.dtype)
        return vector([ptx.load_shared(self.element(buffer, column // 2 + i), self.dtype) for i in range(8)])

    def store(self, buffer: Index, column: int, fragment: Value) -> None:
        if self.dtype.bits == 16:
            ptx.store_matrices(self._matrices(buffer, column), fragment.view(u32).lanes())
            return
        for i, value in enumerate(fragment.lanes()):
            ptx.store_shared(self.element(buffer, column // 2 + i), value)


class Cursor(NamedTuple):
    """A porter's place among its chunks."""

    buffers: Ring
    tile: Index
    chunk: Index
    corner: Corner


class BoxStore(NamedTuple):
    epilogue: Epilogue  # whose views serve the inputs that are not streamed
    dst: Streamed
    streamed: tuple[Streamed | None, ...]  # for each input
    is_early: tuple[bool, ...]  # whether it is the same in every column, as a bias is
    slabs: int  # of each warp group
    columns: int  # of each warp group
    box_columns: Index
    buffer_bytes: int
    sizes: tuple[Index, ...]  # all the rows, and all the columns
    planes: tuple[Planes, Planes]  # of each
    is_swapped: bool  # whether the rows are the product's columns
    column_step: Index
    recheck: Recheck | None

    @property
    def chunks(self) -> int:
        return self.slabs * ceil_div(self.columns, self.dst.columns)

    @property
    def inputs(self) -> list[Streamed]:
        return [x for x in self.streamed if x]

    def _chunk(self, number: Index) -> tuple[Any, Any, Any]:
        """Its slab, its first column, and how many it has."""
        part, slab = divmod(number, self.slabs)
        first, size = part * self.dst.columns, self.dst.columns
        return slab, first, minimum(self.columns - first, size) if self.columns % size else size

    # The warp group's side.

    def _place(self, corner: Corner, slab: Index, number: Index) -> Place:
        """Of an accumulator, or of the nearest one that exists."""
        row, column = _position(number)
        at = [
            minimum(x, size - 1)
            for x, size in zip((corner.row + slab * SLAB + row, corner.column + column), self.sizes, strict=True)
        ]
        at = list(map(Planes.without_gaps, self.planes, at))
        row, column = at[::-1] if self.is_swapped else at
        return Place((corner.group, 0, row, corner.group * self.column_step + column))

    def load_early(self, corner: Corner) -> Early:
        def fragment(view: Any, slab: int) -> Value:
            upper, lower = (view.load(self._place(corner, slab, number)) for number in (0, 2))
            return vector([upper, lower])

        views = list(zip(self.epilogue.inputs, self.is_early, strict=True))
        return [[fragment(view, slab) if is_early else None for view, is_early in views] for slab in range(self.slabs)]

    def finish(self, buffers: Ring, sums: Accumulators, corner: Corner, early: Early) -> Ring:
        def in_turn(fill: Callable[[Index, Index], None], buffers: Ring, chunk: Index) -> Ring:
            buffers.await_filled()
            fill(buffers.address, chunk)
            publish_copies()
            ptx.sync_warp()
            buffers.release()
            return buffers.advanced()

        def from_sums() -> list[Value]:
            ring = buffers
            for chunk in range(self.chunks):
                ring = in_turn(partial(self._fill, sums, corner, early), ring, chunk)
            return [ring.slot, ring.parity]

        def gathered() -> list[Value]:
            ring = loop(Span(0, self.chunks), buffers, partial(in_turn, partial(self._gather, corner)))
            return [ring.slot, ring.parity]

        needs_recheck = self.recheck is not None and any_in_warp(may_hold_nan([x for line in sums for x in line]))
        slot, parity = either(needs_recheck, gathered, from_sums)
        return buffers._replace(slot=slot, parity=parity)

    def _fill(self, sums: Accumulators, corner: Corner, early: Early, buffer: Index, chunk: Any) -> None:
        slab, first, count = self._chunk(chunk)

        def load(view: Any, streamed: Streamed | None, pair: Value | None, column: int) -> Value:
            if streamed:
                return streamed.load(buffer, column)
            if pair is not None:
                return vector([pair[i // 2 % 2] for i in range(8)])
            return vector([view.load(self._place(corner, slab, (first + column) // 2 + i)) for i in range(8)])

        columns, sources = (
            range(0, count, FRAGMENT),
            list(zip(self.epilogue.inputs, self.streamed, early[slab], strict=True)),
        )
        for batch in (columns[i : i + 2] for i in range(0, len(columns), 2)):
            inputs = [[load(*source, column) for source in sources] for column in batch]
            for column, loaded in zip(batch, inputs, strict=True):
                (result,) = self.epilogue.results(vector(sums[slab][(first + column) // 2 :][:8]), loaded)
                self.dst.store(buffer, column, result.spread(8))

    def _gather(self, corner: Corner, buffer: Index, chunk: Index) -> None:
        """Drops the accumulators, so that this rare path takes no registers from them."""
        (slab, first, count), recheck = self._chunk(chunk), self.recheck
        assert recheck is not None

        def gather(number: Index) -> None:
            place = self._place(corner, slab, first // 2 + number)
            known = [x and ptx.load_shared(x.element(buffer, number), x.dtype) for x in self.streamed]
            (result,) = self.epilogue.results(recheck.gathered(place), self.epilogue.load(place, known))
            ptx.store_shared(self.dst.element(buffer, number), result)

        each(Span(0, count // 2), gather)

    # The porter's side.

    def _each_box(self, at: Cursor, tensors: Sequence[Streamed], copy: Callable[..., None]) -> None:
        (slab, first, count), corner = self._chunk(at.chunk), at.corner
        left, right = self.planes
        left_plane, first_row = left.locate(corner.row + slab * SLAB)

        def copy_boxes(column: Index) -> None:
            right_plane, line = right.locate(corner.column + first + column)
            planes = corner.group, corner.split * (left.last + 1) + left_plane + right_plane
            for tensor in tensors:
                for address, row in tensor.boxes(at.buffers.address, column):
                    copy(tensor.matrix, address, first_row + row, line, planes)

        each(Span(0, count, self.box_columns), copy_boxes)

    def _refill(self, at: Cursor) -> None:
        filled, column_bytes = at.buffers.filled, sum(x.dtype.nbytes(SLAB) for x in self.inputs)
        if self.inputs:
            ptx.arrive_expecting(filled, self._chunk(at.chunk)[2] * column_bytes)
        else:
            ptx.arrive(filled)
        self._each_box(at, self.inputs, lambda matrix, to, *place: matrix.load(to, filled, *place))

    def carry(self, buffers: Ring, portion: Portion) -> None:
        """All the work of a porter."""
        tiles, corner_of = portion.tiles, portion.corner

        def advanced(at: Cursor) -> Cursor:
            wraps = at.chunk + 1 == self.chunks
            tile = select(wraps, at.tile + tiles.step, at.tile)
            corner = either(wraps, lambda: list(corner_of(tile)), lambda: list(at.corner))
            return Cursor(at.buffers.advanced(), tile, select(wraps, 0, at.chunk + 1), Corner(*corner))

        def refill(ahead: Cursor, _: Index) -> Cursor:
            when(ahead.tile < tiles.stop, partial(self._refill, ahead))
            return advanced(ahead)

        def store_tile(state: tuple[Ring, Cursor], tile: Index) -> tuple[Ring, Cursor]:
            corner = corner_of(tile)

            def store_chunk(state: tuple[Ring, Cursor], chunk: Index) -> tuple[Ring, Cursor]:
                ring, ahead = state
                ring.await_drained()
                self._each_box(Cursor(ring, tile, chunk, corner), [self.dst], Matrix.store)
                ptx.await_stores_read()
                return ring.advanced(), refill(ahead, chunk)

            return loop(Span(0, self.chunks), state, store_chunk)

        ahead = Cursor(buffers, tiles.start, index(0), corner_of(tiles.start))
        loop(tiles, (buffers, loop(Span(0, buffers.slots), ahead, refill)), store_tile)
