"""How fast an engine can go, as measured by an empty launch, a copy and a large matrix product."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np

from gpudnn.api.primitives import Matmul, Reorder
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import DataType, f32
from gpudnn.reference.conversion import convert
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Engine

_SMALLEST_COPY, _LARGEST_COPY = 1 << 20, 1 << 28  # bytes


def _shortest(call: Callable[[], Any], seconds: float = 0.02) -> float:
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < seconds:
        start = perf_counter()
        call().wait()
        times.append(perf_counter() - start)
    return min(times)


@cache
def _copy_seconds(engine: Engine, size: int) -> float:
    src = engine.array(np.ones(size // 4, np.float32))
    copy = Reorder(engine, Desc(src.shape, f32))
    arrays = {"src": inspect(src), "dst": inspect(engine.empty(copy.dst))}
    return _shortest(lambda: copy.run(arrays, {}))


def launch_seconds(engine: Engine) -> float:
    """From a launch to the end of the wait for it, for a kernel with next to nothing to do."""
    return _copy_seconds(engine, 64)


def bandwidth(engine: Engine, traffic: int) -> float:
    """Bytes read and written in a second, by a copy that is small enough to meet the same caches."""
    size = _LARGEST_COPY
    while 2 * size > traffic and size > _SMALLEST_COPY:
        size //= 4
    return 2 * size / _work_seconds(engine, _copy_seconds(engine, size))


def _work_seconds(engine: Engine, seconds: float) -> float:
    return max(seconds - launch_seconds(engine), seconds / 8)


@cache
def peak_flops(engine: Engine, dtype: DataType, math: str) -> float:
    side = 4096 if engine.device.is_gpu else 1024
    factor = engine.array(convert(np.random.default_rng(0).uniform(0, 4, (side, side)), dtype))
    product = Matmul(engine, *[Desc(factor.shape, dtype)] * 2, math=math)
    dst = engine.empty(product.dst)
    return 2 * side**3 / _work_seconds(engine, _shortest(lambda: product(a=factor, b=factor, dst=dst)))
