"""The functions of NumPy, dpnp and CuPy that can be recorded, other than ufuncs, by their names.

Each takes the trace and then the library's arguments. One that raises, as for a keyword that it lacks, is left to the
library. So none writes to an existing array before its last step.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from gpudnn.graph import calls, ufuncs
from gpudnn.graph.forms import NotLazy, reshaped
from gpudnn.graph.trace import Trace, Traced
from gpudnn.ops.operands import exactly, frozen

FUNCTIONS: dict[str, Callable[..., Any]] = {}
_MOST_PARTS = 64  # of a concatenation, each of which is a launch


def _function(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FUNCTIONS.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


def _lazy(trace: Trace, x: Any) -> Any:
    """One of the trace's own, since a view of any other array must share that array's memory."""
    if not isinstance(x, Traced) or x._trace is not trace:
        raise NotLazy("the array is not lazy")
    return x


def _require(condition: Any, what: str = "these arguments are not recorded") -> None:
    if not condition:
        raise NotLazy(what)


# Views.


def view(x: Any, key: Any, change: Callable[[Any], Any], on_values: Any = None, is_writable: bool = True) -> Any:
    """`change` makes it of a NumPy array, and `on_values` of the library's, if that differs."""
    return type(x)(x._trace, x._storage, x._form.derived(key, change, is_writable), (x, on_values or change))


def _index_key(index: Any) -> Any:
    """A hashable form of a basic index."""
    kind = type(index)
    if kind is slice:
        start, stop, step = index.start, index.stop, index.step
        if type(start) in _PLAIN and type(stop) in _PLAIN and type(step) in _PLAIN:
            return start, stop, step
        return tuple(None if x is None else operator.index(x) for x in (start, stop, step))
    if kind in _PLAIN or index is ...:
        return index
    _require(issubclass(kind, np.integer), "the index is not a basic one")
    return int(index)


_PLAIN = frozenset([int, type(None)])


def indexed(x: Any, index: Any) -> Any:
    """Always a view, even of one element."""
    key = tuple(map(_index_key, index)) if type(index) is tuple else (_index_key(index),)

    def change(array: Any) -> Any:
        entries = tuple(slice(*entry) if type(entry) is tuple else entry for entry in key)
        return array[entries if ... in key else (*entries, ...)]

    return view(x, key, change)


def _viewing(name: str, trace: Trace, x: Any, *arguments: Any, **keywords: Any) -> Any:
    _require(not keywords.keys() & {"subok", "copy"})
    arguments, keywords = frozen(arguments), {key: frozen(value) for key, value in keywords.items()}

    def change(module: Any, array: Any) -> Any:
        return getattr(module, name)(array, *arguments, **keywords)

    key, is_writable = (name, exactly(arguments), exactly(tuple(keywords.items()))), name != "broadcast_to"
    _require(_lazy(trace, x).shape or name != "flip")
    return view(x, key, partial(change, np), partial(change, trace.library.namespace or np), is_writable)


FUNCTIONS |= {
    name: partial(_viewing, name)
    for name in (
        "transpose",
        "swapaxes",
        "moveaxis",
        "squeeze",
        "expand_dims",
        "flip",
        "fliplr",
        "flipud",
        "broadcast_to",
    )
}


@_function()
def reshape(trace: Trace, x: Any, shape: Any) -> Any:
    shape = frozen(shape)
    key, change, on_values = ("reshape", exactly(shape)), lambda a: reshaped(a, shape), lambda a: a.reshape(shape)
    try:
        return view(_lazy(trace, x), key, change, on_values)
    except NotLazy:
        return view(copy(trace, x, "C"), key, change, on_values)


@_function()
def ravel(trace: Trace, x: Any) -> Any:
    return reshape(trace, x if _lazy(trace, x)._form.desc.is_c_contiguous else copy(trace, x, "C"), -1)


# Copies, and new arrays.


@_function()
def copy(trace: Trace, x: Any, order: str = "K") -> Any:
    _require(order in ("K", "C"))
    return ufuncs.cast(trace, x, _lazy(trace, x)._form.desc.dtype, order == "K")


@_function()
def astype(trace: Trace, x: Any, dtype: Any, *, copy: bool = True) -> Any:
    dtype, form = ufuncs.lazy_type(trace, dtype), _lazy(trace, x)._form
    return x if not copy and dtype is form.desc.dtype else ufuncs.cast(trace, x, dtype, is_value=form.is_scalar)


@_function("asarray", "asanyarray")
def asarray(trace: Trace, x: Any, dtype: Any = None) -> Any:
    _require(not _lazy(trace, x)._form.is_scalar)
    return astype(trace, x, x.dtype if dtype is None else dtype, copy=False)


@_function()
def array(trace: Trace, x: Any, dtype: Any = None) -> Any:
    return ufuncs.cast(trace, _lazy(trace, x), ufuncs.lazy_type(trace, x.dtype if dtype is None else dtype))


@_function()
def copyto(trace: Trace, dst: Any, src: Any) -> None:
    _require(_lazy(trace, src).dtype == _lazy(trace, dst).dtype)
    ufuncs.assign(trace, dst, src)


def _filled(trace: Trace, new: Any, value: Any) -> Any:
    if value is not None:
        ufuncs.assign(trace, new, value)
    return new


def _full_like(value: Any, trace: Trace, x: Any, dtype: Any = None) -> Any:
    desc = _lazy(trace, x)._form.desc
    return _filled(trace, calls.new_array(trace, desc.shape, desc.dtype if dtype is None else dtype, [desc]), value)


def _full(value: Any, trace: Trace, shape: Any, dtype: Any = None) -> Any:
    """Only where the library would make it on the trace's own device."""
    _require(trace.library.is_default(trace.engine))
    dtype = dtype if dtype is not None else "f8" if trace.engine.device.has_f64 else "f4"
    return _filled(trace, calls.new_array(trace, shape if isinstance(shape, Sequence) else [shape], dtype), value)


for _name, _value in {"empty": None, "zeros": 0, "ones": 1}.items():
    FUNCTIONS |= {_name: partial(_full, _value), f"{_name}_like": partial(_full_like, _value)}
FUNCTIONS["full_like"] = lambda trace, x, fill_value, dtype=None: _full_like(fill_value, trace, x, dtype)
FUNCTIONS["full"] = lambda trace, shape, fill_value, dtype: _full(fill_value, trace, shape, np.dtype(dtype or None))


def _axis(axis: Any, rank: int) -> int:
    _require(-rank <= operator.index(axis) < rank, f"axis {axis} is out of range")
    return operator.index(axis) % rank


def _along(x: Any, axis: int, *bounds: int | None) -> Any:
    return indexed(x, (*[slice(None)] * axis, slice(*bounds)))


@_function("concatenate", "concat")
def concatenate(trace: Trace, arrays: Any, axis: Any = 0) -> Any:
    _require(type(arrays) in (list, tuple) and 0 < len(arrays) <= _MOST_PARTS)
    parts = [trace.own(x) for x in arrays]
    descs, axis = [x._form.desc for x in parts], _axis(axis, parts[0].ndim)
    _require(len({(desc.rank, *desc.shape[:axis], *desc.shape[axis + 1 :]) for desc in descs}) == 1)
    dtype = reduce(np.promote_types, (x.dtype for x in parts))
    shape = (*descs[0].shape[:axis], sum(desc.shape[axis] for desc in descs), *descs[0].shape[axis + 1 :])
    result, start = calls.new_array(trace, shape, dtype, descs), 0
    for part in parts:
        ufuncs.assign(trace, _along(result, axis, start, start := start + part.shape[axis]), part)
    return result


@_function()
def stack(trace: Trace, arrays: Any, axis: Any = 0) -> Any:
    _require(type(arrays) in (list, tuple))
    return concatenate(trace, [_viewing("expand_dims", trace, x, axis) for x in arrays], axis)


FUNCTIONS["hstack"] = lambda trace, tup: concatenate(trace, tup, int(tup[0].ndim > 1))
FUNCTIONS["vstack"] = lambda trace, tup: (concatenate if tup[0].ndim > 1 else stack)(trace, tup)


@_function()
def roll(trace: Trace, x: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return reshape(trace, roll(trace, ravel(trace, x), shift, 0), x.shape)
    pairs = [(operator.index(by), _axis(along, x.ndim)) for by, along in np.broadcast(shift, axis)]
    _require(pairs and _lazy(trace, x).size)
    for by, along in pairs:
        cut = x.shape[along] - by % x.shape[along]
        source, x = x, _full_like(None, trace, x)
        ufuncs.assign(trace, _along(x, along, by % x.shape[along], None), _along(source, along, cut))
        if cut < x.shape[along]:
            ufuncs.assign(trace, _along(x, along, x.shape[along] - cut), _along(source, along, cut, None))
    return x


@_function()
def pad(trace: Trace, x: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    _require(mode in ("constant", "edge", "wrap", "reflect", "symmetric") and _lazy(trace, x).size and x.ndim)
    _require(options.keys() <= ({"constant_values"} if mode == "constant" else set()))
    _require(not np.ndim(value := options.get("constant_values", 0)))
    for axis, pair in enumerate(np.broadcast_to(pad_width, (x.ndim, 2)).tolist()):
        (before, after), size, skip = map(operator.index, pair), x.shape[axis], int(mode == "reflect")
        _require(min(pair) >= 0 and (mode in ("constant", "edge") or max(pair) <= size - skip))
        source, x = x, calls.new_array(trace, (*x.shape[:axis], before + size + after, *x.shape[axis + 1 :]), x.dtype)
        mirrored = _along(source, axis, None, None, -1)
        borders = {
            "constant": (value, value),
            "edge": (_along(source, axis, 1), _along(source, axis, size - 1, None)),
            "wrap": (_along(source, axis, size - before, None), _along(source, axis, after)),
        }.get(mode) or (
            _along(mirrored, axis, size - skip - before, size - skip),
            _along(mirrored, axis, skip, skip + after),
        )
        places = (0, before), (before + size, before + size + after), (before, before + size)
        for (start, stop), part in zip(places, (*borders, source), strict=True):
            if start < stop:
                ufuncs.assign(trace, _along(x, axis, start, stop), part)
    return x


@_function()
def repeat(trace: Trace, x: Any, repeats: Any, axis: Any = None) -> Any:
    x, axis = (ravel(trace, x), 0) if axis is None else (_lazy(trace, x), _axis(axis, x.ndim))
    outer, inner, repeats = x.shape[:axis], x.shape[axis + 1 :], operator.index(repeats)
    result = calls.new_array(trace, (*outer, x.shape[axis] * repeats, *inner), x.dtype)
    copies = reshape(trace, result, (*outer, x.shape[axis], repeats, *inner))
    ufuncs.assign(trace, copies, _viewing("expand_dims", trace, x, axis + 1))
    return result


# Arithmetic.


@_function()
def where(trace: Trace, condition: Any, a: Any, b: Any, /) -> Any:
    return ufuncs.apply(trace, "where", trace.library.namespace.where, (condition, a, b))


@_function()
def clip(trace: Trace, x: Any, a_min: Any = None, a_max: Any = None) -> Any:
    module = trace.library.namespace
    _require(a_min is not None or a_max is not None)
    if a_min is None or a_max is None:
        op, function, bound = ("max", module.maximum, a_min) if a_max is None else ("min", module.minimum, a_max)
        _require(_lazy(trace, x)._form.desc.dtype.is_float)
        return ufuncs.apply(trace, op, function, (x, bound))
    return ufuncs.apply(trace, "clip", module.clip, (x, a_min, a_max))


@_function("round", "around")
def _round(trace: Trace, x: Any) -> Any:
    _require(_lazy(trace, x)._form.desc.dtype.is_float)
    return ufuncs.apply(trace, "round", trace.library.namespace.rint, (x,))


@_function()
def diff(trace: Trace, x: Any, n: int = 1, axis: Any = -1) -> Any:
    _require(n == 1 and _lazy(trace, x).dtype != bool)
    axis = _axis(axis, x.ndim)
    return ufuncs.apply(trace, "sub", operator.sub, (_along(x, axis, 1, None), _along(x, axis, -1)))


def _reducing(name: str, trace: Trace, x: Any, axis: Any = None, *, keepdims: Any = False, dtype: Any = None) -> Any:
    if dtype is not None:
        _require(name in ("sum", "mean", "prod") and ufuncs.lazy_type(trace, dtype).is_float)
        x = astype(trace, x, dtype, copy=False)
    return calls.reduce(trace, name, x, axis, bool(keepdims))


FUNCTIONS |= {x: partial(_reducing, x) for x in ("sum", "mean", "prod", "max", "min", "argmax", "argmin", "any", "all")}
FUNCTIONS |= {"amax": FUNCTIONS["max"], "amin": FUNCTIONS["min"]}


@_function()
def var(trace: Trace, x: Any, axis: Any = None, *, ddof: float = 0, keepdims: Any = False) -> Any:
    return calls.reduce(trace, "var", x, axis, bool(keepdims), ddof)


@_function()
def std(trace: Trace, x: Any, *arguments: Any, **keywords: Any) -> Any:
    return ufuncs.apply(trace, "sqrt", trace.library.namespace.sqrt, (var(trace, x, *arguments, **keywords),))


@_function()
def norm(trace: Trace, x: Any, *, axis: Any = None, keepdims: Any = False) -> Any:
    _require(_lazy(trace, x)._form.desc.dtype.is_float and (not isinstance(axis, tuple) or len(axis) <= 2))
    return calls.reduce(trace, "l2", x, axis, bool(keepdims))


@_function()
def matmul(trace: Trace, a: Any, b: Any, /) -> Any:
    return calls.matmul(trace, (a, b))


@_function()
def dot(trace: Trace, a: Any, b: Any) -> Any:
    _require(a.ndim and 0 < b.ndim <= 2)
    return calls.matmul(trace, (a, b))


FUNCTIONS |= {name: lambda trace, x, name=name: getattr(_lazy(trace, x), name) for name in ("shape", "ndim", "size")}
