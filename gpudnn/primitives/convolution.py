"""Convolution."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.geometry import forward_geometry
from gpudnn.descriptors.tags import channels_last
from gpudnn.descriptors.window import Padding, PerAxis
from gpudnn.kernels.elementwise import pad
from gpudnn.kernels.gemm.problem import Conv
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.convolution import IMPLEMENTATIONS, _prepared
from gpudnn.primitives.contraction import Contraction, check_math, relabelled


class Convolution(Contraction):
    """`dnn.conv` as a primitive. Call it with `src=`, `weights=`, `dst=`, and perhaps `bias=` and `quant=`.

    With weights in the layout "any", its `weights` attribute says what to `dnn.reorder` them to, once.
    """

    implementations = tuple(implementation.after(_prepared) for implementation in IMPLEMENTATIONS)

    def __init__(
        self,
        engine: Any,
        src: Desc,
        weights: Desc,
        bias: Desc | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        quant: Quant | None = None,
        math: str = "strict",
        post: Sequence[PostOp] = (),
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
        tune: bool = False,
    ) -> None:
        super().__init__(engine, tune)
        source, filters = (
            self._tensor("src", src, channels_last(getattr(src, "rank", 0))),
            self._tensor("weights", weights),
        )
        grouped, self.windows = forward_geometry(src.shape, weights.shape, groups, stride, padding, dilation)
        self.groups, outputs, inputs, *kernel = grouped
        if padding_mode not in pad.MODES or (padding_mode != "zeros" and 0 in src.shape[2:]):
            raise ValueError(
                f"padding_mode must be one of {pad.MODES}, and 'zeros' for an empty image; got {padding_mode!r}"
            )
        self.padding_mode = padding_mode
        shape = (src.shape[0], self.groups * outputs, *(window.outputs for window in self.windows))
        self._take_quant(quant)
        factors, depth, request = (src.dtype, weights.dtype), inputs * prod(kernel), (dtype, layout, dst)
        sums = self._sums(
            factors, src.shape[1], depth, self._channel_bias(bias, shape), post, shape, self.src.layout, request
        )
        conv = Conv(source, filters, self.windows, sums.output, sums.dtype, sums.zero_point, check_math(math))
        self._select((conv, self.groups, padding_mode), impl, ["weights"] * weights.is_any)

    def _plan_problem(self, plan: Plan, problem: Any, impl: str | None) -> Any:
        conv = replace(problem[0], has_constant_weights="weights" in plan.constants)
        return super()._plan_problem(plan, (conv, *problem[1:]), impl)

    def _settle_free(self, chosen: Mapping[str, Desc]) -> None:
        if desc := chosen.get("weights"):
            has_no_groups = self.groups == 1 and self.weights.rank < desc.rank
            self.descs["weights"] = relabelled(desc, range(has_no_groups, desc.rank))
