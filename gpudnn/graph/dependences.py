"""Which writes each read may see."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from gpudnn.graph.statements import Graph
from gpudnn.graph.views import Box, View, intersection, without

_MOST_BOXES = 64


class Write(NamedTuple):
    statement: int
    view: View


class Use(NamedTuple):
    statement: int | None  # None stands for the caller, after the last statement
    view: View
    is_exact: bool  # whether the view falls into boxes that each see just one write


def visible(writes: list[Write], view: View) -> tuple[list[Write], bool]:
    """Those that the view may see, the latest first, and whether it `is_exact`."""
    if not view.size:
        return [], True
    seen: list[Write] = []
    unseen: list[Box] = [view.bounds()]
    is_exact = not view.is_flat
    for write in reversed(writes):
        if not unseen:
            break
        if not write.view.may_overlap(view):
            continue
        if view.is_flat or not write.view.is_box or len(unseen) > _MOST_BOXES:
            seen.append(write)
            is_exact = False
        elif any(intersection(box, write.view.bounds()) for box in unseen) or not view.origin:
            seen.append(write)
            unseen = list(without(unseen, write.view.bounds()))
    return seen, is_exact and (view.is_separable or (len(seen) == 1 and not unseen))


class Dependences:
    def __init__(self, graph: Graph) -> None:
        self.uses: dict[int, list[Use]] = defaultdict(list)  # of each statement's results
        self.sources: dict[tuple[int, View], list[Write]] = {}  # of each view that a statement reads
        writes: dict[int, list[Write]] = defaultdict(list)
        for number, statement in enumerate(graph.statements):
            for view in statement.reads:
                self.sources[number, view] = self._note(writes[view.buffer], view, number)
            for view in statement.writes:
                if view == graph.whole(view.buffer):
                    writes[view.buffer].clear()
                writes[view.buffer].append(Write(number, view))
        for buffer, its_writes in writes.items():
            if not graph.buffers[buffer].is_temporary:
                self._note(its_writes, graph.whole(buffer), None)

    def _note(self, writes: list[Write], view: View, reader: int | None) -> list[Write]:
        seen, is_exact = visible(writes, view)
        for write in seen:
            self.uses[write.statement].append(Use(reader, view, is_exact and reader is not None))
        return seen


def drop_dead(graph: Graph) -> None:
    """Remove the statements whose results nothing needs."""
    uses, needed = Dependences(graph).uses, set[int | None]([None])
    for number in reversed(range(len(graph.statements))):
        if any(use.statement in needed for use in uses[number]):
            needed.add(number)
    graph.statements = [statement for number, statement in enumerate(graph.statements) if number in needed]
