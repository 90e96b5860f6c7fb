"""Timing contenders side by side. They take turns, so that a machine's changing speed touches all alike."""

from __future__ import annotations

import ctypes
import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

Run = Callable[[], Any]
Key = TypeVar("Key")

_ROUNDS = 5
_REST = 0.02  # seconds, for the spinning threads of OpenMP, TBB or our own team to fall asleep
_ROW, _MOST_IN_A_ROW = 4e-3, 50  # the seconds and the calls that share one wait
_MOST_BUFFER_SETS = 64
_CALLS_IN_GRAPH = 12
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # of glibc's mallopt


def wall_times(
    contenders: Mapping[Key, Run], wait: Run, seconds: float, is_queued: bool = False, has_threads: bool = True
) -> dict[Key, float]:
    """The median seconds of a call and a `wait` for it. Each contender is timed for about `seconds` in all.

    With `is_queued`, short calls are made in a row and share one wait, as they would in a program.
    Contenders without threads need no rest between them, and so take more turns.
    """
    if seconds:
        _keep_freed_memory()
    samples: dict[Key, list[float]] = {key: [] for key in contenders}
    rounds = 1 if not seconds else 3 * _ROUNDS if not has_threads else _ROUNDS if seconds >= 0.1 else 2
    for _ in range(rounds):
        for key, run in contenders.items():
            time.sleep(_REST if seconds and has_threads else 0)
            first = _timed(run, wait)  # wakes its threads, and fills the caches
            calls = _calls_in_a_row(min(first, _timed(run, wait)) if first < _ROW * 4 else first) if is_queued else 1
            block: list[float] = []
            spent = 0.0
            while (
                len(block) < (1 if not has_threads or (is_queued and spent > seconds) else 3)
                or spent < seconds / rounds
            ):
                block.append(_timed(run, wait, calls))
                spent += block[-1] * calls
            samples[key] += block
    return {key: median(times) for key, times in samples.items()}


def _calls_in_a_row(seconds: float) -> int:
    return min(max(int(_ROW / max(seconds, 1e-9)), 1), _MOST_IN_A_ROW)


def _keep_freed_memory() -> None:
    """Our results come from a pool. A peer that got fresh pages for each of its own could take six times as long."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)


def _timed(run: Run, wait: Run, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


class Bystanders:
    """Other processes on our cores. With one of two cores taken, a 50 us call of torch's was seen to take 32 ms."""

    def __init__(self) -> None:
        self._since, self._before = time.perf_counter(), self._seconds()

    def cores(self) -> float:
        """How many they have kept busy since this was made, on average. Only Linux tells."""
        return (self._seconds() - self._before) / (time.perf_counter() - self._since)

    @staticmethod
    def _seconds() -> float:
        statistics = Path("/proc/stat")
        if not statistics.exists():
            return 0
        ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        rows = (line.split() for line in statistics.read_text().splitlines())
        ticks = sum(int(busy) for row in rows if row[0] in ours for busy in row[1:4])  # user, nice and system
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()


def cuda_buffer_sets(traffic: int) -> int:
    """How many copies of a problem's arrays to rotate through, so that the L2 cache does not flatter."""
    import torch

    cache_bytes = int(torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size)
    return min(max(2, -(-4 * cache_bytes // max(traffic, 1))), _MOST_BUFFER_SETS)


def cuda_times(contenders: Mapping[Key, Sequence[Run]]) -> dict[Key, float]:
    """The median seconds of a call in a CUDA graph. A contender has one run for each set of buffers."""
    import torch

    graphs = {}
    for key, runs in contenders.items():
        for run in runs:
            run()
        graph, laps, results = torch.cuda.CUDAGraph(), -(-_CALLS_IN_GRAPH // len(runs)), [None] * len(runs)
        with torch.cuda.graph(graph):
            for position, run in list(enumerate(runs)) * laps:
                results[position] = run()  # held, so that allocated results rotate too
        graphs[key] = graph, laps * len(runs), results

    samples: dict[Key, list[float]] = {key: [] for key in contenders}
    for _ in range(_ROUNDS):
        for key, (graph, calls, _results) in graphs.items():
            samples[key] += [seconds / calls for seconds in _event_times(graph.replay, 3)]
    return {key: median(times) for key, times in samples.items()}


@cache
def cuda_copy_bandwidth() -> float:
    """Bytes read and written in a second. It uses no graph, where a copy is a fifth slower and would flatter us."""
    import torch

    src, dst = torch.randn(2, 1 << 28, device="cuda")
    return 2 * int(src.nbytes) / median(_event_times(lambda: dst.copy_(src), 20))


def _event_times(run: Run, count: int) -> list[float]:
    """The first run is not timed: it keeps the GPU busy while the others are queued."""
    import torch

    marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(stop) / 1e3 for start, stop in pairwise(marks)]
