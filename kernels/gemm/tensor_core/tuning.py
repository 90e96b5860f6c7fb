"""Chooses the tensor-core tile from a model of the problem and the device, with no trial runs."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.sizes import Sizes
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device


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
    """In cycles of one multiprocessor. They are fitted to `benchmarks/tiles.py` on an H100 and an H200."""

    product: float = 0.035  # for each sum of a tile, in a step
    line: float = 2.4  # for each line that a step copies
    issue: float = 170  # of a step, which only other work-groups can hide
    latency: float = 1000  # of a copy
    start: float = 770  # of a work-group
    store: float = 0.026  # for each byte of the epilogue
    memory: float = 0.045  # for each byte that must come from or go to device memory
    merge: float = 1600  # of the kernel that adds up a split
    merge_byte: float = 0.061
    overlap: float = 3.5  # the higher, the better two costs hide each other


class Workload(NamedTuple):
    """What the kernel does with a product, whatever its size. Calling it gives the cycles of each shape that fits."""

    is_swapped: bool  # the destination is contiguous along a tile's columns, which are then the product's rows
    has_transposed_columns: bool
    steps: int
    input_bytes: int  # of an element
    output_bytes: int  # that the epilogue moves for each result
    costs: Costs = Costs()

    def __call__(self, sizes: Sizes, device: Device) -> dict[Shape, float]:
        counts = sizes.split_counts(self.steps)
        fitting = [
            Shape(*shape[:-1], splits)
            for shape in SHAPES
            if shape.shared_bytes(shape.stages) + 2048 <= device.group_memory
            and (shape.columns % 64 == 0 or not self.has_transposed_columns)
            for splits in counts
        ]
        return {shape: self.cycles(shape, sizes, device) for shape in fitting}

    def cycles(self, shape: Shape, sizes: Sizes, device: Device) -> float:
        """The busiest multiprocessor runs work-groups in waves, each bound by throughput or by one group's latency."""
        costs = self.costs

        def together(a: float, b: float) -> float:
            return float((a**costs.overlap + b**costs.overlap) ** (1 / costs.overlap))

        rows, columns = (sizes.columns, sizes.rows) if self.is_swapped else (sizes.rows, sizes.columns)
        steps, area = ceil_div(self.steps, shape.splits), shape.rows * shape.columns
        groups = sizes.groups * shape.splits * ceil_div(rows, shape.rows) * ceil_div(columns, shape.columns)
        store = area * (4 if shape.splits > 1 else self.output_bytes) * costs.store
        step = together(area * costs.product, (shape.rows + shape.columns) * costs.line)
        busy = steps * step + store
        waiting = costs.latency / max(2, shape.stages - 2)
        alone = costs.start + store + steps * together(step + costs.issue * (shape.stages < 4), waiting)
        residents = shape.residents(steps, device)
        waves, rest = divmod(ceil_div(groups, device.units), residents)
        computing = waves * together(residents * busy, alone) + (together(rest * busy, alone) if rest else 0)
        results, inputs = sizes.groups * rows * columns / device.units, sizes.stored_elements / device.units
        merging = costs.merge + results * (4 * shape.splits + self.output_bytes) * costs.merge_byte
        moving = (inputs * self.input_bytes + results * self.output_bytes * (shape.splits == 1)) * costs.memory
        return together(computing, moving) + (merging if shape.splits > 1 else 0)
