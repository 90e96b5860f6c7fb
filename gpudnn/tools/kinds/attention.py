"""The kind of attention, for which benchdnn's notation is only a model."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

from numpy.random import Generator

from gpudnn import ops
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import boolean
from gpudnn.ops import Op
from gpudnn.reference.values import Array
from gpudnn.tools.kinds.kind import Kind, Spelling, with_post
from gpudnn.tools.kinds.settings import Settings
from gpudnn.tools.notation import ShapesProblem


class AttentionKind(Kind):
    """The shapes of q, k and v, and perhaps of a boolean mask. The flag A adds it instead, and C is causal."""

    name, ops, shape_counts = "attention", (ops.Attention,), (3, 4)
    small = "2x6x35x17:2x2x19x17:2x2x19x9", "2x3x35x16:2x3x67x16:2x3x67x16:2x1x1x67"
    typical = "8x12x128x64:8x12x128x64:8x12x128x64", "1x6x1500x64:1x6x1500x64:1x6x1500x64"

    def read(self, problem: ShapesProblem, settings: Settings) -> Op:
        settings.direction(self.name)
        (*formats, dst), flags = settings.formats(3), settings.flags("AC", "")
        q, k, v = (each.desc(shape) for each, shape in zip(formats, problem.shapes, strict=False))
        mask = Desc(problem.shapes[3], q.dtype if "A" in flags else boolean) if problem.shapes[3:] else None
        return with_post(ops.Attention(q, k, v, mask=mask, causal="C" in flags), dst, settings)

    def spell(self, op: Any, tensors: Mapping[str, Desc]) -> Spelling:
        if op.scale is not None or (op.mask and (op.mask.dtype not in (boolean, op.q.dtype) or not op.mask.rank)):
            raise ValueError("the notation has no scale, and only masks of booleans or of the type of q")
        problem = ShapesProblem(tuple(x.shape for x in (op.q, op.k, op.v, op.mask) if x))
        flags = "A" * bool(op.mask and op.mask.dtype is not boolean) + "C" * bool(op.causal)
        return Spelling(problem, (op.q, op.k, op.v, tensors["dst"]), {"flags": flags})

    def special_values(self, op: Any, name: str, desc: Desc, random: Generator) -> Array | None:
        """Large queries favour a few keys. Otherwise long rows would average to nearly zero, and hide errors."""
        return 3 * random.standard_normal(desc.shape, "f4") if name == "q" else None

    def flops(self, op: Any) -> int:
        (*outer, queries, depth), keys = op.q.shape, op.k.shape[2]
        pairs = sum(min(row + 1, keys) for row in range(queries)) if op.causal else queries * keys
        return int(2 * prod(outer) * pairs * (depth + op.v.shape[3]))
