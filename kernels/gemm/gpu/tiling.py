"""Cuts a GEMM into the tiles of GPU work-groups, and takes their sums through the epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import COLUMN, POSITION, Gemm
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Truth,
    Value,
    all_of,
    argument,
    divisor,
    group_id,
    minimum,
    select,
    when,
)
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Place

from gpudnn.descriptors.device import Device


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


class Tiling(NamedTuple):
    tile: tuple[int, int, int]  # rows, columns, and the depth of a step
    rows: Index
    columns: Index
    depth: Depth
    row_tiles: Any
    column_tiles: Any
    splits: Any
    steps_each: Index
    epilogue: Epilogue
    axis: int  # that the epilogue's vectors run along
    width: int
    has_whole_vectors: bool
    column_step: int

    def corner(self) -> Corner:
        """Neighbouring work-groups take the same rows, so that they share the source in the cache."""
        rest, column_tile = divmod(group_id(), self.column_tiles)
        rest, row_tile = divmod(rest, self.row_tiles)
        group, split = (rest, 0) if isinstance(self.splits, int) else divmod(rest, self.splits)
        first, steps = split * self.steps_each, ceil_div(self.depth.taps * self.depth.pitch, self.tile[2])
        stop = minimum(first + self.steps_each, steps)
        return Corner(group, row_tile * self.tile[0], column_tile * self.tile[1], first, stop, split)

    def has_column(self, column: Index) -> Truth:
        return (isinstance(self.columns, int) and self.columns % self.tile[1] == 0) or column < self.columns

    def place(self, corner: Corner, row: Index, column: Index) -> tuple[Place, Truth]:
        """The vector at this spot of the tile, and whether it exists. If not, it may be loaded but not stored."""
        row, column = corner.row + row, corner.column + column
        has_row, has_column = row < self.rows, self.has_column(column)
        row, column = select(has_row, row, 0), select(has_column, column, 0)
        stop = None if self.has_whole_vectors else self.columns - column if self.axis == COLUMN else self.rows - row
        at = corner.group, 0, corner.split * self.rows + row, corner.group * self.column_step + column
        return Place(at, self.axis, Lanes(self.width, stop)), all_of([has_row, has_column])

    def store(
        self, places: Sequence[tuple[Place, Truth]], sums: Sequence[Value], early: Sequence[Sequence[Value | None]] = ()
    ) -> None:
        """All loads go out before the first store. `early` holds, for each place, inputs that were loaded already."""
        inputs = [self.epilogue.load(place, early[i] if early else ()) for i, (place, _) in enumerate(places)]
        for (place, exists), value, loaded in zip(places, sums, inputs, strict=True):
            when(exists, partial(self.epilogue.store, place, value, loaded))


def make_tiling(
    gemm: Gemm, tile: tuple[int, int, int], splits: int, width: int, device: Device, pitch: int | None = None
) -> tuple[Tiling, int]:
    """The tiling and its work-groups. The reduction takes `pitch` channels for each tap, if they are padded."""

    def size(number: int) -> Index:
        return number if gemm.has_fixed_channels else argument(number)

    pitch = pitch or gemm.channels
    row_tiles, column_tiles = ceil_div(gemm.rows, tile[0]), ceil_div(gemm.columns, tile[1])
    steps_each = ceil_div(ceil_div(gemm.taps * pitch, tile[2]), splits)
    axis, length = (POSITION, gemm.rows) if gemm.stores_along_rows else (COLUMN, gemm.columns)
    vectors, rows = gemm.vectors(device, axis, width), gemm.rows
    if splits > 1 and axis == POSITION:  # the parts have padded rows
        length = rows = gemm.output.dst.shape[POSITION]
    epilogue = gemm.epilogue(vectors)
    tiling = Tiling(
        tile,
        argument(rows),
        size(gemm.columns),
        Depth(gemm.taps, size(pitch)),
        divisor(row_tiles, True),
        column_tiles if gemm.has_fixed_channels else divisor(column_tiles, True),
        1 if splits == 1 else divisor(splits, True),
        size(steps_each) if splits == 1 else argument(steps_each),
        epilogue,
        axis,
        width,
        length % width == 0 and (axis == COLUMN or epilogue.dst.access == "vector"),
        gemm.column_step,
    )
    return tiling, gemm.groups * splits * row_tiles * column_tiles
