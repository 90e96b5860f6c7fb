"""The libraries' functions that `dnn.fuse` records. `x` and `y` are matrices, and `v` is as long as their rows."""

import numpy as np
import pytest
from comparing import assert_fused, module_of, noise, steps_of

import gpudnn as dnn

MASKS = [
    "x[x > 0] += 1; y[y > 0] = 1 / y[y > 0]; xp.fill_diagonal(x, 0)",
    "m = x > 0; x[m] = x[m] ** 2 + y[m]; m[m] = abs(y[m]) < 1; return m",
    "m = v > 0; x[1, m] = y[2, m]; x[:, m] *= 3; y[x[:, 0] > 0] = v",
    "return x[x > 0].sum(), x[x[:, 0] > 0].mean(axis=0), x[:, v > 0].sum(axis=1)",
]
SHAPING = [
    "return x[[2, 0, -1]], x[:, [1, 1]], xp.tile(x, (2, 1)), xp.tile(v, (2, 2)), x.repeat(2, axis=1)",
    "return xp.meshgrid(v, v[:3]), xp.meshgrid(v, v[:3], indexing='ij', sparse=True)",
    "x = -x; return xp.split(x, 2), xp.array_split(x, 4, 1), xp.atleast_3d(x), xp.real(x), xp.rot90(x)",
    "return xp.dstack([x, y]), xp.column_stack([v, x.T]), xp.vstack([v, x]), xp.array([x, y])",
    "return xp.ascontiguousarray(x.T), xp.roll(x, (1, -2), (0, 1)), xp.full((4, 6), True)",
]
ARITHMETIC = [
    "return xp.gradient(x), xp.gradient(x, 0.5, axis=1), xp.diff(x, 2), x.round(2)",
    "return xp.select([x > 1, x < 0], [x, y], 3), xp.nan_to_num(x / (y > 0)), xp.isclose(x, y, 0.5), x.clip(min=0)",
    "return xp.ptp(x, axis=0), xp.average(x, 1), xp.count_nonzero(x > 0, axis=0), (x > 0).sum(axis=0, dtype='i4')",
    "return xp.nanmean(xp.sqrt(x), axis=0), xp.linalg.norm(x, 1, 1), xp.linalg.norm(v, xp.inf)",
    "return xp.outer(v, v), xp.add.outer(v, x), xp.cross(x[:, :3], y[:, 3:])",
    "return xp.einsum('...j,...j->...', x, v), xp.einsum('i,j->ji', v, v), xp.tensordot(x, y, ([0], [0]))",
    "w = xp.tile(x, 4); return xp.einsum('ij,kj->ki', w, w[:3])",
    "return xp.einsum('...j,...j', x, v), xp.einsum('i...,i...', x, y)",
]
ONLY_NUMPY = [
    "return xp.divide(x, y, out=xp.zeros_like(x), where=y > 0), xp.add(x, y, dtype='f8'), xp.maximum.reduce(x)",
]
LEFT_TO_THE_LIBRARY = [
    "m = x > 0; s = x[m]; m[0] = False; x[...] = 0; return s * 2, s.shape",
    "m = x > 0; s = x[m]; m[...] = m[::-1].copy(); y[m] = s",
    "s = x[x > 0]; x[...] = x[::-1].copy(); y[x > 0] = s",
    "return x[x > 0], dnn.binary('mul', x, x.max())",
]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def program(engine, body):
    exec(f"def function(x, y, v): {body}", names := {"xp": module_of(engine), "dnn": dnn})
    return names["function"], *noise(engine, (4, 6), (4, 6), 6)


@pytest.mark.parametrize("body", MASKS + SHAPING + ARITHMETIC + ONLY_NUMPY)
def test_it_is_recorded(host, body):
    assert_fused(*program(host, body))


@pytest.mark.parametrize("body", [MASKS[1], SHAPING[1], ARITHMETIC[1], ARITHMETIC[4]])
def test_it_is_recorded_for_dpnp(sycl, body):
    assert_fused(*program(sycl, body))


@pytest.mark.parametrize("body", LEFT_TO_THE_LIBRARY)
def test_a_selection_has_the_values_of_its_moment(engine, body):
    steps_of(*program(engine, body))


def test_a_norm_of_integers_is_a_float(host):
    x = np.int8([[-128, 100], [1, 2]])
    assert dnn.fuse(lambda x: np.linalg.norm(x, 1, axis=1))(x).tolist() == [228.0, 3.0]


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("return xp.clip(x, a_min=0, a_max=1)", NotImplementedError, "a_min"),
        ("return (x > 0).clip(min=1)", ValueError, "does not support input types"),
    ],
)
def test_what_the_library_refuses_is_its_error(sycl, body, error, message):
    function, *arrays = program(sycl, body)
    for each in (function, dnn.fuse(function)):
        with pytest.raises(error, match=message):
            each(*arrays)


def test_producers_write_into_their_part_of_gpudnn_s_concat(host):
    def function(x, w):
        return dnn.concat([np.maximum(dnn.conv(x, w), 0), dnn.max_pool(x, (3, 3), stride=1)], 1)

    steps = steps_of(function, *noise(host, (1, 2, 6, 6), (2, 2, 3, 3)))
    assert [type(step.op).__name__ for step in steps] == ["Convolution", "MaxPool"]
