from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn.tools.cli import main

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_text import parsed  # noqa: E402

from gpudnn.onnx import Backend, load  # noqa: E402
from gpudnn.onnx.table import OPERATORS  # noqa: E402

f4 = np.float32


def affine():
    """`(a - b) * [1, 2, 3]`, and `a`'s rows."""
    body = "{ d = Sub(a, b)  y = Mul(d, w)  rows = Shape<end = 1>(a) }"
    return parsed(f"(float[n, 3] a, float[3] b) => (float[n, 3] y, int64[1] rows) {body}", w=f4([1, 2, 3]))


A, B = np.arange(6, dtype=f4).reshape(2, 3), np.ones(3, f4)
Y = [[-1, 0, 3], [2, 6, 12]]


def test_it_follows_its_inputs_and_never_overwrites_a_result(every_engine):
    model, a, b = load(affine()), every_engine.array(A), every_engine.array(B)
    first, second, shorter = model(a, b), model(b=b, a=every_engine.array(A + 1)), model(a[:1], b=b)
    assert {type(x) for x in first} == {type(a)} and type(first) is tuple
    assert [dnn.to_numpy(x).tolist() for x in (*first, *shorter)] == [Y, [2], Y[:1], [1]]
    assert dnn.to_numpy(second[0])[0].tolist() == [0, 2, 6]
    assert "input a: f32 (n, 3)" in model.explain() and "sub, mul" in model.explain()


def test_numpy_arrays_are_copied_to_the_engine_and_back(engine):
    model = load(affine(), engine)
    y, _ = model(A, B)
    assert type(y) is np.ndarray and y.tolist() == Y and f"on {engine.name}" in model.explain()


def test_a_converted_model_keeps_its_output_types_and_its_masks_finite(engine):
    model = load(parsed("(float[3] x) => (float[3] y) { y = Mul(x, w) }", w=f4([1, 1, -3.4028e38])), dtype=dnn.bf16)
    (y,) = model(engine.array(f4([257, 2, 0])))
    assert y.dtype == f4 and y.tolist() == [256, 2, 0]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_it_takes_torch_tensors(request, host, is_compiled):
    if is_compiled and not request.config.getoption("--soak"):
        pytest.skip("needs --soak")
    torch, model = pytest.importorskip("torch"), load(affine())
    call = torch.compile(lambda a, b: model(a, b), backend="eager") if is_compiled else model
    y, _ = call(torch.tensor(A), torch.tensor(B))
    assert torch.equal(y, torch.tensor(f4(Y)))


def test_it_can_be_called_inside_fuse(host):
    model = load(affine())
    assert dnn.fuse(lambda a, b: model(a + 0, b)[0] + 0)(A, B).tolist() == Y


def test_threads_share_a_model(host):
    model, inputs = load(affine()), [A[: 1 + i % 2] + i for i in range(64)]
    with ThreadPoolExecutor(4) as pool:
        for a, (y, _) in zip(inputs, pool.map(model, inputs, [B] * 64), strict=True):
            np.testing.assert_array_equal(y, (a - 1) * [1, 2, 3])


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "want"),
    [
        ("Div", [np.int32([-7, 7]), np.int32(2)], {}, [-3, 3]),
        ("Add", [np.int8([127]), np.int8([1])], {}, [-128]),
        ("Cast", [f4([2.7, -2.7])], {"to": onnx.TensorProto.INT32}, [2, -2]),
        ("ReduceSumSquare", [f4([2, -3])], {"noop_with_empty_axes": 1}, [4, 9]),
        ("LogSoftmax", [f4([0, 200])], {}, [-200, 0]),
        ("Gather", [f4([10, 20, 30]), np.int64([-1])], {}, [30]),
        ("Resize", [f4([0, 6, 12]), f4([]), f4([1.5])], {"mode": "linear"}, [0, 3, 7, 11]),
        ("Softmax", [np.zeros((1, 2, 2), f4)], {"opset_version": 11}, [[[0.25] * 2] * 2]),
    ],
)
def test_the_semantics_are_onnx_s(host, op, inputs, attributes, want):
    attributes = dict(attributes)
    version = attributes.pop("opset_version", 18)
    node = onnx.helper.make_node(op, "abc"[: len(inputs)], ["y"], **attributes)
    np.testing.assert_allclose(Backend.run_node(node, inputs, opset_version=version).y, want, 1e-6)


def test_a_cast_is_never_dropped(host):
    model = load(parsed("(float[2] x) => (float[2] y) { h = Cast<to = 10>(x)  y = Cast<to = 1>(h) }"))
    assert model(f4([2049, 70000]))[0].tolist() == [2048, np.inf]


def test_batch_norm_after_a_transposed_convolution_scales_its_outputs(host):
    body = "{ t = ConvTranspose(x, w)  y = BatchNormalization<epsilon = 0.0>(t, scale, zero, zero, one) }"
    weights = {"w": f4([[[1], [2]], [[3], [4]]]), "scale": f4([1, 10]), "zero": f4([0, 0]), "one": f4([1, 1])}
    model = load(parsed(f"(float[1, 2, 1] x) => (float[1, 2, 1] y) {body}", **weights))
    assert model(f4([[[1], [2]]]))[0].ravel().tolist() == [7, 100] and "1 calls" in model.explain()


def test_an_index_out_of_range_raises(host):
    model = load(parsed("(int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=f4([10, 20, 30])))
    assert model(np.int64([-1]))[0] == 30
    with pytest.raises(IndexError):
        model(np.int64([3]))


def test_a_branch_takes_values_from_around_it(host):
    body = """{
        d = Neg(x)
        z = If<
            then_branch = a () => (float[2] t) { t = Mul(d, w) },
            else_branch = b () => (float[2] e) { e = Identity(x) }
        >(c)
        y = Add(z, d)
    }"""
    model = load(parsed(f"(float[2] x, bool c) => (float[2] y) {body}", w=f4([2, 3])))
    assert [model(f4([1, 2]), np.bool_(c))[0].tolist() for c in (1, 0)] == [[-3, -8], [0, 0]]


def test_sizes_may_depend_on_values(host):
    """As in a detector. The last input selects nothing."""
    body = """{
        is_kept = Greater(x, zero)  at = NonZero(is_kept)  kept = Gather(x, at)  y = Neg(kept)
        most = ReduceMax<keepdims = 0>(x)  steps = Range(zero, most, one)  same = Identity(x)
    }"""
    ports = "(float[3] x) => (float[1, k] y, float[m] steps, float[3] same, float[3] x, float one)"
    proto = parsed(ports + body, zero=f4(0), one=f4(1))
    model = load(proto)
    for x in f4([[1, -1, 2], [3, 0, 0], [-1, -1, -1]]):
        results = model(x)
        assert [y.tolist() for y in results] == [y.tolist() for y in ReferenceEvaluator(proto).run(None, {"x": x})]
        assert not any(np.shares_memory(x, y) for y in results)
    assert "on the host: NonZero" in model.explain()


@pytest.mark.parametrize(
    ("product", "shapes"), [("Conv<pads = [1, 1]>", ((1, 4, 3), (2, 4, 3))), ("Gemm<transB = 1>", ((3, 4), (2, 4)))]
)
def test_a_product_of_dequantized_bytes_multiplies_bytes(host, product, shapes):
    random, (shape, weights) = np.random.default_rng(0), shapes
    body = f"""{{
        a = DequantizeLinear(x, step, zero)  b = DequantizeLinear<axis = 0>(w, steps)  y = {product}(a, b, bias)
    }}"""
    constants = {"w": random.integers(-128, 128, weights, "i1"), "steps": f4([0.5, 2]), "bias": f4([1, -3])}
    proto = parsed(
        f"(uint8{[*shape]} x) => (float{['?'] * len(shape)} y) {body}".replace("'", ""),
        21,
        **constants,
        step=f4(0.25),
        zero=np.uint8(7),
    )
    model, x = load(proto), random.integers(0, 256, shape, "u1")
    np.testing.assert_array_equal(model(x)[0], ReferenceEvaluator(proto).run(None, {"x": x})[0])
    assert "1 calls" in model.explain() and "s8" in model.explain()


@pytest.mark.parametrize("name", ["Convolutional", "Encoder"])
@pytest.mark.each_engine
def test_an_exported_network_matches_onnx_runtime(request, every_engine, name):
    if every_engine.name != "host" and not request.config.getoption("--soak"):
        pytest.skip("needs --soak")
    runtime, _ = pytest.importorskip("onnxruntime"), pytest.importorskip("torch")
    import onnx_networks

    proto = onnx_networks.exported(kind := getattr(onnx_networks, name))
    model, x = load(proto, every_engine), np.random.default_rng(0).standard_normal((2, *kind.shape), f4)
    wanted = runtime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    for got, want in zip(model(x), wanted, strict=True):
        np.testing.assert_allclose(got, want, 1e-4, 1e-5)
        assert got.flags.c_contiguous
    assert "gelu_erf" in model.explain() and "LayerNorm" in model.explain()
    assert ("Attention" in model.explain()) == (name == "Encoder")


def test_a_masked_attention_is_recognized_and_keeps_its_meaning(host):
    body = "{ s = MatMul(q, q)  t = Div(s, two)  m = Add(mask, t)  p = Softmax(m)  y = MatMul(p, q) }"
    proto = parsed(
        f"(float[1, 2, 2, 2] q) => (float[1, 2, 2, 2] y) {body}", two=f4(2), mask=f4([[0, 1], [-np.inf] * 2])
    )
    model, q = load(proto), np.random.default_rng(0).standard_normal((1, 2, 2, 2), f4)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(model(q)[0], ReferenceEvaluator(proto).run(None, {"q": q})[0], 1e-5)
    assert "1 nodes" in model.explain()


def test_the_commands_take_a_model(engine, tmp_path, capsys, monkeypatch):
    pytest.importorskip("onnxruntime")
    onnx.save(affine(), path := str(tmp_path / "a.onnx"))
    words = [path, "--engine", engine.name, "--mb", "2"]
    assert main(["compare", *words]) == (2 if engine.name == "host" else 0)
    assert main(["bench", *words, "--seconds", "0"]) == 0
    assert "ms, error 0.0e+00" in capsys.readouterr().out
    monkeypatch.setitem(OPERATORS, "Mul", OPERATORS["Sub"])
    assert main(["bench", *words]) == 1 and "WRONG" in capsys.readouterr().out


def test_a_model_runs_on_the_threads_of_its_engine(host):
    model = load(affine(), engine := dnn.Engine("host", threads=3))
    assert model(A, B)[0].tolist() == Y and {call.engine for call in model.calls} == {engine}


def test_external_data_is_read_from_the_model_s_folder_only(host, tmp_path):
    (folder := tmp_path / "model").mkdir()
    onnx.save(affine(), path := folder / "a.onnx", save_as_external_data=True, location="w", size_threshold=0)
    assert load(path)(A, B)[0].tolist() == Y
    proto = onnx.load(path, load_external_data=False)
    with pytest.raises(ValueError, match="not a valid"):
        load(proto)
    (folder / "w").rename(tmp_path / "w")
    for location in ("w", "../w", str(tmp_path / "w")):
        proto.graph.initializer[0].external_data[0].value = location
        path.write_bytes(proto.SerializeToString())
        with pytest.raises(ValueError, match="onnx is not a valid"):
            load(path)


def test_all_that_is_lacking_is_listed_at_load():
    body = "{ a = Det(x)  b = other.Custom(a)  c = Cast<to = 8>(b)  y = MaxPool<storage_order = 1>(c) }"
    with pytest.raises(dnn.Unsupported, match=r"Det, MaxPool with storage_order=1, other\.Custom, the type STRING"):
        load(parsed(f"(float[2, 2] x) => (float y) {body}"))
    with pytest.raises(dnn.Unsupported, match="opset 9"):
        load(parsed("(float[2] x) => (float[2] y) { y = Clip(x) }", 9))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not a valid"),
        (affine().SerializeToString()[:-30], "not a valid"),
        (b"<html>Not found</html>", "not a valid"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (parsed("(float[1] x) => (float[1] y) { y = Add(x, missing) }").SerializeToString(), "missing"),
        (parsed("(float[9999999, 9999999] x) => (float[1] y) { y = Abs(x) }").SerializeToString(), "9999999"),
        (parsed("() => (float[1] y) { y = ConstantOfShape(s) }", s=[2**30] * 2).SerializeToString(), "1073741824"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused(tmp_path, content, words):
    (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        load(tmp_path / "bad.onnx")


@pytest.mark.parametrize(
    ("arrays", "named", "error", "words"),
    [
        ([A], {}, TypeError, "takes .'a', 'b'."),
        ([A], {"a": A, "b": B}, TypeError, "by name"),
        ([A.astype("f8"), B], {}, TypeError, "f64"),
        ([A.T, B], {}, ValueError, r"a: f32 \(n, 3\), but got the shape \(3, 2\)"),
    ],
)
def test_a_bad_call_is_refused(host, arrays, named, error, words):
    with pytest.raises(error, match=words):
        load(affine())(*arrays, **named)


def test_a_repeated_call_is_still_checked(engine):
    model = load(parsed("(float[n] b, float[n] a) => (float[n] z, float[n] y) { y = Sub(a, b)  z = Neg(a) }"))
    a, b = engine.array(f4([5, 7])), engine.array(f4([1, 2]))
    for results in (model(b, a), model(b, a), model(a=a, b=b), model(b, a=a)):
        assert [dnn.to_numpy(x).tolist() for x in results] == [[-5, -7], [4, 5]]
    assert dnn.to_numpy(model(b[::-1], a)[1]).tolist() == [3, 6]
    for arrays, named in [((b,), {"b": b}), ((b, engine.array(np.int32([5, 7]))), {})]:
        with pytest.raises(TypeError):
            model(*arrays, **named)


def test_a_detector_s_last_steps_stay_on_the_host(host):
    """So new numbers of boxes need no new captures."""
    body = """{
        scores = Sigmoid(x)  kept = NonMaxSuppression(boxes, scores, most, half, half)
        at = Gather<axis = 1>(kept, two)  found = Gather<axis = 1>(boxes, at)  y = Mul(found, half)
    }"""
    constants = {"most": [9], "half": f4(0.5), "two": 2, "boxes": f4([[[0, 0, 2, 2], [0, 0, 2, 3], [4, 4, 6, 6]]])}
    model = load(parsed(f"(float[1, 1, 3] x) => (float[1, k, 4] y) {body}", **constants))
    assert model(f4([[[1, 2, 3]]]))[0].tolist() == [[[2, 2, 3, 3], [0, 0, 1, 1.5]]]
    assert model(f4([[[1, -2, -3]]]))[0].tolist() == [[[0, 0, 1, 1]]]
    assert "on the host: NonMaxSuppression, Gather, Gather, Mul" in model.explain()
