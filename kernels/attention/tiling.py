"""Cuts attention into tiles of rows, and their keys into blocks. Where tiles are few, the blocks are split in parts."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpudnn.kernels.attention.problem import Groups
from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.softmax import Softmax
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.gemm.problem import COLUMN
from gpudnn.kernels.language import Index, Lanes, Truth, argument, divisor, minimum, when
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Place, Vectors, View

from gpudnn.descriptors.device import Device

_CACHED_BYTES = 24 << 20  # of keys and values, that stay in a GPU's L2 cache


def cached_groups(groups: Groups) -> int:
    """A band of groups whose keys and values a GPU's cache holds together."""
    most = _CACHED_BYTES // groups.k.dtype.nbytes(groups.keys * (groups.depth + groups.columns))
    return max((n for n in range(1, min(most, groups.count) + 1) if groups.count % n == 0), default=1)


class Tiling(NamedTuple):
    tile_rows: Index
    block_keys: int
    rows: Index
    band: Any  # groups whose tiles take turns
    row_tiles: Any
    last_row: Index  # at which the last tile starts
    splits: Any
    blocks_each: Index
    statistics: View | None

    @staticmethod
    def of(
        groups: Groups, tile_rows: int, block_keys: int, splits: int, device: Device, band: int = 1
    ) -> tuple[Tiling, int]:
        """The tiling and its work-groups."""
        row_tiles = ceil_div(groups.rows, tile_rows)
        tiling = Tiling(
            tile_rows if device.is_gpu else argument(tile_rows),
            block_keys,
            argument(groups.rows),
            divisor(band, device.is_gpu) if groups.is_causal else 1,
            divisor(row_tiles, device.is_gpu),
            argument((row_tiles - 1) * tile_rows),
            1 if splits == 1 else divisor(splits, device.is_gpu),
            argument(ceil_div(groups.keys, block_keys * splits)),
            Vectors(device).target(groups.statistics) if groups.statistics else None,
        )
        return tiling, groups.count * row_tiles * splits

    def corner(self, number: Index, scoring: Scoring) -> Corner:
        """A step is a block of keys. The last rows come first, since they take longest under a causal mask."""
        rest, member = divmod(number, self.band)
        rest, row_tile = divmod(rest, self.row_tiles)
        rest, split = divmod(rest, self.splits) if self.statistics else (rest, 0)
        row, first = self.last_row - row_tile * self.tile_rows, split * self.blocks_each
        stop = minimum(first + self.blocks_each, ceil_div(scoring.seen(row + self.tile_rows - 1), self.block_keys))
        return Corner(rest * getattr(self.band, "value", self.band) + member, row, 0, first, stop, split)

    def existing(self, row: Index) -> Any:
        """Rows past the end repeat the last, and are never stored."""
        return minimum(row, self.rows - 1)

    def stored(self, corner: Corner, row: Index) -> Index:
        """Where a row goes in the output. The rows of one part follow those of another."""
        return corner.split * self.rows + row

    def record(self, corner: Corner, row: Index, softmax: Softmax, only_if: Truth = True) -> None:
        """If the keys are split, keeps what `merge.py` needs of the rows that `softmax` has."""
        if statistics := self.statistics:
            lanes = Lanes(softmax.peak.width, self.rows - row)

            def store() -> None:
                for number, value in enumerate((softmax.peak, softmax.total)):
                    statistics.store(Place((number, corner.group, self.stored(corner, row)), 2, lanes), value)

            when(only_if, store)


def tile_store(groups: Groups, tile_columns: int, width: int, device: Device) -> TileStore:
    """For a GPU. One tile has all of the result's columns."""
    epilogue, sizes = groups.output.epilogue(Vectors(device, COLUMN, width)), (argument(groups.rows), groups.columns)
    is_whole, uncropped = groups.columns % width == 0, (False,) * len(epilogue.inputs)
    return TileStore(epilogue, *sizes, tile_columns, 0, COLUMN, width, is_whole, None, None, uncropped, width, batch=4)
