"""Reductions along an axis, and the kernels that are built on them."""
