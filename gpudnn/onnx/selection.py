"""The operators that sort, select and scatter, as a detector does last. They run on the host, between two captures."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.onnx.shapes import positions
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import Value, checked_axis

_COMBINE: Any = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

operator("NonZero", "host")(lambda x: np.argwhere(x).T.astype(np.int64))
operator("Compress", "host")(lambda x, condition, *, axis=None: np.compress(condition, x, axis))


@operator("TopK", "host", "k")
def top_k(x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Value:
    """Of equal values, the first comes first."""
    size, count = x.shape[checked_axis(axis, x.ndim)], np.ravel(k).item()
    if not 0 <= count <= size:
        raise ValueError(f"k is {count}, but axis {axis} has {size} elements")
    order = np.argsort(np.flip(x, axis) if largest else x, axis, kind="stable")
    indices = np.take(size - 1 - np.flip(order, axis) if largest else order, np.arange(count), axis)
    return np.take_along_axis(x, indices, axis), indices.astype(np.int64)


def _scatter(x: Value, index: tuple[Value, ...], updates: Value, reduction: str) -> Value:
    x = x.copy()
    if reduction == "none":
        x[index] = updates
    else:
        _COMBINE[reduction].at(x, index, updates)
    return x


@operator("ScatterND", "host")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return _scatter(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


@operator("ScatterElements", "host")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none") -> Value:
    index = (indices if a == checked_axis(axis, x.ndim) else positions(indices.shape, a) for a in range(x.ndim))
    return _scatter(x, tuple(index), updates, reduction)


@operator("NonMaxSuppression", "host")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value = None,
    overlap: Value = None,
    least: Value = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Rows of (image, class, box): at `most` so many of each class, which score over `least` and `overlap` no more."""
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas, kept = (high - low).prod(-1), []
    for image, kind in np.ndindex(scores.shape[:2]):
        left = np.argsort(-scores[image, kind], kind="stable")
        left = left if least is None else left[scores[image, kind, left] > least]
        for _ in range(0 if most is None else min(most.item(), left.size)):
            if not left.size:
                break
            best, left = left[0], left[1:]
            kept.append((image, kind, best))
            sides = np.minimum(high[image, best], high[image, left]) - np.maximum(low[image, best], low[image, left])
            common = sides.clip(0).prod(-1)
            left = left[
                ~(common / (areas[image, best] + areas[image, left] - common) > (0 if overlap is None else overlap))
            ]
    return np.array(kept, np.int64).reshape(-1, 3)
