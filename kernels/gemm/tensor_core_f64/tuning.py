"""Chooses the f64 tensor cores' tile from a model of the device."""

from __future__ import annotations

from functools import partial
from operator import mul
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.loaders import shares
from gpudnn.kernels.gemm.gpu.sizes import MULTIPROCESSOR_REGISTERS, Sizes, overlapped
from gpudnn.kernels.gemm.gpu.tiling import make_tiling
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device

WIDEST_COPY = 4  # elements
_LEAST_GAIN = 1750  # cycles that a split must save: outside a capture, its launch costs the host more than that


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
    """In cycles of one multiprocessor, fitted by `benchmarks/fit_tiles.py` to 100 varied products on an H200."""

    product: float = 0.00622  # for each multiplication
    fragment: float = 0.0163  # for each element that a warp takes from a stage
    step: float = 37
    line: float = 0.0146  # for each byte that a step copies
    copy: float = 0.234  # for each of its copies, however short
    address: float = 0.0876  # more, for each axis of the window that such a copy of the source is checked along
    issue: float = 0.333  # the factor on the copies' cost where one work-group runs alone
    latency: float = 654  # of a copy
    chain: float = 11.7  # of a warp alone, for each index of the depth: a load, and then a multiplication
    start: float = 3170  # of a work-group
    store: float = 0.0306  # for each byte of the tile
    memory: float = 0.0589  # for each byte that must come from or go to device memory
    merge: float = 3160  # of the kernel that adds up a split
    merge_byte: float = 0.0845
    merge_part: float = 36.6
    overlap: float = 2.72


class CostModel(NamedTuple):
    """How the kernel loads a product, whatever its size. Calling it gives the cycles of each tile that fits.

    Pairs are for the source and the weights.
    """

    element_bytes: tuple[int, ...]
    widths: tuple[int, ...]  # of a copy, in elements
    axes: int  # of the window
    runs_along_depth: bool  # the source's copies
    costs: Costs = Costs()

    @staticmethod
    def of(gemm: Gemm, device: Device) -> CostModel:
        both = shares(gemm, make_tiling(gemm, (64, 64, 16), 1)[0], 128, WIDEST_COPY, device)
        nbytes = tuple(x.dtype.nbytes(1) for x in (gemm.src, gemm.weights))
        return CostModel(nbytes, tuple(x.width for x in both), len(gemm.windows), both[0].runs_along_depth)

    def _stage_bytes(self, tile: DoubleTile) -> int:
        return tile.depth * sum(map(mul, tile[:2], self.element_bytes))

    def residents(self, tile: DoubleTile, device: Device) -> int:
        """The work-groups that fit a multiprocessor at once, without spilling. It may be none."""
        source_words = 2 + self.axes * self.runs_along_depth  # for the address of each copy
        words = tile.rows * source_words / self.widths[0] + tile.columns * 2 / self.widths[1]
        sums, fragments = tile.warp_rows * tile.warp_columns // 16, (tile.warp_rows + tile.warp_columns) // 2
        registers = max(sums + fragments + int(words * tile.depth / tile.work_items) + 20, 80)
        memory = tile.stages * self._stage_bytes(tile) + 2048
        fitting = min(MULTIPROCESSOR_REGISTERS // (registers * tile.work_items), device.group_memory // memory)
        return fitting if registers <= device.registers else 0

    def __call__(self, sizes: Sizes, device: Device) -> dict[DoubleTile, float]:
        tiles = [
            tile._replace(splits=splits)
            for tile in TILES
            if self.residents(tile, device)
            for splits in sizes.split_counts(ceil_div(sizes.depth, tile.depth))
        ]
        return {tile: self.cycles(tile, sizes, device) + _LEAST_GAIN * (tile.splits > 1) for tile in tiles}

    def cycles(self, tile: DoubleTile, sizes: Sizes, device: Device) -> float:
        """The busiest multiprocessor runs work-groups in waves, each bound by throughput or by one group's latency."""
        costs, area, residents = self.costs, tile.rows * tile.columns, self.residents(tile, device)
        together = partial(overlapped, costs.overlap)
        steps = ceil_div(ceil_div(sizes.depth, tile.depth), tile.splits)
        groups = sizes.groups * tile.splits * ceil_div(sizes.rows, tile.rows) * ceil_div(sizes.columns, tile.columns)
        fragments = (tile.warp_rows + tile.warp_columns) * tile.work_items // 32
        multiplying = tile.depth * (area * costs.product + fragments * costs.fragment) + costs.step
        sources, weights = (tile.depth * size / width for size, width in zip(tile[:2], self.widths, strict=True))
        copying = (sources + weights) * costs.copy + sources * self.axes * costs.address
        step = together(multiplying, max(self._stage_bytes(tile) * costs.line, copying))
        store = sizes.dtype.nbytes(area) * costs.store
        chain = tile.depth * costs.chain + copying * costs.issue * 128 / tile.work_items
        alone = costs.start + store + steps * together(step, costs.latency / (tile.stages - 1), chain)
        waves, rest = divmod(ceil_div(groups, device.units), residents)
        full, last = (together(count * (steps * step + store), alone) for count in (residents, rest))
        moved = sizes.dtype.nbytes(sizes.stored_elements + sizes.groups * sizes.rows * sizes.columns) / device.units
        computing = waves * full + last * bool(rest)
        parts = sizes.dtype.nbytes(sizes.groups * sizes.rows * sizes.columns * tile.splits) / device.units
        merging = costs.merge + tile.splits * costs.merge_part + parts * costs.merge_byte
        return together(computing, moved * costs.memory) + merging * (tile.splits > 1)
