"""The gradients of a convolution's weights and bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpudnn.descriptors.desc import Desc, as_shape
from gpudnn.descriptors.geometry import forward_geometry
from gpudnn.descriptors.tags import Layout, channels_last
from gpudnn.descriptors.types import f32, f64
from gpudnn.descriptors.window import Padding, PerAxis
from gpudnn.kernels.epilogue.output import Computed, Output
from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.gemm.backward_weights import IMPLEMENTATIONS, _on_plain_axes, _plan_bias
from gpudnn.primitives.contraction import Contraction, check_math


class ConvolutionBackwardWeights(Contraction):
    """`dnn.conv_backward_weights` as a primitive.

    Call it with `src=`, `diff_dst=`, `dst=` for the weights' gradient and, unless `with_bias` is False, `diff_bias=`.
    """

    implementations = tuple(implementation.after(_on_plain_axes) for implementation in IMPLEMENTATIONS)
    outputs = ("dst", "diff_bias")

    def __init__(
        self,
        engine: Any,
        src: Desc,
        diff_dst: Desc,
        weights_shape: Sequence[int],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        math: str = "strict",
        with_bias: bool = True,
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
        tune: bool = False,
    ) -> None:
        super().__init__(engine, tune)
        source, diff = (
            self._tensor(name, x, channels_last(getattr(x, "rank", 0)))
            for name, x in (("src", src), ("diff_dst", diff_dst))
        )
        shape = as_shape(weights_shape)
        grouped, self.windows = forward_geometry(src.shape, shape, groups, stride, padding, dilation, diff_dst.shape)
        self.groups, stored, extra = grouped[0], self._float_type(src.dtype, diff_dst.dtype), len(shape) - src.rank
        is_channels_last = self.src.layout == channels_last(src.rank)
        usual = Layout((*range(extra + 1), *range(extra + 2, len(shape)), extra + 1)) if is_channels_last else None
        output = self._output(Computed(stored), [], shape, usual, (dtype, layout, dst))
        if with_bias:
            self._tensor("diff_bias", Desc(diff_dst.shape[1:2], self.dst.dtype))
        sums = f64 if stored is f64 else f32
        self._select(WeightsGradient(source, diff, self.windows, output, sums, check_math(math)), impl)

    def _plan_problem(self, plan: Plan, problem: WeightsGradient, impl: str | None) -> Any:
        outputs = [Output(Operand.of(name, self.descs[name])) for name in self.outputs if name in self.descs]
        weights = result = outputs[0].dst
        if not self.dst.is_native:
            weights = plan.temporary(Desc(weights.shape, problem.dtype))
        grouped = Output(weights if weights.rank > problem.src.rank else weights.split(0, self.groups))
        if problem.src.size and problem.diff_dst.size:
            choice = super()._plan_problem(plan, replace(problem, output=grouped), impl)
        else:
            choice = self._no_work(impl)
            elementwise.apply(plan, replace(grouped, first=argument(0.0, f32)))
        if weights is not result:
            elementwise.apply(plan, outputs[0].reading(weights))
        for bias in outputs[1:]:
            if problem.diff_dst.size:
                _plan_bias(plan, problem.diff_dst, bias, problem.dtype)
            else:
                elementwise.apply(plan, replace(bias, first=argument(0.0, f32)))
        return choice
