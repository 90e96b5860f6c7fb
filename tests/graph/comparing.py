"""Runs a function with `dnn.fuse` and without it."""

import sys

import numpy as np

import gpudnn as dnn
from gpudnn.runtime.observers import observing


def module_of(engine):
    return sys.modules[type(engine.array(np.zeros(1, "f4"))).__module__.partition(".")[0]]


def noise(engine, *shapes, dtype="f4"):
    random = np.random.default_rng(0)
    return [engine.array(random.normal(size=shape).astype(dtype)) for shape in shapes]


def assert_same(got, wanted, tolerance=1e-5, label=""):
    assert type(got) is type(wanted), label
    if isinstance(wanted, tuple | list):
        for a, b in zip(got, wanted, strict=True):
            assert_same(a, b, tolerance, label)
    elif hasattr(wanted, "itemsize"):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), label
        got, wanted = (x if np.isscalar(x) else dnn.to_numpy(x) for x in (got, wanted))
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, err_msg=label)
        else:
            np.testing.assert_array_equal(got, wanted, label)
    else:
        assert got == wanted, label


def steps_of(function, *arrays, tolerance=1e-5):
    """The primitives that the fused function runs, once it is seen to agree with the plain one."""
    fused, seen = dnn.fuse(function), []
    with observing(lambda call: seen.append(call.primitive) or call.run()):
        fused(*(x.copy() for x in arrays))
    copies = [[x.copy() for x in arrays] for _ in range(2)]
    assert_same((fused(*copies[0]), copies[0]), (function(*copies[1]), copies[1]), tolerance)
    return seen


def assert_fused(function, *arrays, tolerance=1e-5):
    """It agrees with the plain one, and leaves nothing to the library."""
    steps = steps_of(function, *arrays, tolerance=tolerance)
    explanation = dnn.fuse(function).explain(*arrays)
    assert steps and "computed early" not in explanation, explanation
