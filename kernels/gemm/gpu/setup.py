"""Puts the portable GPU kernel together for a problem: register loaders, the FMA unit and the double buffer."""

from __future__ import annotations

from gpudnn.kernels.gemm.gpu.loaders import RegisterLoader, shares
from gpudnn.kernels.gemm.gpu.parts import Store
from gpudnn.kernels.gemm.gpu.pipeline import DoubleBuffer, tiled
from gpudnn.kernels.gemm.gpu.staged_store import StagedStore, is_scattered
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Stage, make_tiling
from gpudnn.kernels.gemm.gpu.tuning import FmaTile, sub_group_size
from gpudnn.kernels.gemm.gpu.units import FmaUnit
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.language import Launch, shared_memory

from gpudnn.descriptors.device import Device

_MOST_MEMORY = 48 << 10  # of a work-group, so that several stay resident


def launch(gemm: Gemm, tile: FmaTile, device: Device) -> Launch:
    """The source's spatial axes must be plain. With splits, `gemm.output` takes partial sums."""
    side = min(4, 128 // gemm.dtype.bits)
    tiling, groups = make_tiling(gemm, tile[:3], tile.splits)
    left, right = (Stage(gemm.dtype, size, tile.depth) for size in tile[:2])
    loaders = tuple(map(RegisterLoader, shares(gemm, tiling, tile.work_items, side, device), (left, right)))
    unit = FmaUnit((left, right), side, (tile.own_rows // side, tile.own_columns // side), gemm.stores_along_rows)
    store: Store = TileStore.of(gemm, tile.columns, tile.splits, side, device)._replace(batch=side)
    staged = StagedStore.of(gemm, tile[:2], tile.splits, tile.work_items, shared_memory, device)
    nbytes = staged.nbytes + gemm.dtype.nbytes(2 * (left.elements + right.elements))
    if nbytes <= min(device.group_memory, _MOST_MEMORY) and is_scattered(gemm, side, device):
        store = staged
    record, residents = DoubleBuffer(tiling, loaders, unit, store), tile.residents(gemm.dtype)
    return Launch.of(tiled, record, groups, tile.work_items, residents, sub_group=sub_group_size(device))
