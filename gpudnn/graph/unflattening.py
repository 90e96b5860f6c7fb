"""Restates work on a flattened image in the image's own axes, as for a group norm that is written with reshapes.

A view that merges axes fixes its buffer's layout, and hides its elements from inlining.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import islice
from math import prod

import numpy as np

from gpudnn import ops
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.expression import COPY, Built
from gpudnn.graph.forms import NotLazy, common_factors, reshaped
from gpudnn.graph.layouts import CONVOLUTIONS, is_image
from gpudnn.graph.reindexing import changed_view
from gpudnn.graph.statements import Assign, Buffer, Call, Graph, Statement
from gpudnn.graph.views import View, intersection, whole_box

_LEAST_REPEATS = 16  # of each element of a broadcast operand, which make a copy of it cheap


def _affine(graph: Graph, view: View) -> View:
    """A flat view of a C-contiguous buffer by that buffer's indices, if they can express it."""
    desc = graph.buffers[view.buffer].desc
    offsets = [offset for (offset,) in (view.origin, *view.steps)] if view.is_flat else [-1]
    if not (desc.is_c_contiguous and all(0 <= offset < desc.size for offset in offsets)):
        return view
    origin, *steps = (tuple(map(int, np.unravel_index(offset, desc.shape))) for offset in offsets)
    found = View.of(view.buffer, view.shape, origin, steps)
    return found if intersection(found.bounds(), whole_box(desc.shape)) == found.bounds() else view


def _reshaped(graph: Graph, view: View, shape: Shape) -> View:
    return _affine(graph, changed_view(graph, view, partial(reshaped, shape=shape)))


def _is_all_in_order(graph: Graph, view: View) -> bool:
    desc = graph.buffers[view.buffer].desc
    return view.size == desc.size > 0 and desc.is_c_contiguous and graph.locate(view)[1].is_c_contiguous


def _image_shape(graph: Graph, view: View) -> Shape | None:
    """Of the temporary image that it flattens, if it does."""
    buffer = graph.buffers[view.buffer]
    is_flattened = view.is_flat and _is_all_in_order(graph, view) and len(view.shape) < buffer.desc.rank
    return (
        buffer.desc.shape
        if is_flattened and buffer.is_temporary and is_image(graph.whole(view.buffer), graph)
        else None
    )


def _over_image(graph: Graph, call: Call, image: Shape) -> Call:
    """A reduction."""
    src, axes = call.views["src"], call.op.problem.axes
    factors = [(size, axis in axes) for axis, sizes in enumerate(common_factors(src.shape, image)) for size in sizes]
    shapes = {"src": tuple(n for n, _ in factors), "dst": tuple(1 if is_reduced else n for n, is_reduced in factors)}
    views = {name: _reshaped(graph, call.views[name], shape) for name, shape in shapes.items()}
    reduced = tuple(axis for axis, (_, is_reduced) in enumerate(factors) if is_reduced)
    descs = {name: graph.locate(view)[1] for name, view in views.items()}
    return replace(call, op=call.op.with_operands(descs, axis=reduced, keepdims=True), views=views)


def _in_image(graph: Graph, view: View, image: Shape, copies: list[Statement]) -> View:
    """An operand. One value for each group of channels becomes one for each channel, in a copy."""
    try:
        return _reshaped(graph, view, image)
    except NotLazy:
        groups = common_factors(image, view.shape)
    split = _reshaped(graph, view, sum(groups, ()))
    steps = iter(split.steps)
    moves = [any(map(any, [*islice(steps, len(sizes))])) for sizes in groups]
    shape = tuple(size if is_moved else 1 for size, is_moved in zip(image, moves, strict=True))
    if prod(shape) * _LEAST_REPEATS > view.size:
        raise NotLazy("a copy would cost too much")
    part = tuple(size if is_moved else 1 for sizes, is_moved in zip(groups, moves, strict=True) for size in sizes)
    graph.buffers.append(Buffer(Desc(shape, graph.buffers[view.buffer].desc.dtype)))
    copy = graph.whole(len(graph.buffers) - 1)
    copies.append(Assign((_reshaped(graph, copy, part),), Built(COPY, (split.cut(whole_box(part)),))))
    return copy.broadcast(image)


def unflatten(graph: Graph) -> None:
    """The result of such elementwise work becomes an image too, and so the next statement follows."""
    if not any(isinstance(x, Call) and isinstance(x.op, CONVOLUTIONS) for x in graph.statements):
        return
    is_free: dict[int, bool] = defaultdict(lambda: True)  # whether a buffer may take another shape
    for view in (view for statement in graph.statements for view in statement.reads + statement.writes):
        is_free[view.buffer] &= graph.buffers[view.buffer].is_temporary and _is_all_in_order(graph, view)
    statements, images = list[Statement](), set[int]()

    def renewed(view: View) -> View:
        if view.buffer not in images:
            return view
        strides = ((stride,) for stride in Desc(view.shape).strides)
        return _affine(graph, View.of(view.buffer, view.shape, (0,), strides, is_flat=True))

    for statement in (x.map(renewed) for x in graph.statements):
        image = next(filter(None, (_image_shape(graph, view) for view in statement.reads)), None)
        written, copies = statement.writes[0].buffer, list[Statement]()
        try:
            if image and isinstance(statement, Assign) and is_free[written]:
                reads = tuple(_in_image(graph, view, image, copies) for view in statement.reads)
                graph.buffers[written] = Buffer(Desc(image, graph.buffers[written].desc.dtype))
                statement = Assign((graph.whole(written),), statement.built._replace(tensors=reads))
                images.add(written)
            elif image and isinstance(statement, Call) and isinstance(op := statement.op, ops.Reduce):
                statement = _over_image(graph, statement, image) if statement.is_flexible and not op.post else statement
        except NotLazy:
            copies.clear()
        statements += [*copies, statement]
        is_free.update((view.buffer, False) for view in statement.reads + statement.writes)  # its shape is in use
    graph.statements = statements
