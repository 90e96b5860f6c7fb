"""The host engine: the same kernels as native code, on CPU threads, with no driver."""

from gpudnn.runtime import dlpack
from gpudnn.runtime.registry import ArrayFamily, EngineFamily, register

register(
    EngineFamily("host", f"{__name__}.engine", {"host": 100}, options=("threads",)),
    ArrayFamily(
        "NumPy",
        f"{__name__}.numpy_arrays",
        ("numpy.ndarray",),
        lambda array: dlpack.device_type(array) in (dlpack.CPU, dlpack.CUDA_HOST),
    ),
)
