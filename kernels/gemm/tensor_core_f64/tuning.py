"""Chooses the f64 tensor cores' tile from a model of the device."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.sizes import Sizes, merge_cycles
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device


class DoubleTile(NamedTuple):
    """A work-group's tile, a warp's share of it, and the number of split-K parts."""

    rows: int
    columns: int
    depth: int
    warp_rows: int
    warp_columns: int
    stages: int
    splits: int = 1

    @property
    def work_items(self) -> int:
        return 32 * self.rows * self.columns // (self.warp_rows * self.warp_columns)

    def shared_bytes(self, element_bytes: int) -> int:
        return self.stages * (self.rows + self.columns) * self.depth * element_bytes

    def residents(self, element_bytes: int, device: Device) -> int:
        """The work-groups that fit a multiprocessor at once."""
        registers = self.warp_rows * self.warp_columns // 16 + 48 + self.depth
        return min(
            65536 // (registers * self.work_items), device.group_memory // (self.shared_bytes(element_bytes) + 2048)
        )


TILES = (
    DoubleTile(128, 128, 16, 32, 64, 4),
    DoubleTile(64, 128, 16, 32, 64, 4),
    DoubleTile(64, 64, 32, 32, 32, 3),
    DoubleTile(64, 64, 16, 32, 32, 3),
    DoubleTile(128, 32, 16, 32, 32, 3),
    DoubleTile(32, 64, 32, 16, 32, 3),
    DoubleTile(32, 32, 32, 16, 16, 4),
    DoubleTile(32, 32, 16, 16, 16, 4),
    DoubleTile(64, 16, 16, 16, 16, 4),
    DoubleTile(16, 64, 32, 16, 16, 3),
)


class Costs(NamedTuple):
    """In cycles of one multiprocessor, fitted to the times of all tiles on an H200."""

    product: float = 0.0066  # for each multiplication
    fragment: float = 0.026  # for each element that a warp takes from a stage
    step: float = 40
    line: float = 0.018  # for each byte that a step copies
    latency: float = 780  # of a copy
    start: float = 1900  # of a work-group
    store: float = 0.008  # for each byte of the tile
    memory: float = 0.06  # for each byte that must come from or go to device memory


def _together(a: float, b: float) -> float:
    """Two costs that hide each other, though not entirely."""
    return float((a**5 + b**5) ** 0.2)


def cycles(tile: DoubleTile, sizes: Sizes, device: Device, costs: Costs = Costs()) -> float:  # noqa: B008
    """The busiest multiprocessor runs work-groups in waves, each bound by throughput or by one group's latency."""
    element, area = sizes.dtype.nbytes(1), tile.rows * tile.columns
    steps = ceil_div(ceil_div(sizes.depth, tile.depth), tile.splits)
    groups = sizes.groups * tile.splits * ceil_div(sizes.rows, tile.rows) * ceil_div(sizes.columns, tile.columns)
    fragments = (tile.warp_rows + tile.warp_columns) * tile.work_items // 32
    multiplying = tile.depth * (area * costs.product + fragments * costs.fragment) + costs.step
    step = _together(multiplying, tile.depth * (tile.rows + tile.columns) * element * costs.line)
    store = area * element * costs.store
    alone = costs.start + store + steps * _together(step, costs.latency / (tile.stages - 1))
    waves, rest = divmod(ceil_div(groups, device.units), residents := tile.residents(element, device))
    full, last = (_together(count * (steps * step + store), alone) for count in (residents, rest))
    moved = element * (sizes.stored_elements + sizes.groups * sizes.rows * sizes.columns) / device.units
    return _together(waves * full + last * bool(rest), moved * costs.memory) + merge_cycles(sizes, tile.splits, device)


def tile_cycles(sizes: Sizes, device: Device) -> dict[DoubleTile, float]:
    """Of each tile that fits the device."""
    tiles = [
        tile._replace(splits=splits)
        for tile in TILES
        if tile.residents(sizes.dtype.nbytes(1), device)
        for splits in sizes.split_counts(ceil_div(sizes.depth, tile.depth))
    ]
    return {tile: cycles(tile, sizes, device) for tile in tiles}
