"""Which store a tensor-core kernel ends in."""

from __future__ import annotations

from gpudnn.kernels.gemm.gpu.staged_store import StagedStore, is_scattered
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.gemm.tensor_core.instructions import SWIZZLE_BYTES, dynamic_shared_memory, shared_array
from gpudnn.kernels.language import Pointer

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType


def _over_the_stages(dtype: DataType, count: int) -> Pointer:
    return shared_array(dtype, dynamic_shared_memory())


def staged_store(
    gemm: Gemm, tile: tuple[int, int], splits: int, work_items: int, width: int, device: Device
) -> StagedStore | None:
    """If the result has no aligned vectors of `width`, and the tile fits shared memory."""
    store = StagedStore.of(gemm, tile, splits, work_items, _over_the_stages, device)
    fits = store.nbytes + SWIZZLE_BYTES <= device.group_memory
    return store if fits and is_scattered(gemm, width, device) else None
