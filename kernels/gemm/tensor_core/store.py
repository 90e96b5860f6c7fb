"""Which store a tensor-core kernel ends in."""

from __future__ import annotations

from gpudnn.kernels.gemm.gpu.staged_store import StagedStore, is_scattered
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.gemm.tensor_core.instructions import SWIZZLE_BYTES, shared_array

from gpudnn.descriptors.device import Device


def staged_store(
    gemm: Gemm, tile: tuple[int, int], splits: int, work_items: int, width: int, device: Device
) -> StagedStore | None:
    """If the result has no aligned vectors of `width`, and the tile fits shared memory."""
    store = StagedStore.of(gemm, tile, splits, work_items, shared_array, device)
    fits = store.nbytes + SWIZZLE_BYTES <= device.group_memory
    return store if fits and is_scattered(gemm, width, device) else None
