"""Attention in one pass over the keys: a product, an online softmax and another product for each block of them.

CPUs, GPUs and each kind of matrix unit have a pipeline, which multiplies with the GEMM's unit for that hardware.
They share the problem, its tiling, the scoring, the softmax, and the merging of keys that were split.
"""
