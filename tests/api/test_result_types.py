"""The type and layout of a result, and the NumPy arrays that may go in and come out."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import Desc, bf16, boolean, f16, f32, f64, post, s8, s16, s32, s64, u8, u64
from gpudnn.descriptors.types import ALL_TYPES
from gpudnn.runtime.offline import OfflineEngine

HOST = dnn.Engine("host").toolchain
PLANNER = OfflineEngine(HOST)
WITHOUT_F64 = OfflineEngine(replace(HOST, device=replace(HOST.device, has_f64=False)))
NATIVE = [dtype for dtype in ALL_TYPES if dtype.is_native]
SHAPE = (2, 8, 4, 4)


def of(operand):
    return Desc(SHAPE, operand) if isinstance(operand, dnn.DataType) else operand


def binary(op, a, b, engine=PLANNER, **keywords):
    return dnn.Binary(engine, op, of(a), of(b), **keywords)


def conv(src, weights, engine=PLANNER, **keywords):
    return dnn.Convolution(engine, of(src), Desc((8, 8, 1, 1), weights), **keywords)


def test_arrays_promote_as_in_numpy():
    for a, b in product(NATIVE, NATIVE):
        assert binary("add", a, b).dst.dtype.dtype == np.promote_types(a.dtype, b.dtype), (a, b)


def test_without_f64_nothing_promotes_to_it():
    for a, b in product(NATIVE, NATIVE):
        usual = binary("add", a, b).dst.dtype
        for primitive in (binary("add", a, b, WITHOUT_F64), binary("div", a, b, WITHOUT_F64), conv(a, b, WITHOUT_F64)):
            assert (primitive.dst.dtype is f64) == (f64 in (a, b)), primitive
        assert binary("add", a, b, WITHOUT_F64).dst.dtype is (f32 if usual is f64 and f64 not in (a, b) else usual)


def test_promotion_of_narrow_types_is_symmetric_and_loses_no_value():
    for a, b in product(ALL_TYPES, [dtype for dtype in ALL_TYPES if not dtype.is_native]):
        result = binary("add", a, b).dst.dtype
        assert result is binary("add", b, a).dst.dtype
        values = (
            np.arange(2**b.bits).astype(f"u{b.dtype.itemsize}").view(b.dtype)
            if b.numpy_name
            else np.float32([16, 0.25])
        )
        with np.errstate(invalid="ignore"):
            values = values.astype(np.float64)
            np.testing.assert_array_equal(values.astype(result.dtype).astype(np.float64), values, f"{a} {b} {result}")


@pytest.mark.parametrize(
    ("op", "a", "b", "keywords", "result"),
    [
        ("add", bf16, f16, {}, f32),
        ("add", bf16, u8, {}, bf16),
        ("add", dnn.f8_e4m3, f16, {}, f16),
        ("add", dnn.s4, dnn.u4, {}, s16),
        ("mul", f16, 1e30, {}, f16),
        ("mul", np.float64(2), f32, {}, f32),
        ("add", u8, 1000, {}, u8),
        ("add", u8, np.int64(-1), {}, u8),
        ("add", u8, 1.0, {}, f32),
        ("div", u8, 255, {}, f32),
        ("div", s64, s64, {}, f32),
        ("add", boolean, 1, {}, s64),
        ("max", boolean, boolean, {}, boolean),
        ("gt", f64, u8, {}, boolean),
        ("add", u8, u8, {"scales": (2, 1)}, u8),
        ("add", u8, u8, {"scales": (1, 0.5)}, f32),
        ("add", f16, f16, {"scales": (0.5, 2)}, f16),
        ("add", f16, f16, {"scales": (Desc((1,), f32), 2)}, f32),
        ("add", u8, u8, {"scales": (1, Desc((1,), f32))}, f32),
        ("add", u8, u8, {"post": [post.relu(), post.clip(0, 9), post.abs(), post.round()]}, u8),
        ("add", u8, u8, {"post": [post.exp(), post.round()]}, f32),
        ("add", s8, s8, {"post": [post.relu(negative_slope=0.5)]}, f32),
        ("add", f16, f16, {"post": [post.add(of(f64))]}, f64),
        ("add", f32, f32, {"post": [post.lt(0)]}, boolean),
        ("lt", f16, 0, {"post": [post.mul(3)]}, f16),
        ("add", f32, f32, {"dtype": "u8"}, u64),
        ("add", f32, f32, {"dtype": float}, f64),
        ("lt", f32, f32, {"dst": of(bf16)}, bf16),
    ],
    ids=str,
)
def test_binary(op, a, b, keywords, result):
    assert binary(op, a, b, **keywords).dst.dtype is result


@pytest.mark.parametrize(
    ("src", "weights", "keywords", "result"),
    [
        (u8, s8, {}, s32),
        (s8, s8, {"bias": Desc((8,), s32), "post": [post.relu()]}, s32),
        (u8, s8, {"bias": Desc((8,), f32)}, f32),
        (u8, s8, {"quant": dnn.Quant()}, f32),
        (u8, s8, {"quant": dnn.Quant(dst_scale=2), "dtype": u8}, u8),
        (s16, s8, {}, f32),
        (u8, f16, {}, f16),
        (bf16, bf16, {}, bf16),
        (bf16, bf16, {"bias": Desc((8,), f32)}, f32),
        (bf16, bf16, {"quant": dnn.Quant(weights_scale=Desc((8,), f32))}, bf16),
        (f32, f64, {}, f64),
    ],
    ids=str,
)
def test_convolution_and_matmul(src, weights, keywords, result):
    assert conv(src, weights, **keywords).dst.dtype is result
    assert dnn.Matmul(PLANNER, Desc((3, 5), src), Desc((5, 8), weights), **keywords).dst.dtype is result


@pytest.mark.parametrize(
    ("dtype", "fractional"), [(u8, f32), (s64, f32), (boolean, f32), (f16, f16), (f64, f64)], ids=str
)
def test_only_fractional_primitives_make_integers_floats(dtype, fractional):
    src = of(dtype)
    assert dnn.MaxPool(PLANNER, src, (2, 2)).dst.dtype is dnn.Reorder(PLANNER, src).dst.dtype is dtype
    assert dnn.AvgPool(PLANNER, src, (2, 2)).dst.dtype is dnn.Softmax(PLANNER, src, 1).dst.dtype is fractional
    assert dnn.EltwiseBackward(PLANNER, src, src, post.tanh()).dst.dtype is fractional


def test_dtype_takes_no_precision_away(host):
    assert dnn.binary("div", np.uint8([7, 5]), 2, post=[post.mul(2)], dtype=np.uint8).tolist() == [7, 5]
    assert dnn.binary("add", np.float32([1]), 2.0**-30, dtype=np.float64).item() == 1 + 2.0**-30
    assert dnn.binary("add", np.float64([1]), 2.0**-30, post=[post.sub(1)], dtype=np.float32).item() == 2.0**-30


@pytest.mark.parametrize("tag", ["nchw", "nhwc", "chwn", "nChw8c"])
def test_a_result_takes_the_layout_of_its_first_full_size_operand(tag):
    src, other = Desc(SHAPE, f32, tag), Desc(SHAPE, f32, "dcba")
    for primitive in (
        binary("add", src, other),
        binary("add", Desc((8, 1, 1)), src, post=[post.add(other)]),
        conv(src, f32),
        dnn.MaxPool(PLANNER, src, (2, 2)),
        dnn.Softmax(PLANNER, src, 1),
        dnn.Reorder(PLANNER, src, dtype=f16),
    ):
        assert primitive.dst == Desc(primitive.dst.shape, primitive.dst.dtype, tag), primitive


def test_an_ambiguous_layout_is_channels_first_unless_layout_says_otherwise():
    src, weights = Desc((2, 1, 5, 5), f32, "nhwc"), Desc((8, 1, 3, 3), f32, "ohwi")
    assert dnn.Convolution(PLANNER, src, weights).dst == Desc((2, 8, 3, 3), f32, "nchw")
    assert dnn.Convolution(PLANNER, src, weights, layout="nhwc").dst == Desc((2, 8, 3, 3), f32, "nhwc")


def test_the_result_of_a_view_is_dense():
    view = Desc((4, 3), f32, strides=(-2, 20))
    assert dnn.Eltwise(PLANNER, view, [post.relu()]).dst == Desc((4, 3), f32, "ba")


@pytest.mark.parametrize("code", "?bBhHiIlLqQefdg")
def test_every_real_numpy_type_is_valid(host, code):
    x = np.array([0, 1, 1, 0, 1], code)
    out = np.zeros_like(x)
    assert dnn.binary("max", x, x[::-1].copy(), out=out) is out
    assert out.tolist() == [1, 1, 1, 1, 1]


def swapped(values):
    return values.astype(values.dtype.newbyteorder())


def unaligned(values):
    view = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    view[...] = values
    return view


def field(values):
    records = np.zeros(values.shape, [("tag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


def backwards(values):
    return values[::-1, ::-1].copy()[::-1, ::-1]


def spaced(values):
    return np.repeat(values, 2, axis=1)[:, ::2]


@pytest.mark.parametrize("view", [swapped, unaligned, field, backwards, spaced, np.asfortranarray])
def test_any_view_serves_as_input_and_as_out(host, view):
    values = np.arange(5 * 19, dtype=np.float32).reshape(5, 19)
    x, out = view(values), view(values + 1)
    x.flags.writeable = False
    assert dnn.binary("mul", x, x, post=[post.sum()], out=out) is out
    np.testing.assert_array_equal(out, values * values + values + 1)


def test_writing_one_field_spares_the_others(host):
    records = np.full(9, 7, [("tag", "u1"), ("value", "f4")])
    dnn.reorder(np.arange(9, dtype=np.float32), out=records["value"])
    assert records.tolist() == [(7, n) for n in range(9)]


def test_a_result_without_axes_is_an_array(host):
    result = dnn.binary("add", np.array(2, np.float32), 3)
    assert (type(result), result.shape, result.item()) == (np.ndarray, (), 5)
