"""The functions that move elements to other places. Each is recorded as writes to slices, which fuse with the rest."""

from __future__ import annotations

import operator
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from gpudnn.graph import calls, ufuncs
from gpudnn.graph.library.table import checked_axis, lazy, records, require
from gpudnn.graph.library.viewing import (
    along,
    astype,
    atleast_1d,
    atleast_2d,
    atleast_3d,
    copy,
    indexed,
    ravel,
    reshape,
    viewed,
)
from gpudnn.graph.trace import Trace

MOST_PARTS = 64  # of a concatenation, each of which is a launch


def _parts(trace: Trace, arrays: Any) -> list[Any]:
    require(type(arrays) in (list, tuple) and 0 < len(arrays) <= MOST_PARTS)
    return [lazy(trace, trace.own(x)) for x in arrays]


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


@records("concatenate", "concat")
def concatenate(trace: Trace, arrays: Any, axis: Any = 0) -> Any:
    parts = _parts(trace, arrays)
    axis = checked_axis(axis, parts[0].ndim)
    require(len({(x.ndim, _resized(x.shape, axis, 0)) for x in parts}) == 1)
    shape = _resized(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
    dtype = reduce(np.promote_types, (x.dtype for x in parts))
    result, start = calls.new_array(trace, shape, dtype, [x._form.desc for x in parts]), 0
    for part in parts:
        ufuncs.assign(trace, along(result, axis, start, start + part.shape[axis]), part)
        start += part.shape[axis]
    return result


@records()
def stack(trace: Trace, arrays: Any, axis: Any = 0) -> Any:
    parts = _parts(trace, arrays)
    require(len({x.shape for x in parts}) == 1)
    axis = checked_axis(axis, parts[0].ndim + 1)
    return concatenate(trace, [reshape(trace, x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


@records()
def hstack(trace: Trace, tup: Any) -> Any:
    parts = [atleast_1d(trace, x) for x in _parts(trace, tup)]
    return concatenate(trace, parts, int(parts[0].ndim > 1))


@records()
def vstack(trace: Trace, tup: Any) -> Any:
    return concatenate(trace, [atleast_2d(trace, x) for x in _parts(trace, tup)])


@records()
def dstack(trace: Trace, tup: Any) -> Any:
    return concatenate(trace, [atleast_3d(trace, x) for x in _parts(trace, tup)], 2)


@records()
def column_stack(trace: Trace, tup: Any) -> Any:
    return concatenate(trace, [x if x.ndim > 1 else reshape(trace, x, (x.size, 1)) for x in _parts(trace, tup)], 1)


@records()
def array(trace: Trace, x: Any, dtype: Any = None) -> Any:
    if type(x) in (list, tuple):
        return ufuncs.cast(trace, x := stack(trace, x), ufuncs.lazy_type(trace, dtype or x.dtype), keeps_order=False)
    return ufuncs.cast(trace, lazy(trace, x), ufuncs.lazy_type(trace, x.dtype if dtype is None else dtype))


@records("asarray", "asanyarray")
def asarray(trace: Trace, x: Any, dtype: Any = None) -> Any:
    if type(x) in (list, tuple) or lazy(trace, x)._form.is_scalar:
        return array(trace, x, dtype)
    return astype(trace, x, x.dtype if dtype is None else dtype, copy=False)


@records()
def roll(trace: Trace, x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return reshape(trace, roll(trace, ravel(trace, x), shift, 0), x.shape)
    pairs = [(shift, axis)] if type(shift) is type(axis) is int else list(np.broadcast(shift, axis))
    require(pairs and lazy(trace, x).size)
    for by, each in pairs:
        x = calls.rolled(trace, x, operator.index(by), checked_axis(each, x.ndim))
    return x


def _borders(x: Any, axis: int, before: int, after: int, mode: str) -> tuple[Any, Any]:
    size, skip = x.shape[axis], int(mode == "reflect")
    if mode == "edge":
        return along(x, axis, 1), along(x, axis, size - 1, None)
    require(max(before, after) <= size - skip, "the padding is wider than the array")
    if mode == "wrap":
        return along(x, axis, size - before, None), along(x, axis, after)
    mirrored = along(x, axis, None, None, -1)
    return along(mirrored, axis, size - skip - before, size - skip), along(mirrored, axis, skip, skip + after)


@records()
def pad(trace: Trace, x: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    require(mode in ("constant", "edge", "wrap", "reflect", "symmetric") and lazy(trace, x).size and x.ndim)
    require(options.keys() <= ({"constant_values"} if mode == "constant" else set()))
    require(not np.ndim(value := options.get("constant_values", 0)))
    pairs = [[*map(operator.index, pair)] for pair in np.broadcast_to(pad_width, (x.ndim, 2)).tolist()]
    require(min(map(min, pairs)) >= 0)
    if not x._form.desc.is_c_contiguous and x.T._form.desc.is_c_contiguous:  # the result is in Fortran's order too
        return pad(trace, x.T, pairs[::-1], mode, **options).T
    for axis, (before, after) in enumerate(pairs):
        if before or after or axis == x.ndim - 1:
            end = before + x.shape[axis]
            first, last = (value, value) if mode == "constant" else _borders(x, axis, before, after, mode)
            source, x = x, calls.new_array(trace, _resized(x.shape, axis, end + after), x.dtype)
            for start, stop, part in [(0, before, first), (end, end + after, last), (before, end, source)]:
                if start < stop:
                    ufuncs.assign(trace, along(x, axis, start, stop), part)
    return x


def _spread(trace: Trace, x: Any, factors: list[tuple[int, int]], shape: list[int]) -> Any:
    """A new array whose axes are each split in two `factors`, and which repeats `x` as if that had `shape`."""
    result = calls.new_array(trace, map(prod, factors), x.dtype)
    ufuncs.assign(trace, reshape(trace, result, sum(factors, ())), reshape(trace, x, shape))
    return result


@records()
def repeat(trace: Trace, x: Any, repeats: Any, axis: Any = None) -> Any:
    x, axis = (ravel(trace, x), 0) if axis is None else (lazy(trace, x), checked_axis(axis, x.ndim))
    factors = [(size, operator.index(repeats) if n == axis else 1) for n, size in enumerate(x.shape)]
    return _spread(trace, x, factors, [n for size in x.shape for n in (size, 1)])


@records()
def tile(trace: Trace, x: Any, reps: Any) -> Any:
    counts = [*map(operator.index, reps if type(reps) in (list, tuple) else [reps])]
    require(prod(counts) != 1 or lazy(trace, x)._form.desc.is_c_contiguous, "it is a copy in the array's own order")
    shape = (1,) * (len(counts) - lazy(trace, x).ndim) + x.shape
    counts = [1] * (len(shape) - len(counts)) + counts
    return _spread(trace, x, [*zip(counts, shape, strict=True)], [n for size in shape for n in (1, size)])


@records()
def meshgrid(trace: Trace, *arrays: Any, indexing: str = "xy", sparse: bool = False) -> Any:
    require(indexing in ("xy", "ij") and all(lazy(trace, x).ndim == 1 for x in arrays))
    axes = [1, 0, *range(2, len(arrays))] if indexing == "xy" and len(arrays) > 1 else range(len(arrays))
    grids = [indexed(x, (*[None] * n, ..., *[None] * (len(arrays) - 1 - n))) for x, n in zip(arrays, axes, strict=True)]
    shape = np.broadcast_shapes(*(x.shape for x in grids))
    grids = [copy(trace, x if sparse else viewed("broadcast_to", trace, x, shape), "C") for x in grids]
    return type(trace.library.namespace.meshgrid())(grids)  # a list in some versions, and a tuple in others
