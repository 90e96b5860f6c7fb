"""Convolutions and matmul in torch: plain, and with what oneDNN, cuDNN and cuBLAS can fuse."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpudnn.descriptors.attributes import PostOp
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task
from gpudnn.tools.cli.peers.torch_peer.steps import Tensors, empty, then, window_of

_ONEDNN_NAMES = {"logistic": "sigmoid", "clip": "hardtanh", "gelu_erf": "gelu", "gelu_tanh": "gelu"}
_ONEDNN_NAMES |= {name: name for name in ("relu", "tanh", "swish", "hardswish", "hardsigmoid")}


def without_groups(weights: Any, rank: int) -> Any:
    return weights.flatten(0, 1) if weights.ndim > rank else weights


def _weights(task: Task, tensors: Tensors) -> Any:
    """Those whose layout is "any" have their channels last if the source has."""
    x = tensors["src"]
    w = without_groups(tensors["weights"], x.ndim)
    is_reordered = task.case.inputs["weights"].is_any and x.stride(1) == 1
    return w.movedim(1, -1).contiguous().movedim(-1, 1) if is_reordered else w


def _conv(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    x, bias = tensors["src"], tensors.get("bias")
    w, geometry = _weights(task, tensors), (*window_of(task), task.op.arguments["groups"])
    found = {"eager": then(task, partial(getattr(torch, f"conv{x.ndim - 2}d"), x, w, bias, *geometry), steps)}
    if x.is_cuda:
        fused, rest = _cudnn_conv(x, w, bias, geometry, steps)
    else:
        fused, rest = _onednn_conv(x, w, bias, geometry, steps, packs=task.call == "primitive")
    return found | ({"fused": then(task, fused, rest)} if fused and x.ndim > 3 and _can_fuse(x) else {})


def _cudnn_conv(
    x: Any, w: Any, bias: Any, geometry: Any, steps: Sequence[PostOp]
) -> tuple[Run | None, Sequence[PostOp]]:
    """A call with the steps that cuDNN can fuse, and the steps that remain."""
    names = [op.name if op.name != "relu" or not op.operands else "leaky" for op in steps]
    if names[:1] == ["relu"]:
        return partial(torch.cudnn_convolution_relu, x, w, bias, *geometry), steps[1:]
    if names[:2] == ["add", "relu"] and is_whole(steps[0].operands[0], x):
        return partial(torch.cudnn_convolution_add_relu, x, w, steps[0].operands[0], 1.0, bias, *geometry), steps[2:]
    return None, steps


def _onednn_conv(
    x: Any, w: Any, bias: Any, geometry: Any, steps: Sequence[PostOp], packs: bool
) -> tuple[Run, Sequence[PostOp]]:
    """A call with the steps that oneDNN can fuse, and the steps that remain."""
    stride, padding, dilation, groups = geometry
    mkldnn, geometry = torch.ops.mkldnn, (padding, stride, dilation, groups)
    weights = cache(lambda: mkldnn._reorder_convolution_weight(w, *geometry, x.shape) if packs else w)
    first, second = [*steps, PostOp("none"), PostOp("none")][:2]

    if first.name in ("add", "sub", "mul", "div") and is_whole(first.operands[0], x):
        has_relu = second.name == "relu" and not second.operands
        binary: Any = first.name, None, "relu" if has_relu else None, [], None
        call = mkldnn._convolution_pointwise.binary
        return lambda: call(x, first.operands[0], weights(), bias, *geometry, *binary), steps[1 + has_relu :]

    call, (unary, rest) = mkldnn._convolution_pointwise.default, onednn_activation(steps)
    return lambda: call(x, weights(), bias, *geometry, *unary), rest


def onednn_activation(steps: Sequence[PostOp]) -> tuple[Any, Sequence[PostOp]]:
    """The arguments that fuse the first step, if oneDNN has it, and the steps that remain."""
    first = steps[0] if steps else PostOp("none")
    name = "leaky_relu" if first.name == "relu" and first.operands else _ONEDNN_NAMES.get(first.name, "none")
    scalars = list(first.operands) if name in ("leaky_relu", "hardtanh") else []
    return (name, scalars, {"gelu_erf": "none", "gelu_tanh": "tanh"}.get(first.name, "")), steps[name != "none" :]


def is_whole(operand: Any, src: Any) -> bool:
    """Whether a post-op's operand is not broadcast over the batch or over the image."""
    is_tensor = isinstance(operand, torch.Tensor)
    return is_tensor and len(operand) == len(src) and min(operand.shape[1:]) > 1


def _conv_backward(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    """Of the tensor whose gradient is wanted, torch reads only the shape and the layout."""
    dy, is_data = tensors["diff_dst"], "weights" in tensors
    x, w = (empty(task, task.dst), tensors["weights"]) if is_data else (tensors["src"], empty(task, task.dst))
    geometry = *window_of(task), False, [0] * len(task.windows), task.op.arguments["groups"]
    wanted = [is_data, not is_data, task.op.arguments.get("with_bias", False)]
    call = partial(
        torch.ops.aten.convolution_backward.default, dy, x, without_groups(w, x.ndim), [dy.shape[1]], *geometry, wanted
    )
    return {"eager": lambda: call()[0] if is_data else tuple(call()[1:])}


def _can_fuse(x: Any) -> bool:
    return bool(x.is_floating_point() and x.dtype != torch.float64)


def _conv_transpose(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    x, bias, (stride, padding, dilation) = tensors["src"], tensors.get("bias"), window_of(task)
    w, groups = _weights(task, tensors), task.op.groups
    extra = [window.before - window.after for window in task.windows]
    function = getattr(torch, f"conv_transpose{x.ndim - 2}d")
    found = {"eager": then(task, partial(function, x, w, bias, stride, padding, extra, groups, dilation), steps)}
    if x.is_cuda or x.ndim == 3 or not _can_fuse(x):
        return found
    mkldnn, geometry = torch.ops.mkldnn, (padding, extra, stride, dilation, groups)
    (unary, rest), packs = onednn_activation(steps), task.call == "primitive"
    weights = cache(lambda: mkldnn._reorder_convolution_transpose_weight(w, *geometry, x.shape) if packs else w)
    call = mkldnn._convolution_transpose_pointwise.default
    return found | {"fused": then(task, lambda: call(x, weights(), bias, *geometry, *unary), rest)}


def _matmul(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    a, b, bias = tensors["a"], tensors["b"], tensors.get("bias")
    found = {"eager": then(task, partial(torch.matmul, a, b), [*[PostOp("add", (bias,))] * (bias is not None), *steps])}
    is_linear = b.numel() == b.shape[-2] * b.shape[-1] and (
        bias is None or bias.numel() == bias.shape[-1] == b.shape[-1]
    )
    if not is_linear or not _can_fuse(a):
        return found
    w, bias = b.reshape(b.shape[-2:]).T, None if bias is None else bias.flatten()
    found["linear"] = then(task, partial(functional.linear, a, w, bias), steps)
    if not a.is_cuda:
        mkldnn, (unary, rest) = torch.ops.mkldnn, onednn_activation(steps)
        rows, packs = a.numel() // a.shape[-1], task.call == "primitive"
        weights = cache(lambda: mkldnn._reorder_linear_weight(w, rows) if packs else w)
        call = mkldnn._linear_pointwise.default
        found["fused"] = then(task, lambda: call(a, weights(), bias, *unary), rest)
        if steps and steps[0].name == "add" and is_whole(residual := steps[0].operands[0], a):
            add = mkldnn._linear_pointwise.binary  # which takes no activation
            found["fused add"] = then(task, lambda: add(a, residual, weights(), bias, "add"), steps[1:])
    elif bias is not None and a.ndim == 2 and steps and steps[0][:2] in (("relu", ()), ("gelu_tanh", ())):
        fused = partial(torch._addmm_activation, bias, a, b, use_gelu=steps[0].name != "relu")  # cuBLASLt's epilogue
        found["fused"] = then(task, fused, steps[1:])
    return found


def _attention(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    arguments = tensors["q"], tensors["k"], tensors["v"], tensors.get("mask")
    options = {"is_causal": task.op.causal, "enable_gqa": task.op.q.shape[1] != task.op.k.shape[1]}
    eager = partial(functional.scaled_dot_product_attention, *arguments, **options)
    backends = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    has_choice = task.engine.device.is_gpu and task.op.q.dtype.bits == 16
    forced = {name: sdpa_kernel(backend)(eager) for name, backend in backends.items() if has_choice}
    return {name: then(task, run, steps) for name, run in {"eager": eager, **forced}.items()}


FUNCTIONS = {
    "attention": _attention,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "conv_backward_data": _conv_backward,
    "conv_backward_weights": _conv_backward,
    "matmul": _matmul,
}
