"""The typed expressions that a graph fuses. Each step is computed in float64, or exactly, and stored in its type."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpudnn.descriptors.expression import Expression, Node
from gpudnn.descriptors.types import MASK, DataType, boolean
from gpudnn.reference.conversion import convert, truncate
from gpudnn.reference.formulas import derivative, elementwise
from gpudnn.reference.values import Array, is_integer, load, real

# Moves a value by as much as rounding in that type might have.
Nudge = Callable[[Array, DataType], Array]


def unmoved(values: Array, dtype: DataType) -> Array:
    return values


def _as(values: Any, dtype: DataType) -> Array:
    """In a NumPy type whose arithmetic is that of `dtype`: integers wrap, unless they have more than 64 bits."""
    if dtype.bits > 64:
        whole = load(values) if is_integer(load(values)) else np.rint(np.nan_to_num(values, nan=0))
        exact = np.frompyfunc(lambda x: min(max(int(x), dtype.lowest), dtype.highest), 1, 1)(whole)
        return np.asarray(exact, object)
    stored = convert(values, boolean if dtype is MASK else dtype)
    return real(stored) if dtype.is_float else stored


def _step(op: str, dtype: DataType, operands: list[Any]) -> Any:
    if op == "truncate":
        return truncate(operands[0], dtype)
    if op == "where":
        return np.where(_as(operands[0], MASK), *(_as(x, dtype) for x in operands[1:]))
    operands = [_as(x, dtype) for x in operands]
    if op == "convert":
        return operands[0]
    if op.endswith("_backward"):
        return operands[0] * derivative(op.removesuffix("_backward"), *operands[1:])
    if op == "sum":
        x, old, scale, zero_point = operands
        return x + (old - zero_point) * scale
    return elementwise(op)(*operands)


@np.errstate(all="ignore")
def expression(
    steps: Expression, tensors: Sequence[Array], scalars: Sequence[Array], computed: Any = None, nudge: Nudge = unmoved
) -> list[Array]:
    def visit(node: Node, operands: list[Any]) -> Any:
        if isinstance(node.leaf, int):
            return (tensors if node.op == "tensor" else scalars)[node.leaf]
        if node.op == "computed":
            return node.among(computed)
        if node.op == "constant":
            return _as(node.number, node.dtype) if node.dtype else node.number
        assert node.dtype is not None
        result = np.asarray(_step(node.op, node.dtype, operands))
        if result.dtype.kind != "f" or not node.dtype.is_float:
            return result
        is_rounded = node.op not in ("convert", "where", "max", "min", "abs", "negative")
        return _as(nudge(result, node.dtype) if is_rounded else result, node.dtype)

    return [load(result) for result in steps.evaluate(visit)]
