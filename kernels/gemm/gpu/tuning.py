"""Chooses the tiled kernel's block from a model of the device."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.sizes import Sizes
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device


class Block(NamedTuple):
    """A work-group's tile, a lane's share of it, and into how many parts the reduction is split."""

    rows: int
    columns: int
    depth: int
    lane_rows: int
    lane_columns: int
    splits: int = 1

    @property
    def lanes(self) -> int:
        return self.rows * self.columns // (self.lane_rows * self.lane_columns)


# Each with the share of the peak that it reaches on a large problem, on an H100.
_BLOCKS = {
    Block(128, 128, 16, 8, 8): 0.64,
    Block(128, 64, 16, 8, 8): 0.62,
    Block(128, 32, 16, 8, 4): 0.48,
    Block(64, 64, 16, 8, 4): 0.52,
    Block(64, 64, 16, 4, 4): 0.42,
    Block(64, 16, 16, 4, 4): 0.25,
    Block(32, 32, 16, 4, 4): 0.32,
}


def block_cycles(gemm: Sizes, device: Device) -> dict[Block, float]:
    """Of each block that fits the device."""
    words, times = gemm.dtype.bits // 32, {}
    for block, efficiency in _BLOCKS.items():
        registers = (block.lane_rows * block.lane_columns + 2 * (block.lane_rows + block.lane_columns)) * words + 32
        memory = 2 * block.depth * (block.rows + block.columns + 8) * 4 * words
        spills = registers > device.registers and block.lane_rows > 4  # the smallest share has to do, even if it spills
        if spills or memory > device.group_memory or block.lanes > device.group_lanes:
            continue
        tiles = gemm.groups * ceil_div(gemm.rows, block.rows) * ceil_div(gemm.columns, block.columns)
        for splits in gemm.split_counts(ceil_div(gemm.depth, block.depth), part=1 << 10):
            split = block._replace(splits=splits)
            groups_each = ceil_div(tiles * split.splits, device.units)
            busy = min(1, (groups_each * block.lanes / 384) ** 0.5)  # fewer lanes than this hide too little latency
            depth = gemm.depth / split.splits + 32 * (1 + (split.splits > 1))
            cycles = groups_each * block.rows * block.columns * depth / (128 * efficiency * busy)
            times[split] = cycles + (5000 if split.splits > 1 else 0)
    return times
