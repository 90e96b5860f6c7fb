"""Engines compile, cache and launch kernels, and know the arrays that live on their devices."""
