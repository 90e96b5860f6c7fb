"""The operations that are an epilogue and nothing else. The problem of each is its `Output`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc, Shape, broadcast_shapes
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Number
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import f32
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.math.derivatives import DERIVATIVES
from gpudnn.kernels.math.ops import BINARY
from gpudnn.ops.arithmetic import Term
from gpudnn.ops.chain import Chain
from gpudnn.ops.op import Op
from gpudnn.ops.quantization import dequantized, quant_field, quantized


def _broadcast(chain: Chain, name: str, given: Mapping[str, Any]) -> tuple[Shape, Layout | None]:
    """The shape that numbers and tensors broadcast to, and the layout of the first that has it."""
    shapes = {name: () if isinstance(x, Number) else chain.tensor(name, x).shape for name, x in given.items()}
    if not chain.tensors:
        raise TypeError(f"{name} needs an array, got the numbers {' and '.join(map(str, given.values()))}")
    shape = broadcast_shapes(*shapes.values())
    if shape is None:
        raise ValueError(f"{' and '.join(f'{name} {shapes[name]}' for name in shapes)} do not broadcast together")
    return shape, next((desc.layout for desc in chain.tensors.values() if desc.shape == shape), None)


@dataclass(frozen=True, eq=False, repr=False)
class Binary(Op):
    name, operands = "binary", ("a", "b", "scales", "post")

    op: str
    a: Desc | Number
    b: Desc | Number
    _: KW_ONLY
    scales: Sequence[Desc | Number | None] | None = None
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> Output:
        if not isinstance(self.op, str) or self.op not in BINARY:
            raise ValueError(f"{self.op!r} is not a binary op; expected one of {', '.join(BINARY)}")
        shape, usual = _broadcast(chain, self.name, {"a": self.a, "b": self.b})
        if self.scales is not None and (not isinstance(self.scales, tuple) or len(self.scales) != 2):
            raise ValueError(f"scales must be a pair, with one for each source; got {self.scales!r}")
        a, b = chain.operand("a", self.a, shape), chain.operand("b", self.b, shape)
        a_scale, b_scale = (self._scale(chain, *pair) for pair in enumerate(self.scales or (None, None)))
        a, b = chain.apply("mul", a, a_scale) if a_scale else a, chain.scaled(b, b_scale) if b_scale else b
        return chain.finish(chain.post(chain.apply(self.op, a, b), self.post, shape), shape, usual)

    @staticmethod
    def _scale(chain: Chain, position: int, scale: Any) -> Term | None:
        name = f"scales[{position}]"
        if isinstance(scale, Desc) and scale.size != 1:
            raise ValueError(f"{name} has shape {scale.shape}; expected one value")
        return None if scale is None else chain.operand(name, scale, (), is_per_channel=True)


@dataclass(frozen=True, eq=False, repr=False)
class Where(Op):
    name, operands = "where", ("condition", "a", "b", "post")

    condition: Desc
    a: Desc | Number
    b: Desc | Number
    _: KW_ONLY
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> Output:
        condition = chain.load(chain.tensor("condition", self.condition), is_typed=False)
        shape, usual = _broadcast(chain, self.name, {"condition": self.condition, "a": self.a, "b": self.b})
        x = chain.apply("where", condition, chain.operand("a", self.a, shape), chain.operand("b", self.b, shape))
        return chain.finish(chain.post(x, self.post, shape), shape, usual)


@dataclass(frozen=True, eq=False, repr=False)
class Eltwise(Op):
    name, operands = "eltwise", ("src", "post")

    src: Desc
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> Output:
        src = chain.tensor("src", self.src)
        return chain.finish(chain.post(chain.load(src), self.post, src.shape), src.shape, self.src.layout)


@dataclass(frozen=True, eq=False, repr=False)
class EltwiseBackward(Op):
    name, operands = "eltwise_backward", ("diff_dst", "src", "op")

    diff_dst: Desc
    src: Desc
    op: PostOp

    def infer(self, chain: Chain) -> Output:
        diff_dst, src, op = chain.tensor("diff_dst", self.diff_dst), chain.tensor("src", self.src), self.op
        if not isinstance(op, PostOp):
            raise TypeError(f"op must be made by a call like dnn.post.relu(), got {op!r}")
        if op.name not in DERIVATIVES:
            raise ValueError(f"{op.name} has no gradient; expected one of {', '.join(DERIVATIVES)}")
        if diff_dst.shape != src.shape:
            raise ValueError(f"diff_dst {diff_dst.shape} and src {src.shape} must have one shape")
        operands = chain.load(diff_dst), chain.load(src), *chain.post_operands("op", op, src.shape)
        return chain.finish(chain.apply(f"{op.name}_backward", *operands), src.shape, self.diff_dst.layout)


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Reorder(Op):
    name, operands = "reorder", ("src", "quant")

    src: Desc
    quant: Quant | None

    def __init__(
        self,
        src: Desc,
        layout: Any = None,
        *,
        quant: Quant | None = None,
        dtype: Any = None,
        dst: Any = None,
        **rest: Any,
    ) -> None:
        """A `Desc` for a layout is the destination, and integers that are scaled become f32."""
        if isinstance(layout, Desc):
            if dst not in (None, layout):
                raise ValueError(f"the result was asked to be {layout}, but out is {dst}")
            layout, dst = None, layout
        if quant is not None and dtype is None and dst is None and isinstance(src, Desc) and not src.dtype.is_float:
            dtype = f32
        vars(self).update(src=src, quant=quant)
        super().__init__(dtype=dtype, layout=layout, dst=dst, **rest)

    def infer(self, chain: Chain) -> Output:
        src = chain.tensor("src", self.src)
        if isinstance(self.dst, Desc) and _adds_groups(src, self.dst):
            src = src.split(0, self.dst.shape[0])
        if quant_field(self.quant, "weights_scale") is not None:
            raise ValueError("reorder has no weights; to quantize some, give dst_scale a shape like (OC, 1, 1, 1)")
        x = dequantized(chain, chain.load(src), self.quant, src.shape, "src_zero_point", "src_scale")
        usual = self.src.layout if src.shape == self.src.shape else None
        return chain.finish(quantized(chain, x, self.quant, src.shape), src.shape, usual)


def _adds_groups(src: Operand, dst: Desc) -> bool:
    """Whether `dst` holds the same weights with an axis for their groups, as a convolution's "any" layout may."""
    is_split = dst.rank == src.rank + 1 > 3 and (dst.shape[0] * dst.shape[1], *dst.shape[2:]) == src.shape
    return is_split and src.is_plain(0) and dst.shape[0] > 0


@dataclass(frozen=True, eq=False, repr=False)
class ZeroPad(Op):
    """Every plan clears its destination's padding, and this one's does nothing else."""

    name, operands = "zero_pad", ()

    dst: Desc

    def infer(self, chain: Chain) -> None:
        dst = chain.tensor("dst", self.dst)
        chain.finish(chain.load(dst), dst.shape)


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Op):
    """What a graph makes of array code: a `fused` expression on its own."""

    name, operands = "elementwise", ()

    def infer(self, chain: Chain) -> Output:
        return chain.finish_fused(Builder())
