"""Elementwise operations, pooling, reductions and norms in torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from gpudnn.descriptors.attributes import PostOp
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task
from gpudnn.tools.cli.peers.torch_peer.steps import Tensors, apply, empty, then, window_of


def _elementwise(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    out = None if task.call == "function" else empty(task, task.dst)
    return {"eager": partial(apply, steps, tensors[next(iter(task.case.inputs))], out)}


def _reorder(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    out = empty(task, task.dst)
    return {"eager": lambda: (torch.empty_like(out) if task.call == "function" else out).copy_(tensors["src"])}


def _pool(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    arguments, (stride, padding, dilation) = task.op.arguments, window_of(task)
    function = getattr(functional, f"{task.op.name}{len(stride)}d")
    call = partial(function, tensors["src"], arguments["kernel"], stride, padding)
    if task.op.name == "avg_pool":
        calls, whole = {"eager": partial(call, count_include_pad=arguments["count_include_pad"])}, torch.mean
    elif arguments["return_indices"]:
        return {} if steps else {"eager": partial(call, dilation, return_indices=True)}
    else:
        calls, whole = {"eager": partial(call, dilation)}, torch.amax
    if all(x.kernel == x.size and x.outputs == 1 and not x.before for x in task.windows):
        calls["reduction"] = partial(whole, tensors["src"], tuple(range(2, task.dst.rank)), True)
    return {name: then(task, each, steps) for name, each in calls.items()}


def _pool_backward(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    arguments, (stride, padding, dilation) = task.op.arguments, window_of(task)
    common: Any
    common, axes = (tensors["diff_dst"], empty(task, task.dst), arguments["kernel"], stride, padding), len(stride)
    if axes == 1:  # torch has these for images only, so it is given ones of a single row
        common = (
            common[0].unsqueeze(2),
            common[1].unsqueeze(2),
            *([fill, *x] for fill, x in zip((1, 1, 0), common[2:], strict=True)),
        )
        dilation, tensors = [1, *dilation], {name: x.unsqueeze(2) for name, x in tensors.items()}
    if "indices" in tensors:
        function, rest = f"max_pool{max(axes, 2)}d_with_indices_backward", (dilation, False, tensors["indices"])
    else:
        function, rest = f"avg_pool{max(axes, 2)}d_backward", (False, arguments["count_include_pad"], None)
    call = partial(getattr(torch.ops.aten, function).default, *common, *rest)
    return {"eager": call if axes > 1 else lambda: call().squeeze(2)}


def _where(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    return {"eager": then(task, partial(torch.where, tensors["condition"], tensors["a"], tensors["b"]), steps)}


def _eltwise_backward(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    """Through autograd's own node, which for some ops keeps the forward result, and so has less to do."""
    if task.op.op.name not in _FORWARD or not task.dst.dtype.is_float:
        return {}
    y = _FORWARD[task.op.op.name](tensors["src"].detach().requires_grad_(), *task.op.op.operands)
    return {"eager": then(task, partial(torch.no_grad()(y.grad_fn), tensors["diff_dst"]))}


def _reduce(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    x, name, axes = tensors["src"], task.op.op, task.op.axis
    if name in ("prod", "argmax", "argmin"):  # these take one axis, so neighbours are merged
        if not axes or axes[-1] - axes[0] != len(axes) - 1:
            return {}
        along, shape = getattr(torch, name), task.dst.shape
        return {"eager": then(task, lambda: along(x.flatten(axes[0], axes[-1]), axes[0]).reshape(shape), steps)}
    norms = {f"l{power}": partial(torch.linalg.vector_norm, ord=power) for power in (1, 2)}
    function = {"max": torch.amax, "min": torch.amin, **norms}.get(name) or getattr(torch, name)
    return {"eager": then(task, partial(function, x, dim=axes, keepdim=True), steps)}


def _softmax(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    """torch first makes its source contiguous, unless it is shown the axes in the order of memory."""
    order = task.case.inputs["src"].layout.order
    function, x = getattr(torch, task.op.name), tensors["src"].permute(order)
    axis, back = order.index(task.op.axis % x.ndim), [order.index(axis) for axis in range(x.ndim)]
    call = partial(function, x, axis)
    return {"eager": then(task, call if back == sorted(back) else lambda: call().permute(back), steps)}


def _layer_norm(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    """torch normalizes the last axes. The others stay in the order of memory."""
    axes = list(task.op.axis)
    order = [axis for axis in task.case.inputs["src"].layout.order if axis not in axes] + axes
    x, back = tensors["src"].permute(order), [order.index(axis) for axis in range(len(order))]
    parameters = {name: tensors[name] for name in ("weight", "bias") if name in tensors}
    call = partial(getattr(functional, task.op.name), x, x.shape[-len(axes) :], **parameters, eps=task.op.eps)
    return {"eager": then(task, call if back == sorted(back) else lambda: call().permute(back), steps)}


def _channel_norm(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    x, mean, var, weight, bias = map(tensors.get, ("src", "mean", "var", "weight", "bias"))
    if task.op.name == "group_norm":
        call = partial(torch.group_norm, x, task.op.groups, weight, bias, task.op.eps)
    else:
        call = partial(torch.batch_norm, x, weight, bias, mean, var, mean is None, 0.0, task.op.eps, True)
    return {"eager": then(task, call, steps)}


_FORWARD: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("abs", "square", "sqrt", "exp", "log", "tanh")},
    "relu": lambda x, *slope: functional.leaky_relu(x, *slope) if slope else functional.relu(x),
    "logistic": torch.sigmoid,
    "elu": functional.elu,
    "mish": functional.mish,
    "gelu_erf": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swish": lambda x, beta: functional.silu(x),
    "hardswish": lambda x, slope, offset: functional.hardswish(x),
}
FUNCTIONS = {
    "binary": _elementwise,
    "eltwise": _elementwise,
    "eltwise_backward": _eltwise_backward,
    "where": _where,
    "reorder": _reorder,
    "max_pool": _pool,
    "avg_pool": _pool,
    "max_pool_backward": _pool_backward,
    "avg_pool_backward": _pool_backward,
    "reduce": _reduce,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "layer_norm": _layer_norm,
    "rms_norm": _layer_norm,
    "group_norm": _channel_norm,
    "batch_norm": _channel_norm,
}
