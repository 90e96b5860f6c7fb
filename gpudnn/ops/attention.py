"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import boolean, f32
from gpudnn.kernels.attention.problem import Attending
from gpudnn.kernels.reduce.problem import fractional_type
from gpudnn.ops.chain import Chain
from gpudnn.ops.op import Op


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    name, operands, channel_axis = "attention", ("q", "k", "v", "mask", "post"), -1

    q: Desc
    k: Desc
    v: Desc
    _: KW_ONLY
    mask: Desc | None = None
    causal: bool = False
    scale: float | None = None
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> Attending:
        q, k, v = tensors = [chain.tensor(name, getattr(self, name)) for name in "qkv"]
        shapes, types = f"q {q.shape}, k {k.shape} and v {v.shape}", [x.dtype for x in tensors]
        if any(x.rank != 4 for x in tensors):
            raise ValueError(f"{shapes} must each be (batch, heads, length, depth)")
        if (q.shape[0], q.shape[3], k.shape[:3]) != (k.shape[0], k.shape[3], v.shape[:3]):
            raise ValueError(
                f"{shapes} need one batch, one depth for q and k, and the same heads and length for k and v"
            )
        if q.shape[1] and (not k.shape[1] or q.shape[1] % k.shape[1]):
            raise ValueError(f"the heads of k must divide those of q, but got {shapes}")
        if not all(x.is_float for x in types):
            raise TypeError(f"q, k and v must be floats, got {', '.join(map(str, types))}")
        mask = None if self.mask is None else chain.broadcasting("mask", self.mask, (*q.shape[:3], k.shape[2]))
        if mask and not (mask.dtype.is_float or mask.dtype is boolean):
            raise TypeError(f"mask must hold booleans, or floats to add; got {mask.dtype}")
        scale = max(q.shape[3], 1) ** -0.5 if self.scale is None else self.scale
        if not isinstance(scale, Real):
            raise TypeError(f"scale must be a number, got {scale!r}")
        if not math.isfinite(scale):
            raise ValueError(f"scale must be finite, got {scale}")
        shape, dtype = (*q.shape[:3], v.shape[3]), chain.promoted(types) or f32
        output = chain.finish(chain.post(chain.computed(dtype, *types), self.post, shape), shape)
        return Attending(q, k, v, mask, bool(self.causal), float(scale), fractional_type(dtype, output, False), output)

    @property
    def inner_rounding(self) -> float:
        """Matrix units round the weights. Where values cancel, that comes to a few of the result's own roundings."""
        narrow = self.problem.narrow_type
        return 2.0 ** (2 - max(self.problem.digits, narrow.mantissa + 1)) if narrow else 0
