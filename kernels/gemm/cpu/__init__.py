"""The CPU's GEMM, whose tile of accumulators stays in vector registers."""
