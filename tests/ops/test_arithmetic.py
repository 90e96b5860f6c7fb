"""The numerical rules of a chain: exact integers, exact comparisons, and no step less precise than its result."""

import math
import operator
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from gpudnn.kernels.language.records import uses_type

import gpudnn as dnn
from gpudnn import Desc, ops, post, reference
from gpudnn.descriptors.numbers import rounded_to_odd
from gpudnn.planning.planner import plan

TIMES = np.int64([1700000000, 1700000001, 1700000050])
COMPARISONS = ["ge", "gt", "le", "lt", "eq", "ne"]


def run(engine, function, *arguments, **keywords):
    arguments = [engine.array(x) if isinstance(x, np.ndarray) else x for x in arguments]
    return dnn.to_numpy(function(*arguments, **keywords))


def extremes(dtype):
    near = [0, 1, 2**24, 2**24 + 1, 2**53, 2**53 + 1, 2**62 + 1, dtype.highest - 1, dtype.highest]
    values = {sign * x for x in near for sign in (1, -1)} | {dtype.lowest}
    return sorted(x for x in values if dtype.lowest <= x <= dtype.highest)


FLOATS = [0.0, 0.5, 1 - 2.0**-40, 2.0**24, 2.0**31, 2.0**53, 2.0**62, 2.0**63, 2.0**64, 1e30, math.inf]
FLOATS = [*FLOATS, *(-x for x in FLOATS), math.nan]


@pytest.mark.parametrize(("dtype", "op"), [(dnn.u8, "gt"), (dnn.s32, "le"), (dnn.s64, "lt"), (dnn.u64, "eq")], ids=str)
def test_an_integer_compares_exactly_with_a_float_number(every_engine, dtype, op):
    values, test = extremes(dtype), getattr(operator, op)
    x = np.array(values, dtype.dtype)
    for number in FLOATS:
        assert run(every_engine, dnn.binary, op, x, number).tolist() == [test(n, number) for n in values], number
    assert run(every_engine, dnn.binary, op, 0.5, x).tolist() == [test(0.5, n) for n in values]


@pytest.mark.parametrize(
    ("dtype", "floating", "op"),
    [(dnn.s32, "f4", "ge"), (dnn.s64, "f4", "ne"), (dnn.s64, "f8", "gt"), (dnn.u64, "f8", "le")],
    ids=str,
)
def test_an_integer_compares_exactly_with_a_float_array(every_engine, dtype, floating, op):
    x, y = np.array(extremes(dtype), dtype.dtype)[:, None], np.array(FLOATS, floating)
    want = [[getattr(operator, op)(a, b) for b in y.tolist()] for a in x.ravel().tolist()]
    assert run(every_engine, dnn.binary, op, x, y).tolist() == want


def test_exact_comparisons_need_no_f64(host):
    device = replace(host.device, has_f64=False)
    for other in (0.5, Desc((3,), dnn.f32)):
        (launch,) = plan(ops.Binary("gt", dnn.describe(TIMES), other, has_f64=False), device).plan.launches
        assert not uses_type(launch.kernel.structure, dnn.f64)


def test_an_exact_intermediate_compares_exactly_too(host):
    assert dnn.eltwise(np.int64([2**62, 2**62 + 1]), [post.mul(4), post.gt(2.0**64)]).tolist() == [False, True]
    assert dnn.eltwise(TIMES, [post.custom(lambda x: x > 1700000000.5)]).tolist() == [0, 1, 1]


@pytest.mark.parametrize("dtype", [dnn.f32, dnn.f16, dnn.bf16, dnn.f8_e5m2], ids=str)
def test_a_number_takes_the_type_of_the_float_array_that_it_is_compared_with(engine, dtype):
    x = reference.convert([0.1], dtype)
    assert run(engine, dnn.binary, "ge", x, 0.1).item() and run(engine, dnn.binary, "le", 0.1, x).item()
    assert run(engine, dnn.eltwise, x, [post.relu(), post.eq(0.1)], dtype=dnn.f64).item() == 1
    assert run(engine, dnn.eltwise, x, [post.custom(lambda v: v == 0.1)], dtype=dnn.f32).item() == 1


def test_such_a_number_is_rounded_only_once():
    random = np.random.default_rng(0)
    ties = (random.integers(1024, 2048, 300) + 0.5) * 2.0 ** random.integers(-30, 4, 300)
    for number in [*(ties * (1 + 2.0**-40)), *(ties * (1 - 2.0**-40)), *ties, 1e-50, -1e60, 0.0]:
        with np.errstate(over="ignore"):
            assert np.float16(np.float32(rounded_to_odd(number, dnn.f32))) == np.float16(number)


def test_a_clamp_leaves_wide_integers_as_they_are(engine):
    x = np.int64([-5, 1700000001, 2**62 + 1])
    assert run(engine, dnn.eltwise, x, [post.clip(0, math.inf)], dtype=dnn.s64).tolist() == [0, 1700000001, 2**62 + 1]
    assert run(engine, dnn.binary, "min", x, 2.5, dtype=dnn.s64).tolist() == [-5, 2, 2]
    assert run(engine, dnn.binary, "max", x, math.nan, dtype=dnn.s64).tolist() == [0, 0, 0]


def test_no_step_is_less_precise_than_its_result_or_its_integers(engine):
    assert run(engine, dnn.binary, "div", np.uint16([1]), 3, dtype="f8").item() == 1 / 3
    assert run(engine, dnn.binary, "div", np.float32([1]), 3, out=engine.array(np.zeros(1))).item() == 1 / 3
    assert run(engine, dnn.binary, "mul", np.uint8([3]), 1e9 / 7, dtype=dnn.s32).item() == round(3e9 / 7)
    assert run(engine, dnn.binary, "sub", TIMES, 1700000000.5).tolist() == [-0.5, 0.5, 49.5]
    assert run(engine, dnn.binary, "div", TIMES, 1, dtype=dnn.s64).tolist() == TIMES.tolist()


@pytest.mark.parametrize("dtype", [dnn.f64, dnn.f32, dnn.bf16, dnn.s64, dnn.u64], ids=str)
def test_a_product_of_more_than_64_bits_is_rounded_or_saturated_once(engine, dtype):
    random = np.random.default_rng(1)
    a, b = (random.integers(-(2**63), 2**63, 200) >> random.integers(0, 63, 200) for _ in range(2))
    a[:2], b[:2] = [2**53 + 1, (2**8 + 1 << 40) + 1], 2**40  # a tie of f64, and just past one of bf16
    want = reference.convert(a.astype(object) * b.astype(object), dtype)
    np.testing.assert_array_equal(run(engine, dnn.binary, "mul", a, b, dtype=dtype), want)


def test_large_intermediates_cancel_exactly(host):
    x = np.int64([2**62 + 1, -(2**63), 3])
    assert dnn.eltwise(x, [post.square(), post.custom(lambda v: v)], dtype="f8").tolist() == [2.0**124, 2.0**126, 9]
    assert dnn.binary("mul", x, 8, post=[post.sub(x)] * 7).tolist() == x.tolist()
    assert dnn.eltwise(np.int64([3, -(2**40)]), [post.square()] * 5).tolist() == [3**32, 2**63 - 1]


def test_a_new_number_needs_no_new_plan(engine, monkeypatch):
    x = engine.array(np.float32([1, 2]))

    def call(n):
        return dnn.binary("mul", x, n + 0.5, scales=(n, None), post=[post.linear(n / 7, n), post.max(-n)])

    call(5)
    monkeypatch.setattr("gpudnn.planning.planner.plan", None)
    for n in (6, 70, 8000):
        want = [float(v * n * Fraction(2 * n + 1, 2) * Fraction(n, 7) + n) for v in (1, 2)]
        np.testing.assert_allclose(dnn.to_numpy(call(n)), want, rtol=1e-6)


def test_the_sign_of_a_zero_reaches_the_kernel(engine):
    x = engine.array(np.float32([1]))
    assert [dnn.to_numpy(dnn.binary("div", x, zero)).item() for zero in (0.0, -0.0)] == [math.inf, -math.inf]


def test_a_custom_op_takes_arrays_and_numbers(every_engine):
    def blend(x, y, weight, limit):
        return np.where(abs(y) > limit, np.sin(x), x * weight + y % 2)

    x, y = np.linspace(-3, 3, 40, dtype="f4").reshape(5, 8), np.arange(-4, 4, dtype=np.int8)
    got = run(every_engine, dnn.eltwise, x, [post.custom(blend, every_engine.array(y), 0.25, 2)])
    np.testing.assert_allclose(got, blend(x, y, 0.25, 2), rtol=1e-6)
    np.testing.assert_allclose(got, reference.eltwise(x, [post.custom(blend, y, 0.25, 2)]), rtol=1e-6)


def test_where_broadcasts_and_promotes_its_values(every_engine):
    condition, a = np.float32([[0], [math.nan], [2]]), np.int64([2**62 + 1, -3])
    got = run(every_engine, dnn.where, condition, a, 7)
    np.testing.assert_array_equal(got, np.where(condition, a, 7), strict=True)
    assert run(every_engine, dnn.where, condition > 1, 0.5, -1, post=[post.relu()]).tolist() == [[0], [0], [0.5]]


@pytest.mark.parametrize("size", [1, 5, 33])
def test_the_spare_half_of_a_byte_is_zero(every_engine, size):
    out = dnn.Tensor(Desc((size,), dnn.s4), every_engine.array(np.full(size // 2 + 1, 0xFF, np.uint8)))
    dnn.reorder(every_engine.array(np.ones(size, np.int8)), out=out)
    assert dnn.to_numpy(out.raw).tolist() == [0x11] * (size // 2) + [0x01]


def test_a_number_keeps_its_fraction_beside_a_scaled_integer(engine):
    got = dnn.binary("gt", 2.5, engine.array(np.int32([4, 5])), scales=(None, 0.5))
    assert dnn.to_numpy(got).tolist() == [True, False]
