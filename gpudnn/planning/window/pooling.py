"""The implementations of max and average pooling."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window
from gpudnn.kernels.epilogue.source import Source
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce.problem import Reduction
from gpudnn.kernels.window import pooling
from gpudnn.kernels.window.pooling import Pooling
from gpudnn.kernels.window.sliding import FIRST_SPATIAL
from gpudnn.planning.reduce.reduction import plan_reduction
from gpudnn.planning.selection import Implementation


def _is_global(window: Window) -> bool:
    return window.kernel == window.extent == window.size and window.before == window.after == 0 and window.outputs == 1


def _not_global(problem: Pooling, device: Device) -> str | None:
    return None if all(map(_is_global, problem.windows)) else "the window is not the whole image"


def _plan_global(plan: Plan, problem: Pooling) -> None:
    axes, reducer = tuple(range(FIRST_SPATIAL, problem.src.rank)), problem.reducer(plan.device)
    plan_reduction(
        plan, Reduction(Source.of(problem.src), axes, reducer, problem.output, problem.taps, problem.indices)
    )


def _too_many_taps(problem: Pooling, device: Device) -> str | None:
    passes = pooling.passes(problem, pooling.candidate_blockings(problem, device)[0])
    return passes.objection() if passes else None


def _plan_unrolled(plan: Plan, problem: Pooling) -> None:
    plan.add(pooling.launch(problem, plan.best(pooling.candidate_blockings(problem, plan.device)), plan.device))


IMPLEMENTATIONS: tuple[Implementation[Pooling], ...] = (
    Implementation("global", _plan_global, _not_global),
    Implementation("vector", _plan_unrolled, _too_many_taps),
    Implementation("general", lambda plan, problem: plan.add(pooling.launch(problem, None, plan.device))),
)
