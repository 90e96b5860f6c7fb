"""The ways of a CPU's convolution that only large or uneven problems take, and that random calls are too small for."""

import numpy as np
import pytest
from gpudnn.kernels.gemm.cpu import setup
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import post

RNG = np.random.default_rng(0)


@pytest.fixture
def cpu(engine):
    if engine.device.is_gpu:
        pytest.skip("it is for CPUs")
    return engine


def data(shape, dtype=dnn.f32, layout=None):
    return stored(RNG.integers(-3, 4, shape), dtype, layout)


def conv(src, weights, layout, weights_type=dnn.f32, out_layout=None, **keywords):
    operands = data(src, layout=layout), data(weights, weights_type), data(weights[:1])
    residual = data(make_call("conv", *operands, **keywords).out.shape, layout=layout)
    return make_call("conv", *operands, **keywords, layout=out_layout, post=[post.add(residual), post.relu()])


@pytest.mark.parametrize(
    ("src", "weights", "layout", "keywords"),
    [
        ((2, 67, 9, 7), (135, 67, 3, 3), "abx", {"padding": 1}),
        ((1, 400, 6, 11), (70, 200, 2, 3), "axb", {"groups": 2, "stride": 2, "padding": 1}),
        ((3, 50, 40), (300, 50, 5), "axb", {"dilation": 2, "weights_type": dnn.f16}),
    ],
    ids=["a short last run", "groups", "one run of f16"],
)
def test_large_oihw_weights_need_no_packed_copy(cpu, src, weights, layout, keywords, monkeypatch):
    kinds, launch = [], setup.launch
    monkeypatch.setattr(setup, "launch", lambda *given: kinds.append(given[3].__name__) or launch(*given))
    conv(src, weights, layout, **keywords).check(cpu)
    assert set(kinds) == {"InterleavedPanel"}


@pytest.mark.parametrize(("batch", "groups"), [(3, 1), (3, 2), (1, 2)])
def test_a_channels_first_1x1_convolution_copies_nothing(cpu, batch, groups):
    call = conv((batch, 38, 21, 19), (26, 38 // groups, 1, 1), "abx", groups=groups)
    assert not call.primitive(cpu).plan.scratch
    call.check(cpu)


@pytest.mark.parametrize(
    ("types", "depth"), [((dnn.f16, dnn.f16), 515), ((dnn.bf16, dnn.bf16), 70), ((dnn.u8, dnn.s8), 68)], ids=str
)
def test_a_product_of_narrow_types_copies_neither_operand(cpu, types, depth):
    a, b = stored(RNG.integers(0, 4, (37, depth)), types[0], None), data((depth, 75), types[1])
    call = make_call("matmul", a, b)
    assert not call.primitive(cpu, "register_tile").plan.scratch
    call.check(cpu, "register_tile")


def test_f16_windows_are_widened_in_place(cpu):
    call = make_call("conv", data((2, 35, 9, 8), dnn.f16, "axb"), data((16, 35, 3, 3), dnn.f16), padding=1)
    call.check(cpu, "register_tile")


def test_small_channels_first_groups_share_vectors(cpu):
    call = conv((2, 18, 11, 5), (18, 2, 3, 3), "abx", groups=9, padding=1, stride=(1, 2))
    assert call.primitive(cpu).impl == "depthwise_via_reorder"
    call.check(cpu)


@pytest.mark.parametrize(
    ("src", "weights", "layout", "keywords"),
    [
        ((2, 3, 23, 125), (11, 3, 3, 3), "abx", {"padding": 1, "stride": 2}),
        ((1, 3, 19, 61), (3, 1, 5, 5), "axb", {"padding": 2, "groups": 3}),
        ((2, 5, 700), (6, 5, 19), "axb", {"padding": [(9, 2)], "dilation": 2}),
        ((2, 3, 21, 19), (2, 3, 1, 1), "axb", {}),
    ],
    ids=["a stem", "colours apart", "a long window", "a colour matrix"],
)
def test_few_channels_take_vectors_across_pixels(cpu, src, weights, layout, keywords):
    call = conv(src, weights, layout, out_layout=layout, **keywords)
    assert call.primitive(cpu).impl == "direct"
    call.check(cpu)


@pytest.mark.parametrize(
    ("src", "kernel", "keywords"),
    [
        ((2, 19, 37, 41), (3, 2), {"padding": [(2, 5), (3, 0)], "dilation": (2, 3)}),
        ((1, 17, 7, 12, 35), (3, 3, 5), {"padding": 1, "stride": (1, 1, 2)}),
    ],
    ids=["dilated", "3-D"],
)
def test_depthwise_tiles_overhang_the_image(cpu, src, kernel, keywords):
    call = conv(src, (src[1], 1, *kernel), "axb", out_layout="axb", groups=src[1], **keywords)
    assert "depthwise_in_tiles" in call.primitive(cpu).explain()
    call.check(cpu)


@pytest.mark.parametrize(
    ("src", "weights", "layout", "keywords", "impl"),
    [
        ((2, 6, 40, 61), (6, 3, 3, 5), "axb", {"padding": 1, "groups": 2}, "direct"),
        ((2, 2, 4500), (3, 2, 7), "abx", {"padding": [(9, 2)], "stride": 2}, "direct"),
        ((2, 24, 5, 4), (40, 24, 3, 3), "abx", {"padding": 1}, "register_tile"),
    ],
    ids=["small groups", "a row in several stretches", "transposed afterwards"],
)
def test_the_weights_gradient_of_few_channels_or_pixels(cpu, src, weights, layout, keywords, impl):
    diff_dst = data(make_call("conv", data(src), data(weights), **keywords).out.shape, layout=layout)
    call = make_call("conv_backward_weights", data(src, layout=layout), diff_dst, weights, **keywords)
    assert call.primitive(cpu).impl == impl
    call.check(cpu)


def test_the_weights_gradient_in_pairs_of_bf16(cpu):
    src, diff_dst = (data((3, channels, 5, 7), dnn.bf16, "axb") for channels in (18, 130))
    make_call("conv_backward_weights", src, diff_dst, (130, 18, 3, 3), padding=1).check(cpu)


def test_a_channel_multiplier_repeats_lanes(cpu):
    call = conv((2, 11, 7, 9), (44, 1, 3, 3), "axb", out_layout="axb", groups=11, padding=1)
    assert call.primitive(cpu).impl == "depthwise"
    call.check(cpu)


@pytest.mark.parametrize(
    ("a", "b", "impl"),
    [((1, 700), (700, 90), "reduction"), ((50, 3, 4), (50, 4, 3), "reduction"), ((999, 3), (3, 3), "direct")],
)
def test_thin_products(cpu, a, b, impl):
    call = make_call("matmul", data(a), data(b), data(b[-1:]), post=[post.relu()])
    assert call.primitive(cpu).impl == impl
    call.check(cpu)


def test_few_rows_are_packed_in_place_of_many_weights(cpu, monkeypatch):
    rows, launch = [], setup.launch
    monkeypatch.setattr(setup, "launch", lambda gemm, *rest: rows.append(gemm.rows) or launch(gemm, *rest))
    a, b, residual = data((2, 15, 260)), data((2, 260, 165), layout="acb"), data((2, 15, 165))
    make_call("matmul", a, b, data((165,)), post=[post.add(residual)]).check(cpu)
    assert set(rows) == {165}


@pytest.mark.parametrize(("source", "weights", "rows"), [(dnn.bf16, dnn.bf16, 3), (dnn.s8, dnn.s8, 2)])
def test_a_panel_joins_rows_of_narrow_weights_into_words(cpu, source, weights, rows):
    make_call("matmul", data((rows, 701), source), data((701, 83), weights), dtype=dnn.f32).check(cpu)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 2), (7, 1)])
def test_depthwise_patches_of_two_lines_overhang_an_odd_image(cpu, kernel, stride):
    call = conv((2, 20, 21, 25), (20, 1, kernel, kernel), "axb", groups=20, padding=kernel // 2, stride=stride)
    assert call.primitive(cpu).impl == "depthwise"
    call.check(cpu)


@pytest.mark.parametrize("outputs", [8, 24, 72, 250])
def test_tiles_of_every_width(cpu, outputs):
    conv((2, 32, 15, 14), (outputs, 32, 1, 1), "axb").check(cpu)


@pytest.mark.parametrize("channels", [1023, 1026])
def test_runs_of_channels_that_pairs_of_steps_may_not_divide(cpu, channels):
    conv((1, channels, 4, 5), (32, channels, 1, 2), "axb").check(cpu)


@pytest.mark.parametrize(("outputs", "layout"), [(80, "axb"), (100, "abx"), (208, "axb")])
def test_a_short_last_block_of_columns(cpu, outputs, layout):
    conv((2, 300, 7, 5), (outputs, 300, 1, 1), layout).check(cpu)


@pytest.mark.parametrize(
    ("src", "weights", "layout", "keywords"),
    [
        ((17, 80, 7, 7), (70, 80, 3, 3), "axb", {"padding": 1}),
        ((2, 32, 3, 90), (16, 32, 3, 3), "axb", {"padding": 1}),
        ((3, 24, 15, 17), (40, 12, 5, 5), "abx", {"padding": [(7, 0), (1, 6)], "stride": (1, 2), "groups": 2}),
        ((2, 30, 9, 8), (33, 30, 3, 3), "axb", {"padding": 6, "dilation": 6}),
        ((2, 10, 4, 5, 6), (20, 10, 3, 3, 3), "axb", {"padding": 1}),
        ((40, 64, 5), (20, 64, 7), "abx", {"padding": 3}),
    ],
    ids=["several jobs", "too wide to sort", "windows wholly in padding", "dilated", "3-D", "a window wider than it"],
)
def test_taps_in_the_padding(cpu, src, weights, layout, keywords):
    conv(src, weights, layout, **keywords).check(cpu)


@pytest.mark.parametrize(("source", "weights"), [(dnn.bf16, dnn.bf16), (dnn.u8, dnn.s8), (dnn.s8, dnn.s8)])
def test_taps_in_the_padding_with_several_channels_to_a_word(cpu, source, weights):
    src = stored(RNG.integers(0, 4, (3, 128, 6, 7)), source, "axb")
    make_call("conv", src, data((24, 128, 3, 3), weights), padding=1).check(cpu)


@pytest.mark.parametrize("dtype", [dnn.f32, dnn.bf16])
def test_padding_times_a_weight_that_is_not_finite_is_nan(cpu, dtype):
    src, weights = RNG.integers(1, 4, (4, 160, 8, 8)), RNG.integers(-3, 4, (80, 160, 3, 3)).astype(np.float32)
    weights[3, 0, 0, 0], weights[79, 159, 2, 2] = np.inf, np.nan
    call = make_call("conv", stored(src, dtype, "axb"), stored(weights, dtype, "axb"), padding=1, layout="axb")
    (expected,) = call.expected
    assert np.isnan(expected[:, 3, 0]).all() and np.isinf(expected[:, 3, 1:, 1:]).all()
    assert np.isnan(expected[:, 79]).all()
    call.check(cpu)


@pytest.mark.parametrize("weights_layout", ["axb", "abx"], ids=["copied panels", "packed"])
@pytest.mark.parametrize(
    ("pixel", "scale", "weight"),
    [(2.0**-130, 1, 2.0**30), (2.0**-130, 2.0**-10, 2.0**120), (2.0**100, 0, 2.0**-131), (2.0**-70, 0, 2.0**-70)],
    ids=["a subnormal source", "beside ordinary terms", "a subnormal weight", "a subnormal product"],
)
def test_bf16_subnormals_are_not_flushed(cpu, pixel, scale, weight, weights_layout):
    """One product stands out, in the last block of columns, the last tile of rows and the last part of the sum."""
    src, weights = np.full((1, 200, 6, 7), scale, np.float64), np.ones((80, 200, 3, 3))
    src[:, 199], weights[79], weights[79, 0] = 0, 0, scale != 1
    src[0, 199, 5, 6], weights[79, 199, 2, 2] = pixel, weight
    operands = stored(src, dnn.bf16, "axb"), stored(weights, dnn.bf16, weights_layout)
    result = dnn.to_numpy(dnn.conv(*(x.place(cpu)[0] for x in operands), dtype=dnn.f32))
    assert result[0, 79, -1, -1] == pixel * weight + 9 * scale * (scale != 1)


def test_winograd_takes_a_channels_first_result(host):
    src, weights, bias = (stored(RNG.normal(size=shape), dnn.f32) for shape in [(1, 64, 40, 38), (64, 64, 3, 3), (64,)])
    call = make_call("conv", src, weights, bias, padding=1, post=[post.relu()], math="fast")
    assert call.primitive(host).impl == "winograd"
    call.check(host, tolerance=1e-3)
