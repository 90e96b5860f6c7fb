"""Adds up the parts of a split-K reduction in a fixed order, and applies the epilogue."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import COLUMN, POSITION, Gemm
from gpudnn.kernels.gemm.transposed.cells import Cells
from gpudnn.kernels.gemm.transposed.recheck import Recheck, rechecked
from gpudnn.kernels.language import Index, Lanes, Launch, Span, all_of, argument, minimum, select, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ALONE, Sweep, Team, schedule, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.total import Total
from gpudnn.kernels.reduce.merging import merge_team

from gpudnn.descriptors.device import Device

_GPU_BATCH = 4
_TEAM = Team(8, 32, is_interleaved=True)  # for many parts, which would be a long chain of loads for one work-item
_FEW_PARTS = 8


class PartialSums(NamedTuple):
    sweep: Sweep
    parts: View
    splits: Index
    team: Team
    batch: int  # parts that are loaded together
    rows: Index  # of the result
    epilogue: Epilogue
    column_step: Index
    recheck: Recheck | None
    cells: Cells | None

    def batches(self) -> Span:
        return Span(self.team.member(), self.splits, self.team.size * self.batch)

    def start(self) -> Total:
        return Total.zero(self.parts.dtype, self.sweep.width)

    def add(self, total: Total, place: Place, first: Index) -> Total:
        """With no branch, which would make each load wait for the one before it."""
        further = [first + number * self.team.size for number in range(1, self.batch)]
        parts = [self.parts.load(place.moved(1, x)) for x in (first, *(minimum(x, self.splits - 1) for x in further))]
        return total.plus(
            sum((select(x < self.splits, part, 0) for x, part in zip(further, parts[1:], strict=True)), parts[0])
        )

    def store(self, place: Place, total: Total) -> None:
        (value,) = merge_team(self.team, [total.value], lambda a, b: [a[0] + b[0]])
        left = self.rows - place.at[POSITION]
        place = place.moved(COLUMN, place.at[0] * self.column_step)
        if place.axis == POSITION:
            place = place._replace(lanes=Lanes(self.sweep.width, left))
        is_leader = all_of([self.team.member() == 0, self.sweep.is_live()])
        exists = all_of([left > 0, is_leader, self.cells is None or self.cells.has(*place.at[POSITION:])])
        when(exists, lambda: self.epilogue.store(place, *rechecked(self.recheck, [place], [value])))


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
    # A convolution does without, since it would be one more kernel among its sizes.
    team = _TEAM if device.is_gpu and parts.shape[1] > _FEW_PARTS and not gemm.has_fixed_channels else ALONE
    grid = schedule(parts, vectors, work=parts.shape[1], team=team, order=(axis, other, 0))
    splits, rows = argument(parts.shape[1]), argument(gemm.rows)
    record = PartialSums(
        grid.sweep,
        vectors.view(parts),
        splits,
        team,
        _GPU_BATCH if device.is_gpu else 1,
        rows,
        gemm.epilogue(vectors),
        gemm.column_step,
        Recheck.of(gemm, device),
        cells,
    )
    return grid.launch(partial_sums, record)
