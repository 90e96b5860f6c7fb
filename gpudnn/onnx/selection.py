"""The operators that sort, select and scatter, as a detector does last. They run on the host, between two captures."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.graph.library.table import checked_axis
from gpudnn.onnx.shapes import positions
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import Value, checked_shape

_MOST_SAMPLES = 4096  # along one axis of a bin, so that an absurd region cannot exhaust the memory
_COMBINE: Any = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}

operator("NonZero", "host")(lambda x: np.argwhere(x).T.astype(np.int64))
operator("Compress", "host")(lambda x, condition, *, axis=None: np.compress(condition, x, axis))


@operator("TopK", "host", "k")
def top_k(x: Value, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Value:
    """Of equal values, the first comes first."""
    size, count = x.shape[checked_axis(axis, x.ndim)], np.ravel(k).item()
    if not 0 <= count <= size:
        raise ValueError(f"k is {count}, but axis {axis} has {size} elements")
    lines = np.moveaxis(x, axis, -1)
    indices = np.empty((*lines.shape[:-1], count), np.int64)
    for at in np.ndindex(indices.shape[:-1] if count else (0,)):  # only those that reach the k-th value are sorted
        line, rank = lines[at], size - count if largest else count - 1
        bound = np.partition(line, rank)[rank]
        found = np.flatnonzero(~(line < bound))[::-1] if largest else np.flatnonzero(~(line > bound))
        indices[at] = found[np.argsort(line[found], kind="stable")][:: -1 if largest else 1][:count]
    indices = np.moveaxis(indices, -1, axis)
    return np.take_along_axis(x, indices, axis), indices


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
        left = np.arange(scores.shape[2]) if least is None else np.flatnonzero(scores[image, kind] > least)
        left = left[np.argsort(-scores[image, kind, left], kind="stable")]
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


def _bin_weights(start: float, length: float, bins: int, samples: int, size: int) -> tuple[slice, Value]:
    """Along one axis, the pixels that a region reads, and their weights in each bin's mean of linear interpolations."""
    samples = samples or int(np.clip(np.nan_to_num(np.ceil(length / bins)), 0, _MOST_SAMPLES))
    at = start + (np.arange(bins * samples) + 0.5) * length / (bins * max(samples, 1))
    is_inside = (at >= -1) & (at <= size)
    at = np.where(is_inside, at, start if 0 <= start < size else 0).clip(0, size - 1)
    pixels = slice(int(at.min(initial=size - 1)), min(int(at.max(initial=0)) + 2, size))
    weights = (1 - abs(at[:, None] - np.arange(size)[pixels])).clip(0) * is_inside[:, None]
    return pixels, weights.reshape(bins, samples, weights.shape[1]).sum(1) / max(samples, 1)


@operator("RoiAlign", "host", mode=b"avg")
def roi_align(
    x: Value,
    regions: Value,
    images: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Value:
    """A bin's mean is separable. Before opset 16 there is no shift by half a pixel, and no region under a pixel."""
    is_shifted = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    corners = regions.astype(np.float64).reshape(-1, 2, 2)[..., ::-1] * spatial_scale - 0.5 * is_shifted
    lengths = (corners[:, 1] - corners[:, 0]).clip(-np.inf if is_shifted else 1)
    y = np.empty(checked_shape((len(regions), x.shape[1], output_height, output_width)), x.dtype)
    dtype = np.promote_types(x.dtype, np.float32)
    pixels = np.ascontiguousarray(x.transpose(0, 2, 3, 1), dtype)
    for result, image, *sides in zip(y, images, corners[:, 0], lengths, strict=True):
        (rows, down), (columns, across) = map(_bin_weights, *sides, y.shape[2:], [sampling_ratio] * 2, x.shape[2:])
        narrowed = across.astype(dtype) @ pixels[image, rows, columns]
        result[:] = np.tensordot(down.astype(dtype), narrowed, 1).transpose(2, 0, 1)
    return y
