"""What the reference makes of an op and the values of its tensors, with all that a graph has fused into it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from gpudnn import ops, reference
from gpudnn.descriptors.numbers import Number
from gpudnn.descriptors.types import as_type
from gpudnn.ops import Op
from gpudnn.ops.chain import Fused
from gpudnn.reference.expressions import Nudge, expression, unmoved
from gpudnn.reference.values import Array, real, settle


def with_arguments(function: Callable[..., Any], op: Op, values: Mapping[str, Any], **more: Any) -> Callable[..., Any]:
    """With those that it takes. The reference has no layouts, and neither has what a graph adds."""
    given = op.arguments | op.map_operands(values.get) | more
    taken = (x for x in signature(function).parameters.values() if given.get(x.name, x.default) is not x.default)
    return partial(function, **{x.name: given[x.name] for x in taken})


def expected(
    op: Op, values: Mapping[str, Any], numbers: Mapping[str, Number] = {}, nudge: Nudge = unmoved, **changes: Any
) -> dict[str, Array]:
    """By name, the unrounded results. `values` are NumPy arrays by name, with the old `dst` if the op reads it.

    `numbers` are the scalars of what is fused, and `nudge` is applied wherever a kernel may round.
    """

    def evaluated(prefix: str, fused: Fused, computed: Any = None) -> list[Array]:
        steps, tensors, scalars = fused.built
        given = [values[f"{prefix}[{position}]"] for position in range(len(tensors))]
        return expression(steps, given, [x.value(numbers[x.name]) for x in scalars], computed, nudge)

    def stored(prefix: str, fused: Fused, computed: Any = None) -> list[Array]:
        """A value for each line comes repeated along it, if it depends on an input."""
        pairs = zip(evaluated(prefix, fused, computed), (dst.desc.shape for dst in fused.dsts), strict=False)
        return [np.broadcast_to(x[(..., *map(slice, shape[len(shape) - x.ndim :]))], shape) for x, shape in pairs]

    def reduced(joint: ops.JointReduction, fused: Fused) -> list[Array]:
        results: list[Array] = []
        for (name, correction, reducer, _), term in zip(joint.reductions, joint.problem.terms, strict=True):
            steps = fused.built.expression.only(term)
            (terms,) = evaluated("fused", fused._replace(built=fused.built._replace(expression=steps)), results)
            terms = np.broadcast_to(
                nudge(terms, reducer.dtype) if terms.dtype.kind == "f" else terms, joint.problem.shape
            )
            found = reference.reduce(name, terms, joint.axes, keepdims=True, correction=correction, wraps=True)
            results.append(nudge(found, reducer.dtype) if found.dtype.kind == "f" else found)
        return results

    def nudged(x: Any) -> Any:
        return nudge(real(x), as_type(x.dtype)) if nudge is not unmoved and as_type(x.dtype).is_float else x

    found: Any = None
    if isinstance(op, ops.JointReduction) and op.fused:
        found = reduced(op, op.fused)
    elif not isinstance(op, ops.Elementwise):
        own = op.with_operands({}, fused=None) if op.fused else op
        dtype, inputs = own.tensors["dst"].dtype, {name: nudged(x) for name, x in values.items()}
        if prologue := op.arguments.get("prologue"):
            changes["src"] = nudged(reference.convert(stored("prologue", prologue)[0], prologue.dsts[0].desc.dtype))
        more = {"dtype": dtype, "out": inputs.get("dst"), "nudge": nudge}
        found = with_arguments(getattr(reference, op.name), op, inputs, **more)(**changes)
        if op.fused:
            found = reference.convert(nudge(found, dtype) if dtype.is_float else found, dtype)
    if op.fused:
        found = tuple(map(settle, stored("fused", op.fused, found)))
    return dict(zip(op.outputs, found if isinstance(found, tuple) else (found,), strict=False))
