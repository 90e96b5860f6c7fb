"""Attention in one pass over the keys: a product, an online softmax and another product for each block of them.

There is a kernel for CPUs, one for any GPU, and one for NVIDIA's tensor cores. They multiply with the GEMM's units.
"""
