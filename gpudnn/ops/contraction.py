"""What convolution and matmul have in common: the type of their sums, and the chain that follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType, f32, f64, s32
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import Factor, sum_bound
from gpudnn.kernels.layout.operand import Operand
from gpudnn.ops.chain import Chain
from gpudnn.ops.op import Op
from gpudnn.ops.quantization import dequantized, quant_field, quantized


class Sums(NamedTuple):
    output: Output
    dtype: DataType  # of the accumulators, unless the factors are integers
    zero_point: Operand | int | None  # of the source, as (channel,)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contraction(Op):
    math: str = "strict"

    @property
    def is_fast(self) -> bool:
        """Whether `math` allows less exact arithmetic."""
        if self.math not in ("strict", "fast"):
            raise ValueError(f"math must be 'strict' or 'fast', got {self.math!r}")
        return self.math == "fast"

    @staticmethod
    def _float_type(chain: Chain, *types: DataType) -> DataType:
        promoted = chain.promoted(types)
        return promoted if promoted and promoted.is_float else f32

    def _sums(
        self,
        chain: Chain,
        operands: tuple[Operand, Operand],
        depth: int,
        shape: Shape,
        usual: Layout | None,
        bias: Operand | None = None,
        post: Sequence[PostOp] = (),
        quant: Quant | None = None,
        channels: int = 0,
    ) -> Sums:
        """`depth` counts the products in a sum, and `channels` the source's."""
        zero_point, scale = quant_field(quant, "src_zero_point"), quant_field(quant, "src_scale")
        if isinstance(zero_point, Desc):
            zero_point = chain.broadcasting("src_zero_point", zero_point, (channels,), True).broadcast((channels,))
        if isinstance(scale, Desc) and scale.rank == 1 and scale.size != 1:
            raise ValueError(f"src_scale has shape {scale.shape}; expected one value, since a sum spans the channels")
        types = [operand.dtype for operand in operands]
        bound = sum_bound([Factor(operands[0], zero_point), Factor(operands[1])], depth)
        are_bytes = all(x.bits <= 8 and x.kind in ("signed", "unsigned") for x in types)
        stored = (f32 if quant else s32) if are_bytes else self._float_type(chain, *types)
        x = chain.computed(stored, *types, bound=bound and max(bound, 2**30))  # most sums then share their kernels
        x = dequantized(chain, x, quant, shape, "src_scale", "weights_scale")
        if bias is not None:
            x = chain.apply("add", x, chain.load(bias, is_typed=not are_bytes))
        x = quantized(chain, chain.post(x, post, shape), quant, shape)
        dtype = f64 if f64 in (stored, chain.requested_type or x.dtype) else f32
        return Sums(chain.finish(x, shape, usual), dtype, zero_point)


def relabelled(desc: Desc, axes: Sequence[int]) -> Desc:
    """A dense descriptor's layout over its `axes`, in that order. The axes that are left out have size 1."""
    order = tuple(axes.index(axis) for axis in desc.layout.order if axis in axes)
    blocks = tuple(block._replace(axis=axes.index(block.axis)) for block in desc.blocks)
    return Desc([desc.shape[axis] for axis in axes], desc.dtype, Layout(order, blocks))
