"""Runs every CUDA kernel under compute-sanitizer's memcheck and racecheck, on random bytes.

The problems are those of the acceptance test and of tests/backends/test_offline.py, products drawn at random, and a
layer in each arrangement of tiles. Compiling under the sanitizer would take hours, so the kernel cache is filled first.
"""

from __future__ import annotations

import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gpudnn.kernels.plan import Plan

import gpudnn as dnn
from gpudnn import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.planning import planner
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.cores import default_threads
from gpudnn.runtime.engine import Program
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.runtime.progress import compile_all

TOOLS = ("memcheck", "racecheck")
LAYER = Desc((2, 128, 14, 14), dnn.bf16, "nhwc"), Desc((256, 128, 3, 3), dnn.bf16, "any")
PRODUCTS = "bench --survey 1 conv deconv matmul attention --count 60"
MOST_FLOPS = 2**26  # of those drawn: racecheck is slow
TESTS = Path(__file__).parents[1] / "tests"


class Job(NamedTuple):
    plan: Plan
    descs: Mapping[str, Desc]
    numbers: Mapping[str, Number] = {}


def compiled_jobs(engine: dnn.Engine) -> list[Job]:
    sys.path += [str(TESTS), str(TESTS / "backends")]
    import test_offline
    import test_spills
    from hardware import FOR_CPUS

    from gpudnn.tools.cli import acceptance, options, survey

    offline = OfflineEngine(engine.toolchain)
    drawn = (case for case in survey.cases(options.parse(PRODUCTS.split()), engine.device) if case.flops <= MOST_FLOPS)
    primitives = [case.primitive(offline) for case in (*acceptance.cases(engine), *drawn)]
    primitives += [problem(offline) for problem in test_offline.PROBLEMS.values()]
    jobs = [Job(x.plan, dict(x.descs), x.op.numbers) for x in primitives]
    jobs += [Job(check.plan, check.descs, {"ticket": 1}) for x in primitives for check in x.checks]
    layer = dnn.Convolution(offline, *LAYER, padding=1, post=[dnn.post.sum()])
    picks = test_spills.fullest(layer, test_spills.arrangement)
    jobs += [Job(x.plan, dict(x.tensors)) for x in (planner.plan(layer.op, engine.device, pick=n) for n in picks)]
    (borders := Plan(engine.device)).add(test_offline.launch_with_borders(offline))
    jobs.append(Job(borders, dict.fromkeys(Program(borders).tensors, Desc(test_offline.GRID))))

    offered = {each.name for x in primitives for each in planner.IMPLEMENTATIONS[type(x.op)]} - FOR_CPUS - {"xmx"}
    if unreached := offered - {x.impl for x in primitives}:
        sys.exit(f"no problem reaches {', '.join(sorted(unreached))}")

    kernels = {launch.kernel: None for job in jobs for launch in job.plan.launches}
    compile_all(engine, kernels)
    print(f"{len(jobs)} problems with {len(kernels)} kernels. Only those for other hardware should be left out:")
    print(" ", *sorted(test_offline.kernel_bodies() - {x.body.__name__ for x in kernels}), flush=True)
    return jobs


def run(jobs: list[Job]) -> None:
    """Indices are random too, and are not checked first: no value may cause a stray access."""
    import cupy

    cupy.cuda.set_allocator(None)  # within a pool's blocks, a stray access would pass
    engine, random = dnn.Engine("cuda"), np.random.default_rng(0)
    for plan, descs, numbers in jobs:
        sizes = {name: desc.nbytes for name, desc in descs.items()} | plan.scratch
        arrays = {name: inspect(cupy.asarray(random.integers(0, 256, size, np.uint8))) for name, size in sizes.items()}
        plan.scratch = {}  # so that each part of it is an allocation of its own
        engine.program(plan)(arrays, numbers, ()).wait()


def main() -> int:
    jobs, shares, failures = compiled_jobs(dnn.Engine("cuda")), max(default_threads() // 4, 1), 0
    with tempfile.TemporaryDirectory() as folder:
        children = []
        for share in range(shares):
            (path := Path(folder, str(share))).write_bytes(pickle.dumps(jobs[share::shares]))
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
