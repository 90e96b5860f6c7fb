"""The primitives' API, and the rules that hold for every one: overlap, empty tensors, long sums and exact int8."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import Desc, Quant, bf16, f32, post, reference, s8, u8
from gpudnn.descriptors.types import ALL_TYPES


def small(shape, dtype=f32, seed=0):
    """Whole numbers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(0 if dtype is u8 else -3, 4, shape).astype(dtype.dtype)


def assert_equal(got, want):
    np.testing.assert_array_equal(dnn.to_numpy(got).astype(np.float64), np.asarray(want, np.float64), strict=True)


def test_engines_are_opened_by_name(engine):
    assert dnn.Engine(engine) is engine
    assert dnn.Engine(engine.name).name == engine.name
    names = [available.name for available in dnn.Engine.available()]
    assert engine.name in names
    assert (names[0], names[-1]) == (dnn.Engine().name, "host")


def test_an_engine_never_turns_into_another():
    for name in {"cuda", "sycl:gpu", "sycl:cpu"} - {engine.name for engine in dnn.Engine.available()}:
        with pytest.raises(dnn.DeviceError):
            dnn.Engine(name)
    with pytest.raises(ValueError, match="'tpu'"):
        dnn.Engine("tpu")
    with pytest.raises(ValueError, match="threads"):
        dnn.Engine("host", threads=0)


def test_an_engine_makes_arrays_of_any_descriptor(engine):
    for desc in (
        Desc((2, 3, 4), f32, "nwc"),
        Desc((2, 3, 4), bf16, "nCw8c"),
        Desc((3,), dnn.s4),
        Desc(()),
        Desc((0, 2)),
    ):
        assert dnn.describe(engine.empty(desc)) == desc
    with pytest.raises(TypeError, match="any"):
        engine.empty(Desc((2,), f32, "any"))


def test_equal_layouts_have_equal_descriptors():
    assert Desc((2, 1, 4, 4), f32, "nhwc") == Desc((2, 1, 4, 4), np.float32, strides=(16, 999, 4, 1))
    assert len({Desc((2, 3), f32, "nc"), Desc([2, 3], "float32"), dnn.describe(np.zeros((2, 3), np.float32))}) == 1
    assert len({Desc((2, 3), *rest) for rest in ([f32], [bf16], [f32, "ba"], [f32, "aB4b"], [f32, "any"])}) == 5


def test_descriptors_and_post_ops_pickle():
    descs = [Desc((2, 9, 3), bf16, "nCw8c"), Desc((2, 3), strides=(-7, 0)), Desc((4, 4), s8, "any"), Desc(())]
    ops = [post.add(descs[0]), post.clip(0, 6), post.sum(0.5), post.custom(lambda x: x * x)]
    values = [*descs, *ops, Quant(0.5, Desc((4,)), src_zero_point=3), *ALL_TYPES]
    assert pickle.loads(pickle.dumps(values)) == values


@pytest.mark.parametrize(
    ("channels", "weights_shape", "groups", "types"),
    [
        (19, (24, 19, 3, 3), 1, (f32, f32)),
        (32, (32, 16, 3, 3), 2, (f32, f32)),
        (20, (20, 1, 1, 3, 3), 20, (f32, f32)),
        (19, (24, 19, 3, 3), 1, (u8, s8)),
        (16, (24, 16, 1, 1), 1, (bf16, bf16)),
    ],
    ids=["dense", "groups", "depthwise", "int8", "bf16"],
)
def test_any_lets_a_convolution_choose_its_weights(engine, channels, weights_shape, groups, types):
    x, w = small((2, channels, 14, 14), types[0]), small(weights_shape, types[1], 1)
    src, weights = Desc(x.shape, types[0], "nhwc"), Desc(w.shape, types[1], "any")
    conv = dnn.Convolution(engine, src, weights, groups=groups, padding="same", dtype=f32)
    packed, y = dnn.reorder(engine.array(w), conv.weights), engine.empty(conv.dst)
    x_there = engine.array(np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2))
    conv(src=x_there, weights=packed, dst=y).wait()
    assert conv.impl != "general"
    assert_equal(y, reference.conv(x, w, groups=groups, padding="same"))


@pytest.mark.parametrize("types", [(f32, f32), (u8, s8)], ids=str)
def test_any_lets_a_matmul_choose_its_weights(engine, types):
    a, b = small((70, 45), types[0]), small((45, 83), types[1], 1)
    matmul = dnn.Matmul(engine, dnn.describe(a), Desc(b.shape, types[1], "any"))
    y = engine.empty(matmul.dst)
    matmul(a=engine.array(a), b=dnn.reorder(engine.array(b), matmul.b), dst=y).wait()
    assert_equal(y, reference.matmul(a, b))


def test_events_order_a_chain_of_calls(engine):
    x, desc = small((3, 1000)), Desc((3, 1000))
    step = dnn.Binary(engine, "add", desc, 1, post=[post.add(desc)])
    buffers, other, events = [engine.array(x), engine.empty(desc)], engine.array(x), []
    for turn in range(10):
        events = [step(a=buffers[turn % 2], dst=buffers[1 - turn % 2], operands=[other], depends=events)]
    events[0].wait()
    assert_equal(buffers[0], 11 * x + 10)


def test_threads_share_a_primitive(engine):
    softmax = dnn.Softmax(engine, Desc((50, 40)), 1)

    def run(seed):
        y = engine.empty(softmax.dst)
        softmax(src=engine.array(small((50, 40), seed=seed)), dst=y).wait()
        return dnn.to_numpy(y)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(run, range(16))), list(map(run, range(16))))


def test_explain_gives_the_choice_and_each_refusal(host):
    pool = dnn.MaxPool(host, Desc((1, 4, 8, 8)), (2, 2))
    assert pool.explain().splitlines()[:2] == [
        "MaxPool on host: vector",
        "  not global: the window is not the whole image",
    ]
    assert dnn.MaxPool(host, pool.src, (2, 2), impl="general").impl == "general"


def test_a_call_must_match_the_descriptors(host):
    x, y = small((3, 1000)), np.full((3, 1000), 7, np.float32)
    step = dnn.Binary(host, "add", dnn.describe(x), 1, post=[post.add(dnn.describe(x))])
    for changes, error, message in [
        ({"a": x[:2]}, ValueError, r"\(3, 1000\).*\(2, 1000\)"),
        ({"a": np.asfortranarray(x)}, ValueError, "'ab'.*'ba'"),
        ({"a": x.astype(np.float64)}, TypeError, "f32.*f64"),
        ({"a": None}, TypeError, "also needs a"),
        ({"b": x}, TypeError, "without b"),
        ({"operands": []}, ValueError, "1 arrays.*got 0"),
    ]:
        with pytest.raises(error, match=message):
            step(**{"a": x, "dst": y, "operands": [x], **changes})
    assert (y == 7).all()
    with pytest.raises(TypeError, match=r"dnn\.describe"):
        dnn.Softmax(host, x, 1)


def test_scales_may_change_at_each_call(engine):
    x = small((40,))
    add = dnn.Binary(engine, "add", Desc((40,)), Desc((40,)), scales=(2.0, Desc((1,))))
    there, y = engine.array(x), engine.empty(add.dst)
    for first, second in [(2.0, 3), (0.5, -1), (2.0, 4)]:
        add(a=there, b=there, dst=y, scales=(first, engine.array(np.float32([second])))).wait()
        assert_equal(y, (first + second) * x)


def test_quant_may_change_at_each_call(host):
    a, b, scales = small((70, 45), u8), small((45, 83), s8), np.float32(2.0 ** -(np.arange(83) % 3))
    chain = [post.relu()]
    matmul = dnn.Matmul(
        host, dnn.describe(a), Desc(b.shape, s8, "any"), quant=Quant(0.5, Desc((83,)), 2, 1, 3), post=chain, dtype=u8
    )
    chain.clear()  # which must not reach the primitive
    packed, y = dnn.reorder(b, matmul.b), host.empty(matmul.dst)
    for quant in (Quant(0.5, scales, 2, 1, 3), Quant(0.25, scales, 0.5, 2, 9), Quant(1, 2)):
        matmul(a=a, b=packed, dst=y, quant=quant).wait()
        assert_equal(y, reference.convert(reference.matmul(a, b, quant=quant, post=[post.relu()], dtype=u8), u8))


@pytest.mark.parametrize("shift", [-17, -1, 0, 1, 64])
def test_out_may_be_a_shifted_view_of_an_input(engine, shift):
    values = np.arange(5000, dtype=np.float32)
    memory, read, written = engine.array(values), slice(128, 4800), slice(128 + shift, 4800 + shift)
    dnn.binary(
        "add",
        memory[read],
        1,
        post=[post.sum(), post.sub(memory[read]), post.mul(memory[written])],
        out=memory[written],
    )
    values[written] = (values[written] + 1) * values[written]
    assert_equal(memory, values)


def test_out_may_be_another_view_of_the_same_elements(engine):
    values = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    x = engine.array(values)
    assert_equal(dnn.reorder(x.T, out=x), values.T)
    assert_equal(dnn.binary("sub", x, x[:1], out=x), values.T - values.T[:1])


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        ("conv", lambda x: ((x, x[:, :, :3, :3]), {"padding": 1, "post": [post.sum(), post.add(x)]})),
        ("matmul", lambda x: ((x, x), {"post": [post.sum(2)]})),
        ("max_pool", lambda x: ((x, (3, 3)), {"stride": 1, "padding": 1})),
    ],
    ids=["conv", "matmul", "max_pool"],
)
def test_a_window_or_a_product_may_overwrite_its_inputs(host, function, arguments):
    x = small((8, 8, 8, 8))
    positional, keywords = arguments(x)
    want = getattr(reference, function)(*positional, **keywords, out=x)
    assert_equal(getattr(dnn, function)(*positional, **keywords, out=x), want)


def test_empty_tensors_give_empty_results(engine):
    def ones(*shape, dtype=np.float32):
        return engine.array(np.ones(shape, dtype))

    x, w, y, pooled = ones(0, 4, 8, 8), ones(6, 2, 3, 3), ones(0, 6, 6, 6), ones(0, 4, 4, 4)
    for result, shape in [
        (dnn.binary("add", ones(1, 8), x), x.shape),
        (dnn.binary("add", ones(3, 1), ones(0)), (3, 0)),
        (dnn.eltwise(x, [post.exp()]), x.shape),
        (dnn.reorder(x, "nChw8c", dtype=dnn.s4), x.shape),
        (dnn.zero_pad(dnn.reorder(x, "nChw8c")), x.shape),
        (dnn.softmax(x, 0), x.shape),
        (dnn.conv(x, w, groups=2), y.shape),
        (dnn.conv(ones(1, 4, 0, 8), w, groups=2, padding=1), (1, 6, 0, 8)),
        (dnn.conv_transpose(y, w, groups=2), x.shape),
        (dnn.matmul(ones(0, 3), ones(3, 2)), (0, 2)),
        (dnn.matmul(ones(2, 3), ones(3, 0)), (2, 0)),
        (dnn.max_pool(x, (2, 2), return_indices=True)[1], pooled.shape),
        (dnn.avg_pool(ones(2, 0, 8), (8,)), (2, 0, 1)),
        (dnn.conv_backward_data(y, w, x.shape, groups=2), x.shape),
        (dnn.max_pool_backward(pooled, ones(0, 4, 4, 4, dtype=np.int64), x.shape, (2, 2)), x.shape),
        (dnn.avg_pool_backward(pooled, x.shape, (2, 2)), x.shape),
        (dnn.eltwise_backward(x, x, post.relu()), x.shape),
    ]:
        assert dnn.to_numpy(result).shape == shape


def test_a_sum_of_nothing_is_zero(engine):
    def ones(*shape):
        return engine.array(np.ones(shape, np.float32))

    assert_equal(dnn.matmul(ones(2, 0), ones(0, 3), ones(3)), np.ones((2, 3)))
    assert_equal(dnn.conv(ones(1, 2, 0), ones(3, 2, 1), ones(3), padding=1), np.ones((1, 3, 2)))
    assert_equal(dnn.max_pool(ones(1, 1, 0), (1,), padding=1), np.full((1, 1, 2), -np.inf))
    assert_equal(dnn.avg_pool(ones(1, 1, 0), (1,), padding=1, count_include_pad=False), np.zeros((1, 1, 2)))


def repeated(engine, value, shape, dtype=np.float32):
    """As many copies of a value as one likes, in the memory of one."""
    return dnn.Tensor(Desc(shape, dtype, strides=[0] * len(shape)), engine.array(np.array([value], dtype)))


def test_long_sums_stay_accurate(engine):
    assert dnn.to_numpy(dnn.avg_pool(repeated(engine, 1, (1, 1, 10**4, 10**4)), (10**4, 10**4))).item() == 1
    assert dnn.to_numpy(dnn.avg_pool(repeated(engine, 1, (1, 1, 64, 64), np.float16), (64, 64))).item() == 1
    tenths, ones = (engine.array(np.full(10**6, value, np.float32)) for value in (0.1, 1))
    assert dnn.to_numpy(dnn.matmul(tenths, ones)).item() == pytest.approx(1e5, rel=2**-15)
    assert dnn.to_numpy(dnn.softmax(tenths, 0))[-1] == pytest.approx(1e-6, rel=2**-15)


def test_int8_sums_are_exact_beyond_f32(engine):
    a, b = np.full((20, 1001), 255, np.uint8), np.full((1001, 33), -127, np.int8)
    assert (dnn.to_numpy(dnn.matmul(engine.array(a), engine.array(b))) == -255 * 127 * 1001).all()


def test_int8_sums_saturate_beyond_s32(host):
    assert dnn.matmul(np.full(70_000, 255, np.uint8), np.full(70_000, 127, np.int8)).item() == 2**31 - 1


@pytest.mark.parametrize("per_channel", [False, True])
def test_padding_holds_the_zero_point(engine, per_channel):
    levels = np.arange(50, 66, dtype=np.int32) if per_channel else np.full(16, 50, np.int32)
    x = engine.array(np.broadcast_to(levels[:, None, None], (1, 16, 12, 12)).astype(np.uint8))
    quant = Quant(src_zero_point=engine.array(levels) if per_channel else 50)
    y = dnn.conv(x, engine.array(small((16, 16, 3, 3), s8)), padding=((1, 2), (2, 0)), quant=quant)
    assert_equal(y, np.zeros((1, 16, 13, 12)))


def test_int8_saturates_after_the_sum_post_op(host):
    out = np.int8([[[-3]]])
    assert dnn.conv(np.int8([[[12]]]), np.int8([[[11]]]), post=[post.sum()], out=out).item() == 127


@pytest.mark.parametrize("dtype", [dnn.f32, dnn.bf16], ids=str)
def test_a_split_reduction_into_one_column_of_odd_length(every_engine, dtype):
    """Its parts lie end to end, so all but the first start off a vector's alignment."""
    a, b = small((57, 2048), s8).astype(dtype.dtype), small((2048, 1), s8).astype(dtype.dtype)
    y = dnn.matmul(every_engine.array(a), every_engine.array(b), dtype=dnn.f32)
    np.testing.assert_array_equal(dnn.to_numpy(y), a.astype(np.float64) @ b.astype(np.float64))
