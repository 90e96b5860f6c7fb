"""The implementations of the gradients of a convolution's weights and bias."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Layout, channels_last
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.cpu.units import choose_unit
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Factor, Gemm
from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.window import depthwise_backward
from gpudnn.planning import elementwise, gemm
from gpudnn.planning.elementwise import staged, unblocked, with_padding
from gpudnn.planning.gemm import amx, cpu, tensor_core, tensor_core_f64, xmx
from gpudnn.planning.gemm.accumulators import Part, exact_parts, exactly
from gpudnn.planning.gemm.direct_gradient import DIRECT_GRADIENT
from gpudnn.planning.gemm.joined_groups import plan_weights_gradient
from gpudnn.planning.gemm.staging import Question, tiny
from gpudnn.planning.reduce.reduction import plan_sum
from gpudnn.planning.selection import Implementation, first_of, named

_MOST_DEPTHWISE_TAPS = 1024
_FEWEST_TRANSPOSED = 4096  # weights
_FEWEST_XMX_OUTPUTS, _FEWEST_AMX_OUTPUTS, _MOST_ELEMENTS = 128, 64, 1 << 27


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
    return f"it takes at most {_MOST_DEPTHWISE_TAPS} taps" if prod(kernel) > _MOST_DEPTHWISE_TAPS else None


def _plan_depthwise(plan: Plan, problem: WeightsGradient) -> None:
    src, diff_dst = (_channels_last(plan, x, x.dtype) for x in (problem.src, problem.diff_dst))
    problem, output = replace(problem, src=src, diff_dst=diff_dst), problem.output
    output = output.arranged(GROUP, range(TAP, output.dst.rank))
    pieces = [replace(problem, windows=windows) for windows in depthwise_backward.pieces(problem.windows)]
    blocking = plan.best(depthwise_backward.candidate_blockings(pieces[0], plan.device))
    stretches = depthwise_backward.stretches(problem, blocking, plan.device)
    parts = plan.temporary(Desc((stretches, *output.dst.shape), problem.dtype, "acb"))
    first = 0
    for piece in pieces:
        taps = prod(window.kernel for window in piece.windows)
        plan.add(depthwise_backward.launch(piece, blocking, parts.sliced(2, first, taps), plan.device))
        first += taps
    plan_sum(plan, parts.arranged(1, 2, 0), output, problem.dtype)


def _plan_register_tile(plan: Plan, problem: WeightsGradient) -> None:
    """Its tiles run along the output channels or the input's. A result that does neither is transposed afterwards."""
    output = problem.output
    if output.dst.size >= _FEWEST_TRANSPOSED and output.dst.order()[0] >= TAP and output.dst.shape[OC] > 1:
        layout = Layout((GROUP, *range(TAP, output.dst.rank), IC, OC))
        sums = plan.temporary(Desc(output.dst.shape, problem.dtype, layout))
        _plan_register_tile(plan, replace(problem, output=Output(sums)))
        return elementwise.apply(plan, output.reading(sums))
    gemm = problem.as_gemm()
    has_pairs = gemm.src.dtype.is_float and choose_unit(gemm, plan.device).pack > 1
    if has_pairs and gemm.columns >= _FEWEST_XMX_OUTPUTS and not _costly_copy(gemm, plan.device):
        return cpu.plan_split(plan, _unfolded(plan, problem), first_of("pairs", cpu.IMPLEMENTATIONS).plan)
    problem = _with_padding(plan, problem, problem.dtype)
    src, diff_dst = (_channels_last(plan, x, problem.dtype) for x in (problem.src, problem.diff_dst))
    problem = replace(problem, src=src, diff_dst=diff_dst)
    # The innermost loop runs over as many of the positions' axes as lie evenly in both tensors.
    options = map(problem.as_gemm, range(len(problem.positions)))
    return cpu.plan_split(plan, next(x for x in options if x.src.is_plain(1) and x.weights.is_plain(IC)))


def _unfolded(plan: Plan, problem: WeightsGradient) -> Gemm:
    """A plain matmul, whose left matrix is the source read through overlapping strides."""
    src = problem.src
    if src.dtype.bits == 4:
        problem = replace(problem, src=staged(plan, src, Desc(src.shape, problem.dtype, src.layout)))
    return _with_padding(plan, problem, problem.src.dtype).as_gemm()


def _plan_amx(plan: Plan, problem: WeightsGradient) -> None:
    cpu.plan_split(plan, _unfolded(plan, problem), first_of("amx", amx.IMPLEMENTATIONS).plan)


def _costly_copy(gemm: Gemm, device: Device) -> str | None:
    """XMX, AMX and bf16 pairs read the positions as neighbours, so they copy the whole im2col matrix."""
    if gemm.columns < (_FEWEST_XMX_OUTPUTS if device.is_gpu else _FEWEST_AMX_OUTPUTS) or gemm.src.size > _MOST_ELEMENTS:
        return f"{gemm.columns} output channels would not pay for a copy of {gemm.src.size} source elements"
    return None


def _asks(question: Question) -> Callable[[WeightsGradient, Device], str | None]:
    return lambda problem, device: question(problem.as_gemm(), device)


def _on_plain_axes(plan: Plan, problem: WeightsGradient) -> WeightsGradient:
    src, diff_dst = (unblocked(plan, x, *range(x.rank)) for x in (problem.src, problem.diff_dst))
    return replace(problem, src=src, diff_dst=diff_dst)


def _strictly(plan: Plan, problem: WeightsGradient) -> WeightsGradient:
    """Fast math would multiply TF32 and fp8 as they are, and the tensor cores cannot read those transposed."""
    return replace(problem, is_fast=False)


_TENSOR_CORE = Implementation("tensor_core", plan_weights_gradient, _asks(tensor_core.gradient_objection), _asks(tiny))
IMPLEMENTATIONS: tuple[Implementation[WeightsGradient], ...] = (
    DIRECT_GRADIENT,
    Implementation("depthwise", _plan_depthwise, _not_depthwise),
    _TENSOR_CORE.after(_strictly),
    first_of("tensor_core_f64", tensor_core_f64.IMPLEMENTATIONS).after(_unfolded),
    replace(first_of("xmx", xmx.IMPLEMENTATIONS).after(_unfolded), drawback=_asks(_costly_copy)),
    Implementation("amx", _plan_amx, _asks(amx.objection), _asks(_costly_copy)),
    Implementation("register_tile", _plan_register_tile, _asks(cpu.objection), _asks(tiny)),
    *(named(gemm.IMPLEMENTATIONS, name).after(_unfolded) for name in ("tiled", "general")),
)


def _grouped(plan: Plan, gradient: WeightsGradient) -> WeightsGradient:
    """Into weights that have an axis for their groups: the result's, or else a plain temporary."""
    output = gradient.output
    if output.dst.dtype.bits == 4 or not all(map(output.dst.is_plain, range(output.dst.rank))):
        output = Output(plan.temporary(Desc(output.dst.shape, gradient.dtype)))
    if output.dst.rank == gradient.src.rank:
        output = output.map(lambda x: x.split(0, gradient.groups))
    return replace(gradient, output=output)


def _into_any_layout(implementation: Implementation[WeightsGradient]) -> Implementation[WeightsGradient]:
    def plan_and_copy(plan: Plan, gradient: WeightsGradient) -> None:
        implementation.plan(plan, grouped := _grouped(plan, gradient))
        sums, result = grouped.output.dst, gradient.output
        if sums.name != result.dst.name:
            elementwise.apply(plan, result.reading(Operand.of(sums.name, Desc(result.dst.shape, sums.dtype))))

    return replace(implementation.after(_grouped), plan=plan_and_copy)


Problem = tuple[WeightsGradient, Output | None]  # and where the bias's gradient goes


def _with_bias(implementation: Implementation[WeightsGradient]) -> Implementation[Problem]:
    def has_terms(problem: Problem) -> bool:
        return bool(problem[0].src.size and problem[0].diff_dst.size)

    def plan_both(plan: Plan, problem: Problem) -> None:
        gradient, bias = problem
        if has_terms(problem):
            implementation.plan(plan, gradient)
        else:
            elementwise.apply(plan, gradient.output.of_zero())
        if bias and gradient.diff_dst.size:
            whole = Part((Factor(gradient.diff_dst),), gradient.dtype, bias)
            for (factor,), dtype, output in exact_parts(plan, whole, gradient.depth):
                plan_sum(plan, factor.operand.arranged(1, 0, *range(2, factor.operand.rank)), output, dtype)
        elif bias:
            elementwise.apply(plan, bias.of_zero())

    return Implementation(
        implementation.name,
        plan_both,
        lambda problem, device: implementation.objection(problem[0], device) if has_terms(problem) else None,
        lambda problem, device: implementation.drawback(problem[0], device) if has_terms(problem) else None,
    )


OF_OP = tuple(_with_bias(exactly(_into_any_layout(x.after(_on_plain_axes)))) for x in IMPLEMENTATIONS)
