"""Where the taps of a sliding window meet the data, as slices."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from gpudnn.descriptors.window import Window

Index = tuple[Any, ...]
NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "symmetric": "symmetric", "replicate": "edge", "circular": "wrap"}


def axis_taps(window: Window) -> Iterator[tuple[slice, slice]]:
    """For each tap, the outputs at which it reads data rather than padding, and the positions that it reads."""
    size, stride, outputs = window.uncropped, window.stride, window.outputs
    for tap in range(window.kernel):
        shift = tap * window.dilation - window.before  # Output o reads position o * stride + shift.
        first = max(0, -(shift // stride))
        stop = max(first, min(outputs, (size - 1 - shift) // stride + 1))
        yield slice(first, stop), slice(first * stride + shift, stop * stride + shift, stride)


def taps(windows: Sequence[Window]) -> Iterator[tuple[Index, Index, Index]]:
    """For each tap of a whole kernel: an index into the weights, the outputs and the data, over their last axes."""
    for choice in itertools.product(*(enumerate(axis_taps(window)) for window in windows)):
        tap, slices = zip(*choice, strict=True)
        outputs, positions = zip(*slices, strict=True)
        yield (..., *tap), (..., *outputs), (..., *positions)
