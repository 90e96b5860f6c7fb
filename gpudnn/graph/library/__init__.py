"""The functions of NumPy, dpnp and CuPy that can be recorded."""
