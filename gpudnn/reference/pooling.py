"""Pooling. It is separable, so it takes one axis at a time and a large window stays cheap."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.types import as_type
from gpudnn.descriptors.window import Padding, PerAxis, Window, make_windows
from gpudnn.reference.epilogue import apply_post
from gpudnn.reference.taps import NUMPY_MODES, axis_taps
from gpudnn.reference.values import Array, is_integer, load, real

# Turns the last axis into the first spatial one. After a turn per spatial axis, each is back in its place.
_TURN = (-1, 2)


def _extreme_pool(
    beats: Any,
    src: Any,
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: str = "zeros",
    return_indices: bool = False,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array | tuple[Array, Array]:
    """As in PyTorch, the first of equal extremes wins, and so does the last NaN."""
    x, windows = _padded(load(src), _windows(src.shape, kernel, stride, padding, dilation, ceil_mode), padding_mode)
    limits = (as_type(src.dtype).lowest, as_type(src.dtype).highest) if is_integer(x) else (-np.inf, np.inf)
    indices = np.broadcast_to(np.arange(prod(x.shape[2:])).reshape(x.shape[2:]), x.shape)
    for window in reversed(windows):
        best = np.full((*x.shape[:-1], window.outputs), limits[beats is np.less], x.dtype)
        winners = np.full(best.shape, -1)
        for outputs, positions in axis_taps(window):
            rival = x[..., positions]
            wins = (winners[..., outputs] < 0) | beats(rival, best[..., outputs]) | (rival != rival)
            np.copyto(best[..., outputs], rival, where=wins)
            np.copyto(winners[..., outputs], indices[..., positions], where=wins)
        x, indices = np.moveaxis(best, *_TURN), np.moveaxis(winners, *_TURN)
    dst = apply_post(x, post, out, inputs=[src])
    return (dst, indices) if return_indices else dst


max_pool, min_pool = partial(_extreme_pool, np.greater), partial(_extreme_pool, np.less)


@np.errstate(all="ignore")
def max_pool_backward(
    diff_dst: Any,
    indices: Array,
    src_shape: Sequence[int],
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    """An index that is no tap of its own window is ignored."""
    dx = np.zeros((*src_shape[:2], prod(src_shape[2:])))
    rest, is_tap = indices.astype(np.int64), (indices >= 0) & (indices < dx.shape[2])
    for trailing, window in enumerate(reversed(_windows(src_shape, kernel, stride, padding, dilation, ceil_mode))):
        rest, position = np.divmod(rest, max(window.size, 1))
        starts = np.arange(window.outputs) * window.stride - window.before
        distance = position - starts.reshape(-1, *[1] * trailing)
        is_tap &= (distance >= 0) & (distance < window.extent) & (distance % window.dilation == 0)
        is_tap &= position < window.uncropped
    found = np.nonzero(is_tap)
    np.add.at(dx, (found[0], found[1], indices[found]), real(diff_dst)[found])
    return dx.reshape(src_shape)


@np.errstate(all="ignore")
def avg_pool(
    src: Any,
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: str = "zeros",
    count_include_pad: bool = True,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    x, windows = _padded(real(src), _windows(src.shape, kernel, stride, padding, dilation, ceil_mode), padding_mode)
    for window in reversed(windows):
        sums = np.zeros((*x.shape[:-1], window.outputs))
        for outputs, positions in axis_taps(window):
            sums[..., outputs] += x[..., positions]
        x = np.moveaxis(sums, *_TURN)
    return apply_post(x / _divisors(windows, count_include_pad), post, out, inputs=[src])


@np.errstate(all="ignore")
def avg_pool_backward(
    diff_dst: Any,
    src_shape: Sequence[int],
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    windows = _windows(src_shape, kernel, stride, padding, dilation, ceil_mode)
    shares: Array = real(diff_dst) / _divisors(windows, count_include_pad)
    for window in reversed(windows):
        sums = np.zeros((*shares.shape[:-1], window.size))
        for outputs, positions in axis_taps(window):
            sums[..., positions] += shares[..., outputs]
        shares = np.moveaxis(sums, *_TURN)
    return shares


def _windows(
    shape: Sequence[int], kernel: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
) -> tuple[Window, ...]:
    return make_windows(shape[2:], kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)


def _padded(x: Array, windows: Sequence[Window], mode: str) -> tuple[Array, Sequence[Window]]:
    """Where padding shows the image, it is part of it, as far as any window reaches."""
    if mode == "zeros":
        return x, windows
    widths = [(0, 0), (0, 0), *((window.before, max(window.reach - window.size, 0)) for window in windows)]
    return np.pad(x, widths, NUMPY_MODES[mode]), [window.on_padded() for window in windows]


def _divisors(windows: Sequence[Window], count_include_pad: bool) -> Array:
    """The number of taps that each output averages, or 1 if none. What `ceil_mode` adds to the padding never counts."""
    divisors: Array = np.ones(())
    for window in windows:
        low, high = -window.before, window.size + window.after
        if not count_include_pad:
            low, high = 0, min(high, window.size)
        starts = np.arange(window.outputs) * window.stride - window.before
        reads = (starts + tap * window.dilation for tap in range(window.kernel))
        counts = sum((low <= positions) & (positions < high) for positions in reads)
        divisors = np.multiply.outer(divisors, np.maximum(counts, 1))
    return divisors
