"""The reference loses no digit of an integer, and compares numbers with floats as NumPy does."""

import math

import numpy as np
import pytest

from gpudnn import post
from gpudnn import reference as ref

TIMES = np.int64([1700000000, 1700000001, 1700000050])


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8"])
def test_sums_of_integer_products_are_exact(dtype):
    top, low = int(np.iinfo(dtype).max), int(np.iinfo(dtype).min)
    x, w = np.array([[[top, low + 1, top - 2]]], dtype), np.array([[[top - 1, 3]]], dtype)
    (a, b, c), (u, v) = x.ravel().tolist(), w.ravel().tolist()
    assert ref.conv(x, w, np.int64([5])).tolist() == [[[a * u + b * v + 5, b * u + c * v + 5]]]
    assert ref.conv(x, w, padding=[(1, 0)], padding_mode="circular")[0, 0, 0] == c * u + a * v
    spread = [[[a * u, a * v + b * u, b * v + c * u, c * v]]]
    assert ref.conv_transpose(x, w).tolist() == ref.conv_backward_data(x, w, (1, 1, 4)).tolist() == spread
    diff_weights, diff_bias = ref.conv_backward_weights(x, w, (1, 1, 2))
    assert (diff_weights.tolist(), diff_bias.tolist()) == ([[[a * u + b * v, b * u + c * v]]], [u + v])
    assert ref.matmul(x[0, 0, :2], w[0, 0], post=[post.sub(1)]).tolist() == a * u + b * v - 1


def test_an_integer_is_compared_with_a_float_exactly():
    assert ref.binary("gt", TIMES, 1700000000.5).tolist() == [0, 1, 1]
    near = np.int64([2**62 - 1, 2**62, 2**62 + 1])
    assert ref.binary("lt", np.float32([2**62]), near).tolist() == [0, 0, 1]
    assert ref.eltwise(near, [post.eq(2.0**62)]).tolist() == [0, 1, 0]
    assert ref.binary("ne", near, math.nan).tolist() == [1, 1, 1]


def test_a_clamp_keeps_the_digits_of_an_integer():
    assert ref.eltwise(np.int64([-3, 2**62 + 1]), [post.clip(0, math.inf)]).tolist() == [0, 2**62 + 1]
    assert np.isnan(ref.binary("max", np.int64([2**62 + 1]), math.nan)).all()


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_a_number_is_rounded_to_the_type_of_the_floats_that_it_is_compared_with(dtype):
    x = np.array([0.1], dtype)
    assert ref.binary("eq", x, 0.1) == ref.binary("eq", 0.1, x) == ref.eltwise(x, [post.abs(), post.eq(0.1)]) == 1
    assert ref.max_pool(x.reshape(1, 1, 1), (1,), post=[post.eq(0.1)]) == 1
    assert (
        ref.eltwise(x, [post.mul(np.ones(1)), post.eq(0.1)]) == ref.binary("eq", x, np.array([0.1])) == (dtype == "f8")
    )


def test_a_transposed_convolution_multiplies_no_inserted_zero():
    got = ref.conv_transpose(np.ones((1, 1, 2)), np.array([[[math.nan, 1, 2]]]), stride=2)
    np.testing.assert_array_equal(got, [[[math.nan, 1, math.nan, 1, 2]]])
