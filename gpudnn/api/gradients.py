"""The backward functions. Each takes the forward function's keywords, and gives the same bits on every run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpudnn import ops
from gpudnn.api.dispatch import call
from gpudnn.api.functions import Array
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.window import Padding, PerAxis


def conv_backward_data(
    diff_dst: Array,
    weights: Array,
    src_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    math: str = "strict",
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The gradient of `conv`'s source."""
    return call(ops.ConvolutionBackwardData, locals())


def conv_backward_weights(
    src: Array,
    diff_dst: Array,
    weights_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    math: str = "strict",
    with_bias: bool = True,
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The gradients of `conv`'s weights and bias, as a pair; or of the weights alone if `with_bias` is False."""
    return call(ops.ConvolutionBackwardWeights, locals())


def max_pool_backward(
    diff_dst: Array,
    indices: Array,
    src_shape: Sequence[int],
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The gradient of `max_pool`'s source, from the indices that it returned. One outside its window is ignored."""
    return call(ops.MaxPoolBackward, locals())


def avg_pool_backward(
    diff_dst: Array,
    src_shape: Sequence[int],
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The gradient of `avg_pool`'s source."""
    return call(ops.AvgPoolBackward, locals())


def eltwise_backward(
    diff_dst: Array,
    src: Array,
    op: PostOp,
    *,
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`diff_dst` times the derivative of `op`, such as `dnn.post.relu()`, at `src`."""
    return call(ops.EltwiseBackward, locals())
