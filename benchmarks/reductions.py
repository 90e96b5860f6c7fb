"""Times the reductions, softmax and the norms beside PyTorch, on large tensors whose shapes a seed draws.

python benchmarks/reductions.py --engine host
python benchmarks/reductions.py softmax 'reduce*' --engine cuda --seed 3 --types bf16
"""

from __future__ import annotations

import argparse
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from math import prod
from statistics import geometric_mean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import gpudnn as dnn
from gpudnn.tools.cli import clocks

TYPES = {"f32": torch.float32, "f64": torch.float64, "bf16": torch.bfloat16}
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "argmax": torch.argmax,
    "var": torch.var,
    "l2": lambda x, axis: torch.linalg.vector_norm(x, 2, axis),
    "logsumexp": torch.logsumexp,
}


class Problem(NamedTuple):
    name: str
    shape: tuple[int, ...]
    is_channels_last: bool
    detail: str
    parameters: tuple[int, int]  # how many vectors both contenders take after the source, and their length
    ours: Callable[..., Any]
    theirs: Callable[..., Any]


def torch_layer_norm(x: Any, weight: Any, bias: Any) -> Any:
    return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)


def torch_rms_norm(x: Any, weight: Any) -> Any:
    return F.rms_norm(x.movedim(1, -1), weight.shape, weight, 1e-6).movedim(-1, 1)


def along_channels(shape: tuple[int, ...], is_last: bool) -> Iterator[Problem]:
    problem = partial(Problem, shape=shape, is_channels_last=is_last, detail="axis=1", parameters=(0, 0))
    for name in ("softmax", "log_softmax"):
        yield problem(name, ours=partial(getattr(dnn, name), axis=1), theirs=partial(getattr(F, name), dim=1))
    yield problem("layer_norm", parameters=(2, shape[1]), ours=partial(dnn.layer_norm, axis=1), theirs=torch_layer_norm)
    yield problem("rms_norm", parameters=(1, shape[1]), ours=partial(dnn.rms_norm, axis=1), theirs=torch_rms_norm)


def of_images(shape: tuple[int, ...], is_last: bool, groups: int) -> Iterator[Problem]:
    def problem(name: str, detail: str, vectors: int, *contenders: Callable[..., Any]) -> Problem:
        return Problem(name, shape, is_last, detail, (vectors, shape[1]), *contenders)

    def grouped(module: Any) -> Callable[..., Any]:
        return lambda x, *affine: module.group_norm(x, groups, *affine)

    def own(batch_norm: Any) -> Callable[..., Any]:
        return lambda x, *affine: batch_norm(x, None, None, *affine)

    yield problem("group_norm", f"groups={groups}", 2, grouped(dnn), grouped(F))
    yield problem("batch_norm", "given", 4, dnn.batch_norm, F.batch_norm)
    yield problem("batch_norm", "own", 2, own(dnn.batch_norm), own(partial(F.batch_norm, training=True)))
    yield problem(
        "global_pool", "", 0, partial(dnn.avg_pool, kernel=shape[2:]), partial(F.adaptive_avg_pool2d, output_size=1)
    )


def reduction(shape: tuple[int, ...], is_last: bool, op: str, axis: Any) -> Problem:
    axis = axis[-1] if op == "argmax" else axis
    return Problem(
        f"reduce {op}",
        shape,
        is_last,
        f"axis={axis}",
        (0, 0),
        partial(dnn.reduce, op, axis=axis),
        lambda x: REDUCTIONS[op](x, axis),
    )


def problems(draw: random.Random, elements: int) -> Iterator[Problem]:
    def filled(*sizes: int) -> tuple[int, ...]:
        return max(2, int(elements * draw.uniform(0.6, 1.4)) // prod(sizes)), *sizes

    for lengths in (
        [3, 5, 10, 21, 50, 77],
        [128, 197, 384, 512, 768, 1000],
        [1280, 2048, 4096, 5120, 12288, 32000, 50257],
    ):
        rows = filled(draw.choice(lengths))
        yield from along_channels(rows, False)
        yield from (reduction(rows, False, draw.choice([*REDUCTIONS]), axis) for axis in [(0,), (1,), (1,), (0, 1)])
    for is_last in (False, True, False, True):
        channels, side = draw.choice(
            [(32, 128), (64, 112), (96, 56), (128, 64), (256, 28), (320, 32), (512, 14), (1280, 7)]
        )
        image = filled(channels, side, side)
        yield from along_channels(image, is_last)
        yield from of_images(image, is_last, draw.choice([8, 32]))
        yield from (reduction(image, is_last, draw.choice([*REDUCTIONS]), axis) for axis in [(1,), (2, 3), (0, 2, 3)])


def on_engine(engine: dnn.Engine, tensor: Any) -> Any:
    """With the same order of axes in memory."""
    if not engine.name.startswith("sycl"):
        return tensor
    bits = tensor.view(torch.int16).numpy().view(dnn.bf16.dtype) if tensor.dtype is torch.bfloat16 else tensor.numpy()
    return dnn.reorder(engine.array(bits), dnn.describe(tensor))


def measure(problem: Problem, dtype: Any, engine: dnn.Engine, seconds: float) -> tuple[float, float]:
    """Our time and PyTorch's."""
    device, (count, length) = "cuda" if engine.name == "cuda" else "cpu", problem.parameters
    order = torch.channels_last if problem.is_channels_last else torch.contiguous_format
    x = torch.randn(problem.shape, device=device).to(dtype, memory_format=order)
    tensors = [x, *(torch.rand(length, device=device, dtype=dtype) + 0.5 for _ in range(count))]
    arrays = [on_engine(engine, tensor) for tensor in tensors]
    want, got = problem.theirs(*(tensor.double() for tensor in tensors)), problem.ours(*arrays)
    got = got.double() if torch.is_tensor(got) else torch.from_numpy(dnn.to_numpy(got).astype(np.float64))
    tolerance = 0.01 if dtype is torch.bfloat16 else 1e-4
    if not ((got - want).abs() <= tolerance * (want.abs() + want.abs().double().mean())).all():
        raise ValueError(f"wrong result for {problem}")
    if device == "cuda":
        sets = [[x.clone(), *tensors[1:]] for _ in range(clocks.cuda_buffer_sets(x.nbytes))]
        times = clocks.cuda_times(
            {run: [partial(run, *each) for each in sets] for run in (problem.ours, problem.theirs)}
        )
    else:
        runs = {problem.ours: partial(problem.ours, *arrays), problem.theirs: partial(problem.theirs, *tensors)}
        times = clocks.wall_times(runs, engine.wait, seconds)
    return times[problem.ours], times[problem.theirs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--engine", default="host")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=[*TYPES])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--elements", type=int, help="in a tensor, roughly; 8 million on a CPU and 40 on a GPU")
    parser.add_argument("--seconds", type=float, default=0.1, help="to time each contender for, on a CPU")
    options = parser.parse_args()
    engine, ratios = dnn.Engine(options.engine), defaultdict(list)
    elements = options.elements or (40_000_000 if engine.device.is_gpu else 8_000_000)
    for name in options.types:
        for problem in problems(random.Random(f"{options.seed} {name}"), elements):
            if any(fnmatch(problem.name, pattern) for pattern in options.names):
                ours, theirs = measure(problem, TYPES[name], engine, options.seconds)
                ratios[problem.name.split()[0]].append(theirs / ours)
                what = f"{problem.name} {name} {problem.shape}{' last' * problem.is_channels_last} {problem.detail}"
                rate = prod(problem.shape) * TYPES[name].itemsize / ours / 1e9
                print(
                    f"{what:<64}{ours * 1e6:>9.1f} us{rate:>8.1f} GB/s of source{theirs / ours:>7.2f} x torch",
                    flush=True,
                )
    for name, found in ratios.items():
        print(f"{name:<14}geometric mean {geometric_mean(found):.2f}, least {min(found):.2f}, of {len(found)}")


if __name__ == "__main__":
    main()
