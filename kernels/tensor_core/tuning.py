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
    Shape(64, 128, 1, 3),
    Shape(64, 128, 1, 4),
    Shape(128, 32, 2, 3),
    Shape(128, 64, 1, 4),
    Shape(128, 64, 2, 3),
    Shape(128, 128, 1, 3),
    Shape(128, 128, 2, 3),
    Shape(128, 128, 1, 5),
    Shape(128, 256, 1, 4),
    Shape(256, 64, 2, 4),
    Shape(256, 128, 2, 4),
)


def microseconds(work: Workload, shape: Shape, device: Device) -> float:
    steps = ceil_div(work.steps, shape.splits)
    groups = work.gemm.groups * shape.splits * ceil_div(work.rows, shape.rows) * ceil_div(work.columns, shape.columns)
    each, area = ceil_div(groups, device.units), shape.rows * shape.columns
    step = max(area / 32, (shape.rows + shape.columns) * 3.2)
    store = area * (4 if shape.splits > 1 else work.output_bytes) / 16
    waves = ceil_div(each, shape.residents(steps, device))
    cycles = max(each * (steps * step + store), waves * (2500 + steps * 300)) + waves * 1000
    merging = 2.5 + work.gemm.groups * work.rows * work.columns * (4 * shape.splits + work.output_bytes) / 3e6
    return cycles / 1700 + (merging if shape.splits > 1 else 0)


def candidate_shapes(work: Workload, device: Device) -> list[Shape]:
    """The shapes that fit the device, the most promising first."""
    fitting = [
        shape._replace(splits=splits)
        for shape in SHAPES
        if shape.shared_bytes(shape.stages) + 2048 <= device.group_memory
        and (shape.columns >= 64 or not work.has_transposed_columns)
        for splits in split_counts(work.gemm, work.steps)
    ]
    return sorted(fitting, key=lambda shape: microseconds(work, shape, device))
