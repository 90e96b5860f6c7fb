"""The GEMM on NVIDIA's f64 tensor cores."""
