"""Spells a primitive as the `gpudnn compare` command that runs the same problem."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator
from typing import Any

from gpudnn.api.primitives import (
    AvgPool,
    AvgPoolBackward,
    Binary,
    Convolution,
    ConvolutionBackwardData,
    ConvolutionBackwardWeights,
    Eltwise,
    EltwiseBackward,
    MaxPool,
    MaxPoolBackward,
    Reorder,
)
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.descriptors.tags import Block, Layout
from gpudnn.planning.primitive import Primitive
from gpudnn.tools.notation import BinaryProblem, ConvProblem, PoolProblem

Words = list[str]


class _NoNotation(ValueError):
    pass


def spell(primitive: Primitive) -> str:
    """The command, with a comment on what it leaves out. Where it has no notation at all, the primitive's `repr`."""
    try:
        if type(primitive) not in _SPELLERS or not primitive.dst.rank:
            raise _NoNotation
        words = _SPELLERS[type(primitive)](primitive)
    except ValueError:
        return repr(primitive)
    if primitive.op.arguments.get("math") == "fast":
        words += ["--math", "fast"]
    if primitive.forced_impl:
        words += ["--impl", primitive.impl]
    omitted = ", ".join(_omissions(primitive))
    return shlex.join(["gpudnn", "compare", *words]) + (f"  # without {omitted}" if omitted else "")


def _omissions(primitive: Primitive) -> Iterator[str]:
    given = primitive.op.arguments
    yield from (name for name in ("quant", "scales") if given.get(name) is not None)
    if given.get("padding_mode", "zeros") != "zeros":
        yield "padding_mode"
    if given.get("ceil_mode") and given.get("count_include_pad"):
        yield "the divisor of ceil_mode"
    if any(op.formula for op in _post_ops(primitive)):
        yield "custom post-ops"
    yield from (f"the strides of {name}" for name, desc in primitive.descs.items() if not desc.is_dense)


def _formats(*tensors: Desc) -> Words:
    types, layouts = (x.dtype.name for x in tensors), (str(x.layout) for x in tensors)
    return ["--dtype", ":".join(types), "--layout", ":".join(layouts)]


def _sizes(desc: Desc) -> str:
    return "x".join(map(str, desc.shape))


def _with_rank(desc: Desc, rank: int) -> Desc:
    """The same tensor with leading axes of size 1."""
    more = rank - desc.rank
    order = (*range(more), *(axis + more for axis in desc.layout.order))
    blocks = tuple(Block(size, axis + more) for size, axis in desc.blocks)
    return Desc((1,) * more + desc.shape, desc.dtype, Layout(order, blocks))


def _post_ops(primitive: Primitive) -> list[PostOp]:
    return list(primitive.op.arguments.get("post", ()))


def _number(value: Number) -> str:
    """A plus sign would end the step, and a word would be read as a type."""
    return repr(value + 0).replace("e+", "e").replace("inf", "1e999")


def _step(op: PostOp, dst: Desc) -> str:
    name, operands, _ = op
    if not operands or isinstance(operands[0], Number):
        numbers = operands[::-1] if name == "pow" else operands
        return ":".join(["relu" if name == "prelu" else name, *map(_number, numbers)])
    if name == "prelu" and operands[0].rank == 1:
        return f"prelu:{1 << min(1, dst.rank - 1) if operands[0].size > 1 else 0}"
    operand = _with_rank(operands[0], dst.rank)
    mask = sum(1 << axis for axis, size in enumerate(operand.shape) if size != 1)
    return ":".join([name, *[operand.dtype.name] * (name != "prelu"), str(mask), str(operand.layout)])


def _post(primitive: Primitive, *first: PostOp) -> Words:
    steps = [_step(op, primitive.dst) for op in (*first, *_post_ops(primitive)) if not op.formula]
    return ["--post", "+".join(steps)] if steps else []


def _conv(primitive: Any, direction: str, src: Desc, weights: Desc, dst: Desc) -> Words:
    problem = ConvProblem.of(src.shape, weights.shape, primitive.op.windows, primitive.op.group_count)
    if weights.shape != problem.weights:  # the notation gives groups an axis of their own
        order = [new for axis in weights.layout.order for new in ([axis + 1] if axis else [0, 1])]
        blocks = tuple(Block(size, axis + 1) for size, axis in weights.blocks)
        weights = Desc(problem.weights, weights.dtype, Layout(tuple(order), blocks))
    return ["conv", str(problem), "--dir", direction, *_formats(src, weights, dst), *_post(primitive)]


def _pool(primitive: Any, direction: str, src: Desc, dst: Desc) -> Words:
    counts_padding = primitive.op.arguments.get("count_include_pad")
    algorithm = "max" if counts_padding is None else "avg_p" if counts_padding else "avg_np"
    problem = PoolProblem.of(src.shape, primitive.op.windows)
    return ["pool", str(problem), "--dir", direction, "--alg", algorithm, *_formats(src, dst), *_post(primitive)]


def _eltwise(primitive: Primitive, src: Desc, *first: PostOp) -> Words:
    post = _post(primitive, *first)
    return ["eltwise" if post else "reorder", _sizes(primitive.dst), *_formats(src, primitive.dst), *post]


def _binary(primitive: Primitive) -> Words:
    op, a, b = (primitive.op.arguments[name] for name in ("op", "a", "b"))
    if not isinstance(a, Desc):
        raise _NoNotation
    if not isinstance(b, Desc):
        return _eltwise(primitive, a, PostOp(op, (b,)))
    a, b = (_with_rank(x, primitive.dst.rank) for x in (a, b))
    problem = BinaryProblem(a.shape, b.shape)
    return ["binary", str(problem), "--alg", op, *_formats(a, b, primitive.dst), *_post(primitive)]


def _eltwise_backward(primitive: Primitive) -> Words:
    step, formats = _step(primitive.op.arguments["op"], primitive.dst), _formats(primitive.src, primitive.diff_dst)
    return ["eltwise", _sizes(primitive.dst), "--dir", "BWD_D", "--alg", step, *formats]


_SPELLERS: dict[type[Primitive], Callable[[Primitive], Words]] = {
    Convolution: lambda p: _conv(p, "FWD_B" if "bias" in p.descs else "FWD_I", p.src, p.weights, p.dst),
    ConvolutionBackwardData: lambda p: _conv(p, "BWD_D", p.dst, p.weights, p.diff_dst),
    ConvolutionBackwardWeights: lambda p: _conv(
        p, "BWD_WB" if "diff_bias" in p.descs else "BWD_W", p.src, p.dst, p.diff_dst
    ),
    MaxPool: lambda p: _pool(p, "FWD_D" if "indices" in p.descs else "FWD_I", p.src, p.dst),
    AvgPool: lambda p: _pool(p, "FWD_I", p.src, p.dst),
    MaxPoolBackward: lambda p: _pool(p, "BWD_D", p.dst, p.diff_dst),
    AvgPoolBackward: lambda p: _pool(p, "BWD_D", p.dst, p.diff_dst),
    Binary: _binary,
    Eltwise: lambda p: _eltwise(p, p.src),
    Reorder: lambda p: _eltwise(p, p.src),
    EltwiseBackward: _eltwise_backward,
}
