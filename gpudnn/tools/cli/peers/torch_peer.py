"""torch, which is oneDNN on a CPU and cuDNN on CUDA. It gets our layouts, and must return ours."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

from gpudnn.backends.torch_arrays import LIBRARY
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.runtime.arrays import to_numpy
from gpudnn.runtime.engine import Engine
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task

Tensors = Mapping[str, Any]

_nn, _aten = torch._C._nn, torch.ops.aten  # unlike `functional`, the first takes out=
_STEPS: dict[str, Callable[..., Any]] = {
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
_ONEDNN_NAMES = {"logistic": "sigmoid", "clip": "hardtanh", "gelu_erf": "gelu", "gelu_tanh": "gelu"}
_ONEDNN_NAMES |= {name: name for name in ("relu", "tanh", "swish", "hardswish", "hardsigmoid")}


def variants(task: Task) -> dict[str, Run]:
    torch.set_num_threads(torch.get_num_threads() if task.engine.device.is_gpu else task.engine.device.units)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = task.case.settings.get("math") == "fast"

    tensors = {name: _tensor(array) for name, array in task.arrays.items()}
    steps = task.steps(tensors)
    if task.case.function not in _FUNCTIONS or task.even_padding is None or any(op.name not in _STEPS for op in steps):
        return {}
    return _FUNCTIONS[task.case.function](task, tensors, steps)


def copy(values: Any) -> Run:
    return partial(_tensor(values).copy_, _tensor(values))


def _tensor(array: Any) -> Any:
    return array if isinstance(array, torch.Tensor) else LIBRARY.upload(Engine("host"), to_numpy(array))


def _empty(task: Task, desc: Desc) -> Any:
    return LIBRARY.allocate(task.engine, desc)


def _apply(steps: Sequence[PostOp], x: Any, out: Any) -> Any:
    """The first step writes to `out`, or allocates. The others work in place."""
    for op in steps:
        x = out = _STEPS[op.name](x, *op.operands, out=out)
    return x


def _then(task: Task, first: Run, steps: Sequence[PostOp] = ()) -> Run:
    """`first`, the steps in place, and a reorder if torch chose a layout that is not ours."""
    dst = _empty(task, task.dst)
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = torch.contiguous_format if dst.is_contiguous() else formats.get(dst.ndim)

    def run() -> Any:
        x = first()
        x = _apply(steps, x, x)
        return x if layout is None else x.contiguous(memory_format=layout)

    return run


def _elementwise(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    out = None if task.call == "function" else _empty(task, task.dst)
    return {"eager": partial(_apply, steps, tensors[next(iter(task.case.inputs))], out)}


def _reorder(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    out = _empty(task, task.dst)
    return {"eager": lambda: (torch.empty_like(out) if task.call == "function" else out).copy_(tensors["src"])}


def _geometry(task: Task) -> tuple[Any, Any, Any]:
    return task.case.arguments["stride"], task.even_padding, task.case.arguments["dilation"]


def _without_groups(weights: Any, rank: int) -> Any:
    return weights.flatten(0, 1) if weights.ndim > rank else weights


def _conv(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    x, bias = tensors["src"], tensors.get("bias")
    w, geometry = _without_groups(tensors["weights"], x.ndim), (*_geometry(task), task.case.arguments["groups"])
    if task.case.inputs["weights"].is_any and x.stride(1) == 1:
        w = w.movedim(1, -1).contiguous().movedim(-1, 1)
    found = {"eager": _then(task, partial(getattr(torch, f"conv{x.ndim - 2}d"), x, w, bias, *geometry), steps)}
    if x.is_cuda:
        fused, rest = _cudnn_conv(x, w, bias, geometry, steps)
    else:
        fused, rest = _onednn_conv(x, w, bias, geometry, steps, packs=task.call == "primitive")
    return found | ({"fused": _then(task, fused, rest)} if fused and x.ndim > 3 else {})


def _cudnn_conv(
    x: Any, w: Any, bias: Any, geometry: Any, steps: Sequence[PostOp]
) -> tuple[Run | None, Sequence[PostOp]]:
    """A call with the steps that cuDNN can fuse, and the steps that remain."""
    names = [op.name if op.name != "relu" or not op.operands else "leaky" for op in steps]
    if names[:1] == ["relu"]:
        return partial(torch.cudnn_convolution_relu, x, w, bias, *geometry), steps[1:]
    if names[:2] == ["add", "relu"] and _is_image(steps[0].operands[0], x):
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

    if first.name in ("add", "sub", "mul", "div") and _is_image(first.operands[0], x):
        has_relu = second.name == "relu" and not second.operands
        binary: Any = first.name, None, "relu" if has_relu else None, [], None
        call = mkldnn._convolution_pointwise.binary
        return lambda: call(x, first.operands[0], weights(), bias, *geometry, *binary), steps[1 + has_relu :]

    name = "leaky_relu" if first.name == "relu" and first.operands else _ONEDNN_NAMES.get(first.name, "none")
    scalars = list(first.operands) if name in ("leaky_relu", "hardtanh") else []
    unary = name, scalars, {"gelu_erf": "none", "gelu_tanh": "tanh"}.get(first.name, "")
    call = mkldnn._convolution_pointwise.default
    return lambda: call(x, weights(), bias, *geometry, *unary), steps[name != "none" :]


def _is_image(operand: Any, src: Any) -> bool:
    """Whether a post-op's operand is not broadcast over the batch or over the image."""
    is_tensor = isinstance(operand, torch.Tensor)
    return is_tensor and len(operand) == len(src) and min(operand.shape[1:]) > 1


def _conv_backward(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    """Of the tensor whose gradient is wanted, torch reads only the shape and the layout."""
    dy, is_data = tensors["diff_dst"], "weights" in tensors
    x, w = (_empty(task, task.dst), tensors["weights"]) if is_data else (tensors["src"], _empty(task, task.dst))
    geometry = *_geometry(task), False, [0] * len(task.windows), task.case.arguments["groups"]
    wanted = [is_data, not is_data, task.case.settings.get("with_bias", False)]
    call = partial(
        _aten.convolution_backward.default, dy, x, _without_groups(w, x.ndim), [dy.shape[1]], *geometry, wanted
    )
    return {"eager": lambda: call()[0] if is_data else tuple(call()[1:])}


def _pool(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    arguments, (stride, padding, dilation) = task.case.arguments, _geometry(task)
    function = getattr(functional, f"{task.case.function}{len(stride)}d")
    call = partial(function, tensors["src"], arguments["kernel"], stride, padding)
    if task.case.function == "avg_pool":
        return {"eager": _then(task, partial(call, count_include_pad=arguments["count_include_pad"]), steps)}
    if "return_indices" in arguments:
        return {} if steps else {"eager": partial(call, dilation, return_indices=True)}
    return {"eager": _then(task, partial(call, dilation), steps)}


def _pool_backward(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    arguments, (stride, padding, dilation) = task.case.arguments, _geometry(task)
    common, axes = (tensors["diff_dst"], _empty(task, task.dst), arguments["kernel"], stride, padding), len(stride)
    if axes == 1:
        return {}
    if "indices" in tensors:
        function, rest = f"max_pool{axes}d_with_indices_backward", (dilation, False, tensors["indices"])
    else:
        function, rest = f"avg_pool{axes}d_backward", (False, arguments["count_include_pad"], None)
    return {"eager": partial(getattr(_aten, function).default, *common, *rest)}


_FUNCTIONS = {
    "binary": _elementwise,
    "eltwise": _elementwise,
    "reorder": _reorder,
    "conv": _conv,
    "conv_backward_data": _conv_backward,
    "conv_backward_weights": _conv_backward,
    "max_pool": _pool,
    "avg_pool": _pool,
    "max_pool_backward": _pool_backward,
    "avg_pool_backward": _pool_backward,
}
