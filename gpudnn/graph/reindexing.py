"""Restates elementwise work in the indices of a result that it reads through a transpose or a reshape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gpudnn.graph.forms import Form, NotLazy, reshaped
from gpudnn.graph.statements import Assign, Graph
from gpudnn.graph.views import View


def changed_view(graph: Graph, view: View, change: Callable[[Any], Any]) -> View:
    """The view that `change` would make of it, if it were a NumPy array. Raises `NotLazy` if that needs a copy."""
    offset, desc = graph.locate(view)
    form = Form(desc, view, offset * 8 // desc.dtype.bits, False, True)
    return form.derived((), change).view._replace(buffer=view.buffer)


def reindexed(graph: Graph, statement: Assign, seen: View, written: View) -> Assign | None:
    """The statement in the shape of `written`, which it reads in place of `seen`, if views can express that.

    A statement that changes the innermost axis stays as it is, since a kernel of its own transposes through a tile.
    """
    if seen == written:
        return statement
    (start, source), (own_start, own) = graph.locate(seen), graph.locate(written)
    if (start, source.size) != (own_start, own.size) or not all(x.is_dense and not x.span[0] for x in (source, own)):
        return None
    from_order, to_order = source.layout.order, own.layout.order

    def change(array: Any) -> Any:
        in_memory_order = reshaped(array.transpose(from_order), [own.shape[axis] for axis in to_order])
        return in_memory_order.transpose(np.argsort(to_order))

    try:
        found = statement.map(lambda view: written if view == seen else changed_view(graph, view, change))
    except NotLazy:
        return None
    along = max(to_order, key=lambda axis: (own.shape[axis] > 1, to_order.index(axis)), default=None)
    return found if all(along is None or graph.locate(x)[1].strides[along] == 1 for x in found.dsts) else None
