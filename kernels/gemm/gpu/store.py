"""`TileStore`: takes a GPU work-item's accumulators through the epilogue, whichever unit multiplied them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.gpu.parts import Accumulators, MultiplyUnit
from gpudnn.kernels.gemm.gpu.tiling import Corner, has_index
from gpudnn.kernels.gemm.problem import COLUMN, POSITION, Gemm
from gpudnn.kernels.gemm.transposed.recheck import Recheck, may_hold_nan
from gpudnn.kernels.language import Index, Lanes, Span, Truth, Value, all_of, argument, either, loop, select, when
from gpudnn.kernels.layout.view import Place

from gpudnn.descriptors.device import Device

Early = Sequence[Sequence[Value | None]]  # for each vector, the epilogue's inputs that are loaded already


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
    batch: int = 1  # vectors whose inputs are all loaded before the first is stored
    early_inputs: tuple[bool, ...] = ()  # which of the epilogue's inputs `load_early` takes

    @staticmethod
    def of(gemm: Gemm, tile_columns: int, splits: int, width: int, device: Device) -> TileStore:
        """With splits, `gemm.output` takes the partial sums."""
        axis, rows = POSITION if gemm.stores_along_rows else COLUMN, gemm.rows
        if splits > 1 and axis == POSITION:  # the parts have padded rows
            rows = gemm.output.dst.shape[POSITION]
        epilogue = gemm.epilogue(gemm.vectors(device, axis, width))
        is_whole = (
            gemm.columns % width == 0 if axis == COLUMN else rows % width == 0 and epilogue.dst.access == "vector"
        )
        sizes, recheck = (argument(rows), gemm.size(gemm.columns), tile_columns), Recheck.of(gemm, device)
        return TileStore(epilogue, *sizes, gemm.column_step, axis, width, is_whole, recheck)

    def _place(self, unit: MultiplyUnit, corner: Corner, number: Index) -> tuple[Place, Truth]:
        """Where a vector goes, and whether it exists. If not, it may be loaded but not stored."""
        down, across = unit.position(number)
        row, column = corner.row + down, corner.column + across
        has_row, has_column = row < self.rows, has_index(column, self.columns, self.tile_columns)
        row, column = select(has_row, row, 0), select(has_column, column, 0)
        stop = None if self.has_whole_vectors else self.columns - column if self.axis == COLUMN else self.rows - row
        at = corner.group, 0, corner.split * self.rows + row, corner.group * self.column_step + column
        return Place(at, self.axis, Lanes(self.width, stop)), all_of([has_row, has_column])

    def load_early(self, unit: MultiplyUnit, corner: Corner) -> Early:
        """A short main loop is too short to hide a residual's latency behind other work-groups, so ask for it first."""
        views = list(zip(self.epilogue.inputs, self.early_inputs, strict=True))
        places = (self._place(unit, corner, number)[0] for number in range(unit.vectors))
        return [[view.load(place) if is_early else None for view, is_early in views] for place in places]

    def finish(self, unit: MultiplyUnit, sums: Accumulators, corner: Corner, early: Early = ()) -> None:
        sums = unit.finish(sums)
        needs_recheck = self.recheck is not None and unit.any(may_hold_nan([x for line in sums for x in line]))
        gather = partial(loop, Span(0, unit.vectors), None, lambda _, number: self._gather(unit, corner, number))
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
            values = [unit.vector(sums, number) for number in numbers]
            inputs = [
                self.epilogue.load(place, early[i] if early else ()) for i, (place, _) in enumerate(places, first)
            ]
            for (place, exists), value, loaded in zip(places, values, inputs, strict=True):
                when(exists, partial(self.epilogue.store, place, value, loaded))
