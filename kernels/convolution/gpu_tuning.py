"""Cuts a GEMM into work-group tiles, and chooses their size from a model of the device."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.descriptors.device import Device
from gpudnn.kernels.convolution.problem import COLUMN, Gemm
from gpudnn.kernels.language import Index, Lanes, Truth, argument, group_id, minimum, select
from gpudnn.kernels.sweep import ceil_div
from gpudnn.kernels.view import Place

_LONGEST_SUM = 1 << 14  # terms that one lane adds in a row. Longer sums are split, which keeps them accurate


class Block(NamedTuple):
    """A work-group's tile, a lane's share of it, and into how many parts the reduction is split."""

    rows: int
    columns: int
    depth: int
    lane_rows: int
    lane_columns: int
    splits: int = 1

    @property
    def lanes(self) -> int:
        return self.rows * self.columns // (self.lane_rows * self.lane_columns)


class Corner(NamedTuple):
    """Where a work-group's tile starts, and its steps of the reduction."""

    group: Index
    row: Index
    column: Index
    first_step: Index
    stop_step: Index
    split: Index


class Tiling(NamedTuple):
    tile: tuple[int, int, int]
    rows: Index
    columns: Index
    channels: Index
    taps: int
    row_tiles: Index
    column_tiles: Index
    splits: Index
    steps_each: Index
    column_step: Index

    def corner(self) -> Corner:
        """Neighbouring work-groups take the same rows, so that they share the source in the cache."""
        rest, column_tile = divmod(group_id(), self.column_tiles)
        rest, row_tile = divmod(rest, self.row_tiles)
        group, split = (rest, 0) if isinstance(self.splits, int) else divmod(rest, self.splits)
        first, steps = split * self.steps_each, ceil_div(self.taps * self.channels, self.tile[2])
        stop = minimum(first + self.steps_each, steps)
        return Corner(group, row_tile * self.tile[0], column_tile * self.tile[1], first, stop, split)

    def depth_index(self, step: Index, line: Index) -> tuple[Index, Index, Truth]:
        """The tap and the channel of one line of a step, and whether the reduction reaches that far."""
        first = step * self.tile[2]
        if isinstance(self.channels, int) and self.channels % self.tile[2] == 0:
            tap, channel = divmod(first, self.channels) if self.taps > 1 else (0, first)
            return tap, channel + line, True
        tap, channel = divmod(first + line, self.channels) if self.taps > 1 else (0, first + line)
        return tap, channel, first + line < self.taps * self.channels

    def has_column(self, column: Index) -> Truth:
        return (isinstance(self.columns, int) and self.columns % self.tile[1] == 0) or column < self.columns

    def place(self, corner: Corner, row: Index, column: Index, axis: int, width: int) -> Place:
        """A vector of the output, from its row and column within the tile."""
        row, column = corner.row + row, corner.column + column
        if axis != COLUMN:
            stop = select(self.has_column(column), self.rows - row, 0)
        else:
            stop = select(row < self.rows, width if self.has_column(column) is True else self.columns - column, 0)
        at = corner.group, 0, corner.split * self.rows + row, corner.group * self.column_step + column
        return Place(at, axis, Lanes(width, stop))


def make_tiling(gemm: Gemm, block: Block) -> tuple[Tiling, int]:
    def size(number: int) -> Index:
        return number if gemm.has_fixed_channels else argument(number)

    row_tiles, column_tiles = ceil_div(gemm.rows, block.rows), ceil_div(gemm.columns, block.columns)
    steps_each = ceil_div(ceil_div(gemm.depth, block.depth), block.splits)
    splits, each = (1, size(steps_each)) if block.splits == 1 else (argument(block.splits), argument(steps_each))
    sizes = argument(gemm.rows), size(gemm.columns), size(gemm.channels), gemm.taps
    tiling = Tiling(block[:3], *sizes, argument(row_tiles), size(column_tiles), splits, each, gemm.column_step)
    return tiling, gemm.groups * block.splits * row_tiles * column_tiles


def even_splits(gemm: Gemm, block: Block, wanted: int) -> Block:
    """At most `wanted` splits, or as many as accuracy needs, of which none is empty."""
    steps = ceil_div(gemm.depth, block.depth)
    wanted = max(wanted, ceil_div(gemm.depth, _LONGEST_SUM) if gemm.dtype.is_float else 1)
    return block._replace(splits=ceil_div(steps, ceil_div(steps, wanted)))


# Each with the share of the peak that it reaches on a large problem, on an H100.
_BLOCKS = {
    Block(128, 128, 16, 8, 8): 0.64,
    Block(128, 64, 16, 8, 8): 0.62,
    Block(128, 32, 16, 8, 4): 0.48,
    Block(64, 64, 16, 8, 4): 0.52,
    Block(64, 64, 16, 4, 4): 0.42,
    Block(64, 16, 16, 4, 4): 0.25,
    Block(32, 32, 16, 4, 4): 0.32,
}


def candidate_blocks(gemm: Gemm, device: Device) -> list[Block]:
    """The blocks that fit the device, the most promising first."""
    words, times = gemm.dtype.bits // 32, {}
    for block, efficiency in _BLOCKS.items():
        registers = (block.lane_rows * block.lane_columns + 2 * (block.lane_rows + block.lane_columns)) * words + 32
        memory = 2 * block.depth * (block.rows + block.columns + 8) * 4 * words
        if registers > device.registers or memory > device.group_memory or block.lanes > device.group_lanes:
            continue
        tiles = gemm.groups * ceil_div(gemm.rows, block.rows) * ceil_div(gemm.columns, block.columns)
        for wanted in (1, 2, 3, 4, 8, 16, 64, 256):
            split = even_splits(gemm, block, wanted)
            groups_each = ceil_div(tiles * split.splits, device.units)
            busy = min(1, (groups_each * block.lanes / 384) ** 0.5)  # fewer lanes than this hide too little latency
            depth = gemm.depth / split.splits + 32 * (1 + (split.splits > 1))
            cycles = groups_each * block.rows * block.columns * depth / (128 * efficiency * busy)
            times[split] = cycles + (5000 if split.splits > 1 else 0)
    return sorted(times, key=times.__getitem__)
