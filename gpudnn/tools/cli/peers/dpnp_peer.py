"""dpnp, which runs a chain of elementwise steps as a kernel for each."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import dpnp

from gpudnn.reference.taps import NUMPY_MODES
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
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(dpnp, name) for name in ("sum", "mean", "prod", "max", "min", "logsumexp", "any", "all")},
    "argmax": lambda x, axes, keepdims: dpnp.argmax(x, *axes, keepdims=keepdims),
    "argmin": lambda x, axes, keepdims: dpnp.argmin(x, *axes, keepdims=keepdims),
    "var": partial(dpnp.var, ddof=1),
}
# Each takes the op and the arrays. The post-ops follow.
_FIRST: dict[str, Callable[[Any, Any], Any]] = {
    "binary": lambda op, x: x["a"],
    "eltwise": lambda op, x: x["src"],
    "where": lambda op, x: dpnp.where(x["condition"], x["a"], x["b"]),
    "matmul": lambda op, x: x["a"] @ x["b"] + x["bias"] if op.bias else x["a"] @ x["b"],
    "concat": lambda op, x: dpnp.concatenate(op.map_operands(x.get)["arrays"], axis=op.axis),
    "take": lambda op, x: dpnp.take(x["src"], x["indices"], axis=op.axis),
    "pad": lambda op, x: dpnp.pad(x["src"], op.padding, NUMPY_MODES.get(op.mode, "constant")),
    "reduce": lambda op, x: _REDUCTIONS[op.op](x["src"], op.axis, keepdims=True),
}


def variants(task: Task) -> dict[str, Run]:
    op, steps = task.op, task.steps(task.arrays)
    is_known = task.is_common and op.name in _FIRST and (op.name != "reduce" or op.op in _REDUCTIONS)
    has_types = all(desc.dtype.is_native for desc in op.tensors.values())
    if not is_known or any(step.name not in _STEPS for step in steps) or not has_types:
        return {}
    given = None if task.call == "function" else task.engine.empty(task.dst)
    first, is_fresh = partial(_FIRST[op.name], op, task.arrays), op.name not in ("binary", "eltwise")

    def run() -> Any:
        x = first()
        out = x if is_fresh else given
        for step in steps:
            x = out = _STEPS[step.name](x, *step.operands, out=out)
        return x

    return {"eager": run}
