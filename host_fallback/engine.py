"""The host engine. Its calls return when the work is done."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from gpudnn.host_fallback import cpu, native, numpy_arrays
from gpudnn.host_fallback.threads import Team
from gpudnn.kernels.language import Kernel
from gpudnn.kernels.plan import Plan

from gpudnn.runtime.arguments import Block, words_of
from gpudnn.runtime.engine import Data, Engine, Event, Program
from gpudnn.runtime.toolchain import Toolchain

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

    def _jobs(self, plan: Plan) -> tuple[Block, int, list[native.NativeCode]]:
        """The list that the team runs, its largest job, and the code that must stay mapped."""
        codes, words = [self.kernel(launch.kernel) for launch in plan.launches], []
        for code, launch in zip(codes, plan.launches, strict=True):
            words += [("q", field) for field in (code.address(), launch.groups, 8 * len(launch.arguments))] + words_of(
                launch
            )
        return Block([*words, ("q", 0)]), max((launch.groups for launch in plan.launches), default=1), codes

    def program(self, plan: Plan) -> Program:
        (jobs, most_groups, codes), scratch, pool, run = (
            self._jobs(plan),
            plan.scratch,
            numpy_arrays.POOL,
            self.team.run,
        )

        def program(arrays: Mapping[str, Data], depends: Sequence[Any], keep_alive: Any = codes) -> Event:
            for event in depends:
                event.wait()
            addresses, blocks = {}, []
            for name, data in arrays.items():
                addresses[name] = data.address
            for name, size in scratch.items():
                blocks.append(pool.take(size))
                addresses[name] = blocks[-1].address
            run(jobs.pack(addresses), most_groups)
            for block in blocks:
                pool.give(block)
            return _DONE

        return program

    def replayer(self, plan: Plan, arrays: Mapping[str, Data]) -> Callable[[], Event]:
        jobs, most_groups, codes = self._jobs(plan)
        packed = jobs.pack({name: data.address for name, data in arrays.items()})

        def replay(keep_alive: Any = (codes, arrays)) -> Event:
            self.team.run(packed, most_groups)
            return _DONE

        return replay


_engine = cache(HostEngine)


def open_engine(threads: int | None) -> HostEngine:
    threads = cpu.default_threads() if threads is None else operator.index(threads)
    if not 1 <= threads <= MOST_THREADS:
        raise ValueError(f"threads must be from 1 to {MOST_THREADS}, got {threads}")
    return _engine(threads)
