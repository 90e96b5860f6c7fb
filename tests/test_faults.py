"""Inputs that have broken other libraries, each with its right result.

Those about threads, forks and queues are in test_pipelines.py, and those about sheer size in test_limits.py.
"""

from typing import NamedTuple

import numpy as np
import pytest
from gpudnn.kernels.language import Launch, Pointer, barrier, buffer, group_id, shared_memory, work_item_id
from gpudnn.kernels.plan import Plan
from harness import make_call, stored
from numpy.testing import assert_array_equal
from surroundings import Foreign, python

import gpudnn as dnn
from gpudnn import post, reference
from gpudnn.planning.gemm.staging import FEW_PRODUCTS
from gpudnn.runtime.arrays import inspect

RNG = np.random.default_rng(0)
NAN, INF = np.nan, np.inf


def floats(values):
    return np.array(values, np.float32)


def whole_numbers(*shape):
    return RNG.integers(-3, 4, shape).astype(np.float32)


def view(engine, values, shape, strides):
    """`values` on the engine, seen through strides that count elements."""
    return dnn.Tensor(dnn.Desc(shape, values.dtype, strides=strides), engine.array(values))


def assert_holds(array, expected):
    values = dnn.to_numpy(array)
    assert values.shape == np.shape(expected)
    assert_array_equal(values.astype(np.float64), expected)


def test_an_axis_of_size_1_leaves_no_doubt_about_the_layout(every_engine):
    src, weights = every_engine.array(whole_numbers(1, 1, 100, 100)), whole_numbers(64, 1, 3, 3)
    channels_last = every_engine.array(weights.reshape(64, 3, 3, 1)).transpose(0, 3, 1, 2)
    expected = reference.conv(dnn.to_numpy(src), weights, padding=1)
    assert_holds(dnn.conv(src, channels_last, padding=1), expected)


def test_zero_strides_are_not_read_as_dense(engine):
    weights = view(engine, floats([1, 7]), (2, 1, 1, 1), (0, 0, 0, 0))
    assert_holds(dnn.conv(engine.array(floats([[[[1]]]])), weights), np.ones((1, 2, 1, 1)))


def test_uneven_padding_in_int8(every_engine):
    src, weights = np.full((1, 1, 32, 64), -1, np.int8), np.ones((1, 1, 2, 4), np.int8)
    result = dnn.conv(every_engine.array(src), every_engine.array(weights), stride=(2, 1), padding=((0, 0), (1, 2)))
    assert_holds(result, np.tile([-6, *[-8] * 61, -6, -4], (1, 1, 16, 1)))


def test_int8_weights_keep_their_lowest_bit(every_engine):
    src, weights = (every_engine.array(np.ones(shape, np.int8)) for shape in [(1, 3, 64, 64), (8, 3, 5, 5)])
    assert_holds(dnn.conv(src, weights), np.full((1, 8, 60, 60), 75))


def test_the_sum_post_op_comes_before_saturation(engine):
    src, weights, out = (engine.array(np.full((1, 1, 1, 1), value, np.int8)) for value in (12, 11, -3))
    assert_holds(dnn.conv(src, weights, post=[post.sum()], out=out), [[[[127]]]])


def test_padding_holds_the_zero_point(every_engine):
    src, weights = np.full((1, 8, 9, 9), 50, np.uint8), RNG.integers(1, 100, (8, 8, 3, 3), np.int8)
    result = dnn.conv(*map(every_engine.array, (src, weights)), padding=1, quant=dnn.Quant(src_zero_point=50))
    assert_holds(result, np.zeros((1, 8, 9, 9)))


def test_groups_may_cut_through_the_blocks_of_a_zero_point(every_engine):
    src, weights = stored(RNG.integers(0, 9, (1, 6, 5, 5)), dnn.u8), stored(whole_numbers(4, 3, 3, 3), dnn.s8)
    quant = dnn.Quant(src_zero_point=stored(np.arange(6), dnn.s32, "A4a"))
    make_call("conv", src, weights, groups=2, padding=1, quant=quant).check(every_engine)


@pytest.mark.parametrize("name", ["groups", "stride", "dilation", "kernel"])
def test_a_parameter_of_zero_is_refused_by_name(engine, name):
    x = engine.array(whole_numbers(1, 1, 3, 3))
    with pytest.raises(ValueError, match=name):
        dnn.max_pool(x, (0, 0)) if name == "kernel" else dnn.conv(x, x, **{name: 0})


def test_an_empty_batch_has_gradients_of_zero(engine):
    src = engine.array(whole_numbers(0, 4, 8, 8))
    dst = dnn.conv(src, engine.array(whole_numbers(6, 2, 3, 3)), groups=2)
    assert tuple(dst.shape) == (0, 6, 6, 6)
    out = engine.array(np.full((6, 2, 3, 3), NAN, np.float32))
    diff_weights, diff_bias = dnn.conv_backward_weights(src, dst, (6, 2, 3, 3), groups=2, out=out)
    assert_holds(diff_weights, np.zeros((6, 2, 3, 3)))
    assert_holds(diff_bias, np.zeros(6))


def test_a_window_of_only_minus_infinity_has_a_winner(every_engine):
    src = every_engine.array(np.full((1, 1, 2, 2), -INF, np.float32))
    dst, indices = dnn.max_pool(src, (2, 2), return_indices=True)
    assert_holds(dst, [[[[-INF]]]])
    assert_holds(indices, [[[[0]]]])
    gradient = dnn.max_pool_backward(every_engine.array(floats([[[[3]]]])), indices, src.shape, (2, 2))
    assert_holds(gradient, [[[[3, 0], [0, 0]]]])


def test_max_pooling_keeps_nan(every_engine):
    src = every_engine.array(floats([[[NAN, NAN, 0, NAN, NAN, 0, 1, 2]]]))
    assert_holds(dnn.max_pool(src, (2,)), [[[NAN, NAN, NAN, 2]]])


def test_ceil_mode_adds_no_window_without_an_element(engine):
    src = whole_numbers(1, 1, 6, 7)
    assert_holds(dnn.max_pool(engine.array(src), (1, 1), stride=2, ceil_mode=True), src[..., ::2, ::2])


@pytest.mark.parametrize(
    ("dtype", "side"), [(np.float16, 64), pytest.param(np.float32, 10_000, marks=pytest.mark.slow)]
)
def test_a_long_mean_stays_exact(every_engine, dtype, side):
    ones = every_engine.array(np.ones((1, 1, side, side), dtype))
    assert_holds(dnn.avg_pool(ones, (side, side)), [[[[1]]]])


def test_shapes_are_worked_out_in_integers(engine):
    src = dnn.Desc((1, 1, 19_199_998))
    assert dnn.AvgPool(engine, src, (1921,), stride=1, padding=960).dst.shape == src.shape


def test_a_fast_path_ignores_no_parameter(every_engine):
    """Two convolutions, one on each side of the size at which the general kernel gives way."""
    length, chosen = FEW_PRODUCTS // (2 * 8 * 2), set()
    for outputs in (length, length + 1):
        src, weights, bias = (stored(whole_numbers(*shape)) for shape in [(1, 2, 2 * outputs), (8, 2, 2), (8,)])
        call = make_call("conv", src, weights, bias, stride=2, dilation=3, padding=1, post=[post.clip(-9, 9)])
        call.check(every_engine)
        chosen.add(call.primitive(every_engine).impl)
    assert len(chosen) == 2


def test_a_scalar_reaches_every_channel_of_a_block_but_not_its_padding(every_engine):
    values = whole_numbers(8, 15, 5, 7)
    result = dnn.binary("add", dnn.reorder(every_engine.array(values), "nChw8c"), every_engine.array(floats([[[[9]]]])))
    assert_holds(result, values + 9)
    assert not dnn.to_numpy(result.raw).view(np.float32).reshape(8, 2, 5, 7, 8)[:, 1, ..., 7].any()


def test_broadcasting_keeps_a_view_s_offset(engine):
    second = engine.array(floats([4, 5]))[1:]
    spread = dnn.Tensor(dnn.Desc((3,), strides=(0,)), second)
    for operand in (second, spread):
        assert_holds(dnn.binary("add", operand, engine.array(floats([0, 0, 0]))), [5, 5, 5])


def test_a_post_op_s_operand_may_be_the_destination(every_engine):
    src, weights, old = whole_numbers(1, 16, 12, 12), whole_numbers(16, 16, 3, 3), whole_numbers(1, 16, 12, 12)
    y = every_engine.array(old)
    dnn.conv(every_engine.array(src), every_engine.array(weights), padding=1, post=[post.mul(y)], out=y)
    assert_holds(y, reference.conv(src, weights, padding=1) * old)


@pytest.mark.parametrize("length", [8, 9])
def test_no_activation_swallows_nan(every_engine, length):
    nans, ones = (every_engine.array(np.full(length, value, np.float32)) for value in (NAN, 1))
    results = [dnn.eltwise(nans, [op]) for op in (post.relu(), post.clip(0, 6))]
    results += [dnn.binary(op, *pair) for op in ("min", "max") for pair in [(nans, ones), (ones, nans)]]
    for result in results:
        assert_holds(result, [NAN] * length)


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (floats([2.5, 2.6, 5.5, 62.5, -129]), dnn.s8, [2, 3, 6, 62, -128]),
        (floats([2**31]), dnn.s32, [2**31 - 1]),
        (floats([465, -1000]), dnn.f8_e4m3, [448, -448]),
        (np.array([0x7F800001], np.uint32).view(np.float32), dnn.bf16, [NAN]),
    ],
    ids=["ties to even", "saturates", "fp8 has no infinity", "NaN does not round to infinity"],
)
def test_conversion(every_engine, values, dtype, expected):
    assert_holds(dnn.reorder(every_engine.array(values), dtype=dtype), expected)


def test_fortran_order_is_not_read_as_c_order(engine):
    values = np.arange(1000, dtype=np.float32).reshape(4, 250)
    fortran, out = (engine.array(np.asfortranarray(x)) for x in (values, 0 * values))
    assert dnn.describe(fortran).strides == (1, 4)
    assert_holds(dnn.reorder(fortran, "ab"), values)
    assert_holds(dnn.reorder(Foreign(fortran), "ab"), values)
    assert_holds(dnn.reorder(engine.array(values), out=out), values)


def test_a_batch_past_a_gpu_s_grid_limit(every_engine):
    src = RNG.integers(0, 256, (65536, 1, 1, 512), np.uint8)
    result = dnn.to_numpy(dnn.max_pool(every_engine.array(src), (1, 2)))
    assert np.array_equal(result, np.maximum(src[..., ::2], src[..., 1::2]))


class Relay(NamedTuple):
    src: Pointer
    dst: Pointer


def one_shared_float():
    return shared_memory(dnn.f32, 1)


def relay(p):
    shared = one_shared_float()
    barrier()
    if work_item_id() == 0:
        shared.store(0, p.src.load(group_id()))
    barrier()
    if work_item_id() == 0:
        p.dst.store(group_id(), shared.load(0))


@pytest.mark.parametrize("lanes", [16, 32])
def test_a_barrier_is_not_copied_into_both_branches(every_engine, lanes):
    if not every_engine.device.largest_group:
        pytest.skip("this engine has no work-groups")
    plan, src, dst = Plan(every_engine.device), every_engine.array(floats([5, 6])), every_engine.array(floats([0, 0]))
    plan.add(Launch.of(relay, Relay(buffer("src", dnn.f32, 2), buffer("dst", dnn.f32, 2)), 2, lanes))
    every_engine.program(plan)({"src": inspect(src), "dst": inspect(dst)}, {}, ())
    assert_holds(dst, [5, 6])


def test_an_install_with_no_variables_set_finds_the_cpu_device(sycl):
    script = """
        import dpctl
        print(dpctl.has_cpu_devices())
    """
    assert python(script, OCL_ICD_FILENAMES="") == "True"


def test_a_missing_device_comes_with_advice(sycl):
    script = """
        from gpudnn.runtime.engine import survey
        print(survey()["sycl:cpu"], dnn.Engine().name)
    """
    advice, _, chosen = python(script, ONEAPI_DEVICE_SELECTOR="hip:*", CUDA_VISIBLE_DEVICES="").rpartition(" ")
    assert "install intel-opencl-rt" in advice
    assert chosen == "host"
