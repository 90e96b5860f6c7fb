"""Random calls of every function against the reference, on every engine and implementation. `make soak` runs more."""

from contextlib import suppress
from itertools import count, islice

import numpy as np
import pytest
from conftest import engine_names
from extreme_calls import EXTREMES, extreme_call
from hardware import FOR_CPUS, FOR_NVIDIA
from random_calls import GENERATORS, random_call

import gpudnn as dnn

SOAK_ROUNDS = 10  # of the generators, each with other kernels. The rest of a soak varies the sizes and values
SOAK_KEYS = SOAK_ROUNDS * (2 * len(GENERATORS) + len(EXTREMES))
MOST_DRAWS = 150  # in which each implementation must find a problem that it takes


def pytest_generate_tests(metafunc):
    rounds = SOAK_ROUNDS if metafunc.config.getoption("--soak") else 1
    for name, keys in (("key", 2 * len(GENERATORS)), ("extreme_key", len(EXTREMES))):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(rounds * keys))


@pytest.fixture(scope="module", autouse=True)
def far_apart_addresses(request):
    """A soak holds 10 GB of untouched memory, so that kernels and arrays are loaded gigabytes apart."""
    yield [np.empty(2500 << 20, np.uint8) for _ in range(4 if request.config.getoption("--soak") else 0)]


def calls(draw, key, engine, request):
    seeds = range(max(1, -(-request.config.getoption("--soak") // SOAK_KEYS)))
    return (draw(key, seed, engine.device.has_f64) for seed in seeds)


def check_implementations(call, engine):
    for impl in call.implementations:
        with suppress(dnn.Unsupported):
            call.check(engine, impl)


def check_entry_points(call, engine):
    if not call.reads_out:
        call.check_allocating(engine)
        call.check_captured(engine)


def has_turn(key, request):
    """Outside a soak the engines take turns. `test_every_implementation_runs` still runs on each."""
    names, turn = engine_names(request.config), key + key // len(GENERATORS)
    return (
        request.config.getoption("--soak") or names[turn % len(names)] == request.node.callspec.params["every_engine"]
    )


def test_random_calls_match_the_reference(every_engine, key, request):
    if not has_turn(key, request):
        pytest.skip("another engine has this problem")
    for seed, call in enumerate(calls(random_call, key, every_engine, request)):
        call.check(every_engine)
        if seed == 0:
            check_implementations(call, every_engine)
            check_entry_points(call, every_engine)


def test_extreme_calls_match_the_reference(every_engine, extreme_key, request):
    for seed, call in enumerate(calls(extreme_call, extreme_key, every_engine, request)):
        call.check(every_engine)
        if seed == 0 and request.config.getoption("--soak"):
            check_implementations(call, every_engine)
            check_entry_points(call, every_engine)


def is_for(device, impl):
    if impl.startswith(tuple(FOR_NVIDIA)):
        return "sm_80" in device.features
    if impl == "xmx":
        return "xmx" in device.features
    if impl == "amx":  # random calls are too small for it, so kernels/test_amx.py has its own
        return False
    for_gpus = ("tiled", "all_phases", "few_channels", "matrix_vector", "narrow")
    return not impl.startswith(tuple(FOR_CPUS) if device.is_gpu else for_gpus)


@pytest.mark.parametrize("generator", dict.fromkeys(GENERATORS), ids=lambda generator: generator.__name__)
def test_every_implementation_runs(every_engine, generator):
    """The tests above would pass one that declined everything."""
    device, keys = every_engine.device, (key for key in count() if GENERATORS[key % len(GENERATORS)] is generator)
    waiting = None
    for call in (random_call(key, 0, device.has_f64) for key in islice(keys, MOST_DRAWS)):
        waiting = [impl for impl in call.implementations if is_for(device, impl)] if waiting is None else waiting
        for impl in list(waiting):
            with suppress(dnn.Unsupported):
                call.check(every_engine, impl)
                waiting.remove(impl)
        if not waiting:
            break
    assert waiting == []
