"""Chooses the tile of attention's portable GPU kernel, and puts that together from the GEMM's loaders and FMA unit."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.attention.gpu.pipeline import BLOCK_KEYS, SIDE, Attend, tiled_attention
from gpudnn.kernels.attention.problem import DEPTH, GROUP, KEY, ROW, Groups
from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.tiling import Tiling, cached_groups, tile_store
from gpudnn.kernels.gemm.gpu.loaders import RegisterLoader, Share, Weights
from gpudnn.kernels.gemm.gpu.tiling import Depth, Stage
from gpudnn.kernels.gemm.gpu.tuning import sub_group_size
from gpudnn.kernels.gemm.gpu.units import FmaUnit
from gpudnn.kernels.gemm.problem import IC, OC
from gpudnn.kernels.language import Launch, argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Team, ceil_div, power_of_two_above
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device

MOST_COLUMNS = 128
_STEP = 16  # of the depth
_SPARE_BYTES = 8 << 10  # of work-group memory, through which a team merges where it is wider than a sub-group
_REGISTERS, _OTHER_REGISTERS = 1 << 16, 72  # of NVIDIA's multiprocessor; and of a work-item, beside its accumulators


class Tile(NamedTuple):
    rows: int
    own_rows: int  # that a team shares
    team: int
    splits: int = 1

    @property
    def work_items(self) -> int:
        return self.rows // self.own_rows * self.team

    def columns(self, groups: Groups) -> int:
        return max(power_of_two_above(groups.columns), SIDE * self.team)

    def accumulators(self, groups: Groups) -> int:
        return self.own_rows * (BLOCK_KEYS + self.columns(groups)) // self.team


# Each with the share of the peak that it reaches on a large problem, on an H200.
_TILES = {
    Tile(128, 8, 8): 0.56,
    Tile(64, 8, 16): 0.54,
    Tile(64, 4, 16): 0.47,
    Tile(32, 4, 16): 0.4,
    Tile(16, 4, 16): 0.3,
}


def _is_cramped(device: Device) -> bool:
    """Whether a work-item would spill if it fetched long steps, or the large share that it has in the smallest tile."""
    return device.registers < 128


def tiles(groups: Groups, device: Device) -> dict[Tile, Groups]:
    """The most promising first."""
    times = {}
    for tile, efficiency in _TILES.items():
        memory = (BLOCK_KEYS * (tile.rows + 4) + 2 * _STEP * (BLOCK_KEYS + 4)) * 4 + _SPARE_BYTES
        spills = tile.accumulators(groups) > device.registers * 2 // 3 or (_is_cramped(device) and tile.rows < 32)
        if spills or memory > device.group_memory or tile.work_items > device.largest_group:
            continue
        count = groups.count * ceil_div(groups.rows, tile.rows)
        for splits in groups.split_counts(BLOCK_KEYS, ceil_div(8 * device.units, count)):
            each, blocks = ceil_div(count * splits, device.units), ceil_div(groups.keys, BLOCK_KEYS * splits)
            busy = min(1, (each * tile.work_items / 384) ** 0.5)  # fewer hide too little latency
            products = each * tile.rows * BLOCK_KEYS * (blocks + 0.5) * (groups.depth + tile.columns(groups))
            times[tile._replace(splits=splits)] = products / (128 * efficiency * busy) + (5000 if splits > 1 else 0)
    return dict.fromkeys(sorted(times, key=times.__getitem__), groups)


def launch(groups: Groups, tile: Tile, device: Device) -> Launch:
    work_items, dtype, columns = tile.work_items, groups.dtype, tile.columns(groups)

    def loader(x: Operand, outer: int, size: int, lines: int) -> RegisterLoader:
        """It reads each operand as the GEMM does its weights."""
        summed = ROW + DEPTH - outer
        matrix, axis = x.arranged(GROUP, outer, summed, ()), OC if outer == DEPTH else IC
        vectors = Vectors(device, axis, min(SIDE, size * lines // work_items))
        if x.shape[DEPTH] % vectors.width or vectors.access(matrix) != "vector":
            vectors = Vectors(device, axis)
        sizes = {ROW: argument(x.shape[ROW]), DEPTH: x.shape[DEPTH]}
        operand = Weights(vectors.view(matrix), axis, sizes[outer], size)
        share = Share(operand, Depth(1, sizes[summed]), size, lines, work_items, vectors.width, axis == IC)
        return RegisterLoader(share, Stage(dtype, size, lines))

    def unit(right: Stage) -> FmaUnit:
        squares = tile.own_rows // SIDE, right.size // (SIDE * tile.team)
        return FmaUnit((Stage(dtype, tile.rows, right.lines), right), SIDE, squares, False)

    step = _STEP // 2 if _is_cramped(device) else _STEP
    q, k = loader(groups.q, ROW, tile.rows, step), loader(groups.k, ROW, BLOCK_KEYS, step)
    v = loader(groups.v, DEPTH, columns, min(step, step * BLOCK_KEYS // columns))  # its stages are those of k
    tiling, count = Tiling.of(groups, tile.rows, BLOCK_KEYS, tile.splits, device, cached_groups(groups))
    scoring, store = Scoring.of(groups, Vectors(device, KEY, SIDE)), tile_store(groups, columns, SIDE, device)
    team = Team(tile.team, work_items // tile.team)
    record = Attend(tiling, scoring, q, k, v, unit(k.layout), unit(v.layout), team, store)
    residents = min(_REGISTERS // (work_items * (tile.accumulators(groups) + _OTHER_REGISTERS)), 4)
    return Launch.of(tiled_attention, record, count, work_items, residents, sub_group=sub_group_size(device))
