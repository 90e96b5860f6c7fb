"""Attention's implementations."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gpudnn.descriptors.desc import Desc
from gpudnn.kernels.attention.problem import Attending
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.attention import blocks, fused
from gpudnn.planning.selection import Implementation


def _plan(implementation: Implementation[Attending], plan: Plan, problem: Attending) -> None:
    """The implementation itself gets some keys, and no blocked layouts."""
    output = problem.output
    if not problem.k.shape[2]:
        elementwise.apply(plan, output.of_zero())
    elif all(x.is_plain(axis) for x in output.tensors for axis in range(4)):
        q, k, v, mask = (x and elementwise.unblocked(plan, x, *range(x.rank)) for x in problem[:4])
        implementation.plan(plan, Attending(q, k, v, mask, *problem[4:]))  # type: ignore[arg-type]
    else:
        result = plan.temporary(Desc(output.dst.shape, problem.dtype))
        _plan(implementation, plan, problem._replace(output=Output(result)))
        elementwise.apply(plan, output.reading(result))


IMPLEMENTATIONS = tuple(
    replace(x, plan=partial(_plan, x)) for x in (*fused.IMPLEMENTATIONS, Implementation("general", blocks.plan_blocks))
)
