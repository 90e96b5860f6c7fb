"""An input that runs along another axis than the destination passes through a tile, so both move whole cache lines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Pointer,
    Span,
    Value,
    all_of,
    argument,
    barrier,
    either,
    minimum,
    private_memory,
    select,
    shared_memory,
    shuffle,
    vector,
    work_item_id,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import GROUP_SIZE, Sweep, Team, merged_axes, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors

from gpudnn.descriptors.device import Device


def transposed(rows: Sequence[Value]) -> list[Value]:
    """A square matrix of vectors, transposed in registers. Each round swaps one bit of the row with one of the lane."""
    rows, width = list(rows), len(rows)
    for bit in (1 << level for level in range(width.bit_length() - 1)):
        low = [lane ^ bit ^ width if lane & bit else lane for lane in range(width)]
        high = [lane + width if lane & bit else lane ^ bit for lane in range(width)]
        for row in (row for row in range(width) if not row & bit):
            pair = rows[row], rows[row | bit]
            rows[row], rows[row | bit] = shuffle(pair, low), shuffle(pair, high)
    return rows


class Side(NamedTuple):
    """One of a tile's two axes: the tensor's size, the tile's, and the width of vectors that run that way."""

    axis: int
    size: Index
    tile: int
    width: int

    def left(self, place: Place) -> Index:
        return self.size - place.at[self.axis]


def _place(corner: Place, along: Side, across: Side, position: Index, line: Index) -> Place:
    place = corner.moved(along.axis, position).moved(across.axis, line)
    return Place(place.at, along.axis, Lanes(along.width, select(across.left(place) > 0, along.left(place), 0)))


class InRegisters(NamedTuple):
    """A CPU thread shuffles a square of vectors."""

    sweep: Sweep
    epilogue: Epilogue
    source: int
    read: Side
    write: Side
    has_short_rows: bool  # whether the source runs along its channels

    def new_tile(self) -> Pointer:
        return private_memory(self.epilogue.inputs[self.source].dtype, self.read.tile * self.write.tile)

    def fill(self, tile: Pointer, corner: Place) -> None:
        read, write, view = self.read, self.write, self.epilogue.inputs[self.source]
        is_whole = all_of([read.left(corner) >= read.tile, read.tile > write.tile or write.left(corner) >= write.tile])
        either(is_whole, partial(self._fill, tile, corner, True), partial(self._fill, tile, corner, False))
        along = write if self.has_short_rows else read
        for line in range(write.tile):
            view.prefetch(corner.moved(along.axis, 2 * along.tile).moved(write.axis, line))

    def _fill(self, tile: Pointer, corner: Place, is_whole: bool) -> None:
        """Lines past the end repeat the last. A masked load from an unmapped page would take hundreds of cycles."""
        view, (axis, _, size, width), lines = self.epilogue.inputs[self.source], self.read, self.write.tile
        last = lines if is_whole and size == lines else self.write.left(corner) - 1
        for first, position in product(range(0, lines, width), range(0, size, width)):
            lanes = Lanes(width, None if is_whole else self.read.left(corner) - position)
            start = Place(corner.at, axis, lanes).moved(axis, position)
            rows = [view.load(start.moved(self.write.axis, minimum(first + i, last))) for i in range(width)]
            for line, row in enumerate(transposed(rows), position):
                tile.store(line * lines + first, row)

    def turns(self, corner: Place) -> Span:
        return Span(0, minimum(self.read.left(corner), self.read.tile))

    def drain(self, tile: Pointer, corner: Place, line: Index) -> None:
        _store(self, corner.moved(self.read.axis, line), tile.load(line * self.write.tile, self.write.tile))


class InSharedMemory(NamedTuple):
    """A GPU work-group writes the rows of a tile and reads its columns."""

    sweep: Sweep
    epilogue: Epilogue
    source: int
    read: Side
    write: Side
    work_items: int

    @property
    def pitch(self) -> int:
        """One word more than a row, so that a column spreads over all banks."""
        return self.read.tile + max(1, 32 // max(8, self.epilogue.inputs[self.source].dtype.bits))

    def new_tile(self) -> Pointer:
        return shared_memory(self.epilogue.inputs[self.source].dtype, self.write.tile * self.pitch)

    def _spot(self, side: Side, turn: Index) -> tuple[Index, Index]:
        line, position = divmod(work_item_id(), side.tile // side.width)
        return position * side.width, line + turn * (self.work_items * side.width // side.tile)

    def _turns(self, side: Side) -> int:
        return self.read.tile * self.write.tile // (self.work_items * side.width)

    def fill(self, tile: Pointer, corner: Place) -> None:
        read = self.read
        view, spots = self.epilogue.inputs[self.source], [self._spot(read, turn) for turn in range(self._turns(read))]
        loaded = [view.load(_place(corner, read, self.write, *spot)) for spot in spots]
        for (position, line), values in zip(spots, loaded, strict=True):
            for lane, value in enumerate(values.lanes()):
                tile.store(line * self.pitch + position + lane, value)
        barrier()

    def turns(self, corner: Place) -> Span:
        return Span(0, self._turns(self.write))

    def drain(self, tile: Pointer, corner: Place, turn: Index) -> None:
        position, line = self._spot(self.write, turn)
        value = vector([tile.load((position + lane) * self.pitch + line) for lane in range(self.write.width)])
        _store(self, _place(corner, self.write, self.read, position, line), value)


def _store(p: InRegisters | InSharedMemory, place: Place, value: Value) -> None:
    p.epilogue.store(place, None, p.epilogue.load(place, [*[None] * p.source, value]))


def transpose(p: InRegisters | InSharedMemory) -> None:
    tile = p.new_tile()
    for corner in p.sweep.places():
        p.fill(tile, corner)
        for turn in p.turns(corner):
            p.drain(tile, corner, turn)


def _run(operand: Operand, others: Sequence[int] = ()) -> list[int]:
    """The axes, slowest first, along which the operand's elements are neighbours, up to the first of `others`."""
    run: list[int] = []
    for axis in operand.order():
        longer = operand.arranged([axis, *run])
        if axis in others or operand.shape[axis] == 1 or longer.stride(0) != 1 or (run and not longer.is_plain(0)):
            break
        run.insert(0, axis)
    return run


def crosswise_input(output: Output) -> tuple[int, list[int], list[int]] | None:
    """An input worth a tile, if there is one: its number, the axes that it runs along, and those of the destination."""
    fastest = output.dst.order()[:1]
    for number, operand in enumerate(output.inputs):
        if fastest and operand.stride(fastest[0]) not in (0, 1):
            read = _run(operand, fastest)
            write = _run(output.dst, read[-1:])
            read = _run(operand, write)
            if read and write:
                return number, read, write
    return None


def launch(output: Output, device: Device) -> Launch:
    source, *runs = crosswise_input(output)  # type: ignore[misc]
    output = output.arranged(*runs, *_outer_axes(output, [axis for run in runs for axis in run]))
    src, dst = output.inputs[source], output.dst
    if device.is_gpu:
        tiles = _tile_shape(src, dst)
        work_items = min(GROUP_SIZE, device.largest_group)
        widths = [widest(device, axis, [x], min(tiles[axis], 8)).width for axis, x in enumerate((src, dst))]
    else:
        # Whole cache lines, even if one takes two registers: half a line is fetched twice, and streams out very slowly.
        blocks = [block for block in (src.block(0), dst.block(1)) if block in (4, 8)]
        channels = max(4, power_of_two_above(dst.shape[0 if 1 in runs[0] else 1]))
        tiles = [min(512 // max(32, src.dtype.bits), *blocks, channels)] * 2
        widths = [min(device.vector_bytes * 8 // max(32, src.dtype.bits), tiles[0]), tiles[1]]
        if 1 not in runs[0] and tiles[1] == channels < 16 and not src.block(0):
            tiles[0] = 32  # few channels make too little work for a square
        work_items = 1
    read, write = (Side(axis, argument(dst.shape[axis]), tiles[axis], widths[axis]) for axis in (0, 1))
    writes_whole_lines = write.width * dst.dtype.bits >= 512 or bool(dst.block(1))
    vectors = Vectors(device, 1, write.width, may_bypass_cache=writes_whole_lines)
    epilogue = output.epilogue(vectors)
    inputs = list(epilogue.inputs)
    inputs[source] = Vectors(device, 0, read.width).view(src)
    epilogue = epilogue._replace(inputs=tuple(inputs))

    # Channels are usually the shorter side, and going along it first finishes each line while it is in the cache.
    # A blocked side is no longer than a tile, so there the other goes first.
    inner = 0 if 1 in runs[0] else 1
    inner = 1 - inner if (src, dst)[inner].block(inner) else inner
    order = [inner, 1 - inner]
    flat = replace(dst, axes=tuple(axis[-1:] for axis in dst.axes))
    work = 4 * read.tile * (1 + len(output.steps))
    grid = schedule(
        flat,
        vectors,
        steps=dict(enumerate(tiles)),
        work=work,
        team=Team(work_items),
        order=[*order, *range(dst.rank - 1, 1, -1)],
    )
    fields = grid.sweep, epilogue, source, read, write
    record = InSharedMemory(*fields, work_items) if device.is_gpu else InRegisters(*fields, 1 in runs[0])
    return grid.launch(transpose, record)


def _outer_axes(output: Output, tiled: list[int]) -> list[list[int]]:
    """Those outside the tile. A batch of one stays among them, so that it needs no kernel of its own."""
    groups, others = merged_axes(output.tensors, tiled), [axis for axis in range(output.dst.rank) if axis not in tiled]
    if groups[0] or not others:
        return groups
    return [[max(others, key=lambda axis: sum(abs(x.stride(axis)) for x in output.tensors))]]


def _tile_shape(src: Operand, dst: Operand) -> list[int]:
    """Square if it can be. A short or blocked side makes the other longer."""
    area = 2048 if src.dtype.bits == 64 else 4096
    read, write = (power_of_two_above(min(x.shape[axis], x.block(axis) or 64)) for axis, x in enumerate((src, dst)))
    if min(read, write) >= 64:
        return [64, area // 64]
    short = max(min(read, write), 8)
    long = min(area // short, GROUP_SIZE)
    return [short, long] if read < write else [long, short]
