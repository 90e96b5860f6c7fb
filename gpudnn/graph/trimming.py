"""Computes only the rows of a result that are read, as in a transformer that ends on its class token."""

from __future__ import annotations

from dataclasses import replace

from gpudnn import ops
from gpudnn.graph.statements import Assign, Graph, Statement
from gpudnn.graph.views import Box, volume, whole_box


def _hull(a: Box, b: Box) -> Box:
    return tuple(range(min(x.start, y.start), max(x.stop, y.stop)) for x, y in zip(a, b, strict=True))


def _rows_source(statement: Statement) -> str | None:
    """The name of the one tensor with the result's leading axes, if each line along its last axis is on its own."""
    if isinstance(statement, Assign) or not statement.is_flexible or statement.op.reads_dst:
        return None
    op, views = statement.op, statement.views
    is_by_rows = isinstance(op, ops.LayerNorm | ops.RmsNorm) and op.problem.axes == (op.src.rank - 1,)
    name = "src" if is_by_rows else "a" if isinstance(op, ops.Matmul) and op.b.rank == 2 else None
    is_plain = all(len(view.shape) <= 1 for other, view in views.items() if other not in (name, "b", "dst"))
    return name if is_plain else None


def _trimmed(graph: Graph, statement: Statement, box: Box) -> Statement:
    dst = statement.writes[0]
    if isinstance(statement, Assign):
        return statement.map(lambda view: view.cut(box)) if 2 * volume(box) <= dst.size else statement
    if not (source := _rows_source(statement)) or not box or 2 * volume(box[:-1]) * dst.shape[-1] > dst.size:
        return statement
    views = dict(statement.views)
    views |= {name: views[name].cut((*box[:-1], range(views[name].shape[-1]))) for name in (source, "dst")}
    op = statement.op.with_operands({name: graph.locate(view)[1] for name, view in views.items()})
    return replace(statement, op=op, views=views)


def trim(graph: Graph) -> None:
    needed: dict[int, Box] = {}  # of each buffer, by the statements that follow
    for number, statement in reversed([*enumerate(graph.statements)]):
        dst, *others = statement.writes
        is_whole = not others and graph.buffers[dst.buffer].is_temporary and dst == graph.whole(dst.buffer)
        if is_whole and dst.size and (box := needed.get(dst.buffer)) is not None:
            graph.statements[number] = statement = _trimmed(graph, statement, box)
        for view in (x for x in statement.reads if x.size):
            box = whole_box(graph.buffers[view.buffer].desc.shape) if view.is_flat else view.bounds()
            needed[view.buffer] = _hull(needed.get(view.buffer, box), box)
