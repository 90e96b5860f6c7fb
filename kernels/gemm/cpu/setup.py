"""Puts the CPU's kernel together for a problem: row pointers, a panel of weights, a multiply unit and a store."""

from __future__ import annotations

from gpudnn.kernels.gemm.cpu.loader import RowLoader
from gpudnn.kernels.gemm.cpu.panel import PackedPanel
from gpudnn.kernels.gemm.cpu.pipeline import RegisterTile, register_tile
from gpudnn.kernels.gemm.cpu.store import choose_store
from gpudnn.kernels.gemm.cpu.tuning import (
    Tile,
    choose_grid,
    choose_prefetches,
    gains_by_skipping,
    gains_by_sorting,
    part_segments,
)
from gpudnn.kernels.gemm.cpu.units import MultiplyUnit
from gpudnn.kernels.gemm.im2col import Im2col
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.language import Launch, argument
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device


def launch(gemm: Gemm, unit: MultiplyUnit, tile: Tile, kind: type[PackedPanel], device: Device) -> Launch:
    """The source's channels must lie evenly, in runs of `tile.run`."""
    scalars = Vectors(device)
    tile = tile._replace(skips_padding=gains_by_skipping(gemm, tile) and not unit.has_offset)
    (grid, jobs), (stretches, prefetches) = (
        choose_grid(gemm, tile, device, unit.has_offset),
        choose_prefetches(gemm, tile),
    )
    record = RegisterTile(
        RowLoader(Im2col.of(gemm, scalars), tile, unit.has_offset, prefetches),
        kind(scalars.view(gemm.flat_weights()), unit, argument(gemm.columns), gemm.size(gemm.channels), tile),
        unit,
        choose_store(gemm, tile, device),
        tile,
        grid,
        gemm.size(gemm.taps),
        gemm.size(part_segments(gemm, unit, tile)),
        argument(int(gains_by_sorting(gemm))) if tile.skips_padding else 0,
        stretches,
    )
    return Launch.of(register_tile, record, jobs)
