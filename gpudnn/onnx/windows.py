"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from gpudnn.api import functions
from gpudnn.api.reductions import reduce
from gpudnn.descriptors.types import f32, f64
from gpudnn.graph.layouts import LEAST_CHANNELS
from gpudnn.onnx.shapes import Ints
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import SETTINGS, Value, along, apply, broadcast, cast, concatenate, lazy, reshape, type_of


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
    return ("nwc", "nhwc", "ndhwc")[rank - 3] if channels >= LEAST_CHANNELS and 3 <= rank <= 5 else None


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


@operator("recognized.ConvSum")
def sum_of_pointwise(weights: Value, bias: Value, *sources: Value, strides: Sequence[Ints]) -> Value:
    """The sum of 1x1 convolutions is one convolution of their sources side by side."""
    parts = [*map(lazy, sources)]
    for number, steps in enumerate(strides):
        for axis, step in enumerate(steps, 2):
            parts[number] = along(parts[number], axis, slice(None, None, step))
    images, *pixels = np.broadcast_shapes(*((x.shape[0], *x.shape[2:]) for x in parts))
    return conv(concatenate([broadcast(x, (images, x.shape[1], *pixels)) for x in parts], 1), weights, bias)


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


@operator("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1) -> Value:
    wide = cast(x := lazy(x), f64 if type_of(x) is f64 else f32)
    squares = reshape(apply("square", wide), (x.shape[0], 1, x.shape[1], prod(x.shape[2:])))
    means = average_pool(squares, kernel_shape=(size, 1), auto_pad="SAME_UPPER", count_include_pad=1)
    factor = apply("power", apply("linear", reshape(means, x.shape), alpha, bias), -beta)
    return cast(apply("mul", wide, factor), type_of(x))


operator("GlobalAveragePool")(lambda x: reduce("mean", lazy(x), tuple(range(2, x.ndim)), keepdims=True))
operator("GlobalMaxPool")(lambda x: reduce("max", lazy(x), tuple(range(2, x.ndim)), keepdims=True))
