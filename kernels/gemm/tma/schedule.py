"""`Schedule`: the tiles that each persistent work-group takes, one after another."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.gemm.tma.loader import SLAB
from gpudnn.kernels.language import Index, Span, group_id, index, maximum, minimum, select
from gpudnn.kernels.language.divisor import Divisor


class Schedule(NamedTuple):
    """Rows and columns are those of `wgmma`. Work-groups take the tiles round-robin."""

    rows: int  # of a tile
    columns: int
    # A wave sweeps the columns of a band of row tiles, so that both operands stay in the L2 cache.
    bands: tuple[Divisor, Divisor]  # the row tiles of a whole band, and of the last
    last_band: Index
    band_tiles: Divisor
    product_tiles: Divisor
    splits: Divisor | None
    steps: Index
    steps_each: Index  # split
    tiles: Index
    work_groups: Index
    is_backward: Index

    def numbers(self, turn: Index = 0, turns: int = 1) -> Span:
        """This work-group's tiles, or those that fall to one of several warp groups that take turns."""
        return Span(group_id() + turn * self.work_groups, self.tiles, turns * self.work_groups)

    def corner(self, number: Index) -> Corner:
        number = select(self.is_backward != 0, maximum(self.tiles - 1 - number, 0), number)
        product, number = divmod(number, self.product_tiles)
        group, split = (product, 0) if self.splits is None else divmod(product, self.splits)
        band, number = divmod(number, self.band_tiles)
        whole, last = self.bands
        column, row = divmod(number, Divisor(*map(partial(select, band == self.last_band), last, whole)))
        row, first = band * whole.value + row, split * self.steps_each
        stop = self.steps if self.splits is None else minimum(first + self.steps_each, self.steps)
        return Corner(*map(index, (group, row * self.rows, column * self.columns, first, stop, split)))


class Portion(NamedTuple):
    """The tiles of one consumer and its porter, and where their part of each starts."""

    schedule: Schedule
    tiles: Span
    first_slab: Index
    first_column: Index

    def corner(self, tile: Index) -> Corner:
        corner = self.schedule.corner(tile)
        return corner._replace(row=corner.row + self.first_slab * SLAB, column=corner.column + self.first_column)
