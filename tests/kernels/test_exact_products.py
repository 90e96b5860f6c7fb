"""Sums of integer products are exact at any width, and an f64 result gets f64 sums."""

from contextlib import suppress
from dataclasses import replace

import hardware
import numpy as np
import pytest
from gpudnn.kernels.language.records import uses_type
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import Desc, boolean, f32, f64, s8, s16, s32, s64, u8, u16, u64
from gpudnn.planning.gemm import accumulators

RNG = np.random.default_rng(0)


def extreme(shape, dtype, layout=None):
    """Anywhere in the type's range, and often at its ends."""
    ends = np.array([dtype.lowest, dtype.highest], dtype.dtype)
    anywhere = RNG.integers(dtype.lowest, dtype.highest, shape, dtype.dtype, endpoint=True)
    return stored(np.where(RNG.random(shape) < 0.3, RNG.choice(ends, shape), anywhere), dtype, layout)


def check_exactly(call, engine, impl=None):
    """Against the reference, whose integers are Python's where 53 bits are too few."""
    call.check(engine, impl)
    arguments = [x.place(engine)[0] if hasattr(x, "place") else x for x in call.arguments]
    if "quant" not in call.keywords:
        results = getattr(dnn, call.function)(*arguments, **call.keywords, dtype=call.out.desc.dtype, impl=impl)
        for got, want in zip(results if isinstance(results, tuple) else [results], call.expected, strict=True):
            assert dnn.to_numpy(got).tolist() == dnn.reference.convert(want, call.out.desc.dtype).tolist()


def test_differences_of_timestamps(every_engine):
    times = every_engine.array(np.array([[[1700000000, 1700000001, 1700000050]]]))
    assert dnn.to_numpy(dnn.conv(times, every_engine.array(np.array([[[-1, 1]]])))).tolist() == [[[1, 49]]]


def test_terms_of_128_bits_cancel(every_engine):
    a, b = [[-(2**63), 2**63 - 1, 1]], [[2**64 - 1], [2**64 - 1], [2**64 - 8]]
    operands = (every_engine.array(np.array(x, dtype)) for x, dtype in ((a, np.int64), (b, np.uint64)))
    assert dnn.to_numpy(dnn.matmul(*operands, dtype=s8)).tolist() == [[-7]]


@pytest.mark.parametrize(
    ("src", "weights", "dst"),
    [(u16, s16, s64), (s16, s8, s32), (boolean, boolean, u8), (s32, s16, s64), (s64, u64, f32)],
    ids=str,
)
def test_a_dense_convolution(every_engine, src, weights, dst):
    operands = extreme((2, 11, 6, 7), src, "axb"), extreme((9, 11, 3, 3), weights)
    check_exactly(make_call("conv", *operands, padding=1, dtype=dst, layout="axb"), every_engine)


@pytest.mark.parametrize(("src", "weights", "channels"), [(s16, s16, 5), (u16, s64, 1)], ids=str)
def test_a_filter_keeps_to_the_depthwise_kernel(every_engine, src, weights, channels):
    operands = extreme((1, channels, 9, 20), src), extreme((channels, 1, 3, 3), weights)
    call = make_call("conv", *operands, padding=1, groups=channels, dtype=f64)
    assert call.primitive(every_engine).impl == "depthwise"
    check_exactly(call, every_engine)


@pytest.mark.parametrize(("a", "b"), [(u8, s8), (s32, s32)], ids=str)
def test_the_transpose_and_both_gradients(every_engine, a, b):
    image, other, weights = extreme((2, 4, 13), a), extreme((2, 6, 6), b), extreme((6, 4, 3), a)
    for call in (
        make_call("conv_transpose", other, weights, stride=2, dtype=f64),
        make_call("conv_backward_data", other, weights, image.shape, stride=2, dtype=f64),
        make_call("conv_backward_weights", image, other, weights.shape, stride=2, dtype=f64),
    ):
        check_exactly(call, every_engine)
    for impl in "register_tile", "tiled":
        with suppress(dnn.Unsupported):
            check_exactly(call, every_engine, impl)


@pytest.mark.parametrize("zero_point", [-(2**31), np.array([7, -(2**31), 0], np.int32), np.array([2**62 + 1])], ids=str)
def test_a_zero_point_far_outside_the_source(every_engine, zero_point):
    src, weights = RNG.integers(0, 256, (4, 3), np.uint8), np.array([[1, 100], [0, -3], [-1, 1]], np.int8)
    expected = (src.astype(object) - np.array(zero_point).astype(object)) @ weights.astype(object)
    quant = dnn.Quant(src_zero_point=every_engine.array(zero_point) if np.ndim(zero_point) else zero_point)
    result = dnn.matmul(every_engine.array(src), every_engine.array(weights), quant=quant, dtype=s64)
    assert dnn.to_numpy(result).tolist() == np.clip(expected, s64.lowest, s64.highest).tolist()


@pytest.mark.parametrize("types", [(u16, s16), (s64, s64)], ids=str)
def test_a_device_without_f64(every_engine, types, monkeypatch):
    operands = extreme((20, 33), types[0]), extreme((33, 10), types[1])
    launches = dnn.Matmul(hardware.INTEL, *(x.desc for x in operands)).plan.launches
    assert not any(uses_type(launch.kernel.structure, f64) for launch in launches)

    def without_f64(plan, *arguments, original=accumulators.exact_parts):
        plan.device = replace(plan.device, has_f64=False)
        return original(plan, *arguments)

    monkeypatch.setattr(accumulators, "exact_parts", without_f64)
    check_exactly(make_call("matmul", *operands, dtype=f32), every_engine)


def test_fast_math_leaves_integers_exact():
    operands = Desc((8, 64, 28, 28), s16, "nhwc"), Desc((64, 64, 1, 1), boolean)
    assert dnn.Convolution(hardware.HOPPER, *operands, math="fast").plan.launches[-1].kernel.body.__name__ == "tiled"


@pytest.mark.parametrize("how", ["dtype", "bias"])
def test_an_f64_result_gets_f64_sums(every_engine, how):
    if not every_engine.device.has_f64:
        pytest.skip("needs f64")
    a, b = (every_engine.array(np.array(x, np.float32)) for x in ([[2**24, 1, 1 + 2**-23]], [[1], [1], [1 + 2**-23]]))
    result = dnn.matmul(a, b, dtype=f64) if how == "dtype" else dnn.matmul(a, b, every_engine.array(np.zeros(1)))
    assert dnn.to_numpy(result).item() == 2**24 + 1 + (1 + 2**-23) ** 2


@pytest.mark.parametrize(("src", "weights"), [(u16, s16), (s16, s16), (s16, u8)], ids=str)
def test_long_sums_of_the_largest_16_bit_products(engine, src, weights):
    """A CPU adds pairs of them in 32 bits for as long as it safely can."""
    ends = [[dtype.lowest, dtype.highest, min(dtype.highest, 255), max(dtype.lowest, -1)] for dtype in (src, weights)]
    a, b = (np.repeat(np.array([row], dtype.dtype), 1024, 0) for row, dtype in zip(ends, (src, weights), strict=True))
    result = dnn.matmul(engine.array(a.T.copy()), engine.array(b), dtype=s64)
    assert dnn.to_numpy(result).tolist() == (1024 * np.outer(*ends)).tolist()


@pytest.mark.each_engine
@pytest.mark.parametrize("depth", [8, 16])
def test_one_vector_of_byte_products_is_summed_whole(engine, depth):
    """With VNNI, LLVM can take it for `vpdpbusd`, and drop some of the lanes."""
    check_exactly(make_call("matmul", extreme((11, depth), u8), extreme((depth,), s8), dtype=s32), engine)
