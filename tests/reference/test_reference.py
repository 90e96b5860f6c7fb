"""The reference judges the kernels, so it is judged here: by PyTorch in float64, by ml_dtypes and by known values."""

import math

import ml_dtypes
import numpy as np
import pytest

from gpudnn import post
from gpudnn import reference as ref
from gpudnn.descriptors import types as t
from gpudnn.descriptors.attributes import Quant
from gpudnn.descriptors.desc import Desc

torch = pytest.importorskip("torch")
F = torch.nn.functional
inf, nan = math.inf, math.nan
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
seeds = pytest.mark.parametrize("seed", range(24))
same = np.testing.assert_array_equal


def close(got, want):
    want = want.detach().numpy() if isinstance(want, torch.Tensor) else np.asarray(want, np.float64)
    np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-12, strict=True)


def leaves(*arrays):
    return [torch.tensor(array, requires_grad=True) for array in arrays]


def draw(rng, low, high, count):
    return tuple(rng.integers(low, high, count, endpoint=True).tolist())


def ints(*values, dtype=np.int8):
    return np.array(values, dtype)


# Convolution and matmul


@seeds
def test_conv_and_its_gradients(seed):
    rng, axes = np.random.default_rng(seed), seed % 3 + 1
    batch, groups, ic, oc = draw(rng, 1, 3, 4)
    padding = list(zip(draw(rng, 0, 5, axes), draw(rng, -1, 5, axes), strict=True))
    options = {"stride": draw(rng, 1, 3, axes), "dilation": draw(rng, 1, 2, axes), "groups": groups}
    x = rng.normal(size=(batch, groups * ic, *draw(rng, 6, 8, axes)))
    w, b = rng.normal(size=(groups * oc, ic, *draw(rng, 1, 3, axes))), rng.normal(size=groups * oc)
    tx, tw, tb = leaves(x, w, b)
    y = getattr(F, f"conv{axes}d")(F.pad(tx, sum(reversed(padding), ())), tw, tb, **options)
    dy = rng.normal(size=y.shape)
    y.backward(torch.tensor(dy))

    options["padding"] = padding
    if seed % 2:
        w, options["groups"] = w.reshape(groups, oc, *w.shape[1:]), 1
    close(ref.conv(x, w, b, **options), y)
    close(ref.conv_backward_data(dy, w, x.shape, **options), tx.grad)
    dw, db = ref.conv_backward_weights(x, dy, w.shape, **options)
    close(dw, tw.grad.reshape(w.shape))
    close(db, tb.grad)


@seeds
def test_conv_transpose(seed):
    rng, axes = np.random.default_rng(seed), seed % 3 + 1
    batch, groups, ic, oc = draw(rng, 1, 3, 4)
    options = {"stride": draw(rng, 1, 3, axes), "dilation": draw(rng, 1, 2, axes), "padding": draw(rng, 0, 2, axes)}
    options |= {"groups": groups, "output_padding": tuple(rng.integers(options["stride"]).tolist())}
    x = rng.normal(size=(batch, groups * ic, *draw(rng, 5, 6, axes)))
    w, b = rng.normal(size=(groups * ic, oc, *draw(rng, 1, 3, axes))), rng.normal(size=groups * oc)
    close(ref.conv_transpose(x, w, b, **options), getattr(F, f"conv_transpose{axes}d")(*leaves(x, w, b), **options))


def test_same_padding_divides_or_multiplies_the_size_by_the_stride():
    x, w = np.ones((1, 1, 5)), np.ones((1, 1, 3))
    same(ref.conv(x, w, stride=2, padding="same"), [[[2, 3, 2]]])
    same(ref.conv_transpose(x, w, stride=2, padding="same"), [[[1, 1, 2, 1, 2, 1, 2, 1, 2, 1]]])


def test_empty_batch():
    x, w = np.ones((0, 4, 8, 8)), np.ones((6, 2, 3, 3))
    y = ref.conv(x, w, groups=2, post=[post.gelu_erf()])
    assert y.shape == (0, 6, 6, 6)
    assert ref.conv_backward_data(y, w, x.shape, groups=2).shape == x.shape
    dw, db = ref.conv_backward_weights(x, y, w.shape, groups=2)
    close(dw, np.zeros(w.shape))
    close(db, np.zeros(6))


def test_quantized_conv_follows_the_documented_order():
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (2, 3, 6, 6), np.uint8), rng.integers(-128, 128, (4, 3, 3, 3), np.int8)
    old, b, scales = rng.integers(0, 256, (2, 4, 6, 6), np.uint8), rng.normal(size=4), rng.uniform(0.01, 0.02, 4)
    quant = Quant(0.1, scales, 0.7, src_zero_point=50, dst_zero_point=3)
    y = ref.conv(x, w, b, padding=1, quant=quant, post=[post.sum(0.5, 7), post.relu()], out=old)
    sums = F.conv2d(torch.tensor(x - 50.0), torch.tensor(w * 1.0), padding=1).numpy()
    close(y, np.maximum(sums * 0.1 * scales[:, None, None] + b[:, None, None] + 0.5 * (old - 7.0), 0) / 0.7 + 3)


@pytest.mark.parametrize(
    "shapes", [((3, 4), (4, 5)), ((2, 1, 3, 4), (6, 4, 5)), ((4,), (2, 4, 5)), ((2, 3, 4), (4,)), ((4,), (4,))]
)
def test_matmul(shapes):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=shape) for shape in shapes)
    y = torch.matmul(*leaves(a, b))
    bias, scales = rng.normal(size=(2, *y.shape[-1:]))
    want = (y * torch.tensor(scales) + torch.tensor(bias)).relu()
    close(ref.matmul(a, b, bias, quant=Quant(weights_scale=scales), post=[post.relu()]), want)


# Pooling


def pooling_problem(seed):
    rng, axes = np.random.default_rng(seed), seed % 3 + 1
    kernel = draw(rng, 1, 4, axes)
    options = {
        "stride": draw(rng, 1, 3, axes) if seed % 4 else None,
        "padding": tuple(int(rng.integers(k // 2 + 1)) for k in kernel),
        "ceil_mode": seed % 2 == 1,
    }
    return rng, rng.integers(-2, 3, (2, 3, *draw(rng, 7, 9, axes))).astype(np.float64), kernel, options


@seeds
def test_max_pool_with_ties_and_specials(seed):
    rng, x, kernel, options = pooling_problem(seed)
    options["dilation"] = draw(rng, 1, 2, len(kernel))
    x[rng.random(x.shape) < 0.05], x[0, 0] = nan, -inf
    (tx,) = leaves(x)
    y, indices = getattr(F, f"max_pool{len(kernel)}d")(tx, kernel, return_indices=True, **options)
    dy = rng.normal(size=y.shape)
    y.backward(torch.tensor(dy))
    got, got_indices = ref.max_pool(x, kernel, return_indices=True, **options)
    close(got, y)
    same(got_indices, indices.numpy(), strict=True)
    close(ref.max_pool_backward(dy, got_indices, x.shape, kernel, **options), tx.grad)


@seeds
@pytest.mark.parametrize("count_include_pad", [False, True])
def test_avg_pool(seed, count_include_pad):
    rng, x, kernel, options = pooling_problem(seed)
    options |= {"count_include_pad": count_include_pad, "stride": options["stride"] or kernel}
    (tx,) = leaves(x)
    y = getattr(F, f"avg_pool{len(kernel)}d")(tx, kernel, **options)
    dy = rng.normal(size=y.shape)
    y.backward(torch.tensor(dy))
    close(ref.avg_pool(x, kernel, **options), y)
    close(ref.avg_pool_backward(dy, x.shape, kernel, **options), tx.grad)


def test_pooling_beyond_pytorch():
    x, options = ints([[3, 5]]), {"stride": 1, "padding": [(2, 0)]}
    y, indices = ref.max_pool(x, (2,), return_indices=True, **options)
    same(y, [[[-128, 3, 5]]])
    same(indices, [[[-1, 0, 1]]])
    same(ref.max_pool(x * 1.0, (2,), **options), [[[-inf, 3, 5]]])
    same(ref.max_pool_backward(np.ones(y.shape), indices, x.shape, (2,), **options), [[[1, 1]]])
    same(ref.avg_pool(x, (2,), **options), [[[0, 1.5, 4]]])
    same(ref.avg_pool(x, (2,), count_include_pad=False, **options), [[[0, 3, 4]]])
    same(ref.avg_pool(ints([[1, 2, 4, 8]]), (2,), stride=1, dilation=2), [[[2.5, 5]]])
    same(ref.max_pool(ints([[1, 2, 4, 8]]), (2,), padding=[(0, -1)], ceil_mode=True), [[[2, 4]]])


# Elementwise

# Each op, its equal in PyTorch, and its limits at -inf and inf.
ELTWISE = [
    (post.relu(), F.relu, (0, inf)),
    (post.relu(negative_slope=0.1), lambda x: F.leaky_relu(x, 0.1), (-inf, inf)),
    (post.elu(0.7), lambda x: F.elu(x, 0.7), (-0.7, inf)),
    (post.linear(2, -3), lambda x: 2 * x - 3, (-inf, inf)),
    (post.clip(-1, 2), lambda x: x.clamp(-1, 2), (-1, 2)),
    (post.clip_v2(-1, 2), lambda x: x.clamp(-1, 2), (-1, 2)),
    (post.pow(3, scale=0.5), lambda x: 0.5 * x**3, (-inf, inf)),
    (post.pow(1.5), lambda x: x**1.5, (inf, inf)),
    (post.abs(), torch.abs, (inf, inf)),
    (post.square(), torch.square, (inf, inf)),
    (post.sqrt(), torch.sqrt, (nan, inf)),
    (post.exp(), torch.exp, (0, inf)),
    (post.log(), torch.log, (nan, inf)),
    (post.tanh(), torch.tanh, (-1, 1)),
    (post.logistic(), torch.sigmoid, (0, 1)),
    (post.soft_relu(2), lambda x: F.softplus(x, 2, 700), (0, inf)),
    (post.soft_relu(-1), F.logsigmoid, (-inf, 0)),
    (post.swish(1.7), lambda x: x * torch.sigmoid(1.7 * x), (0, inf)),
    (post.mish(), F.mish, (0, inf)),
    (post.gelu_erf(), F.gelu, (0, inf)),
    (post.gelu_tanh(), lambda x: F.gelu(x, approximate="tanh"), (0, inf)),
    (post.hardsigmoid(), lambda x: F.relu6(x + 3) / 6, (0, 1)),
    (post.hardswish(), F.hardswish, (0, inf)),
]


@pytest.mark.parametrize(("op", "function", "limits"), ELTWISE, ids=[repr(row[0]) for row in ELTWISE])
def test_eltwise_and_its_gradient(op, function, limits):
    x, dy = np.random.default_rng(0).normal(0, 4, (2, 200))
    (tx,) = leaves(x)
    y = function(tx)
    y.backward(torch.tensor(dy))
    close(ref.eltwise(x, [op]), y)
    close(ref.eltwise_backward(dy, x, op), tx.grad)
    close(ref.eltwise(np.array(x[0]), [op]), y[0])
    close(ref.eltwise(np.array([-inf, inf, nan]), [op]), [*limits, nan])
    same(np.isnan(ref.eltwise_backward(np.ones(2), np.array([inf, nan]), op)), [False, True])


def test_gradients_at_corners():
    x, dy = np.array([0.0, 1.0]), np.ones(2)
    same(ref.eltwise_backward(dy, x, post.clip(0, 1)), [0, 1])
    same(ref.eltwise_backward(dy, x, post.clip_v2(0, 1)), [0, 0])
    same(ref.eltwise_backward(dy, x, post.relu()), [0, 1])
    same(ref.eltwise_backward(dy, x, post.pow(0)), [0, 0])
    with pytest.raises(ValueError, match="round has no backward pass"):
        ref.eltwise_backward(dy, x, post.round())


@pytest.mark.parametrize("op", ["add", "sub", "mul", "div", "max", "min", "ge", "gt", "le", "lt", "eq", "ne"])
def test_binary(op):
    b = np.array([-inf, -2, 0, 1, 3, inf, nan])
    a = b[:, None].astype(ml_dtypes.bfloat16)
    want = getattr(torch, op)(torch.tensor(2 * b[:, None]), torch.tensor(3 * b)).double()
    close(ref.binary(op, a, b, scales=(2, np.array([3.0]))), want)
    close(ref.binary("mul", a, np.full(7, 2), post=[getattr(post, op)(3 * b)]), want)


def test_prelu_round_and_custom():
    x, w = np.random.default_rng(0).normal(size=(2, 3, 3)), np.array([1.0, 2, 3])
    close(ref.eltwise(x, [post.prelu(w)]), F.prelu(*leaves(x, w)))
    same(ref.eltwise(-w, [post.prelu(w)]), [-1, -4, -9])
    same(ref.matmul(-np.ones((3, 3, 1)), np.ones((1, 3)), post=[post.prelu(w)]), np.broadcast_to(-w, (3, 3, 3)))
    same(ref.eltwise(w / 2, [post.round(), post.custom(lambda v: v * v + 1)]), [1, 2, 5])


def test_integers_stay_exact():
    big = ints(2**53 + 1, -(2**63), dtype=np.int64)
    assert ref.binary("add", big, 2).tolist() == [2**53 + 3, 2 - 2**63]
    assert ref.binary("mul", ints(2**31 - 1, dtype=np.int32), 2**31 - 1).tolist() == [(2**31 - 1) ** 2]
    assert ref.eltwise(big, [post.relu(), post.round(), post.linear(3, 1)]).tolist() == [3 * 2**53 + 4, 1]
    assert ref.max_pool(big.reshape(1, 1, 2), (2,)).item() == ref.reorder(big)[0] == 2**53 + 1
    close(ref.binary("gt", big, 2**53), [1, 0])
    close(ref.binary("sub", ints(2**64 - 1, dtype=np.uint64), 2**64 - 3), [2])
    close(ref.binary("sub", np.uint8(1), np.uint8(2), post=[post.div(2)]), -0.5)
    close(ref.eltwise(big, [post.square()] * 32), [inf, inf])


def test_out_is_read_and_not_written():
    old = ints(-3)
    same(ref.binary("add", ints(66), 66, post=[post.sum()], out=old), [129])
    same(old, [-3])
    with pytest.raises(ValueError, match="reads out"):
        ref.eltwise(old, [post.sum()])


def test_softmax():
    x = np.random.default_rng(0).normal(0, 300, (3, 4, 5))
    x[0, 0, 0], x[1, 1], x[2, 2, 2] = nan, -inf, inf
    for axis in (0, 1, -1):
        close(ref.softmax(x, axis), torch.tensor(x).softmax(axis))


def test_quantizing_rounds_before_adding_the_zero_point():
    x, quant = np.array([1, 3, 5, 2.5]), Quant(dst_scale=2, dst_zero_point=1)
    want = ref.reorder(x, dtype=t.s8, quant=quant)
    same(ref.convert(want, t.s8), [1, 3, 3, 2])
    close(want, x / 2 + 1)
    same(ref.reorder(x, dtype=t.f32, quant=quant), x / 2 + 1)
    same(ref.reorder(ints([5, 5]), dtype=t.f32, quant=Quant(np.array([1, 0.5]), 9, src_zero_point=1)), [[4, 2]])


# Conversion and layouts

NARROW_FLOATS = [t.f16, t.bf16, t.f8_e5m2, t.f8_e4m3, t.e8m0, t.f4_e2m1]


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=repr)
def test_conversion_rounds_once_at_every_boundary(dtype):
    with np.errstate(invalid="ignore"):
        values = np.arange(1 << dtype.bits, dtype=f"u{dtype.dtype.itemsize}").view(dtype.dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    ties = (values[:-1] + values[1:]) / 2
    same(ref.convert(values, dtype).astype(np.float64), values)
    same(ref.convert(np.nextafter(ties, -inf), dtype).astype(np.float64), values[:-1])
    same(ref.convert(np.nextafter(ties, inf), dtype).astype(np.float64), values[1:])
    assert ref.convert(ties, dtype).tobytes() == ties.astype(np.float32).astype(dtype.dtype).tobytes()


@pytest.mark.parametrize(
    ("dtype", "values", "want"),
    [
        (t.f32, [1e39, nan], [inf, nan]),
        (t.f32, [2**62 + 2**38 + 1, -(2**62) - 2**38], [2**62 + 2**39, -(2**62)]),
        (t.bf16, [1e39, -inf, nan, 1.7e308], [inf, -inf, nan, inf]),
        (t.f8_e5m2, [61439.9, 61440], [57344, inf]),
        (t.f8_e4m3, [465, -1000, inf, nan], [448, -448, 448, nan]),
        (t.e8m0, [0, -3, inf, nan], [2.0**-127, 2.0**-127, 2.0**127, nan]),
        (t.f4_e2m1, [7, -inf, nan], [6, -6, 0]),
        (t.f4_e3m0, [0.125, 0.375, 0.75, 1.5, -3, 6, 12, 12.1, inf, nan], [0, 0.5, 0.5, 2, -2, 8, 8, 16, 16, 0]),
        (t.s8, [2.5, 2.6, 5.5, 62.5, -129, nan, inf], [2, 3, 6, 62, -128, 0, 127]),
        (t.s4, [-9, -2.5, 7.5], [-8, -2, 7]),
        (t.u4, [-1, 15.5], [0, 15]),
        (t.s32, [2.0**31], [2**31 - 1]),
        (t.s64, [2.0**63, -inf, 2.0**63 - 1024], [2**63 - 1, -(2**63), 2**63 - 1024]),
        (t.u64, [2**64, -1, 2**64 - 2], [2**64 - 1, 0, 2**64 - 2]),
        (t.boolean, [0, -0.0, 0.1, nan], [False, False, True, True]),
    ],
    ids=lambda value: repr(value) if isinstance(value, t.DataType) else "",
)
def test_conversion_of_hard_values(dtype, values, want):
    got = ref.convert(values, dtype)
    assert got.dtype == dtype.dtype
    np.testing.assert_equal([float(x) for x in got] if dtype.is_float else [int(x) for x in got], want)


def test_offsets():
    assert ref.offsets(Desc((2, 17, 5, 4), t.f32, "acdb"))[1, 9, 2, 3] == 536
    assert ref.offsets(Desc((2, 17, 5, 4), t.f32, "aBcd8b"))[1, 9, 2, 3] == 729
    assert ref.offsets(Desc((20, 19, 3, 3), t.f32, "ABcd8b16a2b"))[17, 5, 1, 2] == 5955
    same(ref.offsets(Desc((2, 2), strides=(-5, 2))), [[0, 2], [-5, -3]])


def test_packed_bytes():
    assert ref.pack([1, -2, 3], Desc((3,), t.s4)).tobytes() == b"\xe1\x03"
    assert ref.pack([0.25, -16], Desc((2,), t.f4_e3m0)).tobytes() == b"\xf1"
    assert ref.pack([[1, 2, 3]], Desc((1, 3), t.u8, "aB4b")).tobytes() == b"\1\2\3\0"
    assert ref.pack([1, 2], Desc((2,), t.u8, strides=(-2,))).tobytes() == b"\2\0\1"


@pytest.mark.parametrize("dtype", t.ALL_TYPES, ids=repr)
def test_unpacking_undoes_packing(dtype):
    views = Desc((3, 2), dtype, strides=(-7, 2)), Desc((), dtype), Desc((0, 3), dtype)
    for desc in (Desc((3, 5, 3), dtype, "BAc2b4a2b"), Desc((3, 5, 3), dtype, "nwc"), *views):
        values = ref.convert(np.random.default_rng(0).normal(0, 5, desc.shape), dtype)
        raw = ref.pack(values, desc)
        assert (raw.dtype, raw.shape) == (np.uint8, (desc.nbytes,))
        same(ref.unpack(raw, desc), values, strict=True)
        same(ref.unpack(raw.tobytes(), desc), values, strict=True)
