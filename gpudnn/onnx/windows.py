"""Convolution, pooling and resizing."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from gpudnn.api import functions, shaping
from gpudnn.api.reductions import reduce
from gpudnn.descriptors.types import f32
from gpudnn.onnx.shapes import Ints, gather
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import SETTINGS, Value, apply, cast, checked_axis, checked_shape, lazy, per_axis, type_of

_LEAST_CHANNELS = 8  # for which channels-last is faster


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _geometry(x: Value, kernel: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> dict[str, Any]:
    """The keywords of gpudnn's functions."""
    rank = x.ndim - 2
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], kernel, strides, dilations, strict=True)
        padding = [_halves(max((k - 1) * d - (n - 1) % s, 0), auto_pad) for n, k, s, d in axes]
    return {"stride": strides, "dilation": dilations, "padding": padding}


def _layout(rank: int, channels: int) -> str | None:
    return ("nwc", "nhwc", "ndhwc")[rank - 3] if channels >= _LEAST_CHANNELS and 3 <= rank <= 5 else None


@operator("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    **options: Any,
) -> Value:
    options |= _geometry(x, weights.shape[2:], auto_pad, pads, strides, dilations)
    options |= {"groups": group, "math": SETTINGS.get().math, "layout": _layout(x.ndim, weights.shape[0])}
    return functions.conv(lazy(x), lazy(weights), lazy(bias), **options)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    options, rank = _geometry(x, (), "NOTSET", pads, strides, dilations), x.ndim - 2
    axes = zip(x.shape[2:], weights.shape[2:], options["stride"], options["dilation"], strict=True)
    for axis, (n, k, s, d) in enumerate(axes):
        (before, after), extra = options["padding"][axis], output_padding[axis] if output_padding else 0
        if output_shape or auto_pad.startswith("SAME"):
            total = (n - 1) * s + extra + (k - 1) * d + 1 - (output_shape[axis - rank] if output_shape else n * s)
            before, after = _halves(total, auto_pad) if total > 0 else (0, total)
        options["padding"][axis] = before, after - extra
    options |= {"groups": group, "math": SETTINGS.get().math, "layout": _layout(x.ndim, weights.shape[1] * group)}
    return functions.conv_transpose(lazy(x), lazy(weights), lazy(bias), **options)


@operator("MaxPool", storage_order=0)
def max_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    outputs: int,
) -> Value:
    options = _geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    options |= {"ceil_mode": bool(ceil_mode) and auto_pad == "NOTSET", "return_indices": outputs > 1}
    found = functions.max_pool(lazy(x), kernel_shape, **options)
    if outputs == 1:
        return found
    planes = np.arange(prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return found[0], apply("add", found[1], planes * prod(x.shape[2:]))


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    options = _geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    options |= {"ceil_mode": bool(ceil_mode) and auto_pad == "NOTSET", "count_include_pad": bool(count_include_pad)}
    return functions.avg_pool(lazy(x), kernel_shape, **options)


operator("GlobalAveragePool")(lambda x: reduce("mean", lazy(x), tuple(range(2, x.ndim)), keepdims=True))
operator("GlobalMaxPool")(lambda x: reduce("max", lazy(x), tuple(range(2, x.ndim)), keepdims=True))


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
