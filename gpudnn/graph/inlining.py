"""Computes elementwise results where they are read, in place of storing them.

A view may see several writes, as after a roll, a concatenation or an update of the interior. Its reader then splits
into pieces, each of which sees one, so no kernel needs a mask or an index that wraps around.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.expression import COPY, Builder, Built
from gpudnn.graph.dependences import Dependences, Use
from gpudnn.graph.statements import Assign, Call, Graph, Statement, map_tensors
from gpudnn.graph.views import Box, View, intersection, volume, whole_box, without

_MOST_PIECES = 27  # as a stencil of three axes has at periodic borders
_LIMITS = 256, 14, 32, 40  # of steps, buffers, views and scalars, past any of which a value is stored
_LEAST_PEELED = 1 << 11  # elements, below which another pass costs too little to be worth more code
# Costs for each element, in simple instructions.
_MEMORY_PASS, _DIVISION, _TRANSCENDENTAL = 12, 4, 12
_FREE = frozenset(["convert", "truncate", "positive", "negative", "abs"])
_SIMPLE = frozenset(["add", "sub", "mul", "max", "min", "square", "where", "clip", "relu", "linear", "invert"])
_SIMPLE |= {"ge", "gt", "le", "lt", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor", "logical_not"}


def _work(built: Built) -> int:
    ops = (node.op for node in built.expression.steps if node.op not in _FREE)
    return sum(1 if op in _SIMPLE else _DIVISION if op in ("div", "sqrt") else _TRANSCENDENTAL for op in ops)


def is_too_large(built: Built, slack: int = 1) -> bool:
    buffers = {view.buffer for view in built.tensors if not view.repeats_elements}
    counts = map(len, (built.expression.steps, buffers, built.tensors, built.scalars))
    return any(count > slack * most for count, most in zip(counts, _LIMITS, strict=True))


def _reads_what_it_overwrites(statement: Assign) -> bool:
    return any(view != dst and view.may_overlap(dst) for view in statement.reads for dst in statement.dsts)


def peel_borders(graph: Graph) -> None:
    """Split a statement whose interior is overwritten next, so that only its border need be stored."""
    statements: list[Statement] = []
    following: dict[int, View] = {}  # the next write to each buffer
    for statement in reversed(graph.statements):
        parts, dst = [statement], statement.writes[0]
        later = following.get(dst.buffer)
        is_large = isinstance(statement, Assign) and dst.size >= _LEAST_PEELED and dst.is_box
        if is_large and later and later.is_box and not _reads_what_it_overwrites(statement):  # type: ignore[arg-type]
            interior = dst.preimage(later.bounds())
            if interior and 2 * volume(interior) > dst.size:
                boxes = [interior, *without([whole_box(dst.shape)], interior)]
                parts = [statement.map(lambda view: view.cut(box)) for box in boxes]  # noqa: B023
        statements += parts
        following.update((view.buffer, view) for view in statement.writes)
    graph.statements = statements[::-1]


class _Piece(NamedTuple):
    """The value of a box of some index space. Its tensors are views of the box's shape."""

    box: Box
    built: Built

    def within(self, box: Box) -> Built:
        own = tuple(range(a.start - b.start, a.stop - b.start) for a, b in zip(box, self.box, strict=True))
        return self.built if box == self.box else map_tensors(self.built, lambda view: view.cut(own))


@dataclass
class _Deferred:
    """A statement that is not stored."""

    dst: View
    pieces: list[_Piece]
    last_use: int
    splitters: frozenset[int]  # the statements whose boxes cut it into pieces


class _Demand(NamedTuple):
    """How the kernels that store something would use a statement's value."""

    sites: dict[tuple[int, View], int]  # by kernel and view, the elements that are computed there
    must_store: bool

    def repeats(self, size: int) -> float:
        return sum(self.sites.values()) / size

    def passes(self, size: int) -> float:
        """The kernels that would compute it, each by the share that it needs."""
        kernels = groupby(sorted(self.sites.items()), lambda site: site[0][0])
        return sum(min(sum(count for _, count in sites) / size, 1) for _, sites in kernels)


def _takes_expression(statement: Statement, view: View) -> bool:
    if isinstance(statement, Assign):
        return True
    only_as_src = [name for name, other in statement.views.items() if other == view] == ["src"]
    return statement.is_flexible and hasattr(statement.op, "prologue") and only_as_src


def _origins(graph: Graph, dependences: Dependences) -> tuple[list[int], set[int]]:
    """The latest operation behind each statement, and the statements that could be its epilogue, and store no more."""
    latest, epilogues = list[int](), set[int]()
    least: dict[tuple[int | None, int], Desc] = {}  # by a value's only reader and origin, the least to store so far
    for number, statement in enumerate(graph.statements):
        sources = (write.statement for view in statement.reads for write in dependences.sources[number, view])
        latest.append(number if isinstance(statement, Call) else max((latest[x] for x in sources), default=-1))
        own, uses = graph.locate(statement.writes[0])[1], dependences.uses[number]
        stored = own if isinstance(statement, Call) and statement.is_flexible else least.get((number, latest[number]))
        if stored is None or stored.size != own.size:
            continue
        if own.dtype.bits <= stored.dtype.bits:
            epilogues.add(number)
            stored = own
        if len(uses) == 1 and uses[0].view.size == own.size:
            least[uses[0].statement, latest[number]] = stored
    return latest, epilogues


class _Inliner:
    def __init__(self, graph: Graph, dependences: Dependences, stored: set[int]) -> None:
        """`stored` holds statements that must not be deferred. If `run` adds to it, its result is void."""
        self._graph, self._dependences, self._stored = graph, dependences, stored
        self._deferred: dict[int, _Deferred] = {}
        self._emitted: list[Statement] = []
        self._demands: dict[int, _Demand] = {}
        self._latest, self._epilogues = _origins(graph, dependences)
        for number in reversed(range(len(graph.statements))):
            self._demands[number] = self._demand(number)

    def _demand(self, number: int) -> _Demand:
        statements, uses = self._graph.statements, self._dependences.uses[number]
        statement = statements[number]
        can_defer = isinstance(statement, Assign) and statement.dsts[0].is_box and number not in self._stored
        takers = (use.statement is not None and _takes_expression(statements[use.statement], use.view) for use in uses)
        if not (can_defer and all(use.is_exact for use in uses) and all(takers)):
            return _Demand({}, True)
        size = statement.writes[0].size
        sites = {self._site(use): min(use.view.size, size) for use in uses}
        # An operation stores its result anyway, unless that goes on whole into one longer epilogue.
        goes_on = [(self._latest[root], count) for (root, _), count in sites.items()] == [(self._latest[number], size)]
        return _Demand({}, True) if number in self._epilogues and not goes_on else _Demand(sites, False)

    def _site(self, use: Use) -> tuple[int, View]:
        """The kernel that would end up computing a value for this use, and the view of it that it needs."""
        assert use.statement is not None
        sites = self._demands[use.statement].sites
        if len(sites) != 1:
            return use.statement, use.view
        ((root, view),) = sites
        return root, use.view.through(self._graph.statements[use.statement].writes[0].inverse().through(view))

    def run(self) -> list[Statement]:
        for number, statement in enumerate(self._graph.statements):
            if isinstance(statement, Assign):
                self._assign(number, statement)
            else:
                self._call(number, statement)
            self._deferred = {key: value for key, value in self._deferred.items() if value.last_use > number}
        return self._emitted

    def _read(self, number: int, view: View) -> tuple[list[_Piece], frozenset[int]]:
        """The view in pieces, and the statements that split it."""
        writes, whole = self._dependences.sources[number, view], whole_box(view.shape)
        deferred = [write.statement for write in writes if write.statement in self._deferred]
        if not deferred:
            return [_Piece(whole, Built(COPY, (view,)))], frozenset()
        pieces, unseen = [], [whole]
        for write in writes:
            if write.statement not in self._deferred:
                seen = view.preimage(write.view.bounds())
                unseen = unseen if seen is None else list(without(unseen, seen))
                continue
            for piece in self._deferred[write.statement].pieces:
                dst = write.view.cut(piece.box)
                seen = view.preimage(dst.bounds()) if view.is_separable else whole
                for box in (
                    [] if seen is None else [x for x in (intersection(x, seen) for x in unseen) if x is not None]
                ):
                    inner = dst.inverse().through(view.cut(box))
                    pieces.append(_Piece(box, map_tensors(piece.built, lambda load: load.through(inner))))  # noqa: B023
                unseen = unseen if seen is None else list(without(unseen, seen))
        loaded = [whole]
        for piece in pieces:
            loaded = list(without(loaded, piece.box))
        splitters = frozenset().union(
            *(self._deferred[x].splitters for x in deferred), deferred * (len(writes) > 1 or bool(loaded))
        )
        if 2 * sum(map(volume, loaded)) > view.size or (not view.is_separable and len(pieces) > 1):
            self._stored.update(deferred)  # splitting its reader would save too little, or cannot be done
        return pieces + [_Piece(box, Built(COPY, (view.cut(box),))) for box in loaded], splitters

    def _evaluate(self, number: int, built: Built, shape: tuple[int, ...]) -> tuple[list[_Piece], frozenset[int]]:
        parts: list[tuple[Box, list[_Piece]]] = [(whole_box(shape), [])]
        splitters: frozenset[int] = frozenset()
        for view in built.tensors:
            pieces, more = self._read(number, view)
            found = ((intersection(box, piece.box), [*chosen, piece]) for box, chosen in parts for piece in pieces)
            parts, splitters = [(box, chosen) for box, chosen in found if box is not None], splitters | more
        if len(parts) > _MOST_PIECES:
            self._stored.update(splitters)
            return [_Piece(whole_box(shape), built)], frozenset()

        def spliced(box: Box, chosen: list[_Piece]) -> _Piece:
            builder = Builder()
            loads = [builder.include(piece.within(box))[0] for piece in chosen]
            return _Piece(
                box, builder.finish(*builder.splice(built.expression, loads, [*map(builder.scalar, built.scalars)]))
            )

        return [spliced(*part) for part in parts], splitters

    def _is_worth_deferring(self, number: int, dst: View, built: Built) -> bool:
        demand, work, buffers = self._demands[number], _work(built), self._graph.buffers
        is_constant = bool(work and built.tensors) and all(buffers[x.buffer].role == "constant" for x in built.tensors)
        is_broadcast = any(use.view.repeats_elements for use in self._dependences.uses[number])
        if demand.must_store or is_too_large(built) or is_constant or (is_broadcast and work > 1):
            return False
        # Views that one kernel takes of a buffer lie close together, so only the first of them reaches the memory.
        streams = len({view.buffer for view in built.tensors if not view.repeats_elements})
        repeats, passes = demand.repeats(dst.size), demand.passes(dst.size)
        extra = (repeats - 1) * (work + len(built.tensors)) + _MEMORY_PASS * streams * (passes - 1)
        return repeats <= 1 or extra <= _MEMORY_PASS * (1 + passes) + repeats

    def _assign(self, number: int, statement: Assign) -> None:
        (dst,) = statement.dsts
        pieces, splitters = self._evaluate(number, statement.built, dst.shape)
        if self._is_worth_deferring(number, dst, max(pieces, key=lambda piece: volume(piece.box)).built):
            last_use = max(use.statement or 0 for use in self._dependences.uses[number])
            self._deferred[number] = _Deferred(dst, pieces, last_use, splitters)
            return
        self._rescue(number, dst)
        loads = ((view, dst.cut(box)) for box, built in pieces for view in built.tensors)
        if any(view != own and view.may_overlap(dst) for view, own in loads):
            pieces = self._spill(dst, pieces)
        self._emitted += (Assign((dst.cut(box),), built) for box, built in pieces)

    def _call(self, number: int, call: Call) -> None:
        src = call.views.get("src")
        if src and any(write.statement in self._deferred for write in self._dependences.sources[number, src]):
            (piece, *others), _ = self._read(number, src)
            if others or not piece.built.tensors:
                self._stored.update(write.statement for write in self._dependences.sources[number, src])
            call = replace(
                call, views={name: x for name, x in call.views.items() if name != "src"}, prologue=piece.built
            )
        for view in call.writes:
            self._rescue(number, view)
        self._emitted.append(call)

    def _rescue(self, number: int, written: View) -> None:
        """Store each deferred value that is needed later, and whose inputs this write would spoil."""
        for value in self._deferred.values():
            loads = (view for piece in value.pieces for view in piece.built.tensors)
            if value.last_use > number and any(view.may_overlap(written) for view in loads):
                value.pieces, value.splitters = self._spill(value.dst, value.pieces), frozenset()

    def _spill(self, like: View, pieces: list[_Piece]) -> list[_Piece]:
        copy = self._graph.temporary_like(like)
        self._emitted += (Assign((copy.cut(box),), built) for box, built in pieces)
        return [_Piece(whole_box(copy.shape), Built(COPY, (copy,)))]


def inline(graph: Graph) -> None:
    """Afterwards no `Assign` reads an element that it overwrites, other than the one in the same place."""
    dependences, stored, count = Dependences(graph), set[int](), -1
    while count != (count := len(stored)):
        statements = _Inliner(graph, dependences, stored).run()
    graph.statements = statements
