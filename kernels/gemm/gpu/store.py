"""`TileStore`: takes a GPU work-item's accumulators through the epilogue, whichever unit multiplied them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.gpu.parts import Accumulators, Early, MultiplyUnit
from gpudnn.kernels.gemm.gpu.tiling import Corner, has_index
from gpudnn.kernels.gemm.problem import COLUMN, POSITION, Gemm
from gpudnn.kernels.gemm.transposed.cells import Cells
from gpudnn.kernels.gemm.transposed.recheck import Recheck, may_hold_nan
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Span,
    Truth,
    Value,
    all_of,
    argument,
    constant,
    each,
    either,
    select,
    when,
)
from gpudnn.kernels.layout.view import Place

from gpudnn.descriptors.device import Device


class _LaneByLane(NamedTuple):
    """A multiply unit, with each lane of its vectors as a vector of its own."""

    unit: MultiplyUnit
    axis: int
    width: int

    @property
    def vectors(self) -> int:
        return self.unit.vectors * self.width

    def finish(self, sums: Accumulators) -> Accumulators:
        sums = self.unit.finish(sums)
        return [self.unit.vector(sums, number).lanes() for number in range(self.unit.vectors)]

    def position(self, number: Index) -> tuple[Index, Index]:
        whole, lane = divmod(number, self.width)
        row, column = self.unit.position(whole)
        return (row + lane, column) if self.axis == POSITION else (row, column + lane)

    def vector(self, sums: Accumulators, number: int) -> Value:
        return sums[number // self.width][number % self.width]

    def any(self, condition: Truth) -> Truth:
        return self.unit.any(condition)


class TileStore(NamedTuple):
    epilogue: Epilogue
    rows: Index
    columns: Index
    tile_columns: int
    column_step: int
    axis: int  # that the vectors run along
    width: int
    has_whole_vectors: bool
    recheck: Recheck | None
    cells: Cells | None  # of a transposed convolution, if they overhang its result
    cropped_inputs: tuple[bool, ...]  # which of the epilogue's inputs they overhang too
    unit_width: int  # of the multiply unit's vectors. If it is more than `width`, they are stored lane by lane
    batch: int = 1  # vectors whose inputs are all loaded before the first is stored
    early_inputs: tuple[bool, ...] = ()  # which of the epilogue's inputs `load_early` takes

    @staticmethod
    def of(gemm: Gemm, tile_columns: int, splits: int, width: int, device: Device) -> TileStore:
        """With splits, `gemm.output` takes the partial sums."""
        axis, rows = POSITION if gemm.stores_along_rows else COLUMN, gemm.rows
        if splits > 1 and axis == POSITION:  # the parts have padded rows
            rows = gemm.output.dst.shape[POSITION]
        cells, unit_width = Cells.overhanging(gemm), width
        width = width if cells is None or cells.share_a_position(width) else 1
        epilogue = gemm.epilogue(gemm.vectors(device, axis, width))
        is_whole = (
            gemm.columns % width == 0 if axis == COLUMN else rows % width == 0 and epilogue.dst.access == "vector"
        )
        sizes, recheck = (argument(rows), gemm.size(gemm.columns), tile_columns), Recheck.of(gemm, device)
        cropped = tuple(cells is not None and x.start is not None for x in gemm.output.inputs)
        return TileStore(epilogue, *sizes, gemm.column_step, axis, width, is_whole, recheck, cells, cropped, unit_width)

    def _as_stored(self, unit: MultiplyUnit) -> Any:
        return unit if self.unit_width == self.width else _LaneByLane(unit, self.axis, self.unit_width)

    def _place(self, unit: MultiplyUnit, corner: Corner, number: Index) -> tuple[Place, Truth]:
        return self.place(corner, *unit.position(number))

    def place(self, corner: Corner, down: Index, across: Index) -> tuple[Place, Truth]:
        """Where a vector of the tile goes, and whether it exists. If not, it may be loaded but not stored."""
        row, column = corner.row + down, corner.column + across
        has_row, has_column = row < self.rows, has_index(column, self.columns, self.tile_columns)
        row, column = select(has_row, row, 0), select(has_column, column, 0)
        stop = None if self.has_whole_vectors else self.columns - column if self.axis == COLUMN else self.rows - row
        at = corner.group, 0, corner.split * self.rows + row, corner.group * self.column_step + column
        exists = all_of([has_row, has_column, self.cells is None or self.cells.has(row, column)])
        return Place(at, self.axis, Lanes(self.width, stop)), exists

    def _load(self, number: int, place: Place, exists: Truth) -> Value:
        view = self.epilogue.inputs[number]
        zeros = partial(constant, 0, view.dtype, self.width)
        return either(not self.cropped_inputs[number] or exists, partial(view.load, place), zeros)

    def store_batch(self, places: Sequence[tuple[Place, Truth]], values: Sequence[Value], early: Early = ()) -> None:
        """All inputs that are not among the `early` ones are loaded before the first vector is stored."""
        known = early or [[None] * len(self.cropped_inputs)] * len(places)
        inputs = [
            [self._load(number, *place) if value is None else value for number, value in enumerate(loaded)]
            for place, loaded in zip(places, known, strict=True)
        ]
        for (place, exists), value, loaded in zip(places, values, inputs, strict=True):
            when(exists, partial(self.epilogue.store, place, value, loaded))

    def load_early(self, unit: MultiplyUnit, corner: Corner) -> Early:
        """A short main loop is too short to hide a residual's latency behind other work-groups, so ask for it first."""
        unit, flags = self._as_stored(unit), list(enumerate(self.early_inputs))
        places = (self._place(unit, corner, number) for number in range(unit.vectors if any(self.early_inputs) else 0))
        return [[self._load(number, *place) if is_early else None for number, is_early in flags] for place in places]

    def finish(self, unit: MultiplyUnit, sums: Accumulators, corner: Corner, early: Early = ()) -> None:
        unit = self._as_stored(unit)
        sums = unit.finish(sums)
        needs_recheck = self.recheck is not None and unit.any(may_hold_nan([x for line in sums for x in line]))
        gather = partial(each, Span(0, unit.vectors), lambda number: self._gather(unit, corner, number))
        either(needs_recheck, gather, partial(self._store, unit, sums, corner, early))

    def _gather(self, unit: MultiplyUnit, corner: Corner, number: Index) -> None:
        """Drops the accumulators, so that this rare path takes no registers from them."""
        (place, exists), recheck = self._place(unit, corner, number), self.recheck
        assert recheck is not None
        when(exists, lambda: self.epilogue.store(place, recheck.gathered(place)))

    def _store(self, unit: MultiplyUnit, sums: Accumulators, corner: Corner, early: Early) -> None:
        for first in range(0, unit.vectors, self.batch):
            numbers = range(first, min(first + self.batch, unit.vectors))
            places = [self._place(unit, corner, number) for number in numbers]
            self.store_batch(places, [unit.vector(sums, number) for number in numbers], early[first : numbers.stop])
