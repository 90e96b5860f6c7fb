"""Times `dnn.fuse` on array programs, beside the plain function and each compiler that is installed.

    python benchmarks/fusion.py --engine sycl:cpu
    python benchmarks/fusion.py wave 'k_*' --engine cuda --types f32 --sizes large --explain
    python benchmarks/fusion.py --first-call

A time is that of a call from Python, with a wait shared by a few in a row. A ratio above 1 means that fuse is faster.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

import numpy as np
from fusion_programs import PROGRAMS, Program

import gpudnn as dnn
from gpudnn.tools.cli import clocks

TYPES = {"f32": np.float32, "f64": np.float64}
COMPILERS = ("torch", "jax", "cupy")
UNFINISHED: list[Any] = []  # JAX's last result, since it can wait only for arrays
Run = Callable[[], Any]


class TorchNames:
    """torch, under NumPy's names."""

    def __init__(self) -> None:
        import torch

        vars(self).update({name: getattr(torch, name) for name in dir(np) if name in vars(torch)})
        self.copy, self.max, self.min = torch.clone, torch.amax, torch.amin
        self.roll = lambda x, shift, axis: torch.roll(x, shift, axis)


def library_of(engine: dnn.Engine) -> Any:
    return importlib.import_module({"host": "numpy", "cuda": "cupy"}.get(engine.name, "dpnp"))


def ours(function: Any, arguments: Any, engine: dnn.Engine) -> Run:
    return partial(function, library_of(engine), *map(library_of(engine).asarray, map(engine.array, arguments)))


def with_torch(function: Any, arguments: Any, engine: dnn.Engine) -> Run:
    import torch

    torch.compiler.reset()
    tensors = [torch.from_numpy(x).to("cuda" if engine.name == "cuda" else "cpu") for x in arguments]
    return partial(torch.compile(function, dynamic=False, fullgraph=True), TorchNames(), *tensors)


def with_jax(function: Any, arguments: Any, engine: dnn.Engine) -> Run:
    import jax

    jax.config.update("jax_enable_x64", True)
    compiled, arrays = jax.jit(partial(function, jax.numpy)), [*map(jax.device_put, arguments)]

    def run() -> Any:
        UNFINISHED[:] = [compiled(*arrays)]
        return UNFINISHED[0]

    return run


def wait(engine: dnn.Engine) -> None:
    """For whichever contender ran last."""
    if UNFINISHED:
        importlib.import_module("jax").block_until_ready(UNFINISHED.pop())
    else:
        (library_of(engine).cuda.runtime.deviceSynchronize if engine.name == "cuda" else engine.wait)()


def with_cupy(function: Any, arguments: Any, engine: dnn.Engine) -> Run:
    import cupy

    fused = cupy.fuse(kernel_name=function.__name__)(lambda *arrays: function(cupy, *arrays))
    return partial(fused, *map(cupy.asarray, arguments))


def agrees(got: Any, wanted: Any, tolerance: float) -> bool:
    """A label may differ where two distances are equal but for rounding."""
    if isinstance(wanted, tuple):
        return all(agrees(a, b, tolerance) for a, b in zip(got, wanted, strict=True))
    got = got.cpu() if hasattr(got, "cpu") else got.get() if hasattr(got, "get") else got
    got = got.asnumpy() if hasattr(got, "asnumpy") else np.asarray(got)
    is_close = abs(got - wanted) <= tolerance * (abs(wanted) + abs(wanted).mean())
    return got.shape == wanted.shape and is_close.mean() >= (1 if wanted.dtype.kind == "f" else 0.999)


def arguments_of(program: Program, elements: int, dtype: Any) -> Any:
    random = np.random.default_rng(0)
    return program.arguments(elements, lambda *shape: random.random(shape, dtype))


def contenders(program: Program, arguments: Any, engine: dnn.Engine, peers: list[str]) -> dict[str, Run]:
    """Checked against NumPy in f64. A compiler that cannot take the program is left out."""
    wanted = program.function(np, *(x.astype(np.float64) for x in arguments))
    tolerance = 2e-4 if arguments[0].dtype == np.float32 else 1e-10
    runs = {"fuse": ours(dnn.fuse(program.function), arguments, engine)}
    if not agrees(runs["fuse"](), wanted, tolerance):
        raise ValueError(f"{program.function.__name__} is wrong")
    makers = {"plain": ours, "torch": with_torch, "jax": with_jax, "cupy": with_cupy}
    for name in peers:
        try:
            run = makers[name](program.function, arguments, engine)
            if not agrees(run(), wanted, 50 * tolerance):
                raise ValueError("its result is wrong")
            runs[name] = run
        except Exception as error:  # cupy.fuse takes few functions
            print(f"{name} is left out of {program.function.__name__}: {str(error)[:80]!r}")
        wait(engine)
    return runs


def first_call(name: str, engine_name: str, contender: str, elements: int) -> float:
    """In a process of its own, with empty caches. Imports are not timed."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(dict.fromkeys(["GPUDNN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"], cache))
        program, engine = PROGRAMS[name], dnn.Engine(engine_name)
        arguments = arguments_of(program, elements, np.float32)
        if contender == "torch":
            run = with_torch(program.function, arguments, engine)
        else:
            run = ours(dnn.fuse(program.function), arguments, engine)
        start = time.perf_counter()
        run()
        wait(engine)
        return time.perf_counter() - start


def time_first_calls(names: list[str], engine: str, elements: int) -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ratios = []
        for name in names:
            own, theirs = (pool.apply(first_call, (name, engine, who, elements)) for who in ("fuse", "torch"))
            ratios.append(theirs / own)
            print(f"{name:<21}{own:>7.2f} s, torch.compile {theirs:.2f} s", flush=True)
    print(f"first call: geometric mean {geometric_mean(ratios):.1f} x torch.compile")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--engine", default="host")
    parser.add_argument("--types", nargs="+", choices=TYPES, default=[*TYPES])
    parser.add_argument("--sizes", nargs="+", choices=["small", "large"], default=["small", "large"])
    parser.add_argument("--elements", type=int, help="of a large problem; 6 million on a CPU and 30 on a GPU")
    parser.add_argument("--peers", nargs="*", choices=["plain", *COMPILERS])
    parser.add_argument("--seconds", type=float, default=0.1, help="to time each contender for")
    parser.add_argument("--explain", action="store_true")
    parser.add_argument("--first-call", action="store_true")
    options = parser.parse_args()
    engine, is_cuda = dnn.Engine(options.engine), options.engine == "cuda"
    names = [name for name in PROGRAMS if any(fnmatch(name, pattern) for pattern in options.names)]
    sizes = {"small": 10_000, "large": options.elements or (30_000_000 if engine.device.is_gpu else 6_000_000)}
    if options.first_call:
        return time_first_calls(names, options.engine, sizes["large"])
    installed = [name for name in COMPILERS if find_spec(name) and (is_cuda or name != "cupy")]
    peers = ["plain", *installed] if options.peers is None else options.peers

    ratios = defaultdict(list)
    for size, dtype, name in (
        (size, dtype, name) for size in options.sizes for dtype in options.types for name in names
    ):
        runs = contenders(PROGRAMS[name], arguments_of(PROGRAMS[name], sizes[size], TYPES[dtype]), engine, peers)
        times = clocks.wall_times(runs, partial(wait, engine), options.seconds, is_queued=True, has_threads=not is_cuda)
        own, compiled = times.pop("fuse"), [times[peer] for peer in COMPILERS if peer in times]
        shown = "".join(f"{peer:>7}{seconds / own:>7.2f}" for peer, seconds in times.items())
        print(f"{name:<21}{dtype} {size}{own * 1e6:>10.1f} us{shown}", flush=True)
        for peer, seconds in (times | ({"the fastest compiler": min(compiled)} if compiled else {})).items():
            ratios[size, peer].append(seconds / own)
        if options.explain:
            print(runs["fuse"].func.explain(*runs["fuse"].args))
    for (size, peer), found in ratios.items():
        print(f"{size}, times {peer}: geometric mean {geometric_mean(found):.2f}, least {min(found):.2f}")
    return None


if __name__ == "__main__":
    main()
