"""Times the fused U-Net of examples/unet.py on dpnp arrays, beside PyTorch's own layers on the same cores.

python benchmarks/unet.py [--size N] [--width N] [--levels N] [--batch N]
"""

from __future__ import annotations

import argparse
import runpy
from functools import partial
from pathlib import Path
from typing import Any

import dpnp
import numpy as np
import torch
import torch.nn.functional as F

import gpudnn as dnn
from gpudnn.graph.containers import map_tree
from gpudnn.tools.cli import clocks

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/unet.py"))


def torch_unet(x: Any, weights: Any) -> Any:
    def block(x: Any, layers: Any) -> Any:
        for kernel, scale, shift in layers:
            x = F.silu(F.group_norm(F.conv2d(x, kernel, padding=1), EXAMPLE["GROUPS"], scale, shift), inplace=True)
        return x

    skips = []
    for layers in weights["down"]:
        skips.append(block(x, layers))
        x = F.max_pool2d(skips[-1], 2)
    x = block(x, weights["bottom"])
    for layers in weights["up"]:
        x = block(torch.cat([skips.pop(), F.interpolate(x, scale_factor=2)], 1), layers)
    return F.conv2d(x, weights["head"])


def as_tensor(order: torch.memory_format, array: Any) -> Any:
    tensor = torch.from_numpy(dpnp.asnumpy(array))
    return tensor.contiguous(memory_format=order) if tensor.ndim == 4 else tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"size": 256, "width": 32, "levels": 3, "batch": 1}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--seconds", type=float, default=2, help="to time each contender for")
    parser.add_argument("--math", nargs="+", default=["strict", "fast"])
    options = parser.parse_args()
    images = dpnp.asarray(torch.rand(options.batch, 3, options.size, options.size).numpy(), device="cpu")
    arguments = images, EXAMPLE["random_weights"](options.width, options.levels, "cpu")
    runs = {math: partial(dnn.fuse(EXAMPLE["unet"]), *arguments, math) for math in options.math}
    for order in (torch.contiguous_format, torch.channels_last):
        runs[str(order)] = partial(torch_unet, *map_tree(arguments, partial(as_tensor, order)))
    scores = [dnn.to_numpy(run()) for run in runs.values()]
    for found in scores:
        np.testing.assert_allclose(found, scores[-1], rtol=1e-3, atol=1e-3)
    times = clocks.wall_times(runs, images.sycl_queue.wait, options.seconds)
    theirs = min(seconds for name, seconds in times.items() if name not in options.math)
    for name, seconds in times.items():
        print(f"{name:<26}{seconds * 1e3:>8.1f} ms{theirs / seconds:>7.2f} x torch's best")


if __name__ == "__main__":
    main()
