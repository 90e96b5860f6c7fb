"""Puts AMX's kernel together for a problem. It shares the vector kernel's row pointers and its stores."""

from __future__ import annotations

from gpudnn.kernels.gemm.amx import tuning
from gpudnn.kernels.gemm.amx.instructions import SIDE
from gpudnn.kernels.gemm.amx.loader import BlockLoader
from gpudnn.kernels.gemm.amx.pipeline import MatrixTiles, matrix_tiles
from gpudnn.kernels.gemm.amx.units import TileUnit
from gpudnn.kernels.gemm.cpu.loader import RowLoader
from gpudnn.kernels.gemm.cpu.store import choose_store
from gpudnn.kernels.gemm.cpu.tuning import Tile
from gpudnn.kernels.gemm.cpu.units import MultiplyUnit
from gpudnn.kernels.gemm.im2col import Im2col
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.language import Launch, argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device


def launch(gemm: Gemm, weights: Operand, unit: MultiplyUnit, device: Device) -> Launch:
    """The source's channels must be neighbours. The weights are packed, as (group, column, channel, tap)."""
    scalars, pack, has_offset = Vectors(device), unit.pack, gemm.zero_point is not None
    parts, pitch = tuning.choose_parts(gemm, pack), tuning.PART_WORDS + SIDE
    grid, jobs = tuning.choose_grid(gemm, parts, pack, has_offset, device)
    longest = tuning.PART_WORDS * pack // parts.joined
    row = Tile(1, 2, 0, SIDE, pack, longest, parts.joined, 1, tuning.JOB_ROWS, lookahead=0, prefetches_weights=False)
    record = MatrixTiles(
        BlockLoader(RowLoader(Im2col.of(gemm, scalars), row, has_offset, 0), pitch),
        scalars.view(weights),
        TileUnit(unit, pitch),
        choose_store(gemm, row, device),
        grid,
        argument(gemm.columns),
        gemm.size(gemm.taps) if gemm.windows else 1,
        gemm.size(parts.taps) if gemm.windows else 1,
        gemm.size(parts.run),
        tuning.is_dense(gemm, pack),
    )
    return Launch.of(matrix_tiles, record, jobs)
