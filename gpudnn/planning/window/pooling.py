"""The implementations of max and average pooling."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce import whole_plane
from gpudnn.kernels.reduce.reducers import Pooling
from gpudnn.kernels.window import pooling
from gpudnn.planning.selection import Implementation


def _not_global(problem: Pooling, device: Device) -> str | None:
    return None if all(map(whole_plane.is_global, problem.windows)) else "the window is not the whole image"


def _too_many_taps(problem: Pooling, device: Device) -> str | None:
    passes = pooling.passes(problem, pooling.candidate_patches(problem, device)[0])
    return passes.objection() if passes else None


def _plan_unrolled(plan: Plan, problem: Pooling) -> None:
    plan.add(pooling.launch(problem, plan.best(pooling.candidate_patches(problem, plan.device)), plan.device))


IMPLEMENTATIONS: tuple[Implementation[Pooling], ...] = (
    Implementation("global", lambda plan, problem: plan.add(whole_plane.launch(problem, plan.device)), _not_global),
    Implementation("vector", _plan_unrolled, _too_many_taps),
    Implementation("general", lambda plan, problem: plan.add(pooling.launch(problem, None, plan.device))),
)
