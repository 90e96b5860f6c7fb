"""The one policy for sizes: which tile a GPU gives a product.

The best tile changes with the size, and each takes a second or more to compile. So all the batch and image sizes of
one convolution fall into a few classes, one for each tile that its cost model likes over a ladder of sizes. A size
gets the best of those tiles.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

MULTIPROCESSOR_REGISTERS = 65536  # on NVIDIA's GPUs
_CLASSES = 9
_CHANNELS_FIRST_CLASSES = 3  # each is two kernels, for aligned planes and for others, and the source needs transposing
_LADDER = [round(200 * 1.33**rung) for rung in range(24)]  # results for each multiprocessor
_LAUNCH_CYCLES = 2000
_NEVER = 1e18  # the cycles of a kernel at a size that it cannot take
_LONGEST_SUM = 1 << 14  # terms that one work-item adds in a row. Longer sums are split, which keeps them accurate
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
    is_channels_first: bool

    @staticmethod
    def of(gemm: Gemm, forward: Gemm | None = None) -> Sizes:
        """`forward` is the convolution whose source stands in for that of `gemm`."""
        row = gemm.channels * prod(window.stride for window in gemm.windows) if gemm.has_fixed_channels else None
        stored = sum(min(x.size, x.reach) for x in ((forward or gemm).src, gemm.weights))
        elements = gemm.src.size + gemm.weights.size
        shape = gemm.groups, gemm.rows, gemm.columns, gemm.depth
        return Sizes(gemm.dtype, *shape, row, elements, stored, gemm.stores_along_rows)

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


def overlapped(overlap: float, *costs: float) -> float:
    """Costs that hide each other, the better the higher `overlap` is: from their sum at 1 towards the largest."""
    return float(sum(cost**overlap for cost in costs) ** (1 / overlap))


class Model(Hashable, Protocol):
    def __call__(self, sizes: Sizes, device: Device, /) -> Mapping[Any, float]:
        """The cycles that each tile would take. A tile is a named tuple whose last field is `splits`."""


def _kernel(tile: Any) -> tuple[Any, bool]:
    """The number of splits is an argument, but a tile that leaves partial sums is a kernel of its own."""
    return tile[:-1], tile.splits > 1


@lru_cache(1024)
def _classes(model: Model, sizes: Sizes, device: Device) -> set[tuple[Any, bool]]:
    """The kernels with the best geometric mean over the ladder. Each in turn is the best one to add to the others."""
    cycles: dict[tuple[Any, bool], list[float]] = {}
    for rung, results in enumerate(_LADDER):
        rows = ceil_div(results * device.units, sizes.groups * sizes.columns)
        for tile, time in model(sizes.with_rows(rows), device).items():
            times = cycles.setdefault(_kernel(tile), [_NEVER] * len(_LADDER))
            times[rung] = min(times[rung], time + _LAUNCH_CYCLES)
    kernels, table, chosen = list(cycles), np.log(list(cycles.values())), list[int]()
    count = _CHANNELS_FIRST_CLASSES if sizes.is_channels_first else _CLASSES
    closest = (table - table.min(axis=0)).min(axis=1)  # breaks ties: a near winner may win between two rungs
    for _ in range(2 * count):  # the second round reconsiders each choice
        chosen = chosen[len(chosen) // count :]
        scores = np.minimum(table, table[chosen].min(axis=0, initial=np.inf)).sum(axis=1) + closest * 1e-3
        scores[chosen] = np.inf
        chosen.append(int(scores.argmin()))
    return {kernels[number] for number in chosen}


def ranked(model: Model, sizes: Sizes, device: Device, typical: Model | None = None) -> list[Any]:
    """The best tile among the classes, and then all the others, for `tune=True`. A matmul's sizes have no classes.

    If the model itself depends on the image's size, the classes come from a `typical` one that does not.
    """
    cycles = model(sizes, device)
    tiles = sorted(cycles, key=cycles.__getitem__)
    if sizes.row_elements is None:
        return tiles
    classes = _classes(typical or model, sizes.with_rows(0), device)
    first = next((tile for tile in tiles if _kernel(tile) in classes), tiles[0])
    return [first, *(tile for tile in tiles if tile != first)]
