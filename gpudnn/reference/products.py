"""Convolution in all its directions, and matmul. A convolution is one matrix product per tap."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.window import Padding, PerAxis, Window, make_windows, padding_pairs, per_axis
from gpudnn.reference.epilogue import apply_post, per_channel, quantize
from gpudnn.reference.formulas import evaluate
from gpudnn.reference.taps import NUMPY_MODES, Index, taps
from gpudnn.reference.values import Array, exact_factors, load, real, settle


@np.errstate(all="ignore")
def conv(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    quant: Quant | None = None,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    x, w, exact = exact_factors(_centred(src, quant, channel_axis=1), weights, np.size(weights))
    w = w.reshape(_grouped(np.shape(weights), x.ndim, groups))
    windows = make_windows(x.shape[2:], w.shape[3:], stride, padding, dilation)
    if padding_mode != "zeros":
        mode = NUMPY_MODES[padding_mode]
        x = np.pad(x, [(0, 0), (0, 0), *((window.before, max(window.after, 0)) for window in windows)], mode)
        windows = make_windows(x.shape[2:], w.shape[3:], stride, [(0, min(v.after, 0)) for v in windows], dilation)
    dst = np.zeros((len(x), prod(w.shape[:2]), *(window.outputs for window in windows)), x.dtype)
    sums = _matrices(dst, len(w))
    for tap, patch in _patches(x, windows):
        sums += np.ascontiguousarray(w[tap]) @ _matrices(patch, len(w))
    return _finish(exact(dst), (src, weights, bias), quant, post, dtype, out, channel_axis=1)


def conv_transpose(
    src: Any,
    weights: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    """The transpose of `conv`. With `padding="same"`, each axis grows by the factor of its stride."""
    shape = _grouped(np.shape(weights), np.ndim(src), groups)
    windows = _transposed_windows(np.shape(src)[2:], shape[3:], stride, padding, dilation)
    grown = [
        replace(window, size=window.size + extra, after=window.after - extra)
        for window, extra in zip(windows, per_axis("output_padding", output_padding, len(windows)), strict=True)
    ]
    sums = _scatter(src, np.reshape(weights, shape), grown)
    return _finish(sums, (src, weights, bias), None, post, dtype, out, channel_axis=1)


def conv_backward_data(
    diff_dst: Any,
    weights: Any,
    src_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    w = np.reshape(weights, _grouped(np.shape(weights), len(src_shape), groups))
    return settle(_scatter(diff_dst, w, make_windows(src_shape[2:], w.shape[3:], stride, padding, dilation)))


@np.errstate(all="ignore")
def conv_backward_weights(
    src: Any,
    diff_dst: Any,
    weights_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> tuple[Array, Array]:
    """The gradients of the weights and of the bias."""
    x, dy, exact = exact_factors(src, diff_dst, np.size(diff_dst))
    dw = np.zeros(_grouped(weights_shape, x.ndim, groups), x.dtype)
    dy = _matrices(dy, len(dw))
    for tap, patch in _patches(x, make_windows(x.shape[2:], dw.shape[3:], stride, padding, dilation)):
        for gradient, image in zip(dy, _matrices(patch, len(dw)), strict=True):
            dw[tap] += gradient @ image.swapaxes(1, 2)
    return settle(exact(dw.reshape(weights_shape))), settle(exact(dy.sum(axis=(0, 3)).ravel()))


@np.errstate(all="ignore")
def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    quant: Quant | None = None,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    left, right, exact = exact_factors(_centred(a, quant, channel_axis=-1), b, np.shape(a)[-1])
    return _finish(exact(left @ right), (a, b, bias), quant, post, dtype, out, channel_axis=-1)


def _centred(src: Any, quant: Quant | None, channel_axis: int) -> Array:
    x = load(src)
    return x if quant is None else evaluate("sub", x, per_channel(quant.src_zero_point, x.ndim, channel_axis))


@np.errstate(all="ignore")
def _finish(
    sums: Array,
    inputs: Sequence[Any],
    quant: Quant | None,
    post: Sequence[PostOp],
    dtype: Any,
    out: Any,
    channel_axis: int,
) -> Array:
    """From sums of products, which it may overwrite, to the result. `inputs` are the two factors and the bias."""
    if quant is not None:
        sums = real(sums)
        sums *= real(per_channel(quant.src_scale, sums.ndim, channel_axis))
        sums *= real(per_channel(quant.weights_scale, sums.ndim, channel_axis))
    if (bias := inputs[2]) is not None:
        sums = evaluate("add", sums, per_channel(bias, sums.ndim, channel_axis))
    result = apply_post(sums, post, out, channel_axis, inputs)
    return result if quant is None else quantize(result, quant, dtype, out, channel_axis)


def _grouped(weights_shape: Sequence[int], rank: int, groups: int) -> tuple[int, ...]:
    """`(groups, OC / groups, IC / groups, *K)`, for weights with or without a group axis."""
    if len(weights_shape) > rank:
        return tuple(weights_shape)
    return (groups, weights_shape[0] // groups, *weights_shape[1:])


def _matrices(tensor: Array, groups: int) -> Array:
    """A channels-by-positions matrix for each image and group."""
    return tensor.reshape(len(tensor), groups, tensor.shape[1] // groups, prod(tensor.shape[2:]))


def _patches(x: Array, windows: Sequence[Window]) -> Iterator[tuple[Index, Array]]:
    """Each tap, with what it reads at every output. One buffer serves them all in turn."""
    patch = np.empty((*x.shape[:2], *(window.outputs for window in windows)), x.dtype)
    for tap, outputs, positions in taps(windows):
        patch.fill(0)
        patch[outputs] = x[positions]
        yield tap, patch


@np.errstate(all="ignore")
def _scatter(diff_dst: Any, weights: Array, windows: Sequence[Window]) -> Array:
    """Each output, sent back through the weights to the positions that it read. So no zero is multiplied."""
    dy, w, exact = exact_factors(diff_dst, weights, weights.size)
    leading = (len(dy), len(w) * w.shape[2])
    dx = np.zeros((*leading, *(window.size for window in windows)), dy.dtype)
    matrices = _matrices(dy, len(w))
    for tap, outputs, positions in taps(windows):
        shares = np.ascontiguousarray(w[tap].swapaxes(1, 2)) @ matrices
        dx[positions] += shares.reshape(*leading, *(window.outputs for window in windows))[outputs]
    return exact(dx)


def _transposed_windows(
    outputs: Sequence[int], kernel: Sequence[int], stride: PerAxis, padding: Padding, dilation: PerAxis
) -> Sequence[Window]:
    """The windows of the convolution whose result has the sizes `outputs`."""
    axes = len(outputs)
    strides, dilations = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    if isinstance(padding, str) and padding == "same":
        return make_windows([o * s for o, s in zip(outputs, strides, strict=True)], kernel, stride, padding, dilation)
    columns = zip(outputs, kernel, strides, dilations, padding_pairs(padding, axes), strict=True)
    return [
        Window((o - 1) * s + (k - 1) * d + 1 - before - after, k, s, d, before, after)
        for o, k, s, d, (before, after) in columns
    ]
