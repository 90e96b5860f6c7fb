"""Softmax."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import f32
from gpudnn.kernels.epilogue.output import Computed, Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce import softmax
from gpudnn.planning.selection import Implementation
from gpudnn.primitives.base import Primitive


def _plan(plan: Plan, problem: tuple[Operand, int, Output]) -> None:
    plan.add(softmax.launch(*problem, plan.device))


class Softmax(Primitive):
    """`dnn.softmax` as a primitive. Call it with `src=` and `dst=`."""

    implementations = (Implementation("general", _plan),)

    def __init__(
        self,
        engine: Any,
        src: Desc,
        axis: int,
        *,
        post: Sequence[PostOp] = (),
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        source = self._tensor("src", src)
        if not isinstance(axis, SupportsIndex):
            raise TypeError(f"axis must be an integer, got {axis!r}")
        if not -src.rank <= operator.index(axis) < src.rank:
            raise ValueError(f"axis {axis} is out of range for src {src.shape}")
        first, links = Computed(src.dtype if src.dtype.is_float else f32), self._post_links(post, src.shape)
        output = self._output(first, links, src.shape, src.layout, (dtype, layout, dst))
        self._select((source, axis % src.rank, output), impl)
