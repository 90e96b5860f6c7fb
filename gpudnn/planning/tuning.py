"""`tune=True`: times a primitive's candidate plans, and remembers the winner on disk."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.numbers import Number
from gpudnn.kernels.plan import Plan
from gpudnn.planning.planner import Planned
from gpudnn.runtime import cache
from gpudnn.runtime.arrays import Tensor, inspect
from gpudnn.runtime.engine import Data, Engine
from gpudnn.runtime.runner import copier

_CANDIDATES = 12
_NOISE_BYTES = 1 << 16
_REPEATS = 8  # of the plan in one timed replay, so that launching does not count


def fastest_plan(engine: Engine, make_plan: Callable[[int], Planned], numbers: Mapping[str, Number]) -> int:
    """The pick to give to `make_plan`."""
    first, _, _, tensors = make_plan(0)
    if len(first.candidates) < 2:
        return 0
    launches = [(engine.toolchain.key(x.kernel), x.groups, x.with_numbers(numbers).arguments) for x in first.launches]
    key = f"winner; {engine.hardware}; {launches}"
    if (known := cache.read(key)) is None:
        plans = [first, *(make_plan(pick).plan for pick in range(1, min(len(first.candidates), _CANDIDATES)))]
        engine.toolchain.build_all(launch.kernel for plan in plans for launch in plan.launches)
        rounds = [{name: filled(engine, desc) for name, desc in tensors.items()}] * _REPEATS
        cache.write(key, known := bytes([np.argmin([seconds(engine, plan, rounds, numbers) for plan in plans])]))
    return known[0]


def filled(engine: Engine, desc: Desc) -> Data:
    """Random bits that are a small, finite number in every type. Zeros would let a GPU run at a higher clock."""
    noise = np.random.default_rng(0).integers(0, 256, (1, _NOISE_BYTES), np.uint8) & 0x8F | 0x30
    rows = Desc((desc.nbytes // _NOISE_BYTES + 1, _NOISE_BYTES), "u1")
    memory = engine.empty(rows)
    copier(engine, Desc(rows.shape, "u1", strides=(0, 1)), rows)(
        {"src": inspect(engine.array(noise)), "dst": inspect(memory)}, {}
    )
    return inspect(Tensor(desc, memory))


def seconds(engine: Engine, plan: Plan, rounds: Sequence[Mapping[str, Data]], numbers: Mapping[str, Number]) -> float:
    """The plan's time, from replays that run it once on each of `rounds`."""
    scratch = {name: inspect(engine.empty(Desc((size,), "u1"))) for name, size in plan.scratch.items()}
    repeated, arrays = Plan(plan.device), {"dst": rounds[0]["dst"]}
    for number, tensors in enumerate(rounds):
        arrays |= {f"{name} {number}": data for name, data in {**tensors, **scratch}.items()}
        repeated.add(
            *(launch.with_numbers(numbers).renamed(lambda name: f"{name} {number}") for launch in plan.launches)  # noqa: B023
        )
    replay, best = engine.replayer(repeated, arrays), math.inf
    for _ in range(4):
        start = time.perf_counter()
        replay()
        replay().wait()
        best = min(best, time.perf_counter() - start)
    return best / (2 * len(rounds))
