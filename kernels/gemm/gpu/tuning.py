"""Chooses the tiled kernel's tile from a model of the device."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.sizes import MULTIPROCESSOR_REGISTERS, Sizes
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType


class FmaTile(NamedTuple):
    """A work-group's tile, a work-item's share of it, and the number of split-K parts."""

    rows: int
    columns: int
    depth: int
    own_rows: int
    own_columns: int
    splits: int = 1

    @property
    def work_items(self) -> int:
        return self.rows * self.columns // (self.own_rows * self.own_columns)

    def registers(self, dtype: DataType) -> int:
        """Of each work-item: its sums, two lines of factors, and addresses."""
        return (self.own_rows * self.own_columns + 2 * (self.own_rows + self.own_columns)) * dtype.bits // 32 + 32

    def residents(self, dtype: DataType) -> int:
        """The work-groups that an NVIDIA multiprocessor should hold: as many as hide latency, and no sum spills."""
        return min(
            max(2, 384 // self.work_items), MULTIPROCESSOR_REGISTERS // (self.work_items * self.registers(dtype))
        )


# Each with the share of the peak that it reaches on a large problem, on an H100.
_TILES = {
    FmaTile(128, 128, 16, 8, 8): 0.64,
    FmaTile(128, 64, 16, 8, 8): 0.62,
    FmaTile(128, 32, 16, 8, 4): 0.48,
    FmaTile(64, 64, 16, 8, 4): 0.52,
    FmaTile(64, 64, 16, 4, 4): 0.42,
    FmaTile(64, 16, 16, 4, 4): 0.25,
    FmaTile(32, 32, 16, 4, 4): 0.32,
}
_WIDE_REGISTERS = 128  # of a work-item whose sub-group size is set: enough for 8 by 8 sums of 32 bits


def sub_group_size(device: Device) -> int:
    """For Intel's Max and Xe2, the compiler would pick 32, which leaves each work-item half the registers."""
    return 16 if device.sub_group_sizes[:1] == (16,) else 0


def tile_cycles(gemm: Sizes, device: Device) -> dict[FmaTile, float]:
    """Of each tile that fits the device."""
    words, times = gemm.dtype.bits // 32, {}
    most_registers = _WIDE_REGISTERS if sub_group_size(device) else device.registers
    for full, efficiency in _TILES.items():
        # The next step waits in registers too, and beside many sums of 64 bits only half a step fits.
        tile = full._replace(depth=full.depth // words) if full.own_rows > 4 else full
        memory = 2 * tile.depth * (tile.rows + tile.columns + 8) * 4 * words
        spills = tile.registers(gemm.dtype) > most_registers and tile.own_rows > 4  # the smallest share has to do
        if spills or memory > device.group_memory or tile.work_items > device.largest_group:
            continue
        tiles = gemm.groups * ceil_div(gemm.rows, tile.rows) * ceil_div(gemm.columns, tile.columns)
        for splits in gemm.split_counts(ceil_div(gemm.depth, tile.depth), part=1 << 10):
            split = tile._replace(splits=splits)
            groups_each = ceil_div(tiles * split.splits, device.units)
            busy = min(1, (groups_each * tile.work_items / 384) ** 0.5)  # fewer hide too little latency
            depth = gemm.depth / split.splits + 32 * (1 + (split.splits > 1))
            cycles = groups_each * tile.rows * tile.columns * depth / (128 * efficiency * busy)
            times[split] = cycles + (5000 if split.splits > 1 else 0)
    return times
