"""Adds up the parts of a split-K reduction in a fixed order, and applies the epilogue."""

from __future__ import annotations

from functools import partial, reduce
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import COLUMN, POSITION, Gemm
from gpudnn.kernels.gemm.transposed.cells import Cells
from gpudnn.kernels.gemm.transposed.recheck import Recheck, rechecked
from gpudnn.kernels.language import Index, Lanes, Launch, Span, all_of, argument, constant, either, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, schedule, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.total import Total

from gpudnn.descriptors.device import Device

_GPU_BATCH = 8


class PartialSums(NamedTuple):
    sweep: Sweep
    parts: View
    splits: Index
    batch: int  # parts that are loaded together
    rows: Index  # of the result
    epilogue: Epilogue
    column_step: Index
    recheck: Recheck | None
    cells: Cells | None

    def batches(self) -> Span:
        return Span(0, self.splits, self.batch)

    def start(self) -> Total:
        return Total.zero(self.parts.dtype, self.sweep.width)

    def add(self, total: Total, place: Place, first: Index) -> Total:
        zeros = partial(constant, 0, self.parts.dtype, self.sweep.width)
        splits = [first + number for number in range(self.batch)]
        parts = [either(x < self.splits, partial(self.parts.load, place.moved(1, x)), zeros) for x in splits]
        return reduce(Total.plus, parts, total)

    def store(self, place: Place, total: Total) -> None:
        left = self.rows - place.at[POSITION]
        place = place.moved(COLUMN, place.at[0] * self.column_step)
        if place.axis == POSITION:
            place = place._replace(lanes=Lanes(self.sweep.width, left))
        exists = all_of([left > 0, self.cells is None or self.cells.has(*place.at[POSITION:])])
        when(exists, lambda: self.epilogue.store(place, *rechecked(self.recheck, [place], [total.value])))


def partial_sums(p: PartialSums) -> None:
    for place in p.sweep.places():
        total = p.start()
        for first in p.batches():
            total = p.add(total, place, first)
        p.store(place, total)


def launch(parts: Operand, gemm: Gemm, device: Device) -> Launch:
    """`parts` is (group, split, row, column), and its rows may be padded."""
    axis, other = (POSITION, COLUMN) if gemm.stores_along_rows else (COLUMN, POSITION)
    cells, width = Cells.overhanging(gemm), widest(device, axis, [parts]).width
    vectors = gemm.vectors(device, axis, width if cells is None or cells.share_a_position(width) else 1)
    grid = schedule(parts, vectors, work=parts.shape[1], order=(axis, other, 0))
    splits, rows = argument(parts.shape[1]), argument(gemm.rows)
    record = PartialSums(
        grid.sweep,
        vectors.view(parts),
        splits,
        _GPU_BATCH if device.is_gpu else 1,
        rows,
        gemm.epilogue(vectors),
        gemm.column_step,
        Recheck.of(gemm, device),
        cells,
    )
    return grid.launch(partial_sums, record)
