"""Puts the f64 tensor-core kernel together for a problem: word loaders, its multiply unit and the ring of stages."""

from __future__ import annotations

from gpudnn.kernels.gemm.gpu.loaders import shares
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import make_tiling
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.gemm.tensor_core.instructions import SWIZZLE_BYTES
from gpudnn.kernels.gemm.tensor_core.pipeline import CopyRing, tensor_core
from gpudnn.kernels.gemm.tensor_core.store import staged_store
from gpudnn.kernels.gemm.tensor_core_f64.loader import WordLoader, WordStage
from gpudnn.kernels.gemm.tensor_core_f64.tuning import WIDEST_COPY, CostModel, DoubleTile
from gpudnn.kernels.gemm.tensor_core_f64.units import BLOCK, DoubleMma
from gpudnn.kernels.language import Launch

from gpudnn.descriptors.device import Device


def launch(gemm: Gemm, tile: DoubleTile, device: Device) -> Launch:
    """The source's spatial axes must be plain. With splits, `gemm.output` takes partial sums."""
    tiling, groups = make_tiling(gemm, tile[:3], tile.splits)
    both = shares(gemm, tiling, tile.work_items, WIDEST_COPY, device)
    stages, blocks = tuple(map(WordStage.of, both)), (tile.warp_rows // BLOCK, tile.warp_columns // BLOCK)
    unit = DoubleMma(gemm.dtype, stages, blocks, gemm.stores_along_rows)
    staged = staged_store(gemm, tile[:2], tile.splits, tile.work_items, unit.width, device)
    store = staged or TileStore.of(gemm, tile.columns, tile.splits, unit.width, device)._replace(batch=4)
    record = CopyRing(tiling, tuple(map(WordLoader, both)), unit, store, tile.stages)
    memory = max(tile.stages * sum(stage.nbytes for stage in stages), staged.nbytes if staged else 0) + SWIZZLE_BYTES
    residents = max(CostModel.of(gemm, device).residents(tile, device), 1)
    return Launch.of(tensor_core, record, groups, tile.work_items, residents, memory)
