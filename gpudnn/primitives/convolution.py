"""Convolution."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import channels_last
from gpudnn.descriptors.window import Padding, PerAxis, Window, make_windows
from gpudnn.kernels.elementwise import pad
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Conv
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.convolution import IMPLEMENTATIONS, _prepared
from gpudnn.primitives.contraction import Contraction, check_math, relabelled


def grouped_shape(src: Shape, weights: Shape, groups: int) -> Shape:
    """The weights' shape as (groups, outputs in a group, inputs in a group, *kernel), checked against the source."""
    if not 3 <= len(src) <= 5:
        raise ValueError(f"src must be (batch, channels) and 1 to 3 spatial axes, got shape {src}")
    if (groups := operator.index(groups)) < 1:
        raise ValueError(f"groups must be at least 1, got {groups}")
    if len(weights) - len(src) not in (0, 1) or 0 in weights:
        raise ValueError(
            f"for src {src}, weights must be (OC, IC/groups, *kernel) with {len(src) - 2} kernel sizes, "
            f"or have a leading axis of groups, and no size may be 0; got {weights}"
        )
    if len(weights) == len(src):
        if weights[0] % groups:
            raise ValueError(
                f"the {weights[0]} channels along axis 0 of weights {weights} do not divide into {groups} groups"
            )
        return (groups, weights[0] // groups, *weights[1:])
    if groups not in (1, weights[0]):
        raise ValueError(f"weights {weights} have {weights[0]} groups, but groups is {groups}")
    return weights


def check_channels(name: str, shape: Shape, weights: Shape, needed: int) -> None:
    if shape[1] != needed:
        raise ValueError(f"{name} {shape} has {shape[1]} channels, but weights {weights} need {needed}")


def forward_geometry(
    src: Shape,
    weights: Shape,
    groups: int,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    dst: Shape | None = None,
) -> tuple[Shape, tuple[Window, ...]]:
    """The grouped shape of the weights, and the windows. A backward pass also checks the shape of its `diff_dst`."""
    grouped = grouped_shape(src, weights, groups)
    check_channels("src", src, weights, grouped[GROUP] * grouped[IC])
    windows = make_windows(src[2:], grouped[TAP:], stride, padding, dilation)
    expected = (src[0], grouped[GROUP] * grouped[OC], *(window.outputs for window in windows))
    if dst not in (None, expected):
        raise ValueError(f"src {src} and weights {weights} give {expected}, but diff_dst has shape {dst}")
    return grouped, windows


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
