"""Basic indexing and the other functions that return views, and plain copies."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gpudnn.graph import ufuncs
from gpudnn.graph.forms import reshaped
from gpudnn.graph.library.table import FUNCTIONS, checked_axis, lazy, records, require
from gpudnn.graph.trace import Trace
from gpudnn.ops.operands import exactly, frozen

_EXACT = frozenset([int, type(None)])
_VIEWS = ["transpose", "permute_dims", "matrix_transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims"]
_VIEWS += ["flip", "fliplr", "flipud", "rot90", "broadcast_to"]


def view(x: Any, key: Any, change: Callable[[Any], Any], on_values: Any = None, is_writable: bool = True) -> Any:
    """`change` makes it of a NumPy array, and `on_values` of the library's, if that differs."""
    return type(x)(x._trace, x._storage, x._form.derived(key, change, is_writable), (x, on_values or change))


def _entry_key(entry: Any) -> Any:
    """Slices cannot be hashed before Python 3.12."""
    if type(entry) is slice:
        return tuple(None if x is None else operator.index(x) for x in (entry.start, entry.stop, entry.step))
    require(entry is ... or entry is None or issubclass(type(entry), np.integer), "the index is not a basic one")
    return entry if entry is ... or entry is None else int(entry)


def indexed(x: Any, index: Any) -> Any:
    """Always a view, even of one element."""
    key: tuple[Any, ...] = ()
    for entry in index if type(index) is tuple else (index,):
        if type(entry) is slice:
            start, stop, step = bounds = entry.start, entry.stop, entry.step
            if type(start) in _EXACT and type(stop) in _EXACT and type(step) in _EXACT:
                key += (bounds,)
                continue
        key += (entry if type(entry) is int else _entry_key(entry),)
    form, change = x._form.indexed(key)
    return type(x)(x._trace, x._storage, form, (x, change))


def along(x: Any, axis: int, *bounds: int | None) -> Any:
    """A slice of one axis."""
    return indexed(x, (*[slice(None)] * axis, slice(*bounds)))


def viewed(name: str, trace: Trace, x: Any, *arguments: Any, **keywords: Any) -> Any:
    require(not keywords.keys() & {"subok", "copy"} and (lazy(trace, x).shape or name != "flip"))
    arguments, keywords = frozen(arguments), {key: frozen(value) for key, value in keywords.items()}

    def change(module: Any, array: Any) -> Any:
        return getattr(module, name)(array, *arguments, **keywords)

    key = name, exactly(arguments), exactly(tuple(keywords.items()))
    return view(x, key, partial(change, np), partial(change, trace.library.namespace or np), name != "broadcast_to")


FUNCTIONS |= {name: partial(viewed, name) for name in _VIEWS}
FUNCTIONS |= {name: lambda trace, x, name=name: getattr(lazy(trace, x), name) for name in ("shape", "ndim", "size")}


@records()
def reshape(trace: Trace, x: Any, shape: Any) -> Any:
    shape = frozen(shape)
    key, change = ("reshape", exactly(shape)), partial(reshaped, shape=shape)
    source = x if lazy(trace, x)._form.has_view(key, change) else copy(trace, x, "C")
    return view(source, key, change, operator.methodcaller("reshape", shape))


@records()
def ravel(trace: Trace, x: Any) -> Any:
    return reshape(trace, x if lazy(trace, x)._form.desc.is_c_contiguous else copy(trace, x, "C"), -1)


@records()
def atleast_1d(trace: Trace, x: Any) -> Any:
    return x if lazy(trace, x).ndim else reshape(trace, x, 1)


@records()
def atleast_2d(trace: Trace, x: Any) -> Any:
    return x if lazy(trace, x).ndim >= 2 else indexed(atleast_1d(trace, x), None)


@records()
def atleast_3d(trace: Trace, x: Any) -> Any:
    return x if lazy(trace, x).ndim >= 3 else indexed(atleast_2d(trace, x), (..., None))


@records()
def array_split(trace: Trace, x: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    axis, cuts = checked_axis(axis, lazy(trace, x).ndim), indices_or_sections
    if type(cuts) is int:
        require(cuts > 0)
        size, longer = divmod(x.shape[axis], cuts)
        cuts = [*accumulate(size + (part < longer) for part in range(cuts - 1))]
    require(type(cuts) in (list, tuple))
    return [along(x, axis, *bounds) for bounds in pairwise([0, *cuts, None])]


@records()
def split(trace: Trace, x: Any, indices_or_sections: Any, axis: Any = 0) -> Any:
    parts = array_split(trace, x, indices_or_sections, axis)
    require(type(indices_or_sections) is not int or parts[0].shape == parts[-1].shape)
    return parts


@records()
def real(trace: Trace, x: Any) -> Any:
    return lazy(trace, x)


# Copies.


@records()
def copy(trace: Trace, x: Any, order: str = "K") -> Any:
    require(order in ("K", "C"))
    return ufuncs.cast(trace, x, lazy(trace, x)._form.desc.dtype, order == "K")


@records()
def astype(trace: Trace, x: Any, dtype: Any, *, copy: bool = True) -> Any:
    dtype, form = ufuncs.lazy_type(trace, dtype), lazy(trace, x)._form
    return x if not copy and dtype is form.desc.dtype else ufuncs.cast(trace, x, dtype, is_value=form.is_scalar)


@records()
def ascontiguousarray(trace: Trace, x: Any, dtype: Any = None) -> Any:
    require(lazy(trace, x).ndim)
    x = x if x._form.desc.is_c_contiguous else copy(trace, x, "C")
    return x if dtype is None else astype(trace, x, dtype, copy=False)
