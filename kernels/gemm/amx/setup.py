"""Puts AMX's kernel together for a problem. It shares the vector kernel's row pointers and its stores."""

from __future__ import annotations

from gpudnn.kernels.gemm.amx import tuning
from gpudnn.kernels.gemm.amx.instructions import SIDE
from gpudnn.kernels.gemm.amx.loader import BlockLoader
from gpudnn.kernels.gemm.amx.pipeline import MatrixTiles, matrix_tiles
from gpudnn.kernels.gemm.amx.units import BLOCK, TileUnit
from gpudnn.kernels.gemm.cpu.loader import RowLoader
from gpudnn.kernels.gemm.cpu.panel import PackedPanel
from gpudnn.kernels.gemm.cpu.store import AlongColumns, choose_store
from gpudnn.kernels.gemm.cpu.tuning import Tile
from gpudnn.kernels.gemm.cpu.units import MultiplyUnit
from gpudnn.kernels.gemm.im2col import Im2col
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.language import Index, Launch, argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device

_MOST_UNROLLED_STEPS = 12  # of an epilogue


def row_tile(gemm: Gemm, pack: int) -> Tile:
    """The tile of one row by one block of columns, in whose terms the shared parts work."""
    joined = tuning.choose_parts(gemm, pack).joined
    longest = tuning.longest_part(gemm) * pack // joined
    return Tile(1, 2, 0, SIDE, pack, longest, joined, 1, tuning.JOB_ROWS, lookahead=0, prefetches_weights=False)


def _spacing(gemm: Gemm, pack: int) -> Index:
    """Words between the rows of a tile that can be read in place: one whose steps each lie within a tap."""
    if gemm.channels % (SIDE * pack):
        return gemm.size(0)
    stride = gemm.src.stride(gemm.src.rank - 1) * (gemm.windows[-1].stride if gemm.windows else 1)
    return argument(0 if stride % pack else stride // pack)


def _store(gemm: Gemm, row: Tile, device: Device) -> AlongColumns:
    """A row of a block is so short that a loop along it would cost as much as a simple epilogue."""
    store = choose_store(gemm, row, device)
    is_simple = len(store.epilogue.steps) <= _MOST_UNROLLED_STEPS and store.epilogue.dst.access == "vector"
    if gemm.stores_along_rows or not is_simple or store.width < SIDE:
        return store
    return store._replace(strip=BLOCK, has_whole_strips=gemm.has_fixed_channels and gemm.columns % BLOCK == 0)


def launch(gemm: Gemm, weights: Operand, kind: type[PackedPanel], unit: MultiplyUnit, device: Device) -> Launch:
    """The source's channels must be neighbours. The weights are (group, column, channel, tap)."""
    scalars, pack, has_offset = Vectors(device), unit.pack, gemm.zero_point is not None
    parts, pitch, row = tuning.choose_parts(gemm, pack), tuning.longest_part(gemm) + SIDE, row_tile(gemm, pack)
    grid, jobs = tuning.choose_grid(gemm, parts, pack, has_offset, device)
    record = MatrixTiles(
        BlockLoader(RowLoader(Im2col.of(gemm, scalars), row, has_offset, 0), pitch, _spacing(gemm, pack)),
        kind(scalars.view(weights), unit, argument(gemm.columns), gemm.size(gemm.channels), row),
        TileUnit(unit, pitch),
        _store(gemm, row, device),
        grid,
        gemm.size(gemm.taps) if gemm.windows else 1,
        gemm.size(parts.taps) if gemm.windows else 1,
        gemm.size(parts.run),
        tuning.is_dense(gemm, pack),
    )
    return Launch.of(matrix_tiles, record, jobs)
