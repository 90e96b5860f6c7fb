"""Weights that are not finite, long strides, and windows far outside the data, in every implementation."""

from contextlib import suppress

import hardware
import numpy as np
import pytest
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import post

RNG = np.random.default_rng(0)


def data(shape, layout=None, dtype=dnn.f32):
    return stored(RNG.integers(1, 4, shape), dtype, layout)


def check_each(call, engine, names):
    """Of the implementations in `names`, those that this engine has."""
    ran = []
    for impl in names:
        with suppress(dnn.Unsupported):
            call.check(engine, impl, tolerance=1e-4 if impl == "winograd" else None)
            ran.append(impl)
    assert ran


GEMMS = ["via_reorder", "overlap_add", "general"]


@pytest.mark.parametrize(
    ("weights", "layout", "keywords", "names"),
    [
        ((4, 5, 4, 4), "axb", {"stride": 2, "padding": 1}, GEMMS),
        ((4, 5, 3, 2), "abx", {"stride": (1, 3), "dilation": (1, 2), "groups": 2}, GEMMS),
        ((4, 1, 3, 3), "axb", {"groups": 4}, ["depthwise"]),
        ((4, 1, 3, 3), "abx", {"groups": 4}, ["depthwise"]),
        ((4, 5, 3, 3), "axb", {"math": "fast"}, ["winograd", "tiled"]),
    ],
    ids=["strided", "dilated groups", "depthwise", "depthwise rows", "fast"],
)
def test_a_weight_that_is_not_finite_reaches_only_its_own_outputs(every_engine, weights, layout, keywords, names):
    values = RNG.integers(1, 4, weights).astype(np.float32)
    values[0, 0, 0, 0], values[-1, -1, -1, -1] = np.nan, np.inf
    operands = data((2, 4, 5, 6), layout), stored(values)
    call = make_call("conv_transpose", *operands, **keywords, post=[post.sum()], layout=layout)
    (expected,) = call.expected
    assert np.isnan(expected[:, 0]).any() and np.isfinite(expected[:, 0, -1]).all()
    assert np.isinf(expected[:, -1]).any() and np.isfinite(expected[:, -1, 0]).all()
    check_each(call, every_engine, names)


def test_so_does_one_in_a_split_data_gradient(every_engine):
    values = RNG.integers(1, 4, (17_000, 2, 2)).astype(np.float32)
    values[5, 0, 0] = np.nan
    call = make_call("conv_backward_data", data((1, 17_000, 2), "axb"), stored(values), (1, 2, 3), layout="axb")
    assert np.isnan(call.expected[0][0, 0]).tolist() == [True, True, False]
    call.check(every_engine)


LONG_STRIDES = {
    "3-D": ((1, 4, 4, 4, 4), (4, 1, 12, 12, 12), "abx", {"stride": 12}),
    "audio": ((1, 64, 50), (64, 1, 4096), "abx", {"stride": 2048}),
    "gaps": ((2, 6, 3, 4), (6, 9, 3, 11), "axb", {"stride": (7, 5), "padding": (1, 4), "groups": 2}),
    "in place": ((2, 6, 3, 4), (6, 16, 2, 3), "axb", {"stride": (2, 3), "groups": 2}),
}


@pytest.mark.parametrize("name", LONG_STRIDES)
def test_a_long_stride_takes_few_launches(every_engine, name):
    src, weights, layout, keywords = LONG_STRIDES[name]
    bias = data((weights[1] * keywords.get("groups", 1),))
    call = make_call("conv_transpose", data(src, layout), data(weights), bias, **keywords, layout=layout)
    for engine in every_engine, hardware.HOPPER, hardware.INTEL:
        primitive = call.primitive(engine)
        assert primitive.impl == "overlap_add" and len(primitive.plan.launches) <= 5
    call.check(every_engine)


FAR = 10**7
EXTREMES = {
    "cropped away": {"padding": [(3, -3), (1, 0)]},
    "sparse": {"padding": [(FAR, FAR), (2**31 - 1, 2**31 - 1)], "stride": (FAR, 2**31 - 1)},
}


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.parametrize("function", ["conv", "conv_backward_data", "conv_backward_weights"])
def test_extreme_cropping_and_padding(every_engine, function, name):
    src, weights, keywords = data((2, 3, 2, 4), "axb"), data((5, 3, 2, 2)), EXTREMES[name]
    diff = data(make_call("conv", src, weights, **keywords).out.shape, "axb")
    operands = {"conv": (src, weights), "conv_backward_data": (diff, weights, src.shape)}
    call = make_call(function, *operands.get(function, (src, diff, weights.shape)), **keywords)
    assert (
        sum(call.primitive(every_engine, "tiled" if every_engine.device.is_gpu else None).plan.scratch.values()) < 1e5
    )
    check_each(call, every_engine, ["tiled" if every_engine.device.is_gpu else "register_tile", "general"])
