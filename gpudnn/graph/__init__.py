"""Several operations at once: tracing, fusion, shared memory and capture."""
