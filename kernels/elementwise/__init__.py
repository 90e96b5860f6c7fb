"""Kernels that are an epilogue and nothing else: binary, eltwise, reorder and zero padding."""
