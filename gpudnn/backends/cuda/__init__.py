"""The CUDA engine, for NVIDIA's GPUs, and CuPy's arrays."""

from typing import Any

from gpudnn.runtime import dlpack
from gpudnn.runtime.registry import ArrayFamily, EngineFamily, register


def _is_on_a_gpu(array: Any) -> bool:
    device = dlpack.device_type(array)
    if device is None:
        return hasattr(array, "__cuda_array_interface__")
    return device in (dlpack.CUDA, dlpack.CUDA_MANAGED)


register(
    EngineFamily(
        "cuda",
        f"{__name__}.engine",
        {"cuda": 20},
        "a CUDA stream",
        lambda where: any(hasattr(where, name) for name in ("__cuda_stream__", "cuda_stream", "ptr")),
    ),
    ArrayFamily("CuPy", f"{__name__}.cupy_arrays", ("cupy.ndarray",), _is_on_a_gpu),
)
