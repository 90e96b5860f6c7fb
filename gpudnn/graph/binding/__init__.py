"""Skips a fused function's Python, where nothing could tell that it did not run.

The function is first *rehearsed* in a sandbox, which mirrors all that it reads and lets no effect out. That writes a
*bound call*: one straight-line function that checks those values, launches the kernels, and repeats the assignments.
"""
