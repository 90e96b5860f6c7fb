"""The tree that all runs of a function share. Its edges are the operations that followed one another."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.graph.forms import Form
from gpudnn.graph.schedule import Schedule
from gpudnn.graph.statements import Buffer, Graph, Statement
from gpudnn.graph.views import View


class Array(NamedTuple):
    """An operand of a new edge."""

    view: View
    form: Form


class Given(NamedTuple):
    """A number among them. Later runs take the same edge with other values of its type."""

    name: str
    kind: type


@dataclass(eq=False, repr=False, slots=True)
class State:
    """A node of the tree, and what the edge into it adds. The function that describes a new edge fills that in."""

    parent: State | None = None
    count: int = 0  # of buffers
    depth: int = 0
    edges: dict[Hashable, State] = field(default_factory=dict)
    schedules: dict[Hashable, Schedule] = field(default_factory=dict)  # by the buffers that are still in use
    buffer: Buffer | None = None
    result: Form | None = None
    statements: list[Statement] = field(default_factory=list)
    limits: list[tuple[str, int, int]] = field(default_factory=list)  # that numbers must keep to
    ends_part: bool = False

    def child(self) -> State:
        return State(self, self.count, self.depth + 1)

    def new(self, desc: Desc, is_scalar: bool = False) -> View:
        """The edge's result."""
        self.buffer, self.result, self.count = Buffer(desc), Form.whole(desc, is_scalar), self.count + 1
        return View.whole(self.count - 1, desc.shape)

    def graph(self, results: Sequence[int] = ()) -> Graph:
        path, state = [], self
        while state.parent:
            path.append(state)
            state = state.parent
        buffers = [state.buffer for state in reversed(path) if state.buffer]
        for number in results:
            buffers[number] = replace(buffers[number], role="result")
        return Graph(buffers, [statement for state in reversed(path) for statement in state.statements])
