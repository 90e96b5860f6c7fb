"""Runs every CUDA kernel under compute-sanitizer's memcheck and racecheck, on random bytes.

The problems are those of the acceptance test and of tests/backends/test_offline.py. Compiling under the sanitizer would
take hours, so the kernel cache is filled first.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

import gpudnn as dnn
from gpudnn.ops import Op
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import Tensor, inspect
from gpudnn.runtime.cores import default_threads
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.runtime.progress import compile_all

TOOLS = ("memcheck", "racecheck")
TESTS = Path(__file__).parents[1] / "tests"
Problem = tuple[Op, str | None]  # and the implementation that it is forced onto


def compiled_problems(engine: dnn.Engine) -> list[Problem]:
    sys.path += [str(TESTS), str(TESTS / "backends")]
    from test_offline import PROBLEMS, kernels_of

    from gpudnn.tools.cli import acceptance

    offline = OfflineEngine(engine.toolchain)
    primitives = [case.primitive(offline) for case in acceptance.cases(engine)]
    primitives += [problem(offline) for problem in PROBLEMS.values()]
    kernels = {kernel: None for primitive in primitives for kernel in kernels_of(primitive)}
    compile_all(engine, kernels)
    reached = {primitive.impl for primitive in primitives}
    offered = {each.name for primitive in primitives for each in primitive.implementations}
    print(f"{len(primitives)} problems, {len(kernels)} kernels:", *sorted({x.body.__name__ for x in kernels}))
    print("implementations that declined them all:", *sorted(offered - reached), flush=True)
    return [(primitive.op, primitive.forced_impl) for primitive in primitives]


def run(problems: list[Problem]) -> None:
    import cupy

    cupy.cuda.set_allocator(None)  # within a pool's blocks, a stray access would pass
    engine, random = dnn.Engine("cuda"), np.random.default_rng(0)
    for op, impl in problems:
        primitive = Primitive.of(op, engine, impl)
        contents = (Tensor(desc, random.integers(0, 256, desc.nbytes, np.uint8)) for desc in primitive.descs.values())
        uploaded = (inspect(engine.library.upload(engine, content)) for content in contents)
        arrays = dict(zip(primitive.descs, uploaded, strict=True))
        for check in primitive.checks:
            with suppress(IndexError):  # the kernel that follows must be safe all the same
                check(arrays[check.name])
        primitive.run(arrays, op.numbers).wait()


def main() -> int:
    problems, shares, failures = compiled_problems(dnn.Engine("cuda")), max(default_threads() // 4, 1), 0
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for share in range(shares):
            (path := Path(folder, str(share))).write_bytes(pickle.dumps(problems[share::shares]))
            for tool in TOOLS:
                # Only failed launches count: CuPy probes the driver with calls that are meant to fail.
                options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
                command = ["compute-sanitizer", *options, sys.executable, __file__, str(path)]
                children.append((tool, subprocess.Popen(command)))
        for tool, child in children:
            failures += child.wait() != 0
            print(f"{tool}: {'FAILED' if child.returncode else 'clean'}", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(run(pickle.loads(Path(sys.argv[1]).read_bytes())) if sys.argv[1:] else main())
