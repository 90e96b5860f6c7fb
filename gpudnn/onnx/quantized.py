"""Quantization, and products of quantized integers."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.api.reductions import reduce
from gpudnn.descriptors.attributes import Quant
from gpudnn.descriptors.types import DataType, f32, s8, s16, s32, u8
from gpudnn.graph.library.table import checked_axis
from gpudnn.onnx.elementwise import clip
from gpudnn.onnx.products import matmul
from gpudnn.onnx.shapes import gather
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import (
    SETTINGS,
    Value,
    apply,
    cast,
    is_known,
    lazy,
    per_axis,
    reshape,
    saturated,
    type_of,
)
from gpudnn.onnx.windows import conv


def _spread(parameter: Value, like: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, so that it broadcasts to the tensor."""
    if not block_size:
        return per_axis(parameter, axis, like.ndim)
    return gather(parameter, np.arange(like.shape[checked_axis(axis, like.ndim)]) // block_size, axis=axis)


def _is_zero(zero_point: Value) -> bool:
    return zero_point is None or (is_known(zero_point) and not zero_point.any())


@operator("QuantizeLinear", "fold", precision=0)
def quantize(
    x: Value,
    scale: Value,
    zero_point: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DataType | None = None,
    saturate: int = 1,
) -> Value:
    dtype = (output_dtype or u8) if zero_point is None else type_of(zero_point)
    y = apply("div", cast(x, f32), _spread(scale, x, axis, block_size))
    if not _is_zero(zero_point):
        y = apply("add", apply("round", y), cast(_spread(zero_point, x, axis, block_size), f32))
    return saturated(y, dtype)


@operator("DequantizeLinear", "fold")
def dequantize(
    x: Value,
    scale: Value,
    zero_point: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DataType | None = None,
) -> Value:
    y = cast(x, f32)
    if not _is_zero(zero_point):
        y = apply("sub", y, cast(_spread(zero_point, x, axis, block_size), f32))
    y, dtype = apply("mul", y, _spread(scale, x, axis, block_size)), output_dtype or type_of(scale)
    return cast(y, dtype if is_known(y) else SETTINGS.get().converted(dtype))


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> Value:
    x = cast(lazy(x), f32)
    low, high = apply("min", reduce("min", x), 0), apply("max", reduce("max", x), 0)
    scale = apply("where", apply("eq", low, high), 1, apply("div", apply("sub", high, low), 255))
    zero_point = quantize(apply("negative", low), scale)
    return quantize(x, scale, zero_point), scale, zero_point


def _centred(x: Value, zero_point: Value, axis: int) -> Value:
    """`x - zero_point`, in bytes if it is known to fit them."""
    if _is_zero(zero_point):
        return x
    zero_point = per_axis(zero_point, axis, x.ndim) if zero_point.ndim == 1 else zero_point
    x = apply("sub", cast(x, s16), cast(zero_point, s16))
    return cast(x, s8) if is_known(x) and s8.lowest <= x.min(initial=0) <= x.max(initial=0) <= s8.highest else x


def _with_zero_point(x: Value, zero_point: Value, axis: int) -> tuple[Value, dict[str, Any]]:
    """The source of an integer product, and the product's keywords. The kernels subtract a single zero point."""
    if _is_zero(zero_point) or zero_point.size != 1:
        return _centred(x, zero_point, axis), {"dtype": s32}
    given = zero_point.item() if is_known(zero_point) else reshape(zero_point, ())
    return x, {"dtype": s32, "quant": Quant(src_zero_point=given)}


@operator("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero_point: Value = None, b_zero_point: Value = None) -> Value:
    a, options = _with_zero_point(a, a_zero_point, -2)
    return matmul(a, _centred(b, b_zero_point, -1), **options)


@operator("ConvInteger")
def conv_integer(x: Value, w: Value, x_zero_point: Value = None, w_zero_point: Value = None, **window: Any) -> Value:
    x, options = _with_zero_point(x, x_zero_point, 1)
    return conv(x, _centred(w, w_zero_point, 0), **window, **options)


def _scaled(sums: Value, a_scale: Value, b_scale: Value) -> Value:
    return apply("mul", cast(sums, f32), apply("mul", cast(a_scale, f32), cast(b_scale, f32)))


@operator("QLinearMatMul")
def quantized_matmul(*inputs: Value) -> Value:
    a, a_scale, a_zero_point, b, b_scale, b_zero_point, *result = inputs
    a_scale = per_axis(a_scale, -2, 2) if a_scale.ndim == 1 else a_scale
    y = _scaled(matmul_integer(a, b, a_zero_point, b_zero_point), a_scale, b_scale)
    return quantize(y, *result, axis=-2)


@operator("QLinearConv")
def quantized_conv(*inputs: Value, **window: Any) -> Value:
    x, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, *bias = inputs
    sums = conv_integer(x, w, x_zero_point, w_zero_point, **window)
    sums = sums if not bias or bias[0] is None else apply("add", sums, per_axis(bias[0], 1, x.ndim))
    return quantize(_scaled(sums, x_scale, per_axis(w_scale, 1, x.ndim)), y_scale, y_zero_point)


@operator("recognized.Requantize")
def requantize(offset: Value, *terms: Value, low: float, high: float, zero_point: int, dtype: DataType) -> Value:
    """`offset` plus each pair's integers times their factor, clipped, rounded, and moved by the zero point."""
    y = offset
    for integers, factor in zip(terms[::2], terms[1::2], strict=True):
        y = apply("linear", cast(lazy(integers), f32), factor, y)
    y = clip(y, low if low + zero_point > dtype.lowest else None, high if high + zero_point < dtype.highest else None)
    return saturated(apply("add", apply("round", y), zero_point) if zero_point else y, dtype)
