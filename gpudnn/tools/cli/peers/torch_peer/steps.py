"""Post-ops in torch, and the last step that gives a result our layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from gpudnn.backends.torch_arrays import LIBRARY
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.runtime.arrays import to_numpy
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task

Tensors = Mapping[str, Any]

_nn = torch._C._nn  # unlike `functional`, it takes out=
STEPS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "clip")},
    **{name: getattr(torch, name) for name in ("abs", "square", "sqrt", "exp", "log", "tanh", "round")},
    "max": torch.maximum,
    "min": torch.minimum,
    "relu": lambda x, *slope, out: _nn.leaky_relu(x, *slope, out=out) if slope else torch.clamp_min(x, 0, out=out),
    "logistic": torch.sigmoid,
    "elu": _nn.elu,
    "mish": _nn.mish,
    "gelu_erf": _nn.gelu,
    "gelu_tanh": partial(_nn.gelu, approximate="tanh"),
    # torch has these only with the default parameters. With others, they fail the check.
    "swish": lambda x, beta, out: _nn.silu(x, out=out),
    "hardswish": lambda x, slope, offset, out: _nn.hardswish(x, out=out),
    "hardsigmoid": lambda x, slope, offset, out: _nn.hardsigmoid(x, out=out),
}


def as_tensor(array: Any) -> Any:
    return array if isinstance(array, torch.Tensor) else LIBRARY.upload(Engine("host"), to_numpy(array))


def empty(task: Task, desc: Desc) -> Any:
    return LIBRARY.empty(task.engine, desc)


def apply(steps: Sequence[PostOp], x: Any, out: Any) -> Any:
    """The first step writes to `out`, or allocates. The others work in place."""
    for op in steps:
        x = out = STEPS[op.name](x, *op.operands, out=out)
    return x


def then(task: Task, first: Run, steps: Sequence[PostOp] = ()) -> Run:
    """`first`, the steps in place, and a reorder if torch chose a layout that is not ours."""
    dst = empty(task, task.dst)
    telling = [axis for axis, size in enumerate(dst.shape) if size > 1]
    is_settled: dict[Any, bool] = {}

    def run() -> Any:
        x = first()
        x = apply(steps, x, x)
        if (strides := x.stride()) not in is_settled:
            is_settled[strides] = all(strides[axis] == dst.stride(axis) for axis in telling)
        return x if is_settled[strides] else torch.empty_like(dst).copy_(x)

    return run


def window_of(task: Task) -> tuple[Any, Any, Any]:
    return task.op.arguments["stride"], task.even_padding, task.op.arguments["dilation"]
