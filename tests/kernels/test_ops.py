"""Every op and derivative over the whole range of its input, exact integer arithmetic, and custom post-ops."""

import math
import operator
import pickle

import numpy as np
import pytest
from gpudnn.kernels.math.derivatives import DERIVATIVES
from gpudnn.kernels.math.ops import OPS, UFUNCS
from op_table import ulps, whole_range

import gpudnn as dnn
from gpudnn import post, reference

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero) encountered")

ELTWISE = [
    post.relu(), post.relu(negative_slope=0.25), post.elu(0.5), post.linear(1.5, 0), post.clip(-1, 6),
    post.clip_v2(-1, 6), post.pow(-2), post.pow(0), post.pow(3, scale=2), post.pow(0.5), post.pow(-1.5), post.pow(7),
    post.abs(), post.square(), post.sqrt(), post.exp(), post.log(), post.tanh(), post.logistic(), post.soft_relu(),
    post.soft_relu(-2), post.swish(), post.swish(0.5), post.mish(), post.gelu_erf(), post.gelu_tanh(),
    post.hardsigmoid(0.25), post.hardswish(0.25), post.round(),
]  # fmt: skip
ERF = post.custom(dnn.math.erf)
ULPS = 10
# These are the exponential of a rounded polynomial, whose error their tails magnify. So may the reference's.
MAGNIFIED = ("gelu_erf", "gelu_tanh")
# These derivatives cross zero, where only the absolute error can be small.
CROSSING = ("swish", "mish", "gelu_erf", "gelu_tanh", "hardswish")
EXACT = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "max": max, "min": min}
EXACT |= {name: getattr(operator, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")}


def assert_accurate(op, x, got, want, floor=0):
    """Nearly subnormal results are judged by their absolute error: a factor of theirs may have underflowed."""
    info = np.finfo(x.dtype)
    errors = ulps(got, want, np.maximum(floor, info.tiny / info.eps * 4096))
    depth = np.where(x < 0, np.clip(-np.log(abs(want)), 0, np.minimum(abs(x) ** 3, -np.log(info.tiny))), 0)
    allowed = ULPS * (1 + (op.name in MAGNIFIED) * np.nan_to_num(depth))
    worst = (errors - allowed).argmax()
    assert errors[worst] <= allowed[worst], f"{op} at {x[worst]!r}: {got[worst]!r}, not {want[worst]!r}"


def test_every_op_is_listed_here():
    """Or in test_ufuncs.py."""
    assert {op.name for op in ELTWISE} | {*UFUNCS.values(), "sum", "prelu"} == {
        name for name in OPS if not name.endswith("_backward")
    }
    assert {op.name for op in ELTWISE} - {"round"} == set(DERIVATIVES)


@pytest.mark.parametrize("op", [*ELTWISE, ERF], ids=repr)
def test_ops_in_f32(engine, op):
    x = whole_range(np.float32)
    assert_accurate(op, x, dnn.to_numpy(dnn.eltwise(engine.array(x), [op])), reference.eltwise(x, [op]))


@pytest.mark.parametrize("dtype", [dnn.bf16, dnn.f16], ids=str)
def test_the_activations_of_every_16_bit_float_on_cuda(cuda, dtype):
    """Their last step is computed coarsely there. Close to the subnormal range only the absolute error counts."""
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype.dtype)
    for op in (post.exp(), post.tanh(), post.logistic(), post.swish(), post.mish(), post.gelu_erf(), post.gelu_tanh()):
        got = dnn.to_numpy(dnn.eltwise(cuda.array(x), [op]))
        assert reference.error(got, reference.eltwise(x, [op]), dtype, scale=2.0**-100) <= 2.0**-15, op


@pytest.mark.parametrize("op", [*ELTWISE, ERF], ids=repr)
def test_ops_in_f64(host, op):
    x = whole_range(np.float64)
    assert_accurate(op, x, dnn.eltwise(x, [op]), reference.eltwise(x, [op]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", [op for op in ELTWISE if op.name != "round"], ids=repr)
def test_derivatives(host, op, dtype):
    x = whole_range(dtype)
    diff = np.full_like(x, -1)
    floor = np.where(abs(x) < 8, 0.5, 0) * (op.name in CROSSING)
    assert_accurate(op, x, dnn.eltwise_backward(diff, x, op), reference.eltwise_backward(diff, x, op), floor)


def test_odd_functions_keep_the_sign_of_zero(host):
    for op in (post.tanh(), post.sqrt(), post.round(), post.pow(7), ERF):
        assert np.signbit(dnn.eltwise(np.float32([0, -0.0] * 32), [op])).tolist() == [False, True] * 32, op


@pytest.mark.parametrize("op", [*EXACT, "div"])
def test_binary_ops_are_those_of_numpy_on_special_values(engine, op):
    """With NaN on either side, in whole vectors and in the tail."""
    values = np.float32([0, -0.0, 1e-45, 1, -1, 3, 3e38, -3e38, np.inf, -np.inf, np.nan])
    a, b = (grid.ravel() for grid in np.meshgrid(values, values))
    function = {"max": np.maximum, "min": np.minimum, "div": np.divide}.get(op) or EXACT[op]
    got, want = dnn.to_numpy(dnn.binary(op, engine.array(a), engine.array(b))), function(a, b)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(got, want)


def extremes(dtype):
    near = {
        sign * 2**power + step
        for power in (0, 7, 16, 24, 31, 32, 53, 63, 64)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    }
    return sorted(n for n in near | {3037000499, 3037000500} if dtype.lowest <= n <= dtype.highest)


def check_integers(engine, op, left, right, result):
    pairs = [(a, b) for a in extremes(left) for b in extremes(right)]
    a, b = (
        engine.array(np.array(side, t.dtype)) for side, t in zip(zip(*pairs, strict=True), (left, right), strict=True)
    )
    want = [min(max(int(EXACT[op](*pair)), result.lowest), result.highest) for pair in pairs]
    assert dnn.to_numpy(dnn.binary(op, a, b, dtype=result)).tolist() == want


@pytest.mark.parametrize("op", ["add", "sub", "mul", "min", "gt", "eq"])
@pytest.mark.parametrize(
    "types",
    [(dnn.u8, dnn.s8, dnn.u8), (dnn.s32,) * 3, (dnn.u32,) * 3, (dnn.u64,) * 3, (dnn.u64, dnn.s64, dnn.s64)],
    ids=str,
)
def test_integers_are_exact_and_saturate(host, op, types):
    check_integers(host, op, *types)


@pytest.mark.parametrize("op", ["add", "mul", "max", "le"])
def test_s64_is_exact_on_every_engine(engine, op):
    check_integers(engine, op, dnn.s64, dnn.s64, dnn.s64)


def test_a_number_is_not_cast_to_the_type_of_an_integer_array(host):
    x = np.uint8([0, 200, 255])
    assert dnn.binary("add", x, -100).tolist() == [0, 100, 155]
    assert dnn.binary("add", x, 1000).tolist() == [255] * 3
    assert dnn.binary("sub", 300, x).tolist() == [255, 100, 45]
    assert dnn.binary("lt", x, 256).tolist() == [True] * 3
    assert dnn.binary("eq", np.int64([2**62, 2**62 + 1]), 2**62 + 1).tolist() == [False, True]


def test_only_the_store_saturates(host):
    assert dnn.eltwise(np.int8([-128, 100]), [post.abs(), post.mul(3), post.sub(290)]).tolist() == [94, 10]
    assert dnn.eltwise(np.float16([60000]), [post.mul(4), post.div(8)]).tolist() == [30000]


def test_a_chain_of_32_runs_in_order(engine):
    random = np.random.default_rng(0)
    x, operands = random.integers(-9, 9, (3, 37)).astype(np.float32), random.integers(-9, 9, (8, 37)).astype(np.float32)

    def chain(upload):
        return [op for y in operands for op in (post.sub(upload(y)), post.abs(), post.linear(-2, 5), post.max(-7))]

    got = dnn.eltwise(engine.array(x), chain(engine.array))
    np.testing.assert_array_equal(dnn.to_numpy(got), reference.eltwise(x, chain(np.array)))


def arithmetic(x):
    return (2 - x) * (x + 1) / (3 + abs(x)) - -x + 1 / (x**2 + 1) + 2**x + abs(x) ** 1.5 + (+x)


def logic(x):
    inside = ((x > -2) & (x <= 1)) | (x == 3) | ~(x != -3)
    return dnn.math.select(inside, x, -1) + (x >= 2) * 4 - (x < 0) + dnn.math.select(x, 1, 2)


def functions(x):
    m = dnn.math
    return m.exp(m.minimum(x, 2)) + m.log(m.maximum(x, 1)) + m.tanh(x) * m.erf(x) + m.sqrt(abs(x)) + m.round(x)


@pytest.mark.parametrize("function", [arithmetic, logic, functions])
def test_a_custom_op_computes_what_its_function_does_in_numpy(engine, function):
    x = np.arange(-4, 4, 0.125)
    got = dnn.eltwise(engine.array(x.astype(np.float32)), [post.custom(function)])
    np.testing.assert_allclose(dnn.to_numpy(got), function(x), rtol=1e-6, atol=2e-6)


def test_a_custom_op_may_be_a_constant_or_a_comparison(host):
    x = np.float32([-1, 2])
    assert dnn.eltwise(x, [post.custom(lambda x: 3)]).tolist() == [3, 3]
    assert dnn.eltwise(x, [post.custom(lambda x: x > 0), post.mul(5)]).tolist() == [0, 5]


def test_a_custom_op_fuses_into_a_convolution(host):
    got = dnn.conv(np.ones((1, 2, 3), np.uint8), np.ones((1, 2, 2), np.int8), post=[post.custom(lambda x: x / 8)])
    assert got.tolist() == [[[0.5, 0.5]]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x > 0 else 0, "branches"),
        (lambda x: max(x, 0), "branches"),
        (lambda x: math.exp(x), "math module"),
        (lambda x: np.modf(x), "numpy.modf"),
        (lambda x: np.clip(x, 0, 1), "numpy.clip"),
        (lambda x: x + np.ones(3), "ndarray"),
        (lambda x: x << 2, "left_shift"),
        (lambda x: x.sum(), "sum"),
        (lambda x: None, "NoneType"),
        (lambda x, y: x, "argument"),
    ],
)
def test_what_a_custom_op_cannot_use_is_named(function, message):
    with pytest.raises(TypeError, match=f"{message}.*dnn.math"):
        post.custom(function)


def test_a_custom_op_is_known_by_its_code_and_the_values_that_it_closes_over(host):
    def scaling(factor):
        return post.custom(lambda x: x * factor)

    x, settings = np.float32([3]), {"shift": 1}
    assert scaling(2) == scaling(2) == pickle.loads(pickle.dumps(scaling(2)))
    assert [dnn.eltwise(x, [scaling(factor)]).item() for factor in (2, 5, 2)] == [6, 15, 6]

    def shifted(x):
        return x + settings["shift"]

    before = post.custom(shifted)
    settings["shift"] = 2
    assert [dnn.eltwise(x, [op]).item() for op in (before, post.custom(shifted))] == [4, 5]
