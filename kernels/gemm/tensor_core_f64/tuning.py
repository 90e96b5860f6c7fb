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
        """At most."""
        return self.stages * (self.rows + self.columns) * (self.depth + 4) * element_bytes

    def residents(self, element_bytes: int, device: Device) -> int:
        """The work-groups that fit a multiprocessor at once."""
        registers = self.warp_rows * self.warp_columns // 16 + 64
        return min(
            65536 // (registers * self.work_items), device.group_memory // (self.shared_bytes(element_bytes) + 2048)
        )


# Each with the share of the peak that it reaches on a large problem, on an H100.
TILES = {
    DoubleTile(64, 128, 16, 32, 64, 3): 0.86,
    DoubleTile(64, 64, 16, 32, 32, 3): 0.85,
    DoubleTile(128, 32, 16, 32, 32, 3): 0.8,
    DoubleTile(32, 64, 16, 16, 32, 3): 0.72,
    DoubleTile(32, 32, 16, 16, 16, 4): 0.62,
    DoubleTile(64, 16, 16, 16, 16, 4): 0.56,
    DoubleTile(16, 64, 32, 16, 16, 3): 0.6,
}


def tile_cycles(gemm: Sizes, device: Device) -> dict[DoubleTile, float]:
    """Of each tile that fits the device."""
    times = {}
    for tile, efficiency in TILES.items():
        if not tile.residents(gemm.dtype.bits // 8, device):
            continue
        tiles = gemm.groups * ceil_div(gemm.rows, tile.rows) * ceil_div(gemm.columns, tile.columns)
        for splits in gemm.split_counts(ceil_div(gemm.depth, tile.depth)):
            groups_each = ceil_div(tiles * splits, device.units)
            busy = min(1, (groups_each * tile.work_items / 256) ** 0.5)  # fewer hide too little latency
            depth = gemm.depth / splits + 32 * (1 + (splits > 1))
            cycles = groups_each * tile.rows * tile.columns * depth / (128 * efficiency * busy)
            times[tile._replace(splits=splits)] = cycles + merge_cycles(gemm, splits, device)
    return times
