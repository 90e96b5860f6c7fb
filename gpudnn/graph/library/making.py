"""The functions that make a new array, and those that write to a given one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpudnn.graph import calls, ufuncs
from gpudnn.graph.library.table import FUNCTIONS, lazy, records, require
from gpudnn.graph.trace import NUMBERS, Trace

_UNSET: Any = object()  # the value of an empty array's elements
_FILLS = {"empty": _UNSET, "zeros": 0, "ones": 1}
MAKERS = frozenset([*_FILLS, "full"])  # those that are recorded without being given a lazy array


def _check_place(trace: Trace, place: dict[str, Any]) -> None:
    """dpnp's keywords, which must say where the trace runs."""
    require(place.keys() <= {"device", "sycl_queue", "usm_type"} and not {"device", "sycl_queue"} <= place.keys())
    require(all(x is None or x == getattr(trace.example, name) for name, x in place.items()), "it is made elsewhere")


def _filled(trace: Trace, new: Any, value: Any) -> Any:
    if value is not _UNSET:
        ufuncs.assign(trace, new, value)
    return new


@records()
def full_like(trace: Trace, x: Any, fill_value: Any, dtype: Any = None, **place: Any) -> Any:
    desc = lazy(trace, x)._form.desc
    _check_place(trace, place)
    return _filled(
        trace, calls.new_array(trace, desc.shape, desc.dtype if dtype is None else dtype, [desc]), fill_value
    )


def empty_like(trace: Trace, x: Any) -> Any:
    return full_like(trace, x, _UNSET)


def _made(value: Any, trace: Trace, shape: Any, dtype: Any = None, *, order: str = "C", **place: Any) -> Any:
    _check_place(trace, place)
    is_placed = place.get("device") is not None or place.get("sycl_queue") is not None
    require(order == "C" and (is_placed or trace.library.is_default(trace.engine)), "it is made elsewhere")
    require(place.get("usm_type") or getattr(trace.example, "usm_type", "device") == "device", "it is made elsewhere")
    dtype = dtype if dtype is not None else "f8" if trace.engine.device.has_f64 else "f4"
    return _filled(trace, calls.new_array(trace, shape if isinstance(shape, Sequence) else [shape], dtype), value)


def _made_like(value: Any, trace: Trace, x: Any, dtype: Any = None, **place: Any) -> Any:
    return full_like(trace, x, value, dtype, **place)


FUNCTIONS |= {name: partial(_made, value) for name, value in _FILLS.items()}
FUNCTIONS |= {f"{name}_like": partial(_made_like, value) for name, value in _FILLS.items()}


@records()
def full(trace: Trace, shape: Any, fill_value: Any, dtype: Any = None, **options: Any) -> Any:
    require(dtype is not None or type(fill_value) in (float, bool))
    return _made(fill_value, trace, shape, bool if dtype is None and type(fill_value) is bool else dtype, **options)


@records()
def copyto(trace: Trace, dst: Any, src: Any, *, where: Any = True) -> None:
    require(src.dtype == lazy(trace, dst).dtype)
    if where is True:
        ufuncs.assign(trace, dst, src)
    else:
        assign_where(trace, dst, where, src)


@records()
def fill_diagonal(trace: Trace, a: Any, val: Any) -> None:
    require(lazy(trace, a).ndim == 2 and a._form.desc.is_c_contiguous and type(val) in NUMBERS)
    columns = a.shape[1]
    ufuncs.assign(trace, a.reshape(-1)[: columns * columns : columns + 1], val)


def assign_where(trace: Trace, dst: Any, mask: Any, value: Any) -> None:
    require(mask.dtype == bool and np.broadcast_shapes(mask.shape, dst.shape) == dst.shape)
    ufuncs.assign(trace, dst, FUNCTIONS["where"](trace, mask, full_like(trace, dst, value), dst))
