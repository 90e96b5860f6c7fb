"""Kernels that are an epilogue and little else: streams, transposes, pad, take, concat and resize."""
