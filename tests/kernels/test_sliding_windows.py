"""The ways of depthwise convolution and pooling that random calls seldom take, such as very large windows."""

from contextlib import suppress

import numpy as np
import pytest
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import post

RNG = np.random.default_rng(0)


def data(shape, dtype=dnn.f32, layout=None):
    return stored(RNG.integers(0, 4, shape), dtype, layout)


def check(engine, call):
    assert call.primitive(engine).impl == "depthwise"
    call.check(engine)


@pytest.mark.parametrize(
    ("src", "weights", "layout", "keywords"),
    [
        ((2, 20, 19, 37), (20, 1, 11, 9), "axb", {"padding": "same"}),
        ((2, 3, 37, 40), (3, 1, 11, 9), "abx", {"padding": "same"}),
        ((1, 1, 50, 61), (1, 1, 10, 12), "abx", {"padding": 3, "stride": (2, 3), "dilation": (3, 2)}),
        ((2, 8, 300), (8, 1, 101), "axb", {"padding": 50}),
        ((2, 3, 300), (3, 1, 101), "abx", {"padding": 50}),
        ((2, 8, 300), (8, 1, 120), "abx", {"padding": 50}),
        ((1, 8, 6, 7, 9), (8, 1, 5, 5, 5), "axb", {"padding": 2}),
        ((2, 16, 9, 20), (16, 4, 5, 5), "axb", {"padding": 2}),
    ],
    ids=[
        "channels-last",
        "channels-first",
        "strided",
        "a prime length",
        "a prime row",
        "several pieces",
        "3-D",
        "small groups",
    ],
)
def test_a_large_window_takes_several_passes(every_engine, src, weights, layout, keywords):
    operands = data(src, layout=layout), data(weights), data(weights[:1])
    call = make_call("conv", *operands, groups=src[1] // weights[1], post=[post.abs()], layout=layout, **keywords)
    check(every_engine, call)


@pytest.mark.parametrize(("channels", "copies", "layout"), [(12, 2, "axb"), (5, 3, "abx"), (1, 4, "abx")])
def test_a_channel_feeds_several_outputs(every_engine, channels, copies, layout):
    src, weights = data((2, channels, 9, 20), dnn.u8, layout), data((channels * copies, 1, 3, 3), dnn.s8)
    quant = dnn.Quant(src_zero_point=data((channels,), dnn.s32))
    check(every_engine, make_call("conv", src, weights, groups=channels, padding=1, quant=quant, layout=layout))


@pytest.mark.parametrize(
    ("image", "kernel", "keywords"),
    [((20, 23), (10, 5), {"stride": 2, "padding": 3}), ((170,), (50,), {"dilation": 2, "padding": [(9, -3)]})],
)
def test_the_gradient_of_many_weights_takes_several_launches(host, image, kernel, keywords):
    src, shape = data((2, 3, *image)), (3, 1, *kernel)
    diff_dst = data(make_call("conv", src, data(shape), groups=3, **keywords).out.shape)
    make_call("conv_backward_weights", src, diff_dst, shape, groups=3, **keywords).check(host, "depthwise")


def test_a_window_past_the_limit_of_passes_goes_elsewhere(host):
    call = make_call("conv", data((1, 1, 34, 3, 40)), data((1, 1, 33, 2, 32)))
    assert call.primitive(host).impl != "depthwise"
    call.check(host)


@pytest.mark.parametrize(
    ("shape", "layout", "kernel", "keywords"),
    [
        ((2, 20, 15, 14), "axb", (13, 13), {"stride": 1, "padding": 6}),
        ((2, 3, 21, 40), "abx", (7, 9), {"stride": 1, "padding": 3}),
        ((2, 3, 31, 43), "abx", (6, 10), {"ceil_mode": True}),
    ],
    ids=["channels-last", "channels-first", "a long stride"],
)
@pytest.mark.parametrize(
    ("function", "option"), [("max_pool", {"return_indices": True}), ("avg_pool", {"count_include_pad": False})]
)
def test_a_large_pooling_window_takes_several_passes(every_engine, function, option, shape, layout, kernel, keywords):
    values = RNG.integers(-60, 0, shape).astype(np.float32)  # with ties, and below any fill of zero
    values.flat[::211] = np.nan
    call = make_call(function, stored(values, layout=layout), kernel, **keywords, **option, layout=layout)
    is_separable = function == "avg_pool" and "stride" in keywords
    assert call.primitive(every_engine).impl == ("separable" if is_separable else "vector")
    call.check(every_engine, "vector")


@pytest.mark.parametrize(("channels", "layout"), [(128, "axb"), (96, "axb"), (3, "abx")])
@pytest.mark.parametrize(("function", "option"), [("max_pool", {"return_indices": True}), ("avg_pool", {})])
def test_global_pooling_takes_bundles_and_the_rest(every_engine, function, option, channels, layout):
    src = stored(RNG.integers(-200, 0, (2, channels, 17, 19)), dnn.f32, layout)
    make_call(function, src, (17, 19), **option, layout=layout).check(every_engine)


def check_all(engine, call):
    """The default implementation, and every other that accepts."""
    call.check(engine)
    for impl in call.implementations:
        with suppress(dnn.Unsupported):
            call.check(engine, impl)


def pooling_calls(src, kernel, **geometry):
    """Both poolings, and both of their gradients."""
    largest = make_call("max_pool", src, kernel, **geometry, return_indices=True)
    diff_dst, indices = data(largest.out.shape, layout=src.desc.layout), stored(largest.expected[1])
    yield largest
    yield make_call("max_pool_backward", diff_dst, indices, src.shape, kernel, **geometry)
    yield make_call("avg_pool", src, kernel, **geometry, count_include_pad=False)
    yield make_call("avg_pool_backward", diff_dst, src.shape, kernel, **geometry, count_include_pad=False)


LONGEST = 2**31 - 1
EXTREMES = {
    "cropped by more than there is": {"padding": [(4, -4), (LONGEST, -LONGEST)], "stride": 1},
    "positions past 32 bits": {
        "padding": [(LONGEST, LONGEST), (2**29, LONGEST)],
        "stride": (LONGEST, 2**29),
        "dilation": (1, 2**28),
    },
}


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.each_engine
def test_extreme_windows(every_engine, name):
    if not every_engine.device.is_gpu and ("32 bits" in name or every_engine.name != "host"):
        pytest.skip("the CPU engines share their indexing, which has 64 bits")
    src, geometry = stored(RNG.integers(1, 9, (2, 4, 3, 4)), dnn.f32, "axb"), EXTREMES[name]
    for call in pooling_calls(src, (2, 2), **geometry):
        check_all(every_engine, call)
    weights = data((4, 1, 2, 2))
    depthwise = make_call("conv", src, weights, groups=4, **geometry)
    depthwise.check(every_engine, "depthwise")
    diff_dst = data(depthwise.out.shape)
    gradient = make_call("conv_backward_weights", src, diff_dst, weights.shape, groups=4, **geometry)
    gradient.check(every_engine, "depthwise")


def test_a_window_far_larger_than_the_image_visits_only_the_image(engine):
    """Tap by tap, each of these would take hours."""
    x = RNG.permutation(32).reshape(1, 2, 4, 4).astype(np.float32)
    src, geometry = engine.array(x), {"kernel": (40000, 40000), "stride": 1000, "padding": 39000}
    largest, indices = dnn.max_pool(src, **geometry, return_indices=True)
    mean = dnn.avg_pool(src, **geometry, count_include_pad=False)
    for pooled, want in ((largest, x.max((2, 3))), (mean, x.mean((2, 3)))):
        np.testing.assert_array_equal(dnn.to_numpy(pooled), np.broadcast_to(want[..., None, None], (1, 2, 39, 39)))
    ones = engine.array(np.ones((1, 2, 39, 39), np.float32))
    gradient = dnn.to_numpy(dnn.max_pool_backward(ones, indices, x.shape, **geometry))
    np.testing.assert_array_equal(gradient, (x == x.max((2, 3), keepdims=True)) * 39 * 39)


def test_a_pooling_gradient_tries_taps_where_they_are_fewer_than_windows(host):
    for call in pooling_calls(data((1, 2, 40, 30)), (3, 2), stride=(2, 1), dilation=(9, 20), padding=(9, 5)):
        call.check(host, "general")


@pytest.mark.parametrize(
    ("kernel", "keywords", "impl"),
    [
        ((5, 5), {"stride": 1, "padding": [(2, 1), (0, 4)], "count_include_pad": False}, "pooling"),
        ((3, 2), {"stride": 1, "padding": 1, "dilation": (2, 3)}, "pooling"),
        ((9, 12), {}, "global"),
    ],
)
def test_the_gradient_of_an_average_is_a_pooling_or_a_broadcast(host, kernel, keywords, impl):
    shape = make_call("avg_pool", data((2, 3, 9, 12)), kernel, **keywords).out.shape
    call = make_call("avg_pool_backward", data(shape), (2, 3, 9, 12), kernel, **keywords)
    assert call.primitive(host).impl == impl
    call.check(host)


@pytest.mark.parametrize("impl", [None, "general"])
def test_a_convolution_may_crop_more_than_there_is(every_engine, impl):
    make_call("conv", data((2, 3, 1, 4)), data((2, 3, 1, 1)), padding=[(2, -2), 0]).check(every_engine, impl)


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "layout", "kernel", "keywords"),
    [
        ("min_pool", (2, 3, 20, 70), dnn.f16, "axb", (9, 8), {"padding": [(11, 0), (2, 9)]}),
        ("avg_pool", (2, 2, 20, 70), dnn.f32, "abx", (9, 33), {"padding": "same", "count_include_pad": False}),
        ("max_pool", (1, 40, 9, 12), dnn.s8, "axb", (1, 9), {"padding": (0, 14), "padding_mode": "symmetric"}),
    ],
)
def test_a_window_with_stride_1_is_separated(every_engine, name, shape, dtype, layout, kernel, keywords):
    src = stored(RNG.integers(-99, 99, shape), dtype, layout)
    call = make_call(name, src, kernel, stride=1, layout=layout, **keywords)
    call.check(every_engine, "separable")


@pytest.mark.parametrize("mode", ["symmetric", "circular"])
def test_pooling_pads_with_the_image(host, mode):
    src, window = stored(RNG.integers(-99, 99, (1, 2, 7, 20)), dnn.f32), {"padding": 3, "ceil_mode": True}
    make_call("min_pool", src, (3, 4), stride=2, padding_mode=mode, **window).check(host)
    with pytest.raises(ValueError, match=f"return_indices needs padding_mode 'zeros', got '{mode}'"):
        dnn.max_pool(np.ones((1, 1, 4)), (2,), padding_mode=mode, return_indices=True)


@pytest.mark.parametrize("dtype", [dnn.f16, dnn.bf16, dnn.u8])
def test_padding_never_wins_a_minimum(host, dtype):
    src = stored(RNG.integers(1, 99, (1, 8, 7, 9)), dtype, "axb")
    make_call("min_pool", src, (3, 3), stride=2, padding=1, return_indices=dtype is dnn.u8).check(host)


@pytest.mark.parametrize("layout", ["abx", "axb"])
def test_an_index_outside_the_plane_writes_nothing(engine, layout):
    indices, out = np.int64([[[0, 4], [-1, 3]], [[2**40, 2], [1, -(2**63)]]]), np.zeros((2, 2, 4), np.float32)
    out[0, 0, 0] = out[0, 1, 3] = out[1, 0, 2] = out[1, 1, 1] = 1
    gradient = engine.array(np.ones(indices.shape, np.float32))
    result = dnn.max_pool_backward(gradient, engine.array(indices), out.shape, (2,), layout=layout)
    np.testing.assert_array_equal(dnn.to_numpy(result), out)


@pytest.mark.parametrize(
    ("sizes", "kernel", "layout", "keywords"),
    [
        ((40,), (7,), "abx", {"stride": 2, "padding": [(5, -2)], "ceil_mode": True}),
        ((7, 23), (3, 2), "axb", {"stride": (1, 2), "dilation": (2, 3), "padding": [(1, 2), (3, -1)]}),
        ((4, 5, 11), (2, 4, 6), "abx", {"stride": 1, "padding": [(0, -1), (2, -1), (3, 3)]}),
    ],
    ids=["1-D", "dilated", "3-D"],
)
def test_of_random_indices_only_the_taps_count(engine, sizes, kernel, layout, keywords):
    shape = (9, 3, *sizes)
    pooled = make_call("max_pool", data(shape), kernel, **keywords).out.shape
    indices = stored(RNG.integers(-2, np.prod(sizes) + 2, pooled), dnn.s64, layout)
    call = make_call("max_pool_backward", data(pooled, layout=layout), indices, shape, kernel, **keywords)
    call.check(engine, None if engine.device.is_gpu else "scatter")


@pytest.mark.parametrize(
    ("name", "layout", "window", "keywords"),
    [
        ("conv", "abx", (19, 1, 3, 5), {"groups": 19, "padding_mode": "reflect", "padding": [(1, 2), (3, 1)]}),
        ("conv", "axb", (19, 1, 5, 5), {"groups": 19, "padding_mode": "circular", "padding": 2}),
        ("conv", "abx", (3, 19, 3, 3), {"padding_mode": "replicate", "padding": 1, "stride": (1, 2)}),
        ("avg_pool", "abx", (3, 3), {"padding_mode": "symmetric", "padding": 1, "stride": 2, "ceil_mode": True}),
        ("max_pool", "axb", (3, 3), {"padding_mode": "reflect", "padding": 1, "stride": 2}),
    ],
)
def test_a_cpu_reads_the_border_in_place(engine, name, layout, window, keywords):
    random = np.random.default_rng(0)
    src = stored(9 * random.integers(-3, 4, (2, 19, 14, 62)), dnn.f32, layout)
    window = stored(random.integers(-3, 4, window), dnn.f32) if name == "conv" else window
    call = make_call(name, src, window, layout=layout, **keywords)
    assert engine.device.is_gpu or max(call.primitive(engine).plan.scratch.values(), default=0) < src.desc.nbytes
    call.check(engine)


@pytest.mark.parametrize("stride", [1, 5])
def test_a_block_of_scalars_visits_the_pieces_that_any_of_them_needs(every_engine, stride):
    """Most of the window lies in the padding, and is skipped."""
    src, weights = data((2, 8, 27 * stride)), data((8, 1, 200 * stride))
    check(every_engine, make_call("conv", src, weights, groups=8, padding=100 * stride, stride=stride))


def test_a_stride_of_three_gives_bytes_no_vector_of_twelve(gpu_engine):
    call = make_call("avg_pool_backward", data((1, 4, 24)), (1, 4, 72), (3,), dtype=dnn.f8_e4m3)
    call.check(gpu_engine, "vector")
