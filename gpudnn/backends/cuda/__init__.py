"""The CUDA engine, for NVIDIA's GPUs, and CuPy's arrays."""
