"""The measure that says whether a result matches the reference must pass rounding, and nothing more."""

from math import inf, nan

import numpy as np
import pytest

from gpudnn import reference as ref
from gpudnn.descriptors import types as t

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def passes(got, want, dtype, **options):
    return ref.error(ref.convert(got, dtype), want, dtype, **options) <= ref.tolerance(dtype)


@pytest.mark.parametrize("dtype", t.ALL_TYPES, ids=repr)
def test_the_rounded_reference_has_no_error(dtype):
    for want in (np.array([-inf, -1e300, -2.3, 0, 1e-300, 0.7, 300, inf, nan]), np.zeros((0, 2)), np.array(1.3)):
        assert ref.error(ref.convert(want, dtype), want, dtype) == 0


@pytest.mark.parametrize("dtype", [t.bf16, t.f8_e5m2, t.f8_e4m3, t.e8m0, t.f4_e2m1], ids=repr)
def test_a_neighbouring_code_is_a_mismatch(dtype):
    want = np.array([2.0])
    code = ref.convert(want, dtype).view(f"u{dtype.dtype.itemsize}")
    for neighbour in (code - 1, code + 1):
        assert not passes(neighbour.view(dtype.dtype), want, dtype)


def test_float32_accumulation_passes_and_a_lost_term_does_not():
    terms = np.random.default_rng(0).normal(size=(7000, 200)).astype(np.float32)
    want = terms.sum(axis=0, dtype=np.float64)
    assert passes(terms.cumsum(axis=0)[-1], want, t.f32)
    assert not passes(terms.cumsum(axis=0)[-2], want, t.f32)
    assert not passes(terms.cumsum(axis=0)[-1], want, t.f64)


@pytest.mark.parametrize("fault", [1e-3, inf, nan])
def test_one_wrong_element_is_a_mismatch_even_beside_an_outlier(fault):
    want = np.random.default_rng(0).normal(size=600_000)
    want[0] = 1e30
    got = want.copy()
    got[-1] += fault
    assert not passes(got, want, t.f32)
    assert not passes(want, got, t.f32)


def test_integers_may_differ_only_near_a_boundary():
    assert passes([100, 3], [100.500001, 3.2], t.u8)
    assert not passes([100, 3], [100.6, 3.2], t.u8)
    assert not passes([10**9 + 1], [10**9], t.s32)
    assert passes([10**9 + 1], [10**9], t.s32, exact=False)
    assert not passes([2**60], [2**60 + 1], t.s64)
    assert not passes([False], [1e-30], t.boolean)


def test_scale_allows_for_cancellation():
    assert not passes([1e-7], [0.0], t.f32)
    assert passes([1e-7], [0.0], t.f32, scale=1)


def test_a_result_of_another_shape_or_type_is_refused():
    for got in (np.zeros(1, np.float32), np.zeros(2, np.float16)):
        with pytest.raises(ValueError, match=r"expected a float32 result of shape \(2,\)"):
            ref.error(got, np.zeros(2), t.f32)
