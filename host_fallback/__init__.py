"""The host engine: the same kernels as native code, on CPU threads, with no driver."""
