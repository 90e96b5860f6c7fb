"""Convolution and pooling for torch's autograd, on CPU and CUDA tensors, which are used where they lie.

    from gpudnn import torch as fast

    fast.max_pool(fast.conv(x, weights, bias, padding=1).relu(), (2, 2)).sum().backward()

The keywords are those of `dnn.conv` and the rest. Only the gradients that are needed are computed, each in the type and
layout of its tensor. They cannot be differentiated again.
"""

# torch is optional, so its types are unknown here.
# mypy: allow-subclassing-any, allow-untyped-decorators

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from gpudnn.api import functions, gradients
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.window import Padding, PerAxis, transposed_windows

__all__ = ["avg_pool", "conv", "conv_transpose", "max_pool"]

Options = dict[str, Any]


def _like(desc: Desc) -> Options:
    return {"dtype": desc.dtype, "layout": str(desc.layout)}


def _save_factors(ctx: Any, src: Tensor, weights: Tensor) -> None:
    """Each factor is kept only if the other's gradient needs it."""
    needs_src, needs_weights = ctx.needs_input_grad[:2]
    ctx.src, ctx.weights = functions.describe(src), functions.describe(weights)
    ctx.save_for_backward(src if needs_weights else None, weights if needs_src else None)


def _bias_gradient(diff_dst: Tensor) -> Tensor:
    """As a by-product of the cheapest weights gradient there is: that of one channel and one tap."""
    shape = (diff_dst.shape[1], 1, *[1] * (diff_dst.ndim - 2))
    return gradients.conv_backward_weights(diff_dst[:, :1], diff_dst, shape)[1]


class _Convolution(Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, weights: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        _save_factors(ctx, src, weights)
        ctx.options = options
        return functions.conv(src, weights, bias, **options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, diff_dst: Tensor) -> tuple[Tensor | None, ...]:
        (src, weights), (needs_src, needs_weights, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        diff_src = diff_weights = diff_bias = None
        if needs_src:
            diff_src = gradients.conv_backward_data(diff_dst, weights, ctx.src.shape, **ctx.options, **_like(ctx.src))
        if needs_weights:
            options = ctx.options | _like(ctx.weights)
            found = gradients.conv_backward_weights(src, diff_dst, ctx.weights.shape, with_bias=needs_bias, **options)
            diff_weights, diff_bias = found if needs_bias else (found, None)
        elif needs_bias:
            diff_bias = _bias_gradient(diff_dst)
        return diff_src, diff_weights, diff_bias, None


class _ConvolutionTranspose(Function):
    """Its gradients are those of the convolution that it transposes, with the two sides exchanged."""

    @staticmethod
    def forward(ctx: Any, src: Tensor, weights: Tensor, bias: Tensor | None, options: Options) -> Tensor:
        dst = functions.conv_transpose(src, weights, bias, **options)
        _save_factors(ctx, src, weights)
        geometry = (options[name] for name in ("stride", "padding", "output_padding", "dilation"))
        windows = transposed_windows(src.shape[2:], weights.shape[2 - src.ndim :], *geometry)
        ctx.options = {name: value for name, value in options.items() if name != "output_padding"}
        ctx.options["padding"] = [(window.before, window.after) for window in windows]
        return dst

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, diff_dst: Tensor) -> tuple[Tensor | None, ...]:
        (src, weights), (needs_src, needs_weights, needs_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        diff_src = diff_weights = None
        if needs_src:
            diff_src = functions.conv(diff_dst, weights, **ctx.options, **_like(ctx.src))
        if needs_weights:
            options = ctx.options | _like(ctx.weights)
            diff_weights = gradients.conv_backward_weights(diff_dst, src, ctx.weights.shape, with_bias=False, **options)
        return diff_src, diff_weights, _bias_gradient(diff_dst) if needs_bias else None, None


class _MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        dst, indices = functions.max_pool(src, return_indices=True, **options)
        ctx.src, ctx.options = functions.describe(src), options
        ctx.save_for_backward(indices)
        ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)  # or autograd would make a tensor of zeros for the indices
        return dst, indices

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, diff_dst: Tensor | None, _: None) -> tuple[Tensor | None, None]:
        if diff_dst is None:
            return None, None
        (indices,) = ctx.saved_tensors
        return gradients.max_pool_backward(diff_dst, indices, ctx.src.shape, **ctx.options, **_like(ctx.src)), None


class _AvgPool(Function):
    @staticmethod
    def forward(ctx: Any, src: Tensor, options: Options) -> Tensor:
        ctx.src, ctx.options = functions.describe(src), options
        return functions.avg_pool(src, **options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, diff_dst: Tensor) -> tuple[Tensor, None]:
        return gradients.avg_pool_backward(diff_dst, ctx.src.shape, **ctx.options, **_like(ctx.src)), None


def conv(
    src: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    math: str = "strict",
) -> Tensor:
    """`dnn.conv`, with gradients."""
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "math": math}
    return _Convolution.apply(src, weights, bias, options)


def conv_transpose(
    src: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    math: str = "strict",
) -> Tensor:
    """`dnn.conv_transpose`, with gradients."""
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups, "math": math}
    return _ConvolutionTranspose.apply(src, weights, bias, options | {"output_padding": output_padding})


def max_pool(
    src: Tensor,
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`dnn.max_pool`, with a gradient. It finds indices only if that, or the caller, needs them."""
    options: Options = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    if not (src.requires_grad and is_grad_enabled()):
        return functions.max_pool(src, kernel, return_indices=return_indices, **options)
    dst, indices = _MaxPool.apply(src, options | {"kernel": kernel})
    return (dst, indices) if return_indices else dst


def avg_pool(
    src: Tensor,
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`dnn.avg_pool`, with a gradient."""
    options = {"stride": stride, "padding": padding, "dilation": dilation, "ceil_mode": ceil_mode}
    return _AvgPool.apply(src, options | {"kernel": kernel, "count_include_pad": count_include_pad})
