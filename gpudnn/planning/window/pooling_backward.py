"""The implementations of the gradients of pooling."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.kernels.window import pooling_backward
from gpudnn.kernels.window.pooling_backward import PoolingGradient
from gpudnn.planning.selection import Implementation


def _too_large(problem: PoolingGradient, device: Device) -> str | None:
    if not problem.diff_dst.size:
        return "there are no windows"
    if problem.block > 9 or problem.covering > 9:
        return f"it unrolls at most 9 inputs under 9 windows, and these are {problem.block} under {problem.covering}"
    return None


IMPLEMENTATIONS: tuple[Implementation[PoolingGradient], ...] = (
    Implementation(
        "vector", lambda plan, problem: plan.add(pooling_backward.launch(problem, plan.device, True)), _too_large
    ),
    Implementation("general", lambda plan, problem: plan.add(pooling_backward.launch(problem, plan.device, False))),
)
