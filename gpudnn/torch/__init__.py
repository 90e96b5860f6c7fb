"""Convolution and pooling as torch operators, on CPU and CUDA tensors, which are used where they lie.

    from gpudnn import torch as fast

    fast.max_pool(fast.conv(x, weights, bias, padding=1).relu(), (2, 2)).sum().backward()

The keywords are those of `dnn.conv` and the rest. Autograd of any order, `torch.func`, `torch.compile`, `torch.export`
and autocast treat them as they treat `torch.nn.functional`.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gpudnn.descriptors.geometry import check_kernel, check_rank, grouped_shape
from gpudnn.descriptors.window import Padding, PerAxis, per_axis
from gpudnn.torch.convolution import CONV, CONV_TRANSPOSE
from gpudnn.torch.operators import Arguments, flat_padding
from gpudnn.torch.pooling import AVG_POOL, MAX_POOL, MAX_POOL_WITH_INDICES

__all__ = ["avg_pool", "conv", "conv_transpose", "max_pool"]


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
    return CONV(_convolution(src, weights, bias, stride, padding, dilation, groups, math))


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
    arguments = _convolution(src, weights, bias, stride, padding, dilation, groups, math)
    return CONV_TRANSPOSE({**arguments, "output_padding": per_axis("output_padding", output_padding, src.ndim - 2)})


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
    arguments = _pooling(src, kernel, stride, padding, dilation, ceil_mode)
    return MAX_POOL_WITH_INDICES(arguments) if return_indices else MAX_POOL(arguments)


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
    arguments = _pooling(src, kernel, stride, padding, dilation, ceil_mode)
    return AVG_POOL({**arguments, "count_include_pad": bool(count_include_pad)})


def _check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a torch tensor, got {type(value).__name__}")


def _common(src: Tensor, stride: PerAxis, padding: Padding, dilation: PerAxis) -> Arguments:
    """Plain integers, so that nothing which the caller changes later can reach the backward pass."""
    axes = src.ndim - 2
    return {
        "src": src,
        "stride": per_axis("stride", stride, axes),
        "padding": flat_padding(padding, axes),
        "dilation": per_axis("dilation", dilation, axes),
        "dtype": None,
        "channels_last": None,
    }


def _convolution(
    src: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    math: str,
) -> Arguments:
    _check_tensor("src", src)
    _check_tensor("weights", weights)
    if bias is not None:
        _check_tensor("bias", bias)
    check_rank(tuple(src.shape))
    if weights.ndim > src.ndim:  # the operators take weights without an axis of groups
        groups, weights = grouped_shape(tuple(src.shape), tuple(weights.shape), groups)[0], weights.flatten(0, 1)
    own = {"weights": weights, "bias": bias, "groups": operator.index(groups), "math": str(math)}
    return {**_common(src, stride, padding, dilation), **own}


def _pooling(
    src: Tensor, kernel: Sequence[int], stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
) -> Arguments:
    _check_tensor("src", src)
    check_kernel(tuple(src.shape), kernel)
    own = {"kernel": per_axis("kernel", kernel, src.ndim - 2), "ceil_mode": bool(ceil_mode)}
    return {**_common(src, kernel if stride is None else stride, padding, dilation), **own}
