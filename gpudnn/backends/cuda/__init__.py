"""The CUDA engine, for NVIDIA's GPUs, and CuPy's arrays."""

from gpudnn.runtime import dlpack
from gpudnn.runtime.registry import ArrayFamily, EngineFamily, register

register(
    EngineFamily(
        "cuda",
        f"{__name__}.engine",
        {"cuda": 20},
        "a CUDA stream",
        lambda where: any(hasattr(where, name) for name in ("__cuda_stream__", "cuda_stream", "ptr")),
    ),
    ArrayFamily(
        "CuPy",
        f"{__name__}.cupy_arrays",
        ("cupy.ndarray",),
        lambda array: (
            dlpack.device_type(array) in (dlpack.CUDA, dlpack.CUDA_MANAGED)
            or hasattr(array, "__cuda_array_interface__")
        ),
    ),
)
