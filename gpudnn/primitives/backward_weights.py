"""The gradients of a convolution's weights and bias."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from gpudnn.descriptors.desc import Desc, as_shape
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Layout, channels_last
from gpudnn.descriptors.types import DataType, f32, f64
from gpudnn.descriptors.window import Padding, PerAxis
from gpudnn.kernels.chain import Computed, Output
from gpudnn.kernels.convolution.problem import GROUP, IC, TAP, Gemm
from gpudnn.kernels.gradients import depthwise_weights
from gpudnn.kernels.gradients.problem import WeightsGradient
from gpudnn.kernels.language import argument
from gpudnn.kernels.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.pooling.whole_plane import launch_sum
from gpudnn.primitives import elementwise, gemm
from gpudnn.primitives.contraction import Contraction, check_math
from gpudnn.primitives.convolution import forward_geometry
from gpudnn.primitives.elementwise import staged, unblocked, with_padding
from gpudnn.primitives.gemm import cpu, tensor_core
from gpudnn.primitives.selection import Implementation, named


def _channels_last(plan: Plan, operand: Operand, dtype: DataType) -> Operand:
    if operand.dtype is dtype and (operand.stride(1) == 1 or operand.shape[1] == 1):
        return operand
    return staged(plan, operand, Desc(operand.shape, dtype, channels_last(operand.rank)))


def _with_padding(plan: Plan, problem: WeightsGradient, dtype: DataType) -> WeightsGradient:
    if not any(window.reads_padding for window in problem.windows):
        return problem
    src, windows = with_padding(plan, problem.src, problem.windows, dtype, channels_last(problem.src.rank))
    return replace(problem, src=src, windows=windows)


def _not_depthwise(problem: WeightsGradient, device: Device) -> str | None:
    _, outputs, inputs, *kernel = problem.output.dst.shape
    if (outputs, inputs) != (1, 1):
        return f"it needs groups of one channel, and these take {inputs} to {outputs}"
    return (
        f"it unrolls at most {depthwise_weights.MOST_TAPS} taps" if prod(kernel) > depthwise_weights.MOST_TAPS else None
    )


def _plan_depthwise(plan: Plan, problem: WeightsGradient) -> None:
    src, diff_dst = (_channels_last(plan, x, x.dtype) for x in (problem.src, problem.diff_dst))
    problem, output = replace(problem, src=src, diff_dst=diff_dst), problem.output
    output = output.arranged(GROUP, range(TAP, output.dst.rank))
    patch = plan.best(depthwise_weights.candidate_patches(problem, plan.device))
    stretches = depthwise_weights.stretches(problem, patch, plan.device)
    parts = plan.temporary(Desc((stretches, *output.dst.shape), problem.dtype, "acb"))
    plan.add(depthwise_weights.launch(problem, patch, parts, plan.device))
    plan.add(launch_sum(parts.arranged(1, 2, 0), output, problem.dtype, plan.device))


def _plan_register_tile(plan: Plan, problem: WeightsGradient) -> None:
    problem = _with_padding(plan, problem, problem.dtype)
    src, diff_dst = (_channels_last(plan, x, problem.dtype) for x in (problem.src, problem.diff_dst))
    problem = replace(problem, src=src, diff_dst=diff_dst)
    # The innermost loop runs over as many of the positions' axes as lie evenly in both tensors.
    options = map(problem.as_gemm, range(len(problem.positions)))
    cpu.plan_split(plan, next(x for x in options if x.src.is_plain(1) and x.weights.is_plain(IC)))


def _unfolded(plan: Plan, problem: WeightsGradient) -> Gemm:
    """A plain matmul, whose left matrix is the source read through overlapping strides."""
    src = problem.src
    if src.dtype.bits == 4:
        problem = replace(problem, src=staged(plan, src, Desc(src.shape, problem.dtype, src.layout)))
    return _with_padding(plan, problem, problem.src.dtype).as_gemm()


def _asks(question: Callable[[Gemm, Device], str | None]) -> Callable[[WeightsGradient, Device], str | None]:
    return lambda problem, device: question(problem.as_gemm(), device)


def _on_plain_axes(plan: Plan, problem: WeightsGradient) -> WeightsGradient:
    src, diff_dst = (unblocked(plan, x, *range(x.rank)) for x in (problem.src, problem.diff_dst))
    return replace(problem, src=src, diff_dst=diff_dst)


IMPLEMENTATIONS: tuple[Implementation[WeightsGradient], ...] = (
    Implementation("depthwise", _plan_depthwise, _not_depthwise),
    Implementation("tensor_core", tensor_core.plan_gradient, _asks(tensor_core.gradient_objection), _asks(gemm.tiny)),
    Implementation("register_tile", _plan_register_tile, _asks(cpu.REGISTER_TILE.objection), _asks(gemm.tiny)),
    *(named(gemm.IMPLEMENTATIONS, name).after(_unfolded) for name in ("tiled", "general")),
)


def _plan_bias(plan: Plan, diff_dst: Operand, output: Output, dtype: DataType) -> None:
    """In two stages, so that even a few channels fill the device: along the fastest axes, and then along the rest."""
    axes = [axis for axis in reversed(diff_dst.order()) if axis != 1]
    cut = next((cut for cut in reversed(range(len(axes))) if prod(diff_dst.shape[a] for a in axes[cut:]) >= 32), 0)
    if diff_dst.stride(1) != 1:
        cut = next(cut for cut in range(len(axes)) if diff_dst.arranged(axes[cut:]).is_plain(0) or cut == len(axes) - 1)
    src = diff_dst.arranged(axes[:cut], 1, axes[cut:])
    if src.shape[0] > 1:
        parts = plan.temporary(Desc(src.shape[:2], dtype))
        plan.add(launch_sum(src, Output(parts), dtype, plan.device))
        src = parts.arranged((), 1, 0)
    plan.add(launch_sum(src, output.arranged((), 0), dtype, plan.device))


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
