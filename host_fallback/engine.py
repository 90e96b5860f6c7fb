"""The host engine. Its calls return when the work is done."""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from gpudnn.host_fallback import cpu, native, numpy_arrays
from gpudnn.host_fallback.threads import Team, cancel
from gpudnn.kernels.language import Kernel
from gpudnn.kernels.plan import Plan

from gpudnn.descriptors.numbers import Number
from gpudnn.runtime.arguments import Arguments, words_of
from gpudnn.runtime.cores import default_threads
from gpudnn.runtime.engine import Data, Engine, Event, Program
from gpudnn.runtime.interrupts import QUICK, Blocking, Duration
from gpudnn.runtime.toolchain import Toolchain

MOST_THREADS = 1024


class Done:
    """The event of work that has already finished."""

    def wait(self) -> None:
        pass


_DONE = Done()
_interrupted: list[Blocking] = []  # calls that Ctrl-C ended, whose last groups may still be writing
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_interrupted.clear)


def _await_interrupted() -> None:
    for call in _interrupted.copy():
        call.wait()
        with suppress(ValueError):  # another thread was quicker
            _interrupted.remove(call)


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
        return open_engine, (self.name, self.threads)

    def _load(self, code: bytes, kernel: Kernel) -> native.NativeCode:
        return native.NativeCode(code)

    def wait(self) -> None:
        _await_interrupted()

    def _jobs(self, plan: Plan) -> tuple[Arguments, int, list[native.NativeCode]]:
        """The list that the team runs, its largest job, and the code that must stay mapped."""
        codes, words = [self.kernel(launch.kernel) for launch in plan.launches], []
        for code, launch in zip(codes, plan.launches, strict=True):
            words += [("q", field) for field in (code.address(), launch.groups, 8 * len(launch.arguments))]
            words += words_of(launch)
        return Arguments([*words, ("q", 0)]), max((launch.groups for launch in plan.launches), default=1), codes

    def _run_interruptibly(self, packed: bytes, most_groups: int, in_use: Any) -> float:
        """Returns the seconds that it took. After Ctrl-C, `in_use` is held until the groups that have started end."""
        _await_interrupted()
        jobs = ctypes.create_string_buffer(packed, len(packed))

        def run(keep_alive: Any = in_use) -> None:
            self.team.run(jobs, most_groups)

        call = Blocking(run)
        try:
            return call.run()
        except BaseException:
            _interrupted.append(call)
            cancel(jobs)
            raise

    def program(self, plan: Plan) -> Program:
        jobs, most_groups, codes = self._jobs(plan)
        scratch, pool, run, duration = plan.scratch, numpy_arrays.POOL, self.team.run, Duration()

        def program(arrays: Mapping[str, Data], numbers: Mapping[str, Number], depends: Sequence[Any]) -> Event:
            for event in depends:
                event.wait()
            addresses, taken = {}, []
            for name, data in arrays.items():
                addresses[name] = data.address
            for name, size in scratch.items():
                taken.append(pool.take(size))
                addresses[name] = taken[-1].address
            if duration.seconds < QUICK and not _interrupted:
                run(jobs.pack(addresses, numbers), most_groups)
            else:
                duration.seconds = self._run_interruptibly(
                    jobs.pack(addresses, numbers), most_groups, (codes, arrays, taken)
                )
            for allocation in taken:
                pool.give(allocation)
            return _DONE

        return program

    def replayer(self, plan: Plan, arrays: Mapping[str, Data]) -> Callable[[], Event]:
        jobs, most_groups, codes = self._jobs(plan)
        packed, duration = jobs.pack({name: data.address for name, data in arrays.items()}), Duration()

        def replay() -> Event:
            if duration.seconds < QUICK and not _interrupted:
                self.team.run(packed, most_groups)
            else:
                duration.seconds = self._run_interruptibly(packed, most_groups, (codes, arrays))
            return _DONE

        return replay


_engine = cache(HostEngine)


def open_engine(where: str, threads: int | None = None) -> HostEngine:
    threads = default_threads() if threads is None else operator.index(threads)
    if not 1 <= threads <= MOST_THREADS:
        raise ValueError(f"threads must be from 1 to {MOST_THREADS}, got {threads}")
    return _engine(threads)
