"""The SYCL engine, for Intel's GPUs and CPUs, and dpnp's arrays."""

from gpudnn.backends.sycl.opencl import register_cpu_runtime
from gpudnn.runtime import dlpack
from gpudnn.runtime.registry import ArrayFamily, EngineFamily, register

register(
    EngineFamily(
        "sycl",
        f"{__name__}.engine",
        {"sycl:gpu": 10, "sycl:cpu": 50},
        "a dpctl.SyclQueue, an XPU stream",
        lambda where: (
            type(where).__name__ == "SyclQueue" or (hasattr(where, "sycl_queue") and hasattr(where, "wait_stream"))
        ),
    ),
    ArrayFamily(
        "dpnp",
        f"{__name__}.dpnp_arrays",
        ("dpnp.dpnp_array", "dpnp.usm_ndarray", "dpctl.usm_ndarray"),
        lambda array: dlpack.device_type(array) == dlpack.ONEAPI,
    ),
)
register_cpu_runtime()
