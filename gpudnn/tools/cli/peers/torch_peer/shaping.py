"""Concat, pad, take and resize in torch."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch.nn import functional

from gpudnn.descriptors.attributes import PostOp
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task
from gpudnn.tools.cli.peers.torch_peer.steps import Tensors, then

_MODES = {("linear", 2): "bilinear", ("linear", 3): "trilinear", ("cubic", 2): "bicubic"}  # by the spatial axes


def _concat(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    return {"eager": then(task, partial(torch.cat, task.op.map_operands(tensors.get)["arrays"], task.op.axis), steps)}


def _pad(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    """torch lists the padding from the last axis on, and in most modes must not be given any for the first two."""
    pairs, mode = task.op.padding, task.op.mode.replace("zeros", "constant")
    pairs = pairs[2:] if len(pairs) > 2 and not any(map(any, pairs[:2])) else pairs
    amounts, value = [amount for pair in pairs[::-1] for amount in pair], task.op.value or None
    return {"eager": then(task, partial(functional.pad, tensors["src"], amounts, mode, value), steps)}


def _take(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    x, indices, axis, shape = tensors["src"], tensors["indices"], task.op.axis % task.op.src.rank, task.dst.shape
    select = partial(torch.index_select, x, axis, indices.flatten())
    return {
        "index_select": then(task, select if indices.ndim == 1 else lambda: select().reshape(shape), steps),
        "indexing": then(task, partial(x.__getitem__, (*[slice(None)] * axis, indices)), steps),
    }


def _resize(task: Task, tensors: Tensors, steps: Sequence[PostOp]) -> dict[str, Run]:
    op, sizes = task.op, task.dst.shape[2:]
    options = {} if op.mode == "nearest" else {"align_corners": op.align_corners, "antialias": op.antialias}
    mode = _MODES.get((op.mode, len(sizes)), op.mode)
    return {"eager": then(task, partial(functional.interpolate, tensors["src"], sizes, mode=mode, **options), steps)}


FUNCTIONS = {"concat": _concat, "pad": _pad, "take": _take, "resize": _resize}
