"""Joins reductions over the same axes with one another, and with the elementwise work around them.

That stores a result while it reduces it, finds several statistics in one pass, and keeps a row in registers or in a
cache from its maximum to its normalized values.
"""

from __future__ import annotations

from dataclasses import replace

from gpudnn import ops
from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import Builder
from gpudnn.graph.inlining import is_too_large
from gpudnn.graph.statements import Call, Graph, Joint, Statement, map_tensors
from gpudnn.graph.views import View
from gpudnn.ops.chain import Fused, Placed
from gpudnn.ops.reduction import Reducing
from gpudnn.planning.reduce.joint import is_worthwhile

_LEAST_ELEMENTS = 64  # below which it is not worth a kernel of its own
Space = tuple[Shape, tuple[int, ...]]  # a shape, and the axes that are reduced


def _space(statement: Statement) -> Space | None:
    if isinstance(statement, Joint):
        return statement.shape, statement.axes
    if not (isinstance(statement, Call) and isinstance(op := statement.op, ops.Reduce) and statement.is_flexible):
        return None
    is_plain = not op.post and (op.wraps or op.problem.source.dtype.is_float) and op.problem.count > 1
    return (
        (op.problem.source.shape, op.problem.axes) if is_plain and op.tensors["src"].size >= _LEAST_ELEMENTS else None
    )


def _with_reduced_axes(view: View, space: Space) -> View | None:
    """One that has an element for each line gets those axes back, with size 1."""
    shape, axes = space
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    if view.shape in (shape, kept):
        return view
    if view.shape != tuple(size for axis, size in enumerate(shape) if axis not in axes):
        return None
    steps = iter(view.steps)
    still = (0,) * len(view.origin)
    return view._replace(shape=kept, steps=tuple(still if axis in axes else next(steps) for axis in range(len(shape))))


def _as_joint(statement: Statement, space: Space) -> Joint | None:
    if isinstance(statement, Joint):
        return statement if _space(statement) == space else None
    if isinstance(statement, Call) and _space(statement) != space:
        return None
    tail = statement.epilogue if isinstance(statement, Call) else statement
    if _with_reduced_axes(statement.writes[0], space) is None:
        return None

    def lifted(view: View) -> View:
        return (_with_reduced_axes(view, space) or view).broadcast(space[0])

    builder, terms, reductions, value = Builder(), list[int](), list[Reducing](), None
    if isinstance(statement, Call):
        op = statement.op
        (term,) = (
            builder.include(statement.prologue) if statement.prologue else [builder.tensor(statement.views["src"])]
        )
        terms.append(builder.apply("convert", op.tensors["src"].dtype, term))
        reductions.append(op.reducing)  # type: ignore[attr-defined]
        (result,) = builder.splice(op.output.expression, (), (), builder.computed(0))
        value = builder.apply("convert", op.tensors["dst"].dtype, result)
    values = builder.include(map_tensors(tail.built, lifted), value) if tail else [value or 0]
    dsts = tuple(_with_reduced_axes(view, space) or view for view in statement.writes)
    return Joint(dsts, builder.finish(*values, *terms), *space, tuple(reductions))


def _merged(first: Joint, second: Joint) -> Joint:
    """The second takes from registers what the first would store for it."""
    builder, count = Builder(), len(first.reductions)
    found = builder.include(first.built)
    values, terms = dict(zip(first.dsts, found, strict=False)), found[len(first.dsts) :]
    stored = {dst.broadcast(first.shape): value for dst, value in values.items()}
    loads = [stored[view] if view in stored else builder.tensor(view) for view in second.reads]
    computed = [builder.computed(count + n) for n in range(len(second.reductions))]
    found = builder.splice(second.built.expression, loads, [*map(builder.scalar, second.built.scalars)], computed)
    values.update(zip(second.dsts, found, strict=False))
    built = builder.finish(*values.values(), *terms, *found[len(second.dsts) :])
    return replace(first, dsts=tuple(values), built=built, reductions=first.reductions + second.reductions)


def _overwrites_too_soon(joint: Joint) -> bool:
    """Only an element that no other work-item reads may be replaced."""
    views = joint.reads + joint.dsts
    pairs = ((dst, view) for dst in joint.dsts for view in views if view is not dst and view.may_overlap(dst))
    return any(view != dst or dst.shape != joint.shape for dst, view in pairs)


def joined(graph: Graph, device: Device, first: Statement, second: Statement, pairs: object) -> Joint | None:
    spaces = _space(first), _space(second)
    if not (space := spaces[0] or spaces[1]):
        return None
    streams = {view.buffer for view in first.reads if not view.repeats_elements}
    if not (all(spaces) or pairs or any(view.buffer in streams for view in second.reads)):
        return None
    if not ((one := _as_joint(first, space)) and (other := _as_joint(second, space))):
        return None
    joint = _merged(one, other)
    if _overwrites_too_soon(joint) or is_too_large(joint.built._replace(tensors=joint.reads + joint.dsts), 2):
        return None
    if not joint.reads:
        return None

    def placed(view: View) -> Placed:
        return Placed(graph.locate(view)[1])

    op = joint.op(Fused(map_tensors(joint.built, placed), tuple(map(placed, joint.dsts))))  # type: ignore[arg-type]
    return joint if is_worthwhile(op.problem, device) else None
