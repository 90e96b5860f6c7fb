"""Concat, pad, take and resize. A resize is one sum over taps for each spatial axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.types import as_type
from gpudnn.reference.conversion import convert
from gpudnn.reference.epilogue import apply_post
from gpudnn.reference.taps import NUMPY_MODES
from gpudnn.reference.values import Array, is_integer, load, real


def concat(
    arrays: Sequence[Any], axis: int, *, post: Sequence[PostOp] = (), dtype: Any = None, out: Any = None
) -> Array:
    parts = [load(array) for array in arrays]
    carrier = object if all(map(is_integer, parts)) else np.float64
    return apply_post(np.concatenate([part.astype(carrier) for part in parts], axis), post, out, inputs=arrays)


def pad(
    src: Any,
    padding: Sequence[Sequence[int]],
    *,
    mode: str = "constant",
    value: float = 0,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    """It pads first, and then crops."""
    x = load(src)
    fill = load(convert(value, as_type(src.dtype))).astype(x.dtype)
    for axis, (before, after) in enumerate(padding):
        size, widths = x.shape[axis], (max(before, 0), max(after, 0))
        if mode in NUMPY_MODES:
            positions = np.pad(np.arange(size), widths, NUMPY_MODES[mode]) if size else np.zeros(0, int)
        else:
            positions = np.pad(np.arange(size), widths, constant_values=size)
            x = np.concatenate([x, np.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), fill)], axis)
        x = x.take(positions[max(-before, 0) :][: before + size + after], axis)
    return apply_post(x, post, out, inputs=[src])


def take(
    src: Any, indices: Any, axis: int | None = None, *, post: Sequence[PostOp] = (), dtype: Any = None, out: Any = None
) -> Array:
    values = load(src)
    return apply_post(
        np.asarray(values.take(load(indices).astype(np.intp), axis), values.dtype), post, out, inputs=[src]
    )


@np.errstate(all="ignore")
def resize(
    src: Any,
    size: Any = None,
    *,
    scale: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    x = load(src) if mode == "nearest" else real(src)
    for axis, given in enumerate(np.broadcast_to(size if scale is None else scale, x.ndim - 2).tolist(), 2):
        length = x.shape[axis]
        outputs = given if scale is None else math.floor(length * given)
        step = Fraction(length, max(outputs, 1)) if scale is None else 1 / Fraction(given)
        if align_corners:
            step = Fraction(length - 1, outputs - 1) if outputs > 1 else Fraction(0)
        if outputs == length and (step == 1 or length <= 1):
            continue
        if mode == "nearest":
            positions = np.arange(outputs, dtype=np.float32) * np.float32(float(step))
            x = x.take(np.minimum(positions.astype(np.intp), length - 1), axis)
            continue
        half = Fraction(0 if align_corners and not antialias else 1, 2)
        centres = [(output + half) * step - half for output in range(outputs)]
        x = np.moveaxis(
            _filtered(np.moveaxis(x, axis, -1), centres, mode, max(step, Fraction(1)) if antialias else None), -1, axis
        )
    return apply_post(x, post, out, inputs=[src])


def _filtered(x: Array, centres: Sequence[Fraction], mode: str, stretch: Fraction | None) -> Array:
    """The last axis, sampled at `centres`. A filter that antialiases is stretched, and cut off at the edges."""
    result, length = np.zeros((*x.shape[:-1], len(centres))), x.shape[-1]
    radius = (1 if mode == "linear" else 2) * (stretch or 1)
    for output, centre in enumerate(centres):
        centre = max(centre, Fraction(0)) if mode == "linear" and not stretch else centre
        positions = np.arange(math.floor(centre - radius) + 1, math.floor(centre + radius) + 1)
        distances = real([abs(position - centre) / (stretch or 1) for position in positions.tolist()])
        weights = 1 - distances if mode == "linear" else _cubic(distances, -0.5 if stretch else -0.75)
        if stretch:
            counts = (positions >= 0) & (positions < length) & (weights != 0)
            positions, weights = positions[counts], weights[counts] / weights[counts].sum()
        result[..., output] = (x[..., positions.clip(0, length - 1)] * weights).sum(-1)
    return result


def _cubic(d: Array, a: float) -> Array:
    return np.where(d <= 1, (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4))
