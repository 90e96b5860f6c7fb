"""Adds up the parts of a split-K reduction in a fixed order, and applies the epilogue."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import COLUMN, POSITION, Gemm
from gpudnn.kernels.gemm.transposed.recheck import Recheck, rechecked
from gpudnn.kernels.language import Index, Lanes, Launch, argument, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, schedule, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.total import Total

from gpudnn.descriptors.device import Device


class PartialSums(NamedTuple):
    sweep: Sweep
    parts: View
    splits: Index
    rows: Index  # of the result
    epilogue: Epilogue
    column_step: Index
    recheck: Recheck | None

    def start(self) -> Total:
        return Total.zero(self.parts.dtype, self.sweep.width)

    def add(self, total: Total, place: Place, split: Index) -> Total:
        return total.plus(self.parts.load(place.moved(1, split)))

    def store(self, place: Place, total: Total) -> None:
        left = self.rows - place.at[POSITION]
        place = place.moved(COLUMN, place.at[0] * self.column_step)
        if place.axis == POSITION:
            place = place._replace(lanes=Lanes(self.sweep.width, left))
        when(left > 0, lambda: self.epilogue.store(place, *rechecked(self.recheck, [place], [total.value])))


def partial_sums(p: PartialSums) -> None:
    for place in p.sweep.places():
        total = p.start()
        for split in range(p.splits):
            total = p.add(total, place, split)
        p.store(place, total)


def launch(parts: Operand, gemm: Gemm, device: Device) -> Launch:
    """`parts` is (group, split, row, column), and its rows may be padded."""
    axis, other = (POSITION, COLUMN) if gemm.stores_along_rows else (COLUMN, POSITION)
    vectors = gemm.vectors(device, axis, widest(device, axis, [parts]).width)
    grid = schedule(parts, vectors, work=parts.shape[1], order=(axis, other, 0))
    splits, rows = argument(parts.shape[1]), argument(gemm.rows)
    record = PartialSums(
        grid.sweep,
        vectors.view(parts),
        splits,
        rows,
        gemm.epilogue(vectors),
        gemm.column_step,
        Recheck.of(gemm, device),
    )
    return grid.launch(partial_sums, record)
