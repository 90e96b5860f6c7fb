"""Convolution and matmul as batches of matrix products. A matmul is a convolution with no window."""
