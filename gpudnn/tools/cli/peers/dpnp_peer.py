"""dpnp, which runs a chain of elementwise steps as a kernel for each."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import dpnp

from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task

_STEPS: dict[str, Callable[..., Any]] = {
    "add": dpnp.add,
    "sub": dpnp.subtract,
    "mul": dpnp.multiply,
    "div": dpnp.divide,
    # These refuse to write over their first operand.
    "max": lambda x, other, out: dpnp.maximum(other, x, out=out),
    "min": lambda x, other, out: dpnp.minimum(other, x, out=out),
    **{name: getattr(dpnp, name) for name in ("abs", "square", "sqrt", "exp", "log", "tanh", "clip")},
    "relu": lambda x, slope=0, *, out: dpnp.maximum(x * slope if slope else 0, x, out=out),
    "logistic": lambda x, out: dpnp.reciprocal(1 + dpnp.exp(-x), out=out),
    "swish": lambda x, beta, out: dpnp.divide(x, 1 + dpnp.exp(-beta * x), out=out),
    "gelu_erf": lambda x, out: dpnp.multiply(0.5 * x, 1 + dpnp.scipy.special.erf(x * 0.5**0.5), out=out),
}


def variants(task: Task) -> dict[str, Run]:
    steps = task.steps(task.arrays)
    is_elementwise = task.case.function in ("binary", "eltwise") and all(op.name in _STEPS for op in steps)
    if not is_elementwise or not task.dst.dtype.is_native:
        return {}
    first = task.arrays[next(iter(task.case.inputs))]
    given = None if task.call == "function" else task.engine.empty(task.dst)

    def run() -> Any:
        x, out = first, given
        for op in steps:
            x = out = _STEPS[op.name](x, *op.operands, out=out)
        return x

    return {"eager": run}
