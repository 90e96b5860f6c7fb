"""What follows a primitive's own arithmetic: the post-op chain, then quantization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.expression import LEAVES, Expression, Node
from gpudnn.descriptors.types import DataType, as_type, f32
from gpudnn.reference.conversion import convert
from gpudnn.reference.formulas import COMPARISONS, elementwise, evaluate
from gpudnn.reference.values import Array, is_integer, load, real, settle, stored_type


def _custom(formula: Expression, arguments: Sequence[Array]) -> Array:
    """Comparisons count as 0 and 1, and any other number as true."""

    def visit(node: Node, operands: list[Any]) -> Any:
        if node.op in LEAVES:
            return arguments[node.leaf] if isinstance(node.leaf, int) else node.number
        return real(elementwise(node.op)(*operands))

    return load(np.broadcast_to(formula.evaluate(visit)[0], arguments[0].shape).copy())


def per_channel(values: Any, rank: int, channel_axis: int = 1) -> Array:
    """A 1-D array stood along the channel axis of a tensor of `rank` axes. Anything else as it is."""
    array = load(values)
    if array.ndim != 1:
        return array
    if rank == 0:
        return array.reshape(())
    return array.reshape(-1, *[1] * (rank - 1 - channel_axis % rank))


def compared_with(operand: Any, dtype: DataType | None) -> Any:
    """A number takes the type of the floats that it is compared with."""
    is_rounded = dtype is not None and dtype.is_float and isinstance(operand, int | float | np.generic)
    return convert(operand, dtype) if dtype and is_rounded else operand


def running_type(x: Array, *operands: Any) -> DataType | None:
    """The type that `x` would be stored in, from the arrays and types that it was computed from."""
    dtype = stored_type(*operands)
    return dtype if dtype is None or dtype.is_float or is_integer(x) else f32


@np.errstate(all="ignore")
def apply_post(x: Array, post: Sequence[PostOp], out: Any, channel_axis: int = 1, inputs: Sequence[Any] = ()) -> Array:
    """`x` taken through the chain, as the reference returns it. The types of its `inputs` decide only comparisons."""
    dtype = stored_type(*inputs)
    for op in post:
        dtype = running_type(x, dtype)
        if op.formula:
            x = _custom(op.formula, [real(x), *map(real, op.operands)])
        elif op.name == "prelu":
            x = evaluate("prelu", x, per_channel(op.operands[0], x.ndim, channel_axis))
        elif op.name in COMPARISONS:
            x = evaluate(op.name, x, compared_with(op.operands[0], dtype))
        elif op.name != "sum":
            x = evaluate(op.name, x, *op.operands)
        elif out is not None:
            x = evaluate("sum", x, *op.operands, out)
        else:
            raise ValueError("the sum post-op reads out, but none was given")
        dtype = dtype and stored_type(dtype, *op.operands, out if op.name == "sum" else None)
    return settle(x)


@np.errstate(all="ignore")
def quantize(x: Array, quant: Quant, dtype: Any, out: Any, channel_axis: int = 1) -> Array:
    """`x / dst_scale + dst_zero_point`, such that storing it as an integer rounds *before* adding the zero point.

    The order matters only for a tie and an odd zero point, so such a value is moved just off the tie. All others
    keep their fraction, which tells a comparison how close to a rounding boundary they are.
    """
    scaled = real(x) / real(per_channel(quant.dst_scale, x.ndim, channel_axis))
    zero_point = real(per_channel(quant.dst_zero_point, x.ndim, channel_axis))
    shifted = real(scaled + zero_point)
    if dtype is None and out is not None:
        dtype = out.dtype
    if dtype is None or as_type(dtype).is_float:
        return shifted
    stored = np.rint(scaled) + zero_point
    return np.where(np.rint(shifted) == stored, shifted, np.nextafter(shifted, stored))
