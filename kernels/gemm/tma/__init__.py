"""Hopper's pipeline: persistent work-groups, in which the Tensor Memory Accelerator (TMA) moves every tile."""
