"""The implementations of the gradients of pooling."""

from __future__ import annotations

from dataclasses import replace

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import phases
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce.problem import fractional_type
from gpudnn.kernels.window import pooling_backward, pooling_scatter
from gpudnn.kernels.window.filters import MOST_PLAIN_TERMS
from gpudnn.kernels.window.pooling import Pooling, TapCount
from gpudnn.kernels.window.pooling_backward import PoolingGradient
from gpudnn.planning.elementwise import apply
from gpudnn.planning.selection import Implementation, choose
from gpudnn.planning.window import pooling

_MOST_UNROLLED, _MOST_PAIRS = 32, 81  # inputs, or windows; and the product of the two
_FEW_WINDOWS = 9


def _forward(problem: PoolingGradient, output: Output) -> Pooling:
    return Pooling(problem.output.dst, problem.windows, output, counts_padding=problem.counts_padding)


def _arithmetic(problem: PoolingGradient, device: Device) -> DataType:
    return fractional_type(problem.diff_dst.dtype, problem.output, device.has_f64)


def _not_global(problem: PoolingGradient, device: Device) -> str | None:
    return pooling.not_global(_forward(problem, problem.output), device)


def _plan_global(plan: Plan, problem: PoolingGradient) -> None:
    shares = pooling.averaging(plan, _forward(problem, problem.output), _arithmetic(problem, plan.device))
    apply(plan, shares.reading(problem.diff_dst))


def _not_a_pooling(problem: PoolingGradient, device: Device) -> str | None:
    if problem.block > 1 or not problem.diff_dst.size:
        return "it is for windows with stride 1"
    if not all(0 <= padding < window.extent for window in problem.windows for padding in (window.before, window.after)):
        return "the padding crops, or is longer than the window"
    return None


def _counts_vary(problem: PoolingGradient) -> bool:
    return TapCount.of(problem.windows, problem.counts_padding).bounds is not None


def _extra_pass_loses(problem: PoolingGradient, device: Device) -> str | None:
    if _counts_vary(problem) and problem.covering <= _FEW_WINDOWS:
        return f"{problem.covering} windows are too few to pay for dividing them beforehand"
    return None


def _plan_pooling(plan: Plan, problem: PoolingGradient) -> None:
    """An average over the windows that cover each input. Those with fewer taps are first scaled up."""
    shares = problem.diff_dst
    if _counts_vary(problem):
        shares = plan.temporary(Desc(shares.shape, _arithmetic(problem, plan.device), shares.layout))
        forward = _forward(problem, Output(shares))
        apply(plan, pooling.averaging(plan, forward, shares.dtype, forward.taps).reading(problem.diff_dst))
    windows = tuple(phase.window for window in problem.windows for phase in phases(window) if phase.window)
    mirrored = replace(_forward(problem, problem.output), src=shares, windows=windows, counts_padding=True)
    choose(pooling.IMPLEMENTATIONS, mirrored, plan.device).implementation.plan(plan, mirrored)


def _too_large(problem: PoolingGradient, device: Device) -> str | None:
    if not problem.diff_dst.size:
        return "there are no windows"
    if max(problem.block, problem.covering) > _MOST_UNROLLED or problem.block * problem.covering > _MOST_PAIRS:
        return f"{problem.block} inputs under {problem.covering} windows are too many to unroll"
    return None


def _not_scattered(problem: PoolingGradient, device: Device) -> str | None:
    if device.is_gpu:
        return "it is for CPUs"
    return f"a plain sum of {problem.covering} terms is not accurate" if problem.covering > MOST_PLAIN_TERMS else None


def _has_channel_vectors(problem: PoolingGradient, device: Device) -> str | None:
    dst = problem.output.dst
    if dst.order()[0] < 2 and dst.shape[1] > 4 and (problem.covering <= _FEW_WINDOWS or not dst.is_plain(1)):
        return f"a gather takes a vector of channels at a time, from only {problem.covering} windows"
    return None


def _plan_scatter(plan: Plan, problem: PoolingGradient) -> None:
    assert problem.indices
    output, dtype = problem.output, _arithmetic(problem, plan.device)
    dst = output.dst
    is_rounded_once = dst.dtype is dtype or (problem.covering == 1 and dst.dtype.is_float and dst.dtype.bits >= 16)
    is_direct = output == Output(dst) and is_rounded_once and all(map(dst.is_plain, range(dst.rank)))
    sums = dst if is_direct else plan.temporary(Desc(dst.shape, dtype, dst.layout))
    plan.add(pooling_scatter.launch(problem.diff_dst, problem.indices, sums, problem.windows, dtype, plan.device))
    if not is_direct:
        apply(plan, output.reading(sums))


_GATHERS: tuple[Implementation[PoolingGradient], ...] = (
    Implementation(
        "vector", lambda plan, problem: plan.add(pooling_backward.launch(problem, plan.device, True)), _too_large
    ),
    Implementation("general", lambda plan, problem: plan.add(pooling_backward.launch(problem, plan.device, False))),
)
OF_MAXIMUM = (Implementation("scatter", _plan_scatter, _not_scattered, _has_channel_vectors), *_GATHERS)
OF_AVERAGE = (
    Implementation("global", _plan_global, _not_global),
    Implementation("pooling", _plan_pooling, _not_a_pooling, _extra_pass_loses),
    *_GATHERS,
)
