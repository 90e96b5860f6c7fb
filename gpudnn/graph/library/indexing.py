"""Reading and assigning by an index: a basic one, or one with a mask or with a short list of positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.graph import ufuncs
from gpudnn.graph.forms import NotLazy
from gpudnn.graph.library.making import assign_where
from gpudnn.graph.library.shaping import concatenate
from gpudnn.graph.library.table import checked_axis, require
from gpudnn.graph.library.viewing import along, copy, indexed
from gpudnn.graph.selections import Selection, selection_of
from gpudnn.graph.trace import Trace

_ALL = slice(None)


def _is_integer(entry: Any) -> bool:
    return type(entry) is int or issubclass(type(entry), np.integer)


def _split(x: Any, index: Any) -> tuple[Any, int, Any]:
    """Of an index with one advanced entry: the view that its other entries make, the entry's axis there, and itself."""
    entries = index if type(index) is tuple else (index,)
    is_basic = [entry is ... or type(entry) is slice or _is_integer(entry) for entry in entries]
    require(is_basic.count(False) == 1, "the index is not a basic one")
    position = is_basic.index(False)
    before, entry, after = entries[:position], entries[position], entries[position + 1 :]
    # An integer counts as advanced too, and NumPy moves the axes of advanced entries that are apart to the front.
    require(not any(map(_is_integer, after)) and len({*map(_is_integer, before)}) < 2)
    rank = 1 if type(entry) is list else entry.ndim
    view = indexed(x, (*before, *[_ALL] * rank, *after))
    is_from_end = any(other is ... for other in before)
    return view, view.ndim - rank - len(after) if is_from_end else sum(type(other) is slice for other in before), entry


def _selection(trace: Trace, view: Any, axis: int, mask: Any) -> Selection:
    require(mask.dtype == bool, "an array of positions is not recorded")
    mask = trace.own(mask)
    require(mask.shape and view.shape[axis : axis + mask.ndim] == mask.shape)
    return Selection(view, mask, axis, (trace.identity(mask), axis, view.ndim))


def _get_advanced(trace: Trace, x: Any, index: Any) -> Any:
    view, axis, entry = _split(x, index)
    if type(entry) is list:
        require(all(map(_is_integer, entry)) and trace.library.namespace.__name__ != "dpnp")  # which takes no lists
        positions = [checked_axis(position, view.shape[axis]) for position in entry]
        return concatenate(trace, [along(view, axis, n, n + 1) for n in positions], axis)
    selection = _selection(trace, view, axis, entry)
    return selection._replace(values=copy(trace, view), mask=copy(trace, selection.mask)).lazy(trace)


def get_item(trace: Trace, x: Any, index: Any) -> Any:
    try:
        found = indexed(x, index)
    except NotLazy:
        return _get_advanced(trace, x, index)
    if (
        found._form.shape
        or trace.library.namespace is not np
        or index is ...
        or (type(index) is tuple and ... in index)
    ):
        return found
    values = trace.settled(found)  # NumPy gives a number here, not a view
    return ufuncs.cast(trace, found, x._form.desc.dtype, is_value=True) if values is None else values[()]


def set_item(trace: Trace, x: Any, index: Any, value: Any) -> None:
    try:
        view = indexed(x, index)
    except NotLazy:
        view, axis, mask = _split(x, index)
        selection = _selection(trace, view, axis, mask)
        given = selection_of(value)
        assign_where(trace, view, (given or selection).spread_mask, selection.unselected(value))
    else:
        ufuncs.assign(trace, view, value)
