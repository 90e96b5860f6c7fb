"""Random calls of every function against the reference, on every engine and implementation. `make soak` runs more."""

from contextlib import suppress

from random_calls import GENERATORS, random_call

import gpudnn as dnn

SOAK_KEYS = 20 * len(GENERATORS)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("key", range(SOAK_KEYS if metafunc.config.getoption("--soak") else 2 * len(GENERATORS)))


def test_random_calls_match_the_reference(every_engine, key, request):
    for seed in range(max(1, -(-request.config.getoption("--soak") // SOAK_KEYS))):
        call = random_call(key, seed, every_engine.device.has_f64)
        call.check(every_engine)
        for impl in call.implementations if seed == 0 else ():
            with suppress(dnn.Unsupported):
                call.check(every_engine, impl)
