"""A fused function equals the plain one, over random array programs, on every array library."""

import sys

import numpy as np
from array_programs import Program

import gpudnn as dnn

PROGRAMS = 7


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--soak") // 20 or PROGRAMS))


def outcome(program, decorate, engine):
    """What became of the arguments and of the global, and the results."""
    *arguments, g = arrays = program.arrays(engine.array)
    exec(program.source, names := {"g": g, "dnn": dnn})
    results = decorate(names["f"])(sys.modules[type(g).__module__.partition(".")[0]], *arguments, 3, 0.75)
    return [(type(x), np.asarray(x) if np.isscalar(x) else dnn.to_numpy(x)) for x in (*arrays, *results)]


def test_a_random_program_means_the_same_when_it_is_fused(every_engine, seed):
    program = Program(seed + 1000 * (every_engine.name != "host") + 1000 * every_engine.device.is_gpu)
    try:
        wanted = outcome(program, lambda function: function, every_engine)
    except (TypeError, ValueError, OverflowError) as error:  # this library is stricter than NumPy
        wanted = type(error)
    for _ in range(2):  # the first call grows the tree, and the second follows it
        try:
            got = outcome(program, once(program), every_engine)
        except (TypeError, ValueError, OverflowError) as error:
            assert type(error) is wanted, program.source
            continue
        assert isinstance(wanted, list), program.source
        for number, ((kind, values), (wanted_kind, wanted_values)) in enumerate(zip(got, wanted, strict=True)):
            assert kind is wanted_kind, program.source
            label = f"result {number} of\n{program.source}"
            if number < len(got) - 1:
                np.testing.assert_array_equal(values, wanted_values, label, strict=True)
            else:
                np.testing.assert_allclose(values, wanted_values, rtol=1e-4, atol=1e-4, err_msg=label)


def once(program):
    """A decorator that gives the same fused function each time, with the new global."""

    def decorate(function):
        fused = vars(program).setdefault("fused", dnn.fuse(function))
        fused.__wrapped__.__wrapped__.__globals__["g"] = function.__globals__["g"]
        return fused

    return decorate
