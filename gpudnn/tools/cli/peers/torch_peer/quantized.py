"""oneDNN's convolution and matmul of bytes, through torch on a CPU. Their weights must be packed beforehand."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import f32, s8, u8
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task
from gpudnn.tools.cli.peers.torch_peer.products import is_whole, onednn_activation, without_groups
from gpudnn.tools.cli.peers.torch_peer.steps import Tensors, then, window_of


def applies(task: Task) -> bool:
    if task.op.name not in ("conv", "matmul") or task.op.quant is None or task.engine.device.is_gpu:
        return False
    src, weights, *_ = descs = [*task.case.inputs.values(), task.dst]
    has_numbers = not any(isinstance(x, Desc) for name, x in vars(task.op.quant).items() if name != "weights_scale")
    are_bytes = (src.dtype, weights.dtype) == (u8, s8) and task.dst.dtype in (u8, f32)
    return (
        has_numbers and are_bytes and all(x.is_native for x in descs) and (task.op.name == "conv" or weights.rank == 2)
    )


def variants(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    x, quant, onednn = next(iter(tensors.values())), task.op.quant, torch.ops.onednn
    residual = steps[0].operands[0] if steps and steps[0].name == "add" else None
    adds = is_whole(residual, x) and residual.dtype == x.dtype and task.dst.dtype is u8 and x.ndim in (2, 4)  # type: ignore[union-attr]
    unary, rest = onednn_activation(steps[adds:])
    if rest:
        return {}
    channels = task.dst.shape[task.op.channel_axis]
    scales = torch.ones(channels) * tensors.get("weights_scale", quant.weights_scale)
    source = float(quant.src_scale), quant.src_zero_point
    bias = tensors["bias"].flatten().float() if "bias" in tensors else None
    after_weights = scales, torch.zeros(channels, dtype=torch.int64)
    result = float(quant.dst_scale), quant.dst_zero_point, torch.float32 if task.dst.dtype is f32 else None
    geometry: Any = ()
    if task.op.name == "conv":
        w, geometry, call = (
            without_groups(tensors["weights"], x.ndim),
            (*window_of(task), task.op.groups),
            onednn.qconv2d_pointwise if adds else onednn.qconv_pointwise,
        )
        packed = cache(lambda: onednn.qconv_prepack(w.contiguous(), scales, *source, *geometry, x.shape))
    else:
        call, packed = (
            onednn.qlinear_pointwise,
            cache(lambda: onednn.qlinear_prepack(tensors["b"].T.contiguous(), x.shape)),
        )
    if adds:  # in place, so only its first result is right
        rest_of_call = *after_weights, residual.clone(), bias, *geometry, *result, 1.0, 0, "sum", 1.0, *unary  # type: ignore[union-attr]
    else:
        rest_of_call = *after_weights, bias, *geometry, *result, *unary
    call = call.binary if adds else call.default
    return {"packed": then(task, lambda: call(x, *source, packed(), *rest_of_call))}
