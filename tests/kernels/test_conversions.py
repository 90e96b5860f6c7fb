"""Conversion between types: nearest even, once, and saturating where there is no infinity."""

import math
from fractions import Fraction

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import reference
from gpudnn.descriptors.types import ALL_TYPES

NARROW = [dtype for dtype in ALL_TYPES if dtype.bits <= 16 and dtype is not dnn.boolean]
ML_FLOATS = [dtype for dtype in NARROW if dtype.is_float and dtype.numpy_name]
INTEGERS = [dtype for dtype in ALL_TYPES if dtype.kind in ("signed", "unsigned")]
E3M0 = [0, 0.25, 0.5, 1, 2, 4, 8, 16]

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")


def converted(engine, values, dtype):
    if not engine.device.has_f64 and dnn.f64 in (dtype, dnn.describe(values).dtype):
        pytest.skip("the device has no f64")
    return dnn.to_numpy(dnn.reorder(engine.array(values), dtype=dtype))


def assert_same(got, want):
    """Equal values with equal signs, or NaN in both."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[want == want], np.signbit(want)[want == want])


def every_code(dtype):
    codes = np.arange(2**dtype.bits, dtype=np.uint16 if dtype.bits == 16 else np.uint8)
    raw = codes[::2] | codes[1::2] << 4 if dtype.bits == 4 else codes.view(np.uint8)
    return dnn.Tensor(dnn.Desc(codes.shape, dtype), raw)


def every_value(dtype):
    """In the order of their codes, as ml_dtypes reads them."""
    if dtype is dnn.f4_e3m0:
        return np.array([*E3M0, *np.negative(E3M0)])
    return np.arange(2**dtype.bits).astype(f"u{dtype.dtype.itemsize}").view(dtype.dtype).astype(np.float64)


def finite_values(dtype):
    values = every_value(dtype)
    return np.unique(values[np.isfinite(values)])


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_every_code_widens_exactly(engine, dtype):
    assert_same(converted(engine, every_code(dtype), dnn.f32), every_value(dtype))


@pytest.mark.parametrize("source", NARROW, ids=str)
def test_every_code_goes_straight_to_other_narrow_types(host, source):
    start = NARROW.index(source)
    for target in (NARROW[(start + step) % len(NARROW)] for step in (3, 7)):
        assert_same(converted(host, every_code(source), target), reference.convert(every_value(source), target))


@pytest.mark.parametrize("dtype", ML_FLOATS, ids=str)
def test_f32_rounds_as_in_ml_dtypes_at_every_boundary(engine, dtype):
    values = finite_values(dtype)
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    x = np.concatenate([points, np.nextafter(points, np.float32(np.inf)), np.nextafter(points, np.float32(-np.inf))])
    x = x[(x >= values[0]) & (x <= values[-1])]
    if dtype is dnn.e8m0:  # releases of ml_dtypes disagree between its two least values, where f32 is subnormal
        x = x[(x == values[0]) | (x >= values[1])]
    assert_same(converted(engine, x, dtype), x.astype(dtype.dtype))


def test_e3m0_ties_go_to_the_even_code(engine):
    ties = np.float32([0.125, 0.375, 0.75, 1.5, 3, 6, 12])
    x = np.concatenate([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(99))])
    want = np.array([0, 0.5, 0.5, 2, 2, 8, 8, *E3M0[:-1], *E3M0[1:]])
    assert_same(converted(engine, np.concatenate([x, -x]), dnn.f4_e3m0), np.concatenate([want, -want]))


@pytest.mark.parametrize(
    ("dtype", "beyond", "stored", "nan"),
    [
        (dnn.f16, 65520, math.inf, math.nan),
        (dnn.bf16, 2.0**128 - 2.0**119, math.inf, math.nan),
        (dnn.f8_e5m2, 61440, math.inf, math.nan),
        (dnn.f8_e4m3, 465, 448, math.nan),
        (dnn.f4_e2m1, 7, 6, 0),
        (dnn.f4_e3m0, 24, 16, 0),
    ],
    ids=str,
)
def test_floats_overflow_or_saturate(engine, dtype, beyond, stored, nan):
    large = np.float32([beyond, np.finfo(np.float32).max, np.inf])
    nans = np.uint32([0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF]).view(np.float32)
    got = converted(engine, np.concatenate([large, -large, nans]), dtype).astype(np.float64)
    np.testing.assert_array_equal(got, [stored] * 3 + [-stored] * 3 + [nan] * 5)


def test_e8m0_rounds_to_the_nearer_of_its_two_least_values(engine):
    x = np.float32([1.01, 1.25, 1.49, 1.51, 1.75, 1.99]) * np.float32(2.0**-127)
    assert_same(converted(engine, x, dnn.e8m0), [2.0**-127] * 3 + [2.0**-126] * 3)


def test_e8m0_saturates_at_both_ends(engine):
    x = np.float32([0, -1, -np.inf, 1e-45, 3.4e38, np.inf, np.nan, 1, 1, 1, 1])
    assert_same(converted(engine, x, dnn.e8m0), [2.0**-127] * 4 + [2.0**127] * 2 + [np.nan] + [1] * 4)


@pytest.mark.parametrize("dtype", [dnn.f16, dnn.bf16, dnn.f8_e4m3, dnn.f4_e2m1], ids=str)
def test_f64_is_rounded_once(engine, dtype):
    """By way of f32, each of these would become a tie, and half would then go the wrong way."""
    values = finite_values(dtype)
    ties = (values[1:] + values[:-1]) / 2
    got = converted(engine, np.concatenate([np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)]), dtype)
    np.testing.assert_array_equal(got.astype(np.float64), np.concatenate([values[:-1], values[1:]]))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (dnn.s64, dnn.bf16),
        (dnn.u64, dnn.bf16),
        (dnn.s32, dnn.bf16),
        (dnn.s64, dnn.f32),
        (dnn.u64, dnn.f32),
        (dnn.u64, dnn.f64),
    ],
    ids=str,
)
def test_wide_integers_are_rounded_once(engine, source, target):
    x, want = [], []
    for power in range(target.mantissa + 3, source.highest.bit_length()):
        step = 1 << power - target.mantissa
        for below in (1 << power, (1 << power) + step):
            x += [below + step // 2 - 1, below + step // 2, below + step // 2 + 1]
            want += [below, below + step * (below // step % 2), below + step]
    signs = [1, -1] if source.lowest else [1]
    got = converted(engine, np.array([sign * n for sign in signs for n in x], source.dtype), target)
    assert [int(n) for n in got.astype(np.float64)] == [sign * n for sign in signs for n in want]


@pytest.mark.parametrize(
    ("source", "target"),
    [*((dnn.f32, target) for target in INTEGERS), *((dnn.f64, target) for target in (dnn.s32, dnn.s64, dnn.u64))],
    ids=str,
)
def test_floats_round_to_even_and_saturate_in_integers(engine, source, target):
    edges = np.array([2.0**power for power in range(66)] + [target.highest, target.highest - 0.5], source.dtype)
    sizes = np.concatenate([np.arange(0, 260, 0.25), edges, np.nextafter(edges, edges * 0), [0.49999997, 3e38]])
    x = np.concatenate([sizes, -sizes]).astype(source.dtype)
    want = [min(max(round(Fraction(float(n))), target.lowest), target.highest) for n in x]
    got = converted(engine, np.concatenate([x, np.array([np.nan, np.inf, -np.inf], source.dtype)]), target)
    assert [int(n) for n in got] == [*want, 0, target.highest, target.lowest]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (dnn.s64, dnn.u64),
        (dnn.u64, dnn.s64),
        (dnn.s64, dnn.s32),
        (dnn.u32, dnn.s32),
        (dnn.s32, dnn.u64),
        (dnn.u64, dnn.s4),
    ],
    ids=str,
)
def test_integers_saturate(host, source, target):
    near = {sign * 2**power + step for power in range(65) for sign in (1, -1) for step in (-1, 0, 1)}
    x = sorted(n for n in near if source.lowest <= n <= source.highest)
    got = converted(host, np.array(x, source.dtype), target)
    assert [int(n) for n in got] == [min(max(n, target.lowest), target.highest) for n in x]


def test_anything_but_zero_is_true(engine):
    x = np.float32([0, -0.0, 1e-45, 0.25, -3, 256, np.inf, np.nan])
    assert converted(engine, x, dnn.boolean).view(np.uint8).tolist() == [0, 0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("dtype", [dnn.f16, dnn.f8_e4m3, dnn.f4_e3m0], ids=str)
def test_a_copy_keeps_every_bit_of_a_nan(host, dtype):
    codes = every_code(dtype)
    np.testing.assert_array_equal(dnn.reorder(codes, out=dnn.Tensor(codes.desc, ~codes.raw)).raw, codes.raw)


def test_quantizing_rounds_before_it_adds_the_zero_point(engine):
    x = engine.array(np.float32([1, 3, -1, 507, 509, -5, 1e9, 0]))
    got = dnn.reorder(x, dtype=dnn.u8, quant=dnn.Quant(dst_scale=2, dst_zero_point=1))
    assert dnn.to_numpy(got).tolist() == [1, 3, 1, 255, 255, 0, 255, 1]
