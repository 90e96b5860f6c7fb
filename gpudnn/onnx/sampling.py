"""Sampling an image: on a regular grid, or at given points."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product
from math import prod

import numpy as np

from gpudnn.api import shaping
from gpudnn.descriptors.types import f32, f64
from gpudnn.graph.library.table import checked_axis
from gpudnn.onnx.elementwise import clip
from gpudnn.onnx.shapes import Ints, gather, gather_points
from gpudnn.onnx.shapes import positions as indices_along
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import (
    Value,
    along,
    apply,
    cast,
    checked_shape,
    lazy,
    per_axis,
    reshape,
    transpose,
    type_of,
)


def _source_positions(size: int, outputs: int, scale: float, transformation: str) -> Value:
    at, length = np.arange(outputs, dtype=np.float64), size * scale
    centres = (at + 0.5) / scale - 0.5
    formulas = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + size / 2 * (1 - outputs / length),
        "pytorch_half_pixel": centres * (outputs > 1),
        "align_corners": at * (size - 1) / max(outputs - 1, 1),
        "asymmetric": at / scale,
        "tf_half_pixel_for_nn": centres + 0.5,
    }
    return formulas[transformation]


def _nearest(positions: Value, nearest_mode: str) -> Value:
    """A position that misses a tie only by a rounding error is that tie."""
    at = positions.round(9)
    ways = {"floor": np.floor(at), "ceil": np.ceil(at), "round_prefer_ceil": np.floor(at + 0.5)}
    return ways.get(nearest_mode, np.ceil(at - 0.5)).astype(np.int64)


def _filter(positions: Value, size: int, stretch: float, cubic: float | None, excludes_outside: int) -> Value:
    """The source's indices and their weights, each as (taps, outputs)."""
    reach = int(np.ceil((1 if cubic is None else 2) * stretch))
    indices = np.floor(positions).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(indices - positions) / stretch
    weights = np.maximum(1 - d, 0)
    if cubic is not None:
        weights = np.where(
            d <= 1, ((cubic + 2) * d - cubic - 3) * d * d + 1, (((d - 5) * d + 8) * d - 4) * cubic * (d < 2)
        )
    weights *= (indices >= 0) & (indices < size) if excludes_outside else 1
    return indices.clip(0, size - 1), weights / weights.sum(0)


def _as_primitive(x: Value, shape: Ints, positions: dict[int, Value], is_nearest: bool) -> Value:
    """The result of `dnn.resize`, if that samples the same positions. Otherwise None."""

    def agree(transformation: str) -> bool:
        for axis, wanted in positions.items():
            size, outputs = x.shape[axis], shape[axis]
            found = _source_positions(size, outputs, outputs / size, transformation)
            if (is_nearest and outputs % size) or not np.allclose(
                _nearest(found, "floor") if is_nearest else found, wanted, 0
            ):
                return False
        return True

    if 3 <= x.ndim <= 5 and min(positions, default=0) >= 2:
        for transformation in ("asymmetric",) if is_nearest else ("half_pixel", "align_corners"):
            if agree(transformation):
                mode, aligns = "nearest" if is_nearest else "linear", transformation == "align_corners"
                return shaping.resize(lazy(x), shape[2:], mode=mode, align_corners=aligns, dtype=type_of(lazy(x)))
    return None


@operator("Resize", static="scales sizes", extrapolation_value=0.0)
def resize(
    x: Value,
    roi: Value = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """What `dnn.resize` lacks is a weighted sum of gathers along each axis."""
    axes, shape = [checked_axis(axis, x.ndim) for axis in axes or range(x.ndim)], list(x.shape)
    if sizes:
        scales = [size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(axes)
    changes = {axis: scale for axis, scale in zip(axes, scales or (), strict=True) if scale != 1}
    for axis, scale in changes.items():
        shape[axis] = int(x.shape[axis] * scale + 0.5) if sizes else int(np.float32(x.shape[axis] * scale))
    if not prod(checked_shape(shape)):
        return np.empty(shape, x.dtype)
    positions = {
        axis: _source_positions(x.shape[axis], shape[axis], scale, coordinate_transformation_mode)
        for axis, scale in changes.items()
    }
    if mode == "nearest":
        positions = {axis: _nearest(at, nearest_mode).clip(0, x.shape[axis] - 1) for axis, at in positions.items()}
    is_plain = mode == "nearest" or (mode == "linear" and not antialias and type_of(x).is_float)
    if is_plain and (found := _as_primitive(x, shape, positions, mode == "nearest")) is not None:
        return found
    dtype = type_of(x := lazy(x))
    for axis, at in positions.items():
        if mode == "nearest":
            x = gather(x, at, axis=axis)
            continue
        stretch, cubic = max(1 / changes[axis], 1) if antialias else 1, cubic_coeff_a if mode == "cubic" else None
        source, taps = (
            x if dtype.is_float else cast(x, f32),
            _filter(at, x.shape[axis], stretch, cubic, exclude_outside),
        )
        for tap, (indices, weights) in enumerate(zip(*taps, strict=True)):
            term = apply("mul", gather(source, indices, axis=axis), per_axis(weights, axis, x.ndim))
            x = apply("add", x, term) if tap else term
    return cast(x, dtype)


def _source_coordinates(at: Value, size: int, aligns_corners: int, padding_mode: str) -> Value:
    """From [-1, 1] to pixels, mirrored or clamped if the padding is not zeros."""
    span, start = (size - 1, 0.0) if aligns_corners else (size, -0.5)
    at = apply("mul", apply("add", at, 1), span / 2)
    if padding_mode == "reflection" and span:
        at = apply("sub", span, apply("abs", apply("sub", apply("remainder", at, 2 * span), span)))
    at = apply("add", at, start)
    return clip(at, -2, size + 1) if padding_mode == "zeros" else clip(at, 0, size - 1)


@operator("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    """Each corner is a gather of whole pixels, with its weight."""
    rank, dtype, total = x.ndim - 2, type_of(x := lazy(x)), None
    pixels, sides = transpose(x, (0, *range(2, x.ndim), 1)), []
    for axis, size in enumerate(x.shape[2:]):
        at = cast(along(lazy(grid), rank + 1, rank - 1 - axis), f64 if dtype is f64 else f32)
        at = _source_coordinates(at, size, align_corners, padding_mode)
        low = apply("round" if mode == "nearest" else "floor", at)
        fraction, side = apply("sub", at, low), []
        taps = [(low, apply("sub", 1, fraction)), (apply("add", low, 1), fraction)]
        for index, weight in [(low, 1)] if mode == "nearest" else taps:
            inside = apply("fmin", apply("fmax", index, 0), size - 1)
            side.append((inside, apply("mul", cast(apply("eq", inside, index), type_of(at)), weight)))
        sides.append(side)
    for corner in product(*sides):
        indices, weights = zip(*corner, strict=True)
        weight = reshape(reduce(partial(apply, "mul"), weights), (*grid.shape[:-1], 1))
        term = apply("mul", weight, gather_points(pixels, [indices_along(grid.shape[:-1], 0), *indices]))
        total = term if total is None else apply("add", total, term)
    return transpose(cast(total, dtype), (0, rank + 1, *range(1, rank + 1)))
