"""What the tests with torch share. Importing it skips them where torch is missing."""

import importlib

import numpy as np
import pytest

torch = pytest.importorskip("torch")
fast = importlib.import_module("gpudnn.torch")
F = torch.nn.functional


def leaves(device, *shapes):
    generator = np.random.default_rng(0)
    return [torch.tensor(generator.normal(size=shape), device=device, requires_grad=True) for shape in shapes]
