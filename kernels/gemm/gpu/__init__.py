"""The GEMM of any GPU, through work-group memory."""
