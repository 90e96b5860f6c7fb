"""What convolution and matmul have in common: the type of their sums, and the chain that follows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType, f32, f64, promote, s32, s64
from gpudnn.kernels.epilogue.output import Computed, Link, Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.math.ops import OPS
from gpudnn.primitives.quantization import Quantized


class Sums(NamedTuple):
    dtype: DataType
    zero_point: Operand | int | None  # as (channel,)
    output: Output


def check_math(math: str) -> bool:
    """Whether `math` allows less exact arithmetic."""
    if math not in ("strict", "fast"):
        raise ValueError(f"math must be 'strict' or 'fast', got {math!r}")
    return math == "fast"


def _largest_product(src: DataType, weights: DataType, zero_point: Operand | int | None) -> int:
    """Zero points in an array are taken to lie in the range of `src`."""
    if isinstance(zero_point, Operand):
        centred = 255
    else:
        centred = max(abs(extreme - (zero_point or 0)) for extreme in (src.lowest, src.highest))
    return centred * max(weights.highest, -weights.lowest)


class Contraction(Quantized):
    def _float_type(self, a: DataType, b: DataType) -> DataType:
        promoted = promote(a, b)
        lacks_f64 = promoted is f64 and not self.engine.device.has_f64 and f64 not in (a, b)
        return f32 if lacks_f64 or not promoted.is_float else promoted

    def _channel_bias(self, bias: Desc | None, shape: Shape) -> Operand | None:
        if bias is None:
            return None
        operand = self._tensor("bias", bias)
        if bias.shape != shape[1:2]:
            raise ValueError(f"bias has shape {bias.shape}; expected {shape[1:2]}, a value for each output channel")
        return operand.arranged(0, *[()] * (len(shape) - 2))

    def _sums(
        self,
        factors: tuple[DataType, DataType],
        channels: int,
        depth: int,
        bias: Operand | None,
        post: Sequence[PostOp],
        shape: Shape,
        usual: Layout | None,
        request: Any,
    ) -> Sums:
        """`channels` counts the source's, and `depth` the products in a sum."""
        zero_point: Any = self._quant_value("src_zero_point", (channels,))
        if isinstance(zero_point, Operand):
            zero_point = zero_point.broadcast((channels,))
        quant = self._numbers.get("quant")
        if quant and isinstance(scale := quant.src_scale, Desc) and scale.rank == 1 and scale.size != 1:
            raise ValueError(f"src_scale has shape {scale.shape}; expected one value, since a sum spans the channels")
        if all(x.bits <= 8 and x.kind in ("signed", "unsigned") for x in factors):
            bound = depth * _largest_product(*factors, zero_point)
            dtype = s32 if bound <= s32.highest else s64
            first = Computed(f32 if quant else s32, max(bound, 2**30))  # all but very deep sums share their kernels
        else:
            stored = self._float_type(*factors)
            dtype, first = f64 if stored is f64 else f32, Computed(stored)
        links: list[Link | PostOp] = [*self._quant_links(shape, src_scale="mul", weights_scale="mul")]
        if bias is not None:
            links.append(Link(OPS["add"], (bias,), is_typed=dtype.is_float))
        links += self._post_links(post, shape) + self._quantizing_links(shape, request[0], request[2])
        return Sums(dtype, zero_point, self._output(first, links, shape, usual, request))


def relabelled(desc: Desc, axes: Sequence[int]) -> Desc:
    """A dense descriptor's layout over its `axes`, in that order. The axes that are left out have size 1."""
    order = tuple(axes.index(axis) for axis in desc.layout.order if axis in axes)
    blocks = tuple(block._replace(axis=axes.index(block.axis)) for block in desc.blocks)
    return Desc([desc.shape[axis] for axis in axes], desc.dtype, Layout(order, blocks))
