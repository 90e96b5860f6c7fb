"""A fused function equals the plain one, over random array programs, on every array library."""

import inspect
import sys

import numpy as np
import pytest
from array_programs import Program

import gpudnn as dnn

PROGRAMS = 7


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--soak") // 20 or PROGRAMS))


def outcome(function, program, engine, world):
    """What became of the arguments and of the global, and the results; or the class of the error."""
    *arguments, g = arrays = program.arrays(engine.array, world)
    inspect.unwrap(function).__globals__.update(g=g, k=world.k)
    try:
        results = function(sys.modules[type(g).__module__.partition(".")[0]], *arguments, world.n, world.t)
    except (TypeError, ValueError, OverflowError, IndexError) as error:  # this library or this world is stricter
        return type(error)
    return [(type(x), np.asarray(x) if np.isscalar(x) else dnn.to_numpy(x)) for x in (*arrays, *results)]


def departs(found, by_numpy):
    """dpnp broadcasts nothing into `out`, misreads reversed arrays in `where`, and has its own out-of-range casts."""
    if not isinstance(by_numpy, list) or not isinstance(found, list):
        return found is ValueError and isinstance(by_numpy, list)
    pairs = [(x, y) for (_, x), (_, y) in zip(found[:-1], by_numpy[:-1], strict=True)]
    return any(x.dtype == y.dtype and not np.array_equal(x, y) for x, y in pairs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_random_program_means_the_same_when_it_is_fused(every_engine, seed):
    """Calls repeat while the world changes, so some are traced, some rehearsed, and some skip the Python."""
    program = Program(seed + 1000 * (every_engine.name != "host") + 1000 * every_engine.device.is_gpu, seed % 2)
    exec(program.source, names := {"dnn": dnn})
    fused, host = dnn.fuse(names["f"]), dnn.Engine("host")
    for world in program.worlds():
        wanted, got = (outcome(function, program, every_engine, world) for function in (names["f"], fused))
        if every_engine.name.startswith("sycl") and departs(wanted, outcome(names["f"], program, host, world)):
            continue
        label = f"in {world} of\n{program.source}"
        if not isinstance(wanted, list) or not isinstance(got, list):
            assert got is wanted, label
            continue
        for number, ((kind, values), (wanted_kind, wanted_values)) in enumerate(zip(got, wanted, strict=True)):
            assert kind is wanted_kind, label
            if number < len(got) - 1:
                np.testing.assert_array_equal(values, wanted_values, f"result {number} {label}", strict=True)
            else:
                np.testing.assert_allclose(values, wanted_values, rtol=1e-4, atol=1e-4, err_msg=label)
