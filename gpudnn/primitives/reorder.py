"""Reorder: a copy into another layout or type. Zero padding, which a blocked layout needs after one."""

from __future__ import annotations

from typing import Any

from gpudnn.descriptors.attributes import Number, Quant
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import f32
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.selection import Implementation
from gpudnn.primitives.base import Primitive
from gpudnn.primitives.quantization import Quantized


class Reorder(Quantized):
    """`dnn.reorder` as a primitive. Call it with `src=`, `dst=` and perhaps `quant=`."""

    implementations = elementwise.IMPLEMENTATIONS

    def __init__(
        self,
        engine: Any,
        src: Desc,
        layout: str | Desc | None = None,
        *,
        dtype: Any = None,
        quant: Quant | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        source = self._tensor("src", src)
        if isinstance(layout, Desc):
            if dst is not None and dst != layout:
                raise ValueError(f"the result was asked to be {layout}, but out is {dst}")
            layout, dst = None, layout
        if isinstance(dst, Desc) and _adds_groups(source, dst):
            source = source.split(0, dst.shape[0])

        self._take_quant(quant)
        if quant is not None and not (isinstance(quant.weights_scale, Number) and quant.weights_scale == 1):
            raise ValueError("reorder has no weights; to quantize some, give dst_scale a shape like (OC, 1, 1, 1)")
        if quant is not None and dtype is None and dst is None and not src.dtype.is_float:
            dtype = f32
        shape = source.shape
        links = self._quant_links(shape, src_zero_point="sub", src_scale="mul")
        links += self._quantizing_links(shape, dtype, dst)
        usual = src.layout if shape == src.shape else None
        self._select(self._output(source, links, shape, usual, (dtype, layout, dst)), impl)


def _adds_groups(source: Operand, dst: Desc) -> bool:
    """Whether `dst` holds the same weights with an axis for their groups, as a convolution's "any" layout may."""
    is_split = dst.rank == source.rank + 1 > 3 and (dst.shape[0] * dst.shape[1], *dst.shape[2:]) == source.shape
    return is_split and source.is_plain(0) and dst.shape[0] > 0


def _nothing(plan: Plan, problem: None) -> None:
    """Every primitive clears its destination's padding, and this one does nothing else."""


class ZeroPad(Primitive):
    """`dnn.zero_pad` as a primitive. Call it with `dst=`."""

    implementations = (Implementation("general", _nothing),)

    def __init__(self, engine: Any, dst: Desc) -> None:
        super().__init__(engine)
        self._output(self._tensor("dst", dst), [], dst.shape, None, (None, None, dst))
        self.reads_dst = True
        self._select(None, None)
