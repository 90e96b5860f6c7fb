"""The passes that turn a graph's statements into few kernels."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import COPY, Builder
from gpudnn.descriptors.limits import MAX_RANK
from gpudnn.graph import joints
from gpudnn.graph.dependences import Dependences, drop_dead
from gpudnn.graph.inlining import inline, is_too_large, peel_borders
from gpudnn.graph.layouts import choose_layouts
from gpudnn.graph.reindexing import reindexed
from gpudnn.graph.statements import Assign, Call, Graph, Statement, hazards
from gpudnn.graph.trimming import trim
from gpudnn.graph.unflattening import unflatten
from gpudnn.graph.views import View

_REACH = 64  # statements that one may move past, which keeps the passes linear


def optimize(graph: Graph, device: Device) -> None:
    drop_dead(graph)
    _merge_repeats(graph)
    unflatten(graph)
    trim(graph)
    peel_borders(graph)
    drop_dead(graph)
    inline(graph)
    _fuse_epilogues(graph)
    _write_in_place(graph)
    choose_layouts(graph)
    for _ in range(3):  # for the axes of a volume
        _join(graph, _as_pair)
    _join(graph, _sharing_inputs)
    _drop_dead_results(graph)
    _join(graph, partial(joints.joined, graph, device))
    _drop_dead_results(graph)


def _write_counts(graph: Graph) -> Counter[int]:
    return Counter(view.buffer for statement in graph.statements for view in statement.writes)


def _merge_repeats(graph: Graph) -> None:
    """A temporary that repeats an earlier value is that value."""
    counts, versions = _write_counts(graph), Counter[int]()
    known: dict[Any, int] = {}
    same: dict[int, int] = {}
    statements = []
    for statement in graph.statements:
        statement = statement.map(lambda view: view._replace(buffer=same.get(view.buffer, view.buffer)))
        dst, *others = statement.writes
        buffer = graph.buffers[dst.buffer]
        if not others and counts[dst.buffer] == 1 and buffer.role != "input" and dst == graph.whole(dst.buffer):
            what = statement.built if isinstance(statement, Assign) else (statement.op, *statement.numbers.values())
            key = what, buffer.desc, tuple((view, versions[view.buffer]) for view in statement.reads)
            if known.setdefault(key, dst.buffer) != dst.buffer and buffer.is_temporary:
                same[dst.buffer] = known[key]
                continue
        versions.update(view.buffer for view in statement.writes)
        statements.append(statement)
    graph.statements = statements


def _fuse_epilogues(graph: Graph) -> None:
    """An operation whose result only one elementwise statement reads moves there, and takes that as its epilogue."""
    dependences = Dependences(graph)
    statements: list[Statement | None] = list(graph.statements)
    for number, call in reversed(list(enumerate(graph.statements))):
        uses = dependences.uses[number]
        if not (isinstance(call, Call) and call.is_flexible and not call.op.reads_dst and len(uses) == 1):
            continue
        ((later, view, _),) = uses
        reader = None if later is None else statements[later]
        if later is None or not isinstance(reader, Assign) or later - number > _REACH:
            continue
        is_only_source = len(dependences.sources[later, view]) == 1
        reader, view = reindexed(graph, reader, view, call.views["dst"]), call.views["dst"]
        if not reader:
            continue
        overwrites_inputs = any(x.may_overlap(reader.dsts[0]) for x in call.reads)
        between = (other for other in statements[number + 1 : later] if other)
        if is_only_source and not overwrites_inputs and not any(hazards(call, other) for other in between):
            builder = Builder()
            loads = [builder.computed() if x == view else builder.tensor(x) for x in reader.reads]
            results = builder.splice(reader.built.expression, loads, [*map(builder.scalar, reader.built.scalars)])
            views = {name: x for name, x in call.views.items() if name != "dst"}
            epilogue = Assign(reader.dsts, builder.finish(*results))
            statements[number], statements[later] = None, replace(call, views=views, epilogue=epilogue)
    graph.statements = [statement for statement in statements if statement]


def _write_in_place(graph: Graph) -> None:
    """A temporary that is copied into a part of a concatenation lives there from the start."""
    counts, homes, statements = _write_counts(graph), dict[int, View](), []
    touches: dict[int, list[tuple[int, Statement]]] = defaultdict(list)
    for number, statement in enumerate(graph.statements):
        for buffer in {view.buffer for view in statement.reads + statement.writes}:
            touches[buffer].append((number, statement))

    def can_move(number: int, source: View, home: View) -> bool:
        buffer, target = graph.buffers[source.buffer], graph.buffers[home.buffer]
        if not (buffer.is_temporary and counts[source.buffer] == 1 and source == graph.whole(source.buffer)):
            return False
        users = [statement for _, statement in touches[source.buffer]]
        is_rigid = any(isinstance(x, Call) and not x.is_flexible for x in users)
        is_flat = any(view.is_flat for x in users for view in x.reads + x.writes if view.buffer == source.buffer)
        # Nothing else may write the home, or read it before the copy.
        others = (x.writes + x.reads * (when < number) for when, x in touches[home.buffer] if when != number)
        is_free = target.role != "input" and not any(view.may_overlap(home) for views in others for view in views)
        is_settled = source.buffer not in homes and all(x.buffer != source.buffer for x in homes.values())
        return is_free and is_settled and not is_rigid and not is_flat and home.is_box and home.buffer not in homes

    for number, statement in enumerate(graph.statements):
        is_copy = isinstance(statement, Assign) and statement.built.expression == COPY
        if is_copy and can_move(number, statement.reads[0], statement.writes[0]):
            homes[statement.reads[0].buffer] = statement.writes[0]
        else:
            statements.append(statement)
    graph.statements = [x.map(lambda v: homes[v.buffer].through(v) if v.buffer in homes else v) for x in statements]


def _join(graph: Graph, joined: Any) -> None:
    """Move each statement up to the nearest that `joined` can make one of with it."""
    statements: list[Statement] = []
    for statement in graph.statements:
        both = None
        for number in range(len(statements) - 1, max(len(statements) - _REACH, 0) - 1, -1):
            pairs = hazards(statements[number], statement)
            both = joined(statements[number], statement, pairs)
            if both:
                statements[number] = both
            if both or pairs:
                break
        if not both:
            statements.append(statement)
    graph.statements = statements


def _are_alike(first: Statement, second: Statement) -> bool:
    """Whether they are elementwise work of one shape."""
    return isinstance(first, Assign) and isinstance(second, Assign) and first.dsts[0].shape == second.dsts[0].shape


def _sharing_inputs(first: Assign, second: Assign, pairs: list[tuple[View, View]]) -> Assign | None:
    """One kernel with the results of both. The second takes from registers what the first would store for it."""
    shares = {view.buffer for view in second.reads if not view.repeats_elements}
    if not _are_alike(first, second) or any(a != b for a, b in pairs):
        return None
    if shares.isdisjoint(view.buffer for view in first.reads + first.dsts):
        return None
    builder = Builder()
    results = dict(zip(first.dsts, builder.include(first.built), strict=True))
    loads = [results[view] if view in results else builder.tensor(view) for view in second.reads]
    found = builder.splice(second.built.expression, loads, [*map(builder.scalar, second.built.scalars)])
    results.update(zip(second.dsts, found, strict=True))
    built = builder.finish(*results.values())
    return (
        None if is_too_large(built._replace(tensors=(*built.tensors, *results)), 2) else Assign(tuple(results), built)
    )


def _as_pair(first: Assign, second: Assign, pairs: list[tuple[View, View]]) -> Assign | None:
    """The same work in two places, such as opposite borders, along a new axis of size 2."""
    if pairs or not _are_alike(first, second):
        return None
    views = list(zip(first.dsts + first.reads, second.dsts + second.reads, strict=False))
    is_alike = (first.built.expression, first.built.scalars) == (second.built.expression, second.built.scalars)
    if not is_alike or len(first.dsts[0].shape) >= MAX_RANK:
        return None
    if any(a._replace(origin=b.origin) != b for a, b in views):
        return None
    steps = (tuple(map(int.__sub__, b.origin, a.origin)) for a, b in views)
    both = [a._replace(shape=(2, *a.shape), steps=(step, *a.steps)) for (a, _), step in zip(views, steps, strict=True)]
    return Assign(tuple(both[: len(first.dsts)]), first.built._replace(tensors=tuple(both[len(first.dsts) :])))


def _drop_dead_results(graph: Graph) -> None:
    """Those that were stored only for statements which have since joined the same kernel."""
    read = {write for writes in Dependences(graph).sources.values() for write in writes}
    for number, statement in enumerate(graph.statements):
        if isinstance(statement, Assign) and len(statement.dsts) > 1:
            kept = [x for x in statement.dsts if (number, x) in read or not graph.buffers[x.buffer].is_temporary]
            graph.statements[number] = statement.keeping(kept) if kept else statement
