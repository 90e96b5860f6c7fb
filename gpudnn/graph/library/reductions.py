"""Reductions, and products of vectors and matrices."""

from __future__ import annotations

import operator
import re
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from gpudnn.graph import calls, ufuncs
from gpudnn.graph.library.arithmetic import isclose, where
from gpudnn.graph.library.table import FUNCTIONS, checked_axis, floats, lazy, records, require
from gpudnn.graph.library.viewing import along, astype, indexed, ravel, reshape, viewed
from gpudnn.graph.selections import Selection, selection_of
from gpudnn.graph.subscripts import axis_labels
from gpudnn.graph.trace import Trace

_REDUCTIONS = {name: name for name in ("sum", "mean", "prod", "max", "min", "argmax", "argmin", "any", "all")}
_REDUCTIONS |= {"amax": "max", "amin": "min"}
REDUCING_UFUNCS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
_LONGEST_SCAN, _LEAST_SCANNED = 512, 1 << 18  # elements of a line, and in all
_TERM = r"[a-zA-Z ]*(\.\.\.[a-zA-Z ]*)?"
_SUBSCRIPTS = re.compile(f"{_TERM}(,{_TERM})*(->{_TERM})?")
_FEW_TERMS = 16  # up to which a contraction is quicker as a sum of products than as a product of matrices


def _over_selection(name: str, trace: Trace, selection: Selection, axis: Any) -> Any:
    values, mask, first, _ = selection
    require(axis is None or checked_axis(axis, first + 1 + selection.trailing) == first)
    require(name == "sum" or values.dtype in (np.float32, np.float64))
    axes = tuple(range(values.ndim) if axis is None else range(first, first + mask.ndim))
    total = calls.reduce(trace, "sum", where(trace, selection.spread_mask, values, values.dtype.type(0)), axes, False)
    if name == "sum":
        return total
    count = calls.reduce(trace, "sum", mask, None, False) * (values.size // mask.size if axis is None else 1)
    return total / astype(trace, count, total.dtype)


def reduction(name: str, trace: Trace, x: Any, axis: Any = None, *, keepdims: Any = False, dtype: Any = None) -> Any:
    if (selection := selection_of(x)) and name in ("sum", "mean") and dtype is None and not keepdims:
        return _over_selection(name, trace, selection, axis)
    if dtype is None:
        return calls.reduce(trace, name, x, axis, bool(keepdims))
    require(name in ("sum", "prod") or (name == "mean" and np.dtype(dtype).kind == "f"))
    result = calls.reduce(trace, name, astype(trace, x, dtype, copy=False), axis, bool(keepdims))
    return astype(trace, result, dtype, copy=False)


FUNCTIONS |= {alias: partial(reduction, name) for alias, name in _REDUCTIONS.items()}


def record_reduce(name: str, trace: Trace, x: Any, axis: Any = 0, **options: Any) -> Any:
    """As `np.add.reduce`."""
    return reduction(REDUCING_UFUNCS[name], trace, x, axis, **options)


@records()
def var(trace: Trace, x: Any, axis: Any = None, *, ddof: float = 0, keepdims: Any = False, **alias: float) -> Any:
    require(alias.keys() <= {"correction"} and not (alias and ddof))
    return calls.reduce(trace, "var", x, axis, bool(keepdims), alias.get("correction", ddof))


@records()
def std(trace: Trace, x: Any, *arguments: Any, **keywords: Any) -> Any:
    return ufuncs.apply(trace, ufuncs.named(trace, "sqrt"), (var(trace, x, *arguments, **keywords),))


@records()
def ptp(trace: Trace, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return reduction("max", trace, x, axis, keepdims=keepdims) - reduction("min", trace, x, axis, keepdims=keepdims)


@records()
def count_nonzero(trace: Trace, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    total = reduction("sum", trace, astype(trace, x, bool, copy=False), axis, keepdims=keepdims)
    is_int = trace.library.namespace is np and axis is None and not keepdims and type(np.count_nonzero(0)) is int
    return int(total) if is_int else total


@records()
def average(trace: Trace, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    """With weights, it must raise if their sum is zero."""
    return reduction("mean", trace, x, axis, keepdims=keepdims)


@records()
def nansum(trace: Trace, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return reduction("sum", trace, where(trace, floats(trace, x) != x, 0, x), axis, keepdims=keepdims)


@records()
def nanmean(trace: Trace, x: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    require(floats(trace, x).itemsize > 2)
    count = reduction("sum", trace, x == x, axis, keepdims=keepdims)
    return nansum(trace, x, axis, keepdims=keepdims) / astype(trace, count, x.dtype)


@records()
def allclose(trace: Trace, *arguments: Any, **keywords: Any) -> Any:
    found = reduction("all", trace, isclose(trace, *arguments, **keywords))
    return bool(found) if trace.library.namespace is np else found


@records()
def cumsum(trace: Trace, x: Any, axis: Any = None) -> Any:
    """Each step adds the sums so far at twice the distance. CuPy and dpnp are slow on many short lines."""
    axis = checked_axis(0 if axis is None and x.ndim == 1 else axis, floats(trace, x).ndim)
    require(x.itemsize > 2 and 1 < x.shape[axis] <= _LONGEST_SCAN and x.size >= _LEAST_SCANNED, "the library is faster")
    for distance in (1 << n for n in range((x.shape[axis] - 1).bit_length())):
        sums = along(x, axis, distance, None) + along(x, axis, -distance)
        x = FUNCTIONS["concatenate"](trace, [along(x, axis, distance), sums], axis)
    return x


@records("linalg.norm")
def norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    count = floats(trace, x).ndim if axis is None else len(axis) if type(axis) is tuple else 1
    if (ord is None and (axis is None or 0 < count <= 2)) or (ord, count) in ((2, 1), ("fro", 2)):
        return calls.reduce(trace, "l2", x, axis, bool(keepdims))
    require(count == 1 and ord in (1, np.inf, -np.inf))
    sizes = abs(floats(trace, x))
    return calls.reduce(trace, "sum" if ord == 1 else "max" if ord > 0 else "min", sizes, axis, bool(keepdims))


# Products.


@records()
def matmul(trace: Trace, a: Any, b: Any, /) -> Any:
    if getattr(a, "ndim", 0) == getattr(b, "ndim", 0) == 1 and a.shape == b.shape and a.dtype.char in "fd":
        products = trace.own(a) * floats(trace, trace.own(b))
        return calls.reduce(trace, "sum", products, None, False)  # which joins other reductions
    return calls.matmul(trace, (a, b))


@records()
def dot(trace: Trace, a: Any, b: Any) -> Any:
    require(a.ndim and b.ndim)
    return matmul(trace, a, b) if b.ndim <= 2 else tensordot(trace, a, b, (-1, -2))


@records()
def outer(trace: Trace, a: Any, b: Any) -> Any:
    return indexed(ravel(trace, trace.own(a)), (..., None)) * ravel(trace, trace.own(b))


@records()
def vdot(trace: Trace, a: Any, b: Any, /) -> Any:
    return matmul(trace, ravel(trace, a), ravel(trace, b))


@records()
def cross(trace: Trace, a: Any, b: Any) -> Any:
    require(a.shape[-1] == b.shape[-1] == 3 and floats(trace, a).dtype == b.dtype)
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return FUNCTIONS["stack"](trace, parts, -1)


@records()
def tensordot(trace: Trace, a: Any, b: Any, axes: Any = 2) -> Any:
    require(type(axes) is not int or 0 <= axes <= min(a.ndim, b.ndim))
    pairs = (range(a.ndim - axes, a.ndim), range(axes)) if type(axes) is int else axes
    left, right = ([checked_axis(n, x.ndim) for n in np.ravel(own)] for x, own in zip((a, b), pairs, strict=True))
    require(len({*left}) == len({*right}) == len(left) == len(right) and a.ndim + b.ndim > 2 * len(left))
    labels = [left[right.index(n)] if n in right else a.ndim + n for n in range(b.ndim)]
    require(all(a.shape[i] == b.shape[j] for i, j in zip(left, right, strict=True)))
    kept = [n for n in [*range(a.ndim), *labels] if n not in left]
    return _contracted(trace, [(a, [*range(a.ndim)]), (b, labels)], kept)


@records()
def einsum(trace: Trace, subscripts: str, *operands: Any, optimize: Any = False) -> Any:
    require(_SUBSCRIPTS.fullmatch(subscripts))
    terms, output = axis_labels(subscripts, [getattr(x, "ndim", 0) for x in operands])
    letters = "".join(terms)
    require(all(len({*x}) == len(x) for x in [*terms, output]) and {*filter(str.isdigit, letters)} <= {*output})
    require({*output} <= {*letters} and (len(terms) > 1 or len(output) < len(letters)), "it would be a view")
    require(len(terms) < 3 or not optimize)
    return _contracted(trace, [*zip(operands, map(list, terms), strict=True)], [*output])


def _contracted(trace: Trace, terms: list[tuple[Any, list[Any]]], kept: list[Any]) -> Any:
    """The product of arrays whose axes have labels, summed over the labels that are not `kept`."""
    terms = [(floats(trace, trace.own(x)), labels) for x, labels in terms]
    pairs = [pair for x, labels in terms for pair in zip(labels, x.shape, strict=True)]
    sizes = dict(pairs)
    require(len({*pairs}) == len(sizes) and len({x.dtype for x, _ in terms}) == 1)
    summed = [label for label in sizes if label not in kept]

    def arranged(x: Any, labels: list[Any], *groups: list[Any]) -> Any:
        """With an axis for each group, of size 1 if it has none of those labels."""
        x = viewed("transpose", trace, x, [labels.index(n) for group in groups for n in group if n in labels])
        return reshape(trace, lazy(trace, x), [prod(sizes[n] for n in group if n in labels) for group in groups])

    if len(terms) == 2 and prod(map(sizes.__getitem__, summed)) > _FEW_TERMS:
        (a, left), (b, right) = terms
        rows, columns = [n for n in kept if n not in right], [n for n in kept if n not in left]
        batch = [n for n in kept if n not in rows + columns]
        if rows and columns and {*summed} <= {*left} & {*right}:
            product = matmul(trace, arranged(a, left, batch, rows, summed), arranged(b, right, batch, summed, columns))
            order = batch + rows + columns
            product = reshape(trace, product, [sizes[n] for n in order])
            return viewed("transpose", trace, product, [*map(order.index, kept)])
    product = reduce(operator.mul, (arranged(*term, *([n] for n in kept + summed)) for term in terms))
    return calls.reduce(trace, "sum", product, tuple(range(len(kept), len(sizes))), False) if summed else product
