"""Puts the portable GPU kernel together for a problem: register loaders, the FMA unit and the double buffer."""

from __future__ import annotations

from gpudnn.kernels.gemm.gpu.loaders import RegisterLoader, Source, Weights
from gpudnn.kernels.gemm.gpu.pipeline import DoubleBuffer, tiled
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Stage, make_tiling
from gpudnn.kernels.gemm.gpu.tuning import FmaTile, sub_group_size
from gpudnn.kernels.gemm.gpu.units import FmaUnit
from gpudnn.kernels.gemm.im2col import Im2col
from gpudnn.kernels.gemm.problem import CHANNEL, IC, OC, Gemm
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device


def launch(gemm: Gemm, tile: FmaTile, device: Device) -> Launch:
    """The source's spatial axes must be plain. With splits, `gemm.output` takes partial sums."""
    side, flat = min(4, 128 // gemm.dtype.bits), gemm.flat_weights()
    tiling, groups = make_tiling(gemm, tile[:3], tile.splits)
    left, right = (Stage(gemm.dtype, size, tile.depth) for size in tile[:2])

    def vectors(stage: Stage, operand: Operand, axis: int, length: int) -> Vectors:
        wide = Vectors(device, axis, min(side, stage.size * stage.lines // tile.work_items))
        return wide if length % wide.width == 0 and wide.access(operand) == "vector" else Vectors(device, axis)

    of_src = vectors(left, gemm.src, CHANNEL, gemm.channels)
    source = Source(Im2col.of(gemm, of_src), ZeroPoint.of(gemm.zero_point, of_src, gemm.dtype))
    axis, length = (OC, flat.block(OC) or gemm.columns) if flat.stride(OC) == 1 else (IC, gemm.channels)
    of_weights = vectors(right, flat, axis, length)
    weights = Weights(of_weights.view(flat, (IC,) if flat.block(OC) else ()), axis, gemm.size(gemm.columns), right.size)
    loaders = (
        RegisterLoader(source, tiling.depth, left, tile.work_items, of_src.width, gemm.src.stride(CHANNEL) == 1),
        RegisterLoader(weights, tiling.depth, right, tile.work_items, of_weights.width, axis == IC),
    )
    unit = FmaUnit((left, right), side, (tile.own_rows // side, tile.own_columns // side), gemm.stores_along_rows)
    store = TileStore.of(gemm, tile.columns, tile.splits, side, device)._replace(batch=side)
    residents = max(2, 384 // tile.work_items)
    record = DoubleBuffer(tiling, loaders, unit, store)
    return Launch.of(tiled, record, groups, tile.work_items, residents, sub_group=sub_group_size(device))
