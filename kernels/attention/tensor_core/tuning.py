"""Chooses the tile of attention's tensor-core kernels from a model of their time, which is fitted to an H200."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from statistics import fmean
from typing import NamedTuple

from gpudnn.kernels.attention.problem import Groups
from gpudnn.kernels.attention.tensor_core.loader import Stage
from gpudnn.kernels.attention.tensor_core.persistent import CONSUMER_REGISTERS
from gpudnn.kernels.gemm.tma.pipeline import RESERVED_BYTES
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device

_BLOCK_KEYS = (128, 64, 80, 208)  # few, so that new lengths compile little. 208 takes a vision transformer's 197 whole
_FEWEST_KEYS = 32  # of a block, where the depth leaves no room for those
_REGISTERS, _MOST_REGISTERS, _OTHER_REGISTERS = 1 << 16, 255, 30  # of a multiprocessor, a thread, and its addresses
# In microseconds, for one warp group and one key:
_PRODUCT = 0.4 / 128**2  # for each element of the two depths
_SOFTMAX, _SOFTMAX_ALONE = 0.44 / 128, 0.6 / 128  # where other warp groups hide its latency, and where none do
_MASKING = 0.3 / 128  # waiting for the mask
_WITHOUT_TURNS = 1.17, 1.36  # how much longer the two take where work-groups overlap only by chance
_BYTES_PER_MICROSECOND = 57_000  # that a multiprocessor can fetch
_MERGED_PER_MICROSECOND = 400_000  # elements of the parts' results


class Tile(NamedTuple):
    rows: int
    keys: int
    stages: int
    residents: int
    query_slots: int = 0  # in the ring of the persistent pipeline; 0 for the other one
    splits: int = 1

    @property
    def is_persistent(self) -> bool:
        return self.query_slots > 0

    @property
    def slots(self) -> tuple[int, int, int]:
        return max(self.query_slots, 1), self.stages, self.stages

    def layouts(self, depth: int, columns: int) -> tuple[Stage, Stage, Stage]:
        return Stage(self.rows, depth), Stage(self.keys, depth), Stage(self.keys, columns)

    def shared_bytes(self, depth: int, columns: int) -> int:
        rings = zip(self.layouts(depth, columns), self.slots, strict=True)
        return sum(stage.nbytes * count for stage, count in rings) + RESERVED_BYTES


SMALLEST = Tile(64, _FEWEST_KEYS, 2, 1)


def padded_columns(groups: Groups) -> int:
    """Four threads can then store whole chunks."""
    return int(ceil_div(groups.columns, 32) * 32)


def _fitting(groups: Groups, is_persistent: bool, device: Device, *block_keys: int) -> Iterator[Tile]:
    """For each size, the deepest rings that cost no resident work-group."""
    for rows, keys in product((128, 192) if is_persistent else (64, 128), block_keys):
        words = (groups.weight_terms - (not is_persistent)) * keys // 4  # unless they replace the scores
        registers = padded_columns(groups) // 2 + keys // 2 + words + _OTHER_REGISTERS + 16 * bool(groups.mask)
        if registers > (CONSUMER_REGISTERS[rows // 64] if is_persistent else _MOST_REGISTERS):
            continue
        most = 1 if is_persistent else min(_REGISTERS // (2 * rows * registers), 512 // (2 * rows))
        rings = [(3, 2), (2, 2), (2, 1)] if is_persistent else [(3, 0), (2, 0)]
        for residents, (stages, query_slots) in product(range(most, 0, -1), rings):
            tile = Tile(rows, keys, stages, residents, query_slots)
            if tile.shared_bytes(groups.depth, groups.columns) * residents <= device.group_memory:
                yield tile
                break


def _causal_blocks(groups: Groups, tile: Tile) -> float:
    """That a tile takes, on average."""
    stops = range(tile.rows, groups.rows + tile.rows, tile.rows)
    return fmean(ceil_div(min(ceil_div(stop, groups.sharers), groups.keys), tile.keys) for stop in stops)


def _microseconds(groups: Groups, tile: Tile, device: Device) -> float:
    products = tile.keys * (groups.depth + padded_columns(groups) * groups.weight_terms) * _PRODUCT
    masking = tile.keys * _MASKING * bool(groups.mask)
    slower_products, slower_softmax = (1, 1) if tile.is_persistent else _WITHOUT_TURNS
    busy = max(products * slower_products, tile.keys * _SOFTMAX * slower_softmax) + 0.04
    latency = 0.25 + products + tile.keys * _SOFTMAX_ALONE + masking
    fetch = 0.05 + 2 * tile.keys * (groups.depth + groups.columns) / _BYTES_PER_MICROSECOND

    def together(count: int, blocks: float) -> float:
        """The time of so many tiles on one multiprocessor."""
        block = max(latency, count * max(busy * tile.rows / 64, fetch)) + masking * tile.is_persistent
        return blocks * block + (0.7 if tile.is_persistent else 1 + 0.3 * count * tile.rows / 64) if count else 0

    tiles = groups.count * ceil_div(groups.rows, tile.rows) * tile.splits
    each, blocks = ceil_div(tiles, device.units), ceil_div(groups.keys, tile.keys * tile.splits)
    if groups.is_causal:  # long and short tiles even out, unless the longest outlasts all others
        waves = max(tiles / device.units / tile.residents, 1)
        time = max(waves * together(min(each, tile.residents), _causal_blocks(groups, tile)), together(1, blocks))
    else:
        time = each // tile.residents * together(tile.residents, blocks) + together(each % tile.residents, blocks)
    merging = 2 + tile.splits * (0.03 + groups.count * groups.rows * groups.columns / _MERGED_PER_MICROSECOND)
    return min(each, tile.residents) * fetch / 2 + time + tile.is_persistent * 1.6 + (tile.splits > 1) * merging


def timed_tiles(groups: Groups, is_persistent: bool, device: Device) -> dict[Tile, float]:
    times, fitting = {}, partial(_fitting, groups, is_persistent, device)
    for tile in [*fitting(*_BLOCK_KEYS)] or fitting(_FEWEST_KEYS):
        most = ceil_div(2 * device.units * tile.residents, groups.count * ceil_div(groups.rows, tile.rows))
        counts = groups.split_counts(tile.keys, 1 if groups.is_causal else most)  # a causal part could be empty
        for split in (tile._replace(splits=splits) for splits in counts):
            times[split] = _microseconds(groups, split, device)
    return times
