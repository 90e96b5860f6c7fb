"""gpudnn's kernels. The engines share all but the GEMM's main loops. docs/architecture.md explains how to read them."""
