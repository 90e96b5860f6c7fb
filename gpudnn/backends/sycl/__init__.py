"""The SYCL engine, for Intel's GPUs and CPUs, and dpnp's arrays."""
