"""Convolution and matmul. A matmul is a convolution with no window, so they share every kernel but `depthwise`."""
