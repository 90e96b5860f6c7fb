"""Chooses the tensor-core tile from a model of the problem and the device, with no trial runs."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.convolution.problem import Gemm
from gpudnn.kernels.convolution.tiling import split_counts
from gpudnn.kernels.sweep import ceil_div
from gpudnn.kernels.tensor_core.instructions import LINE_BYTES

from gpudnn.descriptors.device import Device


class Workload(NamedTuple):
    """A product as the kernel sees it, with the destination contiguous along `columns`."""

    gemm: Gemm
    rows: int
    columns: int
    steps: int
    input_bytes: int
    output_bytes: int  # that the epilogue moves for each result
    has_transposed_columns: bool


class Shape(NamedTuple):
    rows: int
    columns: int
    slabs: int  # of 64 rows, for each group of four warps
    stages: int
    splits: int = 1

    @property
    def lanes(self) -> int:
        return 2 * self.rows // self.slabs

    @property
    def sums(self) -> int:
        """For each lane."""
        return self.slabs * self.columns // 2

    def shared_bytes(self, steps: int) -> int:
        return min(self.stages, steps) * (self.rows + self.columns) * LINE_BYTES

    def residents(self, steps: int, device: Device) -> int:
        """The work-groups that fit a multiprocessor at once."""
        registers = max(self.sums + 64, 2 * self.sums if self.sums <= 64 else 0)
        return max(1, min(65536 // (registers * self.lanes), device.group_memory // (self.shared_bytes(steps) + 2048)))


SHAPES = (
    Shape(64, 32, 1, 4),
    Shape(64, 64, 1, 3),
    Shape(64, 64, 1, 6),
    Shape(64, 96, 1, 3),
    Shape(64, 128, 1, 3),
    Shape(64, 192, 1, 3),
    Shape(128, 32, 2, 3),
    Shape(128, 64, 1, 4),
    Shape(128, 64, 2, 3),
    Shape(128, 96, 1, 3),
    Shape(128, 128, 1, 3),
    Shape(128, 128, 1, 5),
    Shape(128, 192, 1, 4),
    Shape(128, 256, 1, 4),
)


class Costs(NamedTuple):
    """In cycles of one multiprocessor. They are fitted to `benchmarks/tiles.py` on an H100."""

    product: float = 0.035  # for each sum of a tile, in a step
    line: float = 2.4  # for each line that a step copies
    issue: float = 170  # of a step, which only other work-groups can hide
    latency: float = 1000  # of a copy
    start: float = 770  # of a work-group
    store: float = 0.026  # for each byte of the epilogue
    memory: float = 0.045  # for each byte that must come from or go to device memory
    merge: float = 1600  # of the kernel that adds up a split
    merge_byte: float = 0.061
    overlap: float = 4.5  # the higher, the better two costs hide each other


def cycles(work: Workload, shape: Shape, device: Device, costs: Costs = Costs()) -> float:  # noqa: B008
    """The busiest multiprocessor runs work-groups in waves, each bound by throughput or by one group's latency."""

    def together(*times: float) -> float:
        return sum(time**costs.overlap for time in times) ** (1 / costs.overlap)

    steps, area = ceil_div(work.steps, shape.splits), shape.rows * shape.columns
    groups = work.gemm.groups * shape.splits * ceil_div(work.rows, shape.rows) * ceil_div(work.columns, shape.columns)
    store = area * (4 if shape.splits > 1 else work.output_bytes) * costs.store
    step = together(area * costs.product, (shape.rows + shape.columns) * costs.line)
    busy = steps * step + store
    waiting = costs.latency / max(2, shape.stages - 2)
    alone = costs.start + store + steps * together(step + costs.issue * (shape.stages < 4), waiting)
    residents = shape.residents(steps, device)
    waves, rest = divmod(ceil_div(groups, device.units), residents)
    computing = waves * together(residents * busy, alone) + (together(rest * busy, alone) if rest else 0)
    results = work.gemm.groups * work.rows * work.columns / device.units
    merging = costs.merge + results * (4 * shape.splits + work.output_bytes) * costs.merge_byte
    moving = (work.input_bytes / device.units + results * work.output_bytes * (shape.splits == 1)) * costs.memory
    return together(computing, moving) + (merging if shape.splits > 1 else 0)


def candidate_shapes(work: Workload, device: Device) -> list[Shape]:
    """The shapes that fit the device, the most promising first."""
    fitting = [
        shape._replace(splits=splits)
        for shape in SHAPES
        if shape.shared_bytes(shape.stages) + 2048 <= device.group_memory
        and (shape.columns % 64 == 0 or not work.has_transposed_columns)
        for splits in split_counts(work.gemm, work.steps)
    ]
    return sorted(fitting, key=lambda shape: cycles(work, shape, device))
