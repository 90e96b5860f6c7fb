"""The implementations of softmax."""

from __future__ import annotations

from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce import softmax
from gpudnn.planning.selection import Implementation


def _plan(plan: Plan, problem: tuple[Operand, int, Output]) -> None:
    plan.add(softmax.launch(*problem, plan.device))


IMPLEMENTATIONS = (Implementation("general", _plan),)
