"""Reductions, softmax and the norms."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.types import boolean, s64
from gpudnn.reference.epilogue import apply_post
from gpudnn.reference.values import Array, is_integer, load, magnitude, real

Axes = int | Sequence[int]


def _axes(axis: Axes | None, rank: int) -> tuple[int, ...]:
    return tuple(range(rank) if axis is None else sorted(int(a) % rank for a in np.ravel(axis)))


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return real(x.sum(axes, keepdims=True) / np.float64(prod(x.shape[axis] for axis in axes)))


def _deviations(x: Array, axes: tuple[int, ...]) -> Array:
    """The second subtraction takes away what rounding left of the mean."""
    rough = x - _mean(x, axes)
    return real(rough - _mean(rough, axes))


def _log_sum_exp(lines: Array) -> Array:
    top = lines.max(-1, initial=-np.inf)
    shift = np.where(np.isfinite(top), top, 0)
    return real(np.log(np.exp(lines - shift[..., None]).sum(-1)) + shift)


def _product(lines: Array) -> Any:
    """Integers are exact as far as any float reaches, and beyond that only keep their sign."""
    if not is_integer(lines):
        return lines.prod(-1)
    return np.frompyfunc(lambda a, b: max(min(a * b, 2**1000), -(2**1000)), 2, 1).reduce(
        lines.astype(object), -1, initial=1
    )


def _reduce_lines(op: str, lines: Array, correction: float) -> Any:
    """Along the last axis."""
    if op in ("max", "min", "argmax", "argmin", "any", "all"):
        return getattr(lines, op)(-1)
    if op == "prod":
        return _product(lines)
    if op in ("sum", "l1"):
        if is_integer(lines) and magnitude(lines) * lines.shape[-1] > s64.highest:
            lines = lines.astype(object)
        return (abs(lines) if op == "l1" else lines).sum(-1)
    x = real(lines)
    if op == "var":
        return np.square(_deviations(x, (-1,))).sum(-1) / np.float64(max(x.shape[-1] - correction, 0))
    formulas = {
        "mean": lambda x: _mean(x, (-1,))[..., 0],
        "l2": lambda x: np.sqrt((x * x).sum(-1)),
        "logsumexp": _log_sum_exp,
    }
    return formulas[op](x)


@np.errstate(all="ignore")
def reduce(
    op: str,
    src: Any,
    axis: Axes | None = None,
    *,
    keepdims: bool = False,
    correction: float = 1,
    wraps: bool = False,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    x = load(src)
    axes = _axes(axis, x.ndim)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    lines = x.transpose(*kept, *axes).reshape(*(x.shape[a] for a in kept), prod(x.shape[a] for a in axes))
    if wraps and op in ("sum", "prod") and is_integer(lines):  # as NumPy's own do
        found = getattr(lines.astype(np.uint64 if np.asarray(src).dtype.kind == "u" else np.int64), op)(-1)
    else:
        found = _reduce_lines(op, lines, correction)
    results = load(np.array(found, object) if isinstance(found, int) else found)
    stored = s64 if op.startswith("arg") else boolean if op in ("any", "all") else src
    return apply_post(np.expand_dims(results, axes) if keepdims else results, post, out, inputs=[stored])


def _below_maximum(src: Any, axis: int) -> Array:
    return real(real(src) - real(src).max(axis, keepdims=True, initial=-np.inf))


@np.errstate(all="ignore")
def softmax(src: Any, axis: int, *, post: Sequence[PostOp] = (), dtype: Any = None, out: Any = None) -> Array:
    weights = np.exp(_below_maximum(src, axis))
    return apply_post(real(weights / weights.sum(axis, keepdims=True)), post, out, inputs=[src])


@np.errstate(all="ignore")
def log_softmax(src: Any, axis: int, *, post: Sequence[PostOp] = (), dtype: Any = None, out: Any = None) -> Array:
    x = _below_maximum(src, axis)
    return apply_post(real(x - np.log(np.exp(x).sum(axis, keepdims=True))), post, out, inputs=[src])


def _to_unit_size(x: Array, axes: tuple[int, ...], eps: float) -> Array:
    return real(x / np.sqrt(_mean(x * x, axes) + eps))


def _along(values: Any, axes: tuple[int, ...], rank: int) -> Array:
    return np.expand_dims(real(values), [axis for axis in range(rank) if axis not in axes])


def _affine(x: Array, weight: Any, bias: Any, axes: tuple[int, ...]) -> Array:
    x = x if weight is None else x * _along(weight, axes, x.ndim)
    return real(x if bias is None else x + _along(bias, axes, x.ndim))


@np.errstate(all="ignore")
def layer_norm(
    src: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    axes = _axes(axis, np.ndim(src))
    x = _to_unit_size(_deviations(real(src), axes), axes, eps)
    return apply_post(_affine(x, weight, bias, axes), post, out, inputs=[src])


@np.errstate(all="ignore")
def rms_norm(
    src: Any,
    weight: Any = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-6,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    axes = _axes(axis, np.ndim(src))
    return apply_post(_affine(_to_unit_size(real(src), axes, eps), weight, None, axes), post, out, inputs=[src])


@np.errstate(all="ignore")
def group_norm(
    src: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    shape = np.shape(src)
    lines = real(src).reshape(shape[0], groups, prod(shape[1:]) // groups)
    x = _to_unit_size(_deviations(lines, (2,)), (2,), eps).reshape(shape)
    return apply_post(_affine(x, weight, bias, (1,)), post, out, inputs=[src])


@np.errstate(all="ignore")
def batch_norm(
    src: Any,
    mean: Any = None,
    var: Any = None,
    weight: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    x = real(src)
    if mean is None:
        axes = (0, *range(2, x.ndim))
        x = _to_unit_size(_deviations(x, axes), axes, eps)
    else:
        x = (x - _along(mean, (1,), x.ndim)) / np.sqrt(_along(var, (1,), x.ndim) + eps)
    return apply_post(_affine(x, weight, bias, (1,)), post, out, inputs=[src])
