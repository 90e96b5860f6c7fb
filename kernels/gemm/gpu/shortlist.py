"""Ranks a GPU's tiles for a product, so that all image and batch sizes of one convolution share a few kernels.

The best tile changes with the size, and each takes a second or more to compile. So a convolution keeps to the few that
its cost model likes best over a ladder of sizes, which follow from its weights alone.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import lru_cache
from itertools import combinations
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

MOST_KERNELS = 4  # for all sizes of one convolution
_LADDER = [round(400 * 1.6**rung) for rung in range(15)]  # results for each multiprocessor
_LAUNCH_CYCLES = 2000
_LONGEST_SUM = 1 << 14  # terms that one lane adds in a row. Longer sums are split, which keeps them accurate
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 11, 14, 16, 22, 26, 33, 44, 66, 88, 132, 264)


class Sizes(NamedTuple):
    """What a cost model needs to know of a `Gemm`."""

    dtype: DataType  # of the sums
    groups: int
    rows: int
    columns: int
    depth: int
    row_elements: int | None  # of the source, that each further row brings in; None unless it is a convolution
    elements: int  # of the two factors
    stored_elements: int  # fewer, where a factor's rows overlap

    @staticmethod
    def of(gemm: Gemm, forward: Gemm | None = None) -> Sizes:
        """`forward` is the convolution whose source stands in for that of `gemm`."""
        row = gemm.channels * prod(window.stride for window in gemm.windows) if gemm.has_fixed_channels else None
        stored = sum(min(x.size, x.reach) for x in ((forward or gemm).src, gemm.weights))
        elements = gemm.src.size + gemm.weights.size
        return Sizes(gemm.dtype, gemm.groups, gemm.rows, gemm.columns, gemm.depth, row, elements, stored)

    def with_rows(self, rows: int) -> Sizes:
        elements = self.groups * (rows * (self.row_elements or self.depth) + self.columns * self.depth)
        return self._replace(rows=rows, elements=elements, stored_elements=elements)

    def split_counts(self, steps: int, part: int = _LONGEST_SUM) -> list[int]:
        """The ways to split a reduction of `steps` that leave no part empty.

        One that is too long to be accurate is always split, into parts of `part` terms if memory allows. It allows
        no more partial sums than the operands have elements.
        """
        most, fewest = 1 + self.elements // (self.groups * self.rows * self.columns), 1
        if self.dtype.is_float and self.depth > _LONGEST_SUM:
            fewest = max(ceil_div(self.depth, _LONGEST_SUM), min(ceil_div(self.depth, part), most))
        wanted = (max(min(count, most), fewest) for count in _SPLITS)
        return sorted({ceil_div(steps, ceil_div(steps, count)) for count in wanted})


class Model(Hashable, Protocol):
    def __call__(self, sizes: Sizes, device: Device, /) -> Mapping[Any, float]:
        """The cycles that each tile would take. A tile is a named tuple whose last field is `splits`."""


def _kernel(tile: Any) -> tuple[Any, bool]:
    """The number of splits is an argument, but a tile that leaves partial sums is a kernel of its own."""
    return tile[:-1], tile.splits > 1


@lru_cache(1024)
def _shortlist(model: Model, sizes: Sizes, device: Device, budget: int) -> set[tuple[Any, bool]]:
    """The kernels with the best geometric mean over the ladder. Adding up partial sums takes one of the budget."""
    cycles: dict[tuple[Any, bool], list[float]] = {}
    for rung, results in enumerate(_LADDER):
        rows = ceil_div(results * device.units, sizes.groups * sizes.columns)
        for tile, time in model(sizes.with_rows(rows), device).items():
            times = cycles.setdefault(_kernel(tile), [np.inf] * len(_LADDER))
            times[rung] = min(times[rung], time + _LAUNCH_CYCLES)
    kernels, table = list(cycles), np.log(list(cycles.values()))
    whole = [number for number, (_, is_split) in enumerate(kernels) if not is_split]
    best: list[tuple[float, list[int]]] = []
    for pool, count in ((whole, budget), (list(range(len(kernels))), budget - 1)):
        if pool and count:
            choices = np.array(list(combinations(pool, min(count, len(pool)))))
            scores = table[choices].min(axis=1).sum(axis=1)
            best.append((scores.min(), choices[scores.argmin()].tolist()))
    return {kernels[number] for number in min(best, default=(0, []))[1]}


def ranked(model: Model, sizes: Sizes, device: Device, budget: int | None) -> list[Any]:
    """The most promising tile of those that fit a budget of kernels, and then all the others, for `tune=True`."""
    cycles = model(sizes, device)
    tiles = sorted(cycles, key=cycles.__getitem__)
    if budget is None:
        return tiles
    allowed = _shortlist(model, sizes.with_rows(0), device, budget)
    first = next((tile for tile in tiles if _kernel(tile) in allowed), tiles[0])
    return [first, *(tile for tile in tiles if tile != first)]
