"""A graph: statements that read and write views of buffers, in the order that the function ran them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from gpudnn import ops
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.expression import Builder, Built
from gpudnn.descriptors.tags import Layout
from gpudnn.graph.views import View
from gpudnn.ops import Op
from gpudnn.ops.chain import Fused
from gpudnn.ops.reduction import Reducing
from gpudnn.planning.primitive import Primitive


@dataclass(frozen=True)
class Buffer:
    """An "input" has its values already, and a "result" must have them at the end. A "constant" never changes."""

    desc: Desc
    role: Literal["temporary", "input", "constant", "result"] = "temporary"
    misalignment: int = 0  # of its first element, in bytes

    @property
    def is_temporary(self) -> bool:
        return self.role == "temporary"


@dataclass(frozen=True, eq=False)
class Assign:
    """Elementwise work. Its tensors are views of one shape, and its scalars name the graph's numbers.

    Each result is already a value of its destination's type, so another statement can take it in place of a load.
    """

    dsts: tuple[View, ...]
    built: Built

    @property
    def reads(self) -> tuple[View, ...]:
        return self.built.tensors

    @property
    def writes(self) -> tuple[View, ...]:
        return self.dsts

    def map(self, change: Callable[[View], View]) -> Assign:
        return replace(self, dsts=tuple(map(change, self.dsts)), built=map_tensors(self.built, change))

    def op(self, fused: Fused) -> Op:
        return ops.Elementwise(fused=fused)

    def keeping(self, dsts: Collection[View]) -> Assign:
        """Without its other results."""
        builder = Builder()
        nodes = builder.include(self.built)
        kept = {dst: node for dst, node in zip(self.dsts, nodes, strict=False) if dst in dsts}
        return replace(self, dsts=tuple(kept), built=builder.finish(*kept.values(), *nodes[len(self.dsts) :]))


@dataclass(frozen=True, eq=False)
class Joint(Assign):
    """With reductions of `shape` over `axes`, as `kernels.reduce.problem.Joint` describes. The last pass makes it."""

    shape: Shape
    axes: tuple[int, ...]
    reductions: tuple[Reducing, ...]

    def op(self, fused: Fused) -> Op:
        return ops.JointReduction(self.axes, self.reductions, fused=fused)


@dataclass(frozen=True, eq=False)
class Call:
    """One of gpudnn's operations, with whatever has been fused before and after it."""

    op: Op
    views: Mapping[str, View]  # by the op's names for its tensors
    numbers: Mapping[str, str] = field(default_factory=dict)  # the graph's name for each of the op's numbers
    impl: str | None = None
    primitive: Primitive | None = None  # one that the user made, which must run as it is
    prologue: Built | None = None  # in place of `src`
    epilogue: Assign | None = None  # whose computed value is the op's result; it stores in place of `dst`

    @property
    def reads(self) -> tuple[View, ...]:
        outputs = set(self.op.outputs) - ({"dst"} if self.op.reads_dst else set())
        own = (view for name, view in self.views.items() if name not in outputs)
        return (
            *own,
            *(self.prologue.tensors if self.prologue else ()),
            *(self.epilogue.reads if self.epilogue else ()),
        )

    @property
    def writes(self) -> tuple[View, ...]:
        own = (self.views[name] for name in self.op.outputs if name in self.views)
        return (*own, *(self.epilogue.dsts if self.epilogue else ()))

    @property
    def is_flexible(self) -> bool:
        """Whether its tensors may be laid out anew, and its result taken further."""
        is_plain = all(desc.is_native for desc in self.op.tensors.values())
        return is_plain and self.primitive is None and self.impl is None and len(self.op.outputs) == 1

    def map(self, change: Callable[[View], View]) -> Call:
        views = {name: change(view) for name, view in self.views.items()}
        prologue, epilogue = self.prologue and map_tensors(self.prologue, change), self.epilogue
        return replace(self, views=views, prologue=prologue, epilogue=epilogue and epilogue.map(change))


Statement = Assign | Call


def map_tensors(built: Built, change: Callable[[View], View]) -> Built:
    return built._replace(tensors=tuple(map(change, built.tensors)))


def hazards(earlier: Statement, later: Statement) -> list[tuple[View, View]]:
    """The pairs of views that keep two statements in their order."""
    pairs = [(a, b) for a in earlier.writes for b in later.reads + later.writes if a.buffer == b.buffer]
    pairs += [(a, b) for b in later.writes for a in earlier.reads if a.buffer == b.buffer]
    return [(a, b) for a, b in pairs if a.may_overlap(b)]


@dataclass
class Graph:
    """Passes change it in place."""

    buffers: list[Buffer]
    statements: list[Statement]

    def whole(self, buffer: int) -> View:
        return View.whole(buffer, self.buffers[buffer].desc.shape)

    def locate(self, view: View) -> tuple[int, Desc]:
        """The offset of the view's first element in bytes, and its descriptor."""
        base = self.buffers[view.buffer].desc
        if view == self.whole(view.buffer):
            return 0, base

        def distance(index: tuple[int, ...]) -> int:
            return index[0] if view.is_flat else sum(map(int.__mul__, index, base.strides))

        offset = distance(view.origin) * base.dtype.bits // 8
        return offset, Desc(view.shape, base.dtype, strides=map(distance, view.steps))

    def temporary_like(self, view: View) -> View:
        """A new buffer with the view's shape, type and order in memory."""
        desc = self.locate(view)[1]
        self.buffers.append(Buffer(Desc(desc.shape, desc.dtype, Layout(desc.layout.order))))
        return self.whole(len(self.buffers) - 1)
