"""torch: oneDNN on a CPU and cuDNN on CUDA. It gets our layouts, and must return ours but for gradients and indices."""

from __future__ import annotations

from functools import partial

import torch

from gpudnn.backends.torch_arrays import TORCH_TYPES
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task
from gpudnn.tools.cli.peers.torch_peer import memory_bound, products, quantized, shaping
from gpudnn.tools.cli.peers.torch_peer.steps import STEPS, as_tensor

FUNCTIONS = products.FUNCTIONS | memory_bound.FUNCTIONS | shaping.FUNCTIONS


def variants(task: Task) -> dict[str, Run]:
    torch.set_num_threads(torch.get_num_threads() if task.engine.device.is_gpu else task.engine.device.units)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = task.op.arguments.get("math") == "fast"

    is_quantized = quantized.applies(task)
    if not (task.is_common or is_quantized) or any(x.dtype not in TORCH_TYPES for x in task.op.tensors.values()):
        return {}
    tensors = {name: as_tensor(array) for name, array in task.arrays.items()}
    steps = task.steps(tensors)
    if task.op.name not in FUNCTIONS or task.even_padding is None or any(op.name not in STEPS for op in steps):
        return {}
    return (quantized.variants if is_quantized else FUNCTIONS[task.op.name])(task, tensors, steps)


def copy(count: int) -> Run:
    return partial(torch.ones(count).copy_, torch.ones(count))
