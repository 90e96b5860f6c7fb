"""Emits the instructions of an `Expression`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from gpudnn.kernels.language import Value, argument, constant, current_target, shortcut
from gpudnn.kernels.math import derivatives  # noqa: F401 (it adds the backward ops to the table)
from gpudnn.kernels.math.convert import convert, is_narrow_float, truncate
from gpudnn.kernels.math.ops import OPS
from gpudnn.kernels.math.wide import Wide

from gpudnn.descriptors.expression import Expression, Node
from gpudnn.descriptors.numbers import Known, Scalar
from gpudnn.descriptors.types import MASK, s8, s16, s32, u8, u64


def scalar_argument(scalar: Scalar | Known) -> Value | Wide:
    """The field of a kernel's record that receives the number."""
    if isinstance(scalar, Known):
        return argument(*scalar)
    if scalar.dtype.bits <= 64:
        return argument(scalar, scalar.dtype)
    return Wide([argument(scalar._replace(word=word), u64) for word in range(scalar.dtype.bits // 64)])


@shortcut
def coarsely(compute: Callable[[], Any]) -> Any:
    """A step whose result is only rounded to 16 bits or fewer. A target may compute it to 15 bits or more."""
    return compute()


def _only_rounded(expression: Expression, is_narrowed: bool) -> set[Node]:
    """The nodes whose values go nowhere but into a narrow float."""
    exact = set() if is_narrowed else set(expression.results)
    for node in expression.nodes:
        exact.update(() if node.op == "convert" and node.dtype and is_narrow_float(node.dtype) else node.operands)
    return {node for number, node in enumerate(expression.nodes) if number not in exact}


def _fits_shorts(op: str, operands: Sequence[Any]) -> bool:
    """Whether it adds bytes on a CPU, where a vector holds twice as many 16-bit sums."""
    are_bytes = all(getattr(x, "dtype", None) in (u8, s8) for x in operands)
    return op in ("add", "sub") and are_bytes and not current_target().device.is_gpu


def evaluate(
    expression: Expression,
    tensors: Sequence[Value] | Mapping[int, Value],
    scalars: Sequence[Any],
    computed: Any = None,
    is_narrowed: bool = False,
) -> list[Any]:
    """Beside the op table's, an expression has two ops that only change the type: "convert" and "truncate".

    `is_narrowed` says that its one result is stored as a narrow float.
    """
    coarse = _only_rounded(expression, is_narrowed)

    def visit(node: Node, operands: list[Any]) -> Any:
        op, dtype, _, leaf = node
        if isinstance(leaf, int):
            return (tensors if op == "tensor" else scalars)[leaf]
        if op == "computed":
            return node.among(computed)
        if op == "constant":
            if dtype is None:
                return node.number
            return Wide.of(int(node.number), dtype) if dtype.bits > 64 else constant(node.number, dtype)
        assert dtype is not None
        if op == "truncate":
            return truncate(operands[0], dtype)
        dtype = s16 if dtype is s32 and _fits_shorts(op, operands) else dtype
        types = [MASK if (op, position) == ("where", 0) else dtype for position in range(len(operands))]
        operands = [x if isinstance(x, int | float) else convert(x, t) for x, t in zip(operands, types, strict=True)]
        if op == "convert":
            return operands[0]
        step = partial(OPS[op].function, *operands)
        return coarsely(step) if node in coarse else step()

    return expression.evaluate(visit)
