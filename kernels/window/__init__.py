"""Kernels that slide a window: pooling and depthwise convolution, forward and backward, and image filters."""
