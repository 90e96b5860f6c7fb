"""Attention on NVIDIA's tensor cores."""
