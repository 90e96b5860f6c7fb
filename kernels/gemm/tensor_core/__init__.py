"""Convolution and matmul on NVIDIA's tensor cores: the only kernels that belong to one vendor."""
