"""The functions that move data to other positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudnn import ops
from gpudnn.api.dispatch import call
from gpudnn.api.functions import Array
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.window import PerAxis
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.observers import RECORDER

_LISTED = (int, np.integer, list, tuple, range)


def concat(
    arrays: Sequence[Array],
    axis: int,
    *,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The arrays, joined along `axis`. Different types promote, as in NumPy."""
    return call(ops.Concat, locals())


def pad(
    src: Array,
    padding: Sequence[Sequence[int]],
    *,
    mode: str = "constant",
    value: float = 0,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`src` with a border. `padding` has a (before, after) pair for each axis, and a negative entry crops.

    The border holds `value`, or with `mode` the array itself: "reflect", "symmetric", "replicate" or "circular".
    """
    return call(ops.Pad, locals())


def take(
    src: Array,
    indices: Array,
    axis: int | None = None,
    *,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """As `numpy.take`. It waits for `indices`, to raise an IndexError before anything is written."""
    if isinstance(indices, _LISTED):
        indices = _as_array(indices, src)
    return call(ops.Take, locals())


def _as_array(indices: Any, like: Array) -> Array:
    """An integer or a list of them, on the engine of the array that it indexes."""
    values, data = np.asarray(indices), inspect(like)
    return (RECORDER.get() or data).library.upload(data.engine, values if values.size else values.astype(np.int64))


def resize(
    src: Array,
    size: PerAxis | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """Resamples 1 to 3 spatial axes to `size`, or by `scale`, as PyTorch's `interpolate` does.

    `mode` is "nearest", "linear" or "cubic".
    """
    return call(ops.Resize, locals())
