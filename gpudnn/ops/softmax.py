"""Softmax."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import SupportsIndex

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import f32
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.ops.chain import Chain
from gpudnn.ops.op import Op


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(Op):
    name, operands = "softmax", ("src", "post")

    src: Desc
    axis: int
    _: KW_ONLY
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> tuple[Operand, int, Output]:
        src = chain.tensor("src", self.src)
        if not isinstance(self.axis, SupportsIndex):
            raise TypeError(f"axis must be an integer, got {self.axis!r}")
        if not -src.rank <= operator.index(self.axis) < src.rank:
            raise ValueError(f"axis {self.axis} is out of range for src {src.shape}")
        x = chain.post(chain.computed(src.dtype if src.dtype.is_float else f32, src.dtype), self.post, src.shape)
        return src, self.axis % src.rank, chain.finish(x, src.shape, self.src.layout)
