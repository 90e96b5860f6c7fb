"""The host engine. Its calls return when the work is done."""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import accumulate
from typing import Any

from gpudnn.host_fallback import cpu, native, numpy_arrays
from gpudnn.host_fallback.numpy_arrays import POOL
from gpudnn.host_fallback.threads import Team, cancel
from gpudnn.kernels.language import Kernel
from gpudnn.kernels.plan import Plan

from gpudnn.descriptors.numbers import Numbers
from gpudnn.runtime.arguments import packer, packing, words_of
from gpudnn.runtime.cores import default_threads
from gpudnn.runtime.engine import Data, Engine, Event, Program, Spelt
from gpudnn.runtime.interrupts import QUICK, Blocking, Duration
from gpudnn.runtime.source import Source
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

    def program(self, plan: Plan) -> _Program:
        return _Program(self, plan)

    def replayer(self, plan: Plan, arrays: Mapping[str, Data]) -> Callable[[], Event]:
        program = self.program(plan)
        addresses, owners = program.locate(arrays)
        return partial(program.run, program.pack(addresses, {}), owners)


class _Program(Program):
    def __init__(self, engine: HostEngine, plan: Plan) -> None:
        super().__init__(plan)
        self._codes, words = [engine.kernel(launch.kernel) for launch in plan.launches], []  # they must stay mapped
        for code, launch in zip(self._codes, plan.launches, strict=True):
            words += [("q", field) for field in (code.address(), launch.groups, 8 * len(launch.arguments))]
            words += words_of(launch)
        self._words = [*words, ("q", 0)]
        self.pack = packer(self._words, self.buffers)
        self._team, self._duration = engine.team, Duration()
        self._most_groups = max((launch.groups for launch in plan.launches), default=1)
        lines = (size // 64 + 1 for size in self.scratch_sizes)  # all of the scratch memory is one allocation
        *self._scratch_starts, self._scratch_bytes = accumulate((64 * count for count in lines), initial=0)

    def launch(
        self, addresses: list[int], owners: list[Any], numbers: Numbers, library: Any, depends: Sequence[Any]
    ) -> Event:
        for event in depends:
            event.wait()
        if not self._scratch_bytes:
            return self.run(self.pack(addresses, numbers), owners)
        scratch = POOL.take(self._scratch_bytes)
        for start in self._scratch_starts:
            addresses.append(scratch.address + start)
        owners.append(scratch.memory)
        self.run(self.pack(addresses, numbers), owners)
        POOL.give(scratch)
        return _DONE

    def spell_quick_launch(self, source: Source, call: Spelt) -> str:
        if self._scratch_starts:
            return self.spell_launch(source, call)
        jobs, owners = packing(source, self._words, call.addresses, call.numbers.__getitem__), call.owners.values()
        return f"{source.constant(self.run)}({jobs}, [{', '.join(owners)}])"

    def run(self, jobs: bytes, owners: list[Any]) -> Event:
        if self._duration.seconds < QUICK and not _interrupted:
            self._team.run(jobs, self._most_groups)
        else:
            self._duration.seconds = self._run_interruptibly(jobs, owners)
        return _DONE

    def _run_interruptibly(self, packed: bytes, owners: list[Any]) -> float:
        """Returns the seconds that it took. After Ctrl-C, `owners` are held until the groups that have started end."""
        _await_interrupted()
        jobs = ctypes.create_string_buffer(packed, len(packed))

        def run(keep_alive: Any = owners) -> None:
            self._team.run(jobs, self._most_groups)

        call = Blocking(run)
        try:
            return call.run()
        except BaseException:
            _interrupted.append(call)
            cancel(jobs)
            raise


_engine = cache(HostEngine)


def open_engine(where: str, threads: int | None = None) -> HostEngine:
    threads = default_threads() if threads is None else operator.index(threads)
    if not 1 <= threads <= MOST_THREADS:
        raise ValueError(f"threads must be from 1 to {MOST_THREADS}, got {threads}")
    return _engine(threads)
