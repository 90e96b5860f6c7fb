"""The elementwise functions that are not ufuncs, and the keywords of those that are."""

from __future__ import annotations

import operator
from functools import cache
from typing import Any

import numpy as np

from gpudnn.graph import ufuncs
from gpudnn.graph.library.making import assign_where, empty_like
from gpudnn.graph.library.table import checked_axis, floats, lazy, records, require
from gpudnn.graph.library.viewing import along, astype, indexed
from gpudnn.graph.trace import NUMBERS, Trace
from gpudnn.graph.ufuncs import Ufunc, apply, named


def record_ufunc(
    ufunc: Ufunc, trace: Trace, *operands: Any, out: Any = None, where: Any = True, dtype: Any = None
) -> Any:
    if out is None and len(operands) > (count := getattr(ufunc.function, "nin", len(operands))):
        operands, out = operands[:count], operands[count:]
    (out,) = out if type(out) is tuple else (out,)
    if where is True and dtype is None:
        return apply(trace, ufunc, operands, out)
    require(trace.library.namespace is np and (where is True or out is not None))
    if dtype is not None:
        require(np.dtype(dtype).kind == "f")
        operands = tuple(x if type(x) in NUMBERS else astype(trace, x, dtype, copy=False) for x in operands)
    result = apply(trace, ufunc, operands)
    require(dtype is None or result.dtype == dtype)
    if out is None:
        return result
    require(result.dtype == lazy(trace, out).dtype and result.shape == out.shape)
    ufuncs.assign(trace, out, result) if where is True else assign_where(trace, out, where, result)
    return out


def record_outer(ufunc: Ufunc, trace: Trace, a: Any, b: Any, /) -> Any:
    return apply(trace, ufunc, (indexed(lazy(trace, a), (..., *[None] * b.ndim)), b))


@records()
def where(trace: Trace, condition: Any, a: Any, b: Any, /) -> Any:
    return apply(trace, named(trace, "where"), (condition, a, b))


@records()
def select(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    require(len({floats(trace, x).dtype for x in choicelist}) == 1 and type(default) in (int, float))
    require(all(condition.dtype == bool for condition in condlist))
    for condition, choice in reversed([*zip(condlist, choicelist, strict=True)]):
        default = where(trace, condition, choice, default)
    return default


@records()
def clip(trace: Trace, x: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **bounds: Any) -> Any:
    require(bounds.keys() <= {"min", "max"} and not (bounds and (a_min is not None or a_max is not None)))
    low, high = bounds.get("min", a_min), bounds.get("max", a_max)
    if low is None or high is None:
        name, bound = ("maximum", low) if high is None else ("minimum", high)
        if trace.library.namespace is not np:  # only NumPy promotes an array to the kind of its one bound
            require(type(bound) in NUMBERS and apply(trace, named(trace, name), (x, bound)).dtype == x.dtype)
        return apply(trace, named(trace, name), (x, bound), out)
    return apply(trace, named(trace, "clip"), (x, low, high), out)


@records("round", "around")
def rounded(trace: Trace, x: Any, decimals: int = 0) -> Any:
    rint = named(trace, "rint")
    if decimals == 0:
        return apply(trace, rint, (floats(trace, x),))
    require(floats(trace, x).itemsize > 2 and 0 < operator.index(decimals) <= 10)  # so that the factor is exact
    return apply(trace, rint, (x * 10.0**decimals,)) / 10.0**decimals


@records()
def nan_to_num(trace: Trace, x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    require(floats(trace, x).ndim and {type(nan), type(posinf), type(neginf)} <= {int, float, type(None)})
    largest = float(np.finfo(x.dtype).max)
    finite = where(trace, x == np.inf, largest if posinf is None else posinf, x)
    finite = where(trace, x == -np.inf, -largest if neginf is None else neginf, finite)
    return where(trace, x != x, nan, finite)


@records()
def isclose(trace: Trace, a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    require(floats(trace, a).ndim and (type(b) in (int, float) or floats(trace, b).dtype == a.dtype))
    return (abs(a - b) <= atol + rtol * abs(b)) & (abs(b) < np.inf) | (a == b)


@records()
def diff(trace: Trace, x: Any, n: int = 1, axis: Any = -1) -> Any:
    require(operator.index(n) > 0 and lazy(trace, x).dtype != bool)
    axis = checked_axis(axis, x.ndim)
    for _ in range(n):
        x = along(x, axis, 1, None) - along(x, axis, -1)
    return x


def _slope(trace: Trace, x: Any, axis: int, spacing: float) -> Any:
    require(x.shape[axis] > 1 and type(spacing) in (int, float))
    result = empty_like(trace, x)
    ufuncs.assign(trace, along(result, axis, 1, -1), (along(x, axis, 2, None) - along(x, axis, -2)) / (2.0 * spacing))
    ufuncs.assign(trace, along(result, axis, 1), (along(x, axis, 1, 2) - along(x, axis, 1)) / spacing)
    ufuncs.assign(trace, along(result, axis, -1, None), (along(x, axis, -1, None) - along(x, axis, -2, -1)) / spacing)
    return result


@cache
def _sequence_of_slopes(library: Any) -> Any:
    """A list in some versions, and a tuple in others."""
    return type(library.gradient(library.zeros((2, 2), "f4")))


@records()
def gradient(trace: Trace, x: Any, *spacings: Any, axis: Any = None) -> Any:
    given = range(floats(trace, x).ndim) if axis is None else axis if type(axis) is tuple else [axis]
    axes = [checked_axis(each, floats(trace, x).ndim) for each in given]
    require(len({*axes}) == len(axes) > 0)
    spacings = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)
    slopes = [_slope(trace, x, *pair) for pair in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else _sequence_of_slopes(trace.library.namespace)(slopes)
