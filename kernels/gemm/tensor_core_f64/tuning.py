"""Chooses the f64 tensor cores' tile from a model of the device."""

from __future__ import annotations

from functools import partial
from operator import mul, truediv
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.loaders import shares
from gpudnn.kernels.gemm.gpu.sizes import MULTIPROCESSOR_REGISTERS, Sizes, merge_cycles, overlapped
from gpudnn.kernels.gemm.gpu.tiling import make_tiling
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device

WIDEST_COPY = 4  # elements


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
    """In cycles of one multiprocessor, fitted to the times of all tiles on an H200."""

    product: float = 0.0066  # for each multiplication
    fragment: float = 0.026  # for each element that a warp takes from a stage
    step: float = 40
    line: float = 0.018  # for each byte that a step copies
    copy: float = 0.15  # for each of its copies, however short
    latency: float = 780  # of a copy
    chain: float = 20  # of a warp alone, for each index of the depth: a load, and then a multiplication
    start: float = 1900  # of a work-group
    store: float = 0.008  # for each byte of the tile
    memory: float = 0.06  # for each byte that must come from or go to device memory
    overlap: float = 5


class CostModel(NamedTuple):
    """How the kernel loads a product, whatever its size. Calling it gives the cycles of each tile that fits.

    Pairs are for the source and the weights.
    """

    element_bytes: tuple[int, ...]
    widths: tuple[int, ...]  # of a copy, in elements
    source_words: int  # registers for the address of each of its copies
    costs: Costs = Costs()

    @staticmethod
    def of(gemm: Gemm, device: Device) -> CostModel:
        both = shares(gemm, make_tiling(gemm, (64, 64, 16), 1)[0], 128, WIDEST_COPY, device)
        nbytes = tuple(x.dtype.nbytes(1) for x in (gemm.src, gemm.weights))
        return CostModel(nbytes, tuple(x.width for x in both), 2 + len(gemm.windows) * both[0].runs_along_depth)

    def _stage_bytes(self, tile: DoubleTile) -> int:
        return tile.depth * sum(map(mul, tile[:2], self.element_bytes))

    def residents(self, tile: DoubleTile, device: Device) -> int:
        """The work-groups that fit a multiprocessor at once, without spilling. It may be none."""
        words = tile.rows * self.source_words / self.widths[0] + tile.columns * 2 / self.widths[1]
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
        return {tile: self.cycles(tile, sizes, device) for tile in tiles}

    def cycles(self, tile: DoubleTile, sizes: Sizes, device: Device) -> float:
        """The busiest multiprocessor runs work-groups in waves, each bound by throughput or by one group's latency."""
        costs, area, residents = self.costs, tile.rows * tile.columns, self.residents(tile, device)
        together = partial(overlapped, costs.overlap)
        steps = ceil_div(ceil_div(sizes.depth, tile.depth), tile.splits)
        groups = sizes.groups * tile.splits * ceil_div(sizes.rows, tile.rows) * ceil_div(sizes.columns, tile.columns)
        fragments = (tile.warp_rows + tile.warp_columns) * tile.work_items // 32
        multiplying = tile.depth * (area * costs.product + fragments * costs.fragment) + costs.step
        copies = tile.depth * sum(map(truediv, tile[:2], self.widths))
        step = together(multiplying, max(self._stage_bytes(tile) * costs.line, copies * costs.copy))
        store = sizes.dtype.nbytes(area) * costs.store
        alone = (
            costs.start + store + steps * together(step, costs.latency / (tile.stages - 1), tile.depth * costs.chain)
        )
        waves, rest = divmod(ceil_div(groups, device.units), residents)
        full, last = (together(count * (steps * step + store), alone) for count in (residents, rest))
        moved = sizes.dtype.nbytes(sizes.stored_elements + sizes.groups * sizes.rows * sizes.columns) / device.units
        computing = waves * full + last * bool(rest)
        return together(computing, moved * costs.memory) + merge_cycles(sizes, tile.splits, device)
