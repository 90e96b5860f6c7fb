"""Cuts a GEMM into the tiles of GPU work-groups, and its reduction into steps and split-K parts."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.language import Index, Pointer, Truth, Value, argument, divisor, group_id, minimum, shared_memory
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.types import DataType


class Corner(NamedTuple):
    """Where a work-group's tile starts, and its steps of the reduction."""

    group: Index
    row: Index
    column: Index
    first_step: Index
    stop_step: Index
    split: Index


class Depth(NamedTuple):
    """An index that runs over taps and, within each, over `pitch` channels."""

    taps: int
    pitch: Index

    def locate(self, first: Index, within: Index, span: int) -> tuple[Index, Index, Truth]:
        """The tap and channel of `first + within`, and whether they exist. `span` divides the first term."""
        if isinstance(self.pitch, int) and self.pitch % span == 0:
            tap, channel = divmod(first, self.pitch) if self.taps > 1 else (0, first)
            return tap, channel + within, True
        tap, channel = divmod(first + within, self.pitch) if self.taps > 1 else (0, first + within)
        return tap, channel, first + within < self.taps * self.pitch


class Stage(NamedTuple):
    """One step of an operand in work-group memory: a line for each index of the depth, of `size` outer indices."""

    dtype: DataType
    size: int
    lines: int

    @property
    def pitch(self) -> int:
        return self.size + 4  # keeps lines aligned, yet spreads a transposing store over the banks

    @property
    def elements(self) -> int:
        return self.lines * self.pitch

    def new_stages(self) -> Pointer:
        return shared_memory(self.dtype, 2 * self.elements)

    def stage(self, stages: Pointer, step: Index) -> Pointer:
        return stages + (step & 1) * self.elements

    def write(self, stage: Pointer, position: Index, line: Index, value: Value, runs_along_depth: bool) -> None:
        for lane, part in enumerate(value.lanes() if runs_along_depth else [value]):
            stage.store((line + lane) * self.pitch + position, part)


class Tiling(NamedTuple):
    tile: tuple[int, int, int]  # rows, columns, and the depth of a step
    depth: Depth
    row_tiles: Any
    column_tiles: Any
    splits: Any
    steps_each: Index

    def corner(self) -> Corner:
        """Neighbouring work-groups take the same rows, so that they share the source in the cache."""
        rest, column_tile = divmod(group_id(), self.column_tiles)
        rest, row_tile = divmod(rest, self.row_tiles)
        group, split = (rest, 0) if isinstance(self.splits, int) else divmod(rest, self.splits)
        first, steps = split * self.steps_each, ceil_div(self.depth.taps * self.depth.pitch, self.tile[2])
        stop = minimum(first + self.steps_each, steps)
        return Corner(group, row_tile * self.tile[0], column_tile * self.tile[1], first, stop, split)


def has_index(index: Index, size: Index, tile: int) -> Truth:
    """`index < size`, which needs no check where whole tiles are known to cover the size."""
    return (isinstance(size, int) and size % tile == 0) or index < size


def make_tiling(gemm: Gemm, tile: tuple[int, int, int], splits: int, pitch: int | None = None) -> tuple[Tiling, int]:
    """The tiling and its work-groups. The reduction takes `pitch` channels for each tap, if they are padded."""
    pitch = pitch or gemm.channels
    row_tiles, column_tiles = ceil_div(gemm.rows, tile[0]), ceil_div(gemm.columns, tile[1])
    steps_each = ceil_div(ceil_div(gemm.taps * pitch, tile[2]), splits)
    tiling = Tiling(
        tile,
        Depth(gemm.taps, gemm.size(pitch)),
        divisor(row_tiles, True),
        column_tiles if gemm.has_fixed_channels else divisor(column_tiles, True),
        1 if splits == 1 else divisor(splits, True),
        gemm.size(steps_each) if splits == 1 else argument(steps_each),
    )
    return tiling, gemm.groups * splits * row_tiles * column_tiles
