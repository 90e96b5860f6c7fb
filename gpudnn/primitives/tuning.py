"""`tune=True`: times a primitive's candidate plans, and remembers the winner on disk."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.engines import cache
from gpudnn.engines.arrays import Tensor, inspect
from gpudnn.engines.base import Data, Engine
from gpudnn.kernels.plan import Plan

_CANDIDATES = 12
_REPEATS = 8  # of the plan in one timed replay, so that launching does not count


def fastest_plan(engine: Engine, make_plan: Callable[[int], Plan], descs: Callable[[Plan], Mapping[str, Desc]]) -> int:
    """The pick to give to `make_plan`."""
    first = make_plan(0)
    if first.choices == 1:
        return 0
    key = f"winner; {engine.hardware}; {[(engine.toolchain.key(x.kernel), x.groups, x.arguments) for x in first.launches]}"
    if (known := cache.read(key)) is None:
        plans = [first, *map(make_plan, range(1, min(first.choices, _CANDIDATES)))]
        engine.toolchain.build_all(launch.kernel for plan in plans for launch in plan.launches)
        arrays = {name: _filled(engine, desc) for name, desc in descs(first).items()}
        cache.write(key, known := bytes([np.argmin([seconds(engine, plan, arrays) for plan in plans])]))
    return known[0]


def _filled(engine: Engine, desc: Desc) -> Data:
    """Random bits that are a small, finite number in every type. Zeros would let a GPU run at a higher clock."""
    noise = np.random.default_rng(0).integers(0, 256, min(desc.nbytes, 1 << 20), np.uint8) & 0x8F | 0x30
    return inspect(Tensor(desc, engine.array(np.resize(noise, desc.nbytes))))


def seconds(engine: Engine, plan: Plan, arrays: Mapping[str, Data]) -> float:
    repeated = Plan(plan.device)
    repeated.add(*plan.launches * _REPEATS)
    scratch = {name: inspect(engine.empty(Desc((size,), "u1"))) for name, size in plan.scratch.items()}
    replay, best = engine.replayer(repeated, {**arrays, **scratch}), math.inf
    for _ in range(5):
        start = time.perf_counter()
        replay().wait()
        best = min(best, time.perf_counter() - start)
    return best / _REPEATS
