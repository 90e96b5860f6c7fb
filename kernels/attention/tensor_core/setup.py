"""Puts attention's tensor-core kernels together for a problem."""

from __future__ import annotations

from gpudnn.kernels.attention.problem import DEPTH, GROUP, KEY, ROW, Attending, Groups
from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.tensor_core.loader import CHUNK, LINE, RowLoader
from gpudnn.kernels.attention.tensor_core.persistent import Persistent, Stream, persistent_attention
from gpudnn.kernels.attention.tensor_core.pipeline import Pipeline, tensor_core_attention
from gpudnn.kernels.attention.tensor_core.rows import Rows
from gpudnn.kernels.attention.tensor_core.tuning import SMALLEST, Tile, padded_columns, timed_tiles
from gpudnn.kernels.attention.tensor_core.units import GroupProducts, WarpProducts
from gpudnn.kernels.attention.tiling import Tiling, cached_groups, tile_store
from gpudnn.kernels.gemm.tma.matrix import Lines, Matrix
from gpudnn.kernels.language import Launch, argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device

MOST_COLUMNS = 256
_MOST_PAIRED_TILES = 16  # of a group


def fits(depth: int, device: Device) -> bool:
    return SMALLEST.shared_bytes(depth, MOST_COLUMNS) <= device.group_memory


def _matrix(x: Operand, lines: int) -> Matrix | None:
    return Lines(x.arranged(GROUP, (), DEPTH, ROW)).matrix(LINE, lines)


def tiles(problem: Attending, device: Device) -> dict[Tile, Groups]:
    """The most promising first. TMA needs evenly spaced rows, so for it the heads that share keys stay apart."""
    shared, apart = problem.grouped(), problem.grouped(shares_keys=False)
    times = timed_tiles(shared, False, device)
    if "sm_90a" in device.features and all(_matrix(x, LINE) for x in apart.factors):
        times |= timed_tiles(apart, True, device)
    return {tile: apart if tile.is_persistent else shared for tile in sorted(times, key=times.__getitem__)}


def _rows(groups: Groups, tiling: Tiling, device: Device) -> Rows:
    kind, columns = GroupProducts if "sm_90a" in device.features else WarpProducts, padded_columns(groups)
    unit = kind(groups.dtype, (groups.q.dtype,) * 2, (False, False), 1, columns, CHUNK, False, False)
    scoring, store = Scoring.of(groups, Vectors(device, KEY, 2)), tile_store(groups, columns, CHUNK, device)
    return Rows(tiling, scoring, unit, store, groups.weight_terms)


def _deal(groups: Groups, tile: Tile, device: Device) -> tuple[int, int]:
    """The band of groups, and the most persistent work-groups, with which tiles of all lengths even out.

    They do if all are sorted, which needs the cache to hold all keys. Otherwise every two waves take whole groups, so
    that a work-group gets a long and a short tile. Many tiles to a group would then leave multiprocessors idle, so
    each of those gets a work-group of its own.
    """
    row_tiles, band = ceil_div(groups.rows, tile.rows), cached_groups(groups)
    if not groups.is_causal or band == groups.count:
        return band, device.units
    if row_tiles > min(_MOST_PAIRED_TILES, device.units):
        return band, groups.count * row_tiles
    return 1, max(n for n in range(1, device.units + 1) if 2 * n % row_tiles == 0)


def launch(groups: Groups, tile: Tile, device: Device) -> Launch:
    band, most = _deal(groups, tile, device) if tile.is_persistent else (cached_groups(groups), 0)
    tiling, count = Tiling.of(groups, tile.rows, tile.keys, tile.splits, device, band)
    rows, work_items, depths = _rows(groups, tiling, device), 2 * tile.rows, (groups.depth, groups.columns)
    operands, memory = list(zip(groups.factors, tile.layouts(*depths), strict=True)), tile.shared_bytes(*depths)
    if tile.is_persistent:
        matrices, work_groups = (_matrix(x, layout.lines) for x, layout in operands), min(most, count)
        q, k, v = map(Stream, matrices, tile.layouts(*depths), tile.slots)  # type: ignore[arg-type]
        record = Persistent(rows, q, k, v, tile.rows // 64, argument(count), argument(work_groups))
        return Launch.of(persistent_attention, record, work_groups, work_items + 128, 1, memory)
    chunks = Vectors(device, DEPTH, CHUNK)
    loaders = [RowLoader(chunks.view(x), argument(x.shape[ROW]), layout, work_items) for x, layout in operands]
    pipeline = Pipeline(rows, loaders[0], loaders[1], loaders[2], tile.stages)
    return Launch.of(tensor_core_attention, pipeline, count, work_items, tile.residents, memory)
