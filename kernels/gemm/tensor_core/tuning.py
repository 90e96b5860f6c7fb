"""Chooses the tensor-core tile from a model of the problem and the device, with no trial runs."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.sizes import MULTIPROCESSOR_REGISTERS, Sizes, overlapped
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device


class TensorTile(NamedTuple):
    rows: int
    columns: int
    slabs: int  # of 64 rows, for each group of four warps
    stages: int
    splits: int = 1

    @property
    def work_items(self) -> int:
        return 2 * self.rows // self.slabs

    @property
    def accumulators(self) -> int:
        """Of each thread."""
        return self.slabs * self.columns // 2

    def shared_bytes(self, steps: int) -> int:
        return min(self.stages, steps) * (self.rows + self.columns) * LINE_BYTES

    def residents(self, steps: int, device: Device) -> int:
        """The work-groups that fit a multiprocessor at once."""
        registers = max(self.accumulators + 64, 2 * self.accumulators if self.accumulators <= 64 else 0)
        return max(
            1,
            min(
                MULTIPROCESSOR_REGISTERS // (registers * self.work_items),
                device.group_memory // (self.shared_bytes(steps) + 2048),
            ),
        )


TILES = (
    TensorTile(64, 32, 1, 4),
    TensorTile(64, 64, 1, 3),
    TensorTile(64, 64, 1, 6),
    TensorTile(64, 96, 1, 3),
    TensorTile(64, 128, 1, 3),
    TensorTile(64, 192, 1, 3),
    TensorTile(128, 32, 2, 3),
    TensorTile(128, 64, 1, 4),
    TensorTile(128, 64, 2, 3),
    TensorTile(128, 96, 1, 3),
    TensorTile(128, 128, 1, 3),
    TensorTile(128, 128, 1, 5),
    TensorTile(128, 192, 1, 4),
    TensorTile(128, 256, 1, 4),
)


class Costs(NamedTuple):
    """In cycles of one multiprocessor. They are fitted to `benchmarks/tiles.py` on an H100 and an H200."""

    product: float = 0.042  # for each accumulator of a tile, in a step
    line: float = 2.9  # for each line that a step copies
    issue: float = 200  # of a step, which only other work-groups can hide
    latency: float = 1200  # of a copy
    split_sector: float = 0.25  # more of all its work, for each factor whose lines straddle the L2 cache's sectors
    launch: float = 1600
    start: float = 920  # of a work-group
    store: float = 0.031  # for each byte of the epilogue
    memory: float = 0.062  # for each byte that must come from or go to device memory
    merge: float = 2600  # of the kernel that adds up a split
    merge_byte: float = 0.073
    overlap: float = 3.5  # the higher, the better two costs hide each other


class CostModel(NamedTuple):
    """What the kernel does with a product, whatever its size. Calling it gives the cycles of each tile that fits."""

    is_swapped: bool  # the destination is contiguous along a tile's columns, which are then the product's rows
    has_transposed_columns: bool
    steps: int
    input_bytes: int  # of an element
    output_bytes: int  # that the epilogue moves for each result
    misaligned: int  # of the two factors
    costs: Costs = Costs()

    def __call__(self, sizes: Sizes, device: Device) -> dict[TensorTile, float]:
        counts = sizes.split_counts(self.steps)
        fitting = [
            TensorTile(*tile[:-1], splits)
            for tile in TILES
            if tile.shared_bytes(tile.stages) + 2048 <= device.group_memory
            and (tile.columns % 64 == 0 or not self.has_transposed_columns)
            for splits in counts
        ]
        return {tile: self.cycles(tile, sizes, device) for tile in fitting}

    def cycles(self, tile: TensorTile, sizes: Sizes, device: Device) -> float:
        """The busiest multiprocessor runs work-groups in waves, each bound by throughput or by one group's latency."""
        costs = self.costs
        together = partial(overlapped, costs.overlap)
        rows, columns = (sizes.columns, sizes.rows) if self.is_swapped else (sizes.rows, sizes.columns)
        steps, area = ceil_div(self.steps, tile.splits), tile.rows * tile.columns
        groups = sizes.groups * tile.splits * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        store = area * (4 if tile.splits > 1 else self.output_bytes) * costs.store
        step = together(area * costs.product, (tile.rows + tile.columns) * costs.line)
        busy = steps * step + store
        waiting = costs.latency / max(2, tile.stages - 2)
        alone = costs.start + store + steps * together(step + costs.issue * (tile.stages < 4), waiting)
        residents = tile.residents(steps, device)
        waves, rest = divmod(ceil_div(groups, device.units), residents)
        computing = waves * together(residents * busy, alone) + (together(rest * busy, alone) if rest else 0)
        computing *= 1 + self.misaligned * costs.split_sector
        results, inputs = sizes.groups * rows * columns / device.units, sizes.stored_elements / device.units
        merging = costs.merge + results * (4 * tile.splits + self.output_bytes) * costs.merge_byte
        moving = (inputs * self.input_bytes + results * self.output_bytes * (tile.splits == 1)) * costs.memory
        return costs.launch + together(computing, moving) + (merging if tile.splits > 1 else 0)
