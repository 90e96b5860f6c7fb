"""Matrix products, in floats and in quantized integers."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from gpudnn.api import functions
from gpudnn.api.attention import attention
from gpudnn.api.reductions import reduce
from gpudnn.descriptors.attributes import Quant
from gpudnn.descriptors.types import DataType, f32, s8, s16, s32, u8
from gpudnn.onnx.elementwise import clip
from gpudnn.onnx.shapes import gather
from gpudnn.onnx.table import OPERATORS, operator
from gpudnn.onnx.values import (
    SETTINGS,
    Value,
    along,
    apply,
    cast,
    checked_axis,
    is_known,
    lazy,
    per_axis,
    reshape,
    transpose,
    type_of,
)
from gpudnn.onnx.windows import conv


@operator("MatMul")
def matmul(a: Value, b: Value, **options: Any) -> Value:
    options.setdefault("dtype", type_of(a := lazy(a)))
    return functions.matmul(a, lazy(b), math=SETTINGS.get().math, **options)


def _swapped(x: Value, a: int, b: int) -> Value:
    axes = list(range(x.ndim))
    axes[a], axes[b] = axes[b], axes[a]
    return transpose(x, axes)


@operator("Gemm")
def gemm(
    a: Value, b: Value, c: Value = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Value:
    y = matmul(_swapped(lazy(a), -2, -1) if transA and a.ndim > 1 else a, _swapped(lazy(b), 0, 1) if transB else b)
    y = y if alpha == 1 else apply("mul", y, alpha)
    return y if c is None or not beta else apply("add", y, c if beta == 1 else apply("mul", c, beta))


@operator("Attention", outputs=1, softcap=0.0, left_window_size=-1, right_window_size=-1)
def attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 1,
) -> Value:
    """With three axes, the heads lie side by side in the last. Keys beyond the mask's end are masked."""
    is_merged, (q, k, v) = q.ndim == 3, map(lazy, (q, k, v))
    if is_merged:
        counts = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (_swapped(reshape(x, (*x.shape[:2], heads, -1)), 1, 2) for x, heads in counts)
    if mask is not None and mask.ndim and mask.shape[-1] > 1:
        k, v = (along(x, 2, slice(mask.shape[-1])) for x in (k, v))
    options: Any = {"mask": lazy(mask), "causal": bool(is_causal), "scale": scale, "dtype": type_of(q)}
    y = attention(q, k, v, **options, layout="acbd" if is_merged else None)
    return reshape(_swapped(y, 1, 2), (y.shape[0], y.shape[2], -1)) if is_merged else y


@operator("recognized.Attention")
def attend_by_parts(
    q: Value,
    q_factor: Value,
    keys: Value,
    k_factor: Value,
    v: Value,
    mask: Value,
    *,
    scale: float,
    opset: int,
    axis: int | None = None,
) -> Value:
    """`softmax(scale * (q * q_factor) @ (keys * k_factor) + mask) @ v`, in any shapes. Its heads are merged next.

    `dnn.attention` gives zeros for a masked row where these operators give NaN, and has no narrow weights for `v`.
    """
    sides = [q, keys]
    for side, factor in enumerate((q_factor, k_factor)):
        if factor is not None and is_known(factor) and factor.size == 1 and factor.ndim <= sides[side].ndim:
            scale *= factor.item()
        elif factor is not None:
            sides[side] = apply("mul", sides[side], factor)
    q, keys, v = map(lazy, (*sides, v))
    has_heads = all(x.ndim == 4 and x.shape[:2] == q.shape[:2] for x in (q, keys, v))
    layout, is_strict = "acbd" if has_heads and getattr(mask, "ndim", 0) <= 4 else None, SETTINGS.get().math == "strict"
    is_last = axis in (-1, 3) or (axis is None and opset >= 13)
    if has_heads and is_last and mask is None and type_of(q).bits >= 32 and is_strict:
        return attention(q, _swapped(keys, 2, 3), v, scale=scale, layout=layout)
    scores = apply("mul", matmul(q, keys), scale)
    scores = scores if mask is None else apply("add", scores, mask)
    return matmul(OPERATORS["Softmax"].function(scores, axis=axis, opset=opset), v, layout=layout)


def _labels(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """Those of each operand's axes and of the result's, with digits in place of an ellipsis."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = list(zip(left.split(","), ranks, strict=True))
    digits = "0123456789"[: max(rank - len(term) + 3 if "..." in term else 0 for term, rank in terms)]
    once = "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    operands = [term.replace("...", digits[len(digits) - (rank - len(term) + 3) :]) for term, rank in terms]
    return operands, right.replace("...", digits) if arrow else digits + once


def _arranged(x: Value, labels: str, kept: str) -> Value:
    """With the axes `kept`, in that order. It takes the diagonal of a label that repeats, and sums over the others."""
    while label := next((c for c in labels if labels.count(c) > 1), ""):
        pair = labels.index(label), labels.rindex(label)
        others, size = [axis for axis in range(x.ndim) if axis not in pair], x.shape[pair[0]]
        x = reshape(transpose(x, (*pair, *others)), (-1, *(x.shape[axis] for axis in others)))
        x, labels = gather(x, np.arange(size) * (size + 1)), label + "".join(labels[axis] for axis in others)
    if summed := tuple(axis for axis, label in enumerate(labels) if label not in kept):
        x = reduce("sum", x, summed, dtype=type_of(x))
    return transpose(x, [*map([label for label in labels if label in kept].index, kept)])


@operator("Einsum")
def einsum(*operands: Value, equation: str) -> Value:
    """From left to right, each pair is one batched product."""
    (own, *terms), result = _labels(equation, [x.ndim for x in operands])
    x = lazy(operands[0])
    for position, (y, theirs) in enumerate(zip(map(lazy, operands[1:]), terms, strict=True)):
        needed = result + "".join(terms[position + 1 :])
        batch, depth, rows, columns = (
            "".join(c for c in dict.fromkeys(own + theirs) if (c in own, c in theirs, c in needed) == way)
            for way in ((True, True, True), (True, True, False), (True, False, True), (False, True, True))
        )
        x, y, n = _arranged(x, own, batch + rows + depth), _arranged(y, theirs, batch + depth + columns), len(batch)
        m, k = x.shape[n : n + len(rows)], y.shape[n + len(depth) :]
        x = matmul(reshape(x, (*x.shape[:n], prod(m), -1)), reshape(y, (*y.shape[:n], -1, prod(k))))
        x, own = reshape(x, (*x.shape[:n], *m, *k)), batch + rows + columns
    return _arranged(x, own, result)


# Quantization.


def _spread(parameter: Value, like: Value, axis: int, block_size: int) -> Value:
    """A scale or a zero point, so that it broadcasts to the tensor."""
    if not block_size:
        return per_axis(parameter, axis, like.ndim) if parameter.size != 1 else reshape(parameter, ())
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
    y = apply("round", apply("div", cast(x, f32), _spread(scale, x, axis, block_size)))
    if not _is_zero(zero_point):
        y = apply("add", y, cast(_spread(zero_point, x, axis, block_size), f32))
    return cast(clip(y, dtype.lowest, dtype.highest), dtype)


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
