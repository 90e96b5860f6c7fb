"""Reductions, softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpudnn import ops
from gpudnn.api.dispatch import call
from gpudnn.api.functions import Array
from gpudnn.descriptors.attributes import PostOp
from gpudnn.ops.reduction import Axes


def reduce(
    op: str,
    src: Array,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    correction: float = 1,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """sum, mean, prod, max, min, argmax, argmin, var, l1, l2, logsumexp, any or all, over some axes or all of them.

    "var" divides by the number of elements less `correction`.
    """
    return call(ops.Reduce, locals())


def softmax(
    src: Array,
    axis: int,
    *,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`exp(src)`, scaled so that it sums to 1 along `axis`."""
    return call(ops.Softmax, locals())


def log_softmax(
    src: Array,
    axis: int,
    *,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The logarithm of `softmax`, which stays finite where that underflows."""
    return call(ops.LogSoftmax, locals())


def layer_norm(
    src: Array,
    weight: Array = None,
    bias: Array = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`(src - mean) / sqrt(var + eps) * weight + bias` along `axis`, whose sizes `weight` and `bias` have."""
    return call(ops.LayerNorm, locals())


def rms_norm(
    src: Array,
    weight: Array = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`src / sqrt(mean(src ** 2) + eps) * weight` along `axis`, whose sizes `weight` has."""
    return call(ops.RmsNorm, locals())


def group_norm(
    src: Array,
    groups: int,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """Normalizes each group of channels of each image. `weight` and `bias` have a value for each channel."""
    return call(ops.GroupNorm, locals())


def batch_norm(
    src: Array,
    mean: Array = None,
    var: Array = None,
    weight: Array = None,
    bias: Array = None,
    *,
    eps: float = 1e-5,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """Normalizes each channel by `mean` and `var`, or without them by the batch's own."""
    return call(ops.BatchNorm, locals())
