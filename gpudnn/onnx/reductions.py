"""Reductions, softmax and the norms."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpudnn.api import reductions
from gpudnn.descriptors.types import boolean, f32, f64
from gpudnn.graph.library.table import checked_axis
from gpudnn.onnx.elementwise import widest_float
from gpudnn.onnx.shapes import gather, pad
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import (
    Value,
    along,
    apply,
    cast,
    concatenate,
    is_known,
    lazy,
    per_axis,
    reshape,
    type_of,
)

_FOLDED = ("sum", "prod", "max", "min")  # which shape arithmetic uses


def _reduce(op: str, x: Value, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
    """Without axes to reduce, the steps before and after the reduction still apply."""
    if op == "sum_square":
        op, x = "sum", apply("mul", x, x)
    if op == "log_sum":
        return apply("log", _reduce("sum", x, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes))
    axes = tuple(np.ravel(axes).tolist()) if axes not in (None, []) else () if noop_with_empty_axes else None
    dtype, options = type_of(x), dict[str, Any](keepdims=bool(keepdims))
    if op in _FOLDED and is_known(x):
        low, high = (
            (-np.inf, np.inf) if dtype.is_float else (0, 1) if dtype is boolean else (dtype.lowest, dtype.highest)
        )
        return getattr(np, op)(x, axes, initial={"max": low, "min": high, "sum": 0, "prod": 1}[op], **options).astype(
            x.dtype
        )
    if dtype.is_float or op in ("max", "min"):
        return reductions.reduce(op, lazy(x), axes, **options)
    return cast(
        reductions.reduce(op, lazy(x), axes, **options, dtype=None if op in (*_FOLDED, "l1") else widest_float()), dtype
    )


_REDUCTIONS = {name: name.lower() for name in ("Sum", "Prod", "Max", "Min", "Mean", "L1", "L2", "LogSumExp")}
for _name, _op in (_REDUCTIONS | {"SumSquare": "sum_square", "LogSum": "log_sum"}).items():
    operator(f"Reduce{_name}", "fold" if _op in _FOLDED else "device", "axes")(partial(_reduce, _op))


def _position(op: str, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    axis = checked_axis(axis, x.ndim)
    x = along(lazy(x), axis, slice(None, None, -1)) if select_last_index else lazy(x)
    found = reductions.reduce(op, x, axis, keepdims=bool(keepdims))
    return apply("sub", x.shape[axis] - 1, found) if select_last_index else found


def _softmax(function: Any, x: Value, *, axis: int | None = None, opset: int) -> Value:
    """Before opset 13, it spans all axes from `axis` on."""
    if opset >= 13:
        return function(lazy(x), -1 if axis is None else axis)
    axis = checked_axis(1 if axis is None else axis, x.ndim)
    return reshape(function(reshape(lazy(x), (*x.shape[:axis], prod(x.shape[axis:]))), axis), x.shape)


operator("ArgMax")(partial(_position, "argmax"))
operator("ArgMin")(partial(_position, "argmin"))
operator("Softmax")(partial(_softmax, reductions.softmax))
operator("LogSoftmax")(partial(_softmax, reductions.log_softmax))


@operator("CumSum", "fold", "axis")
def cumulative_sum(x: Value, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Value:
    """Each pass adds the sums so far at twice the distance."""
    axis, order = checked_axis(np.ravel(axis).item(), x.ndim), slice(None, None, -1 if reverse else 1)
    x, dtype = along(x, axis, order), type_of(x)
    x = pad(x, [1, -1], None, [axis]) if exclusive and x.size else x
    x = cast(x, f32) if dtype.is_float and dtype is not f64 else x
    for distance in (2**n for n in range(max(x.shape[axis] - 1, 0).bit_length())):
        sums = apply("add", along(x, axis, slice(distance, None)), along(x, axis, slice(-distance)))
        x = concatenate([along(x, axis, slice(distance)), sums], axis)
    return along(cast(x, dtype), axis, order)


def _affine(y: Value, scale: Value, bias: Value = None) -> Value:
    """Elementwise steps broadcast as ONNX asks, and are fused into the norm."""
    y = y if scale is None else apply("mul", y, scale)
    return y if bias is None else apply("add", y, bias)


def _trailing(x: Value, axis: int) -> tuple[int, ...]:
    return tuple(range(checked_axis(axis, x.ndim), x.ndim))


@operator("LayerNormalization")
def layer_norm(
    x: Value,
    scale: Value,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
    axes: tuple[int, ...] = (),
) -> Value:
    """One that was recognized from its parts has `axes`, which need not be the last."""
    x, axes = lazy(x), axes or _trailing(x, axis)
    y = _affine(reductions.layer_norm(x, axis=axes, eps=epsilon), scale, bias)
    if outputs == 1:
        return y
    mean, var = (reductions.reduce(op, x, axes, keepdims=True, correction=0, dtype=f32) for op in ("mean", "var"))
    return y, mean, apply("power", apply("add", var, epsilon), -0.5)


@operator("RMSNormalization")
def rms_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, axes: tuple[int, ...] = ()
) -> Value:
    return _affine(reductions.rms_norm(lazy(x), axis=axes or _trailing(x, axis), eps=epsilon), scale)


@operator("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Opset 18 has a scale and a bias for each group, and later ones for each channel."""
    scale, bias = (gather(p, np.arange(x.shape[1]) * p.size // x.shape[1]) for p in (scale, bias))
    return reductions.group_norm(lazy(x), num_groups, lazy(scale), lazy(bias), eps=epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@operator("BatchNormalization", training_mode=0, outputs=1)
def batch_norm(
    x: Value, scale: Value, bias: Value, mean: Value, var: Value, *, epsilon: float = 1e-5, momentum: float = 0.9
) -> Value:
    """As elementwise steps, it joins the epilogue of the operation before it."""
    factor = apply("div", scale, apply("sqrt", apply("add", var, epsilon)))
    mean, factor, bias = (per_axis(p, min(1, x.ndim - 1), x.ndim) for p in (mean, factor, bias))
    return _affine(apply("sub", lazy(x), mean), factor, bias)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = reductions.reduce(f"l{p}", x := lazy(x), axis, keepdims=True)
    return apply("where", apply("eq", norm, 0), 0, apply("div", x, norm))
