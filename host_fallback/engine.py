"""The host engine. Its calls return when the work is done."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from gpudnn.engines.arguments import Words
from gpudnn.engines.base import Data, Engine, Event, Program
from gpudnn.engines.toolchain import Toolchain
from gpudnn.host_fallback import cpu, native, numpy_arrays
from gpudnn.host_fallback.threads import Team, pack_jobs
from gpudnn.kernels.language import Kernel
from gpudnn.kernels.plan import Plan

MOST_THREADS = 1024


class Done:
    """The event of work that has already finished."""

    def wait(self) -> None:
        pass


_DONE = Done()


class HostEngine(Engine):
    name = "host"
    memory = "host"
    library = numpy_arrays.LIBRARY

    def __init__(self, threads: int) -> None:
        processor = native.processor()
        self.threads, self.device, self.team = threads, cpu.describe(threads), Team(threads)
        self.hardware = f"{cpu.model()}, {threads} thread{'s' * (threads > 1)}"
        compilers = ("numba", "llvmlite")
        self.toolchain = Toolchain("gpudnn.host_fallback.compiler", compilers, cpu.describe(1), " ".join(processor))

    def __reduce__(self) -> Any:
        return open_engine, (self.threads,)

    def _load(self, code: bytes, kernel: Kernel) -> native.NativeCode:
        return native.NativeCode(code)

    def program(self, plan: Plan) -> Program:
        codes = [self.kernel(launch.kernel) for launch in plan.launches]
        calls = [(code.address(), Words(launch), launch.groups) for code, launch in zip(codes, plan.launches, strict=True)]
        scratch, pool, run = plan.scratch, numpy_arrays.POOL, self.team.run
        most_groups = max((launch.groups for launch in plan.launches), default=1)

        def program(arrays: Mapping[str, Data], depends: Sequence[Any], keep_mapped: Any = codes) -> Event:
            for event in depends:
                event.wait()
            addresses, blocks = {name: data.address for name, data in arrays.items()}, []
            for name, size in scratch.items():
                blocks.append(pool.take(size))
                addresses[name] = blocks[-1].address
            run(pack_jobs([(function, words.pack(addresses), groups) for function, words, groups in calls]), most_groups)
            for block in blocks:
                pool.give(block)
            return _DONE

        return program

    def replayer(self, plan: Plan, arrays: Mapping[str, Data]) -> Callable[[], Event]:
        addresses = {name: data.address for name, data in arrays.items()}
        codes = [self.kernel(launch.kernel) for launch in plan.launches]
        launches = zip(codes, plan.launches, strict=True)
        jobs = pack_jobs([(code.address(), Words(launch).pack(addresses), launch.groups) for code, launch in launches])
        most_groups = max((launch.groups for launch in plan.launches), default=1)

        def replay(keep_alive: Any = (codes, arrays)) -> Event:
            self.team.run(jobs, most_groups)
            return _DONE

        return replay


_engine = cache(HostEngine)


def open_engine(threads: int | None) -> HostEngine:
    threads = cpu.default_threads() if threads is None else operator.index(threads)
    if not 1 <= threads <= MOST_THREADS:
        raise ValueError(f"threads must be from 1 to {MOST_THREADS}, got {threads}")
    return _engine(threads)
