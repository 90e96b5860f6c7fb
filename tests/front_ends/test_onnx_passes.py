"""The rewrites at load: each must give ONNX's own results, in the kernels that it promises."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_text import parsed  # noqa: E402

from gpudnn.onnx import load  # noqa: E402
from gpudnn.onnx.shapes import rearrange  # noqa: E402
from gpudnn.onnx.table import Node  # noqa: E402

f4 = np.float32
LOWEST = np.finfo(f4).min


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, f4)


def kernels(body, inputs, rank, tolerance=1e-5, **weights):
    """Checks the output `y` against the reference, and returns the kind of each step."""
    words = {"float32": "float"}
    ports = ", ".join(f"{words.get(x.dtype.name, x.dtype.name)}{[*x.shape]} {name}" for name, x in inputs.items())
    kind = "uint8" if "y = QuantizeLinear" in body else "float"
    proto = parsed(f"({ports}) => ({kind}[{', '.join('?' * rank)}] y) {{ {body} }}", 21, **weights)
    with np.errstate(all="ignore"):
        (want,) = ReferenceEvaluator(proto).run(None, inputs)
    (got,) = (model := load(proto))(**inputs)
    assert got.shape == want.shape and np.nanstd(want) > 0
    np.testing.assert_allclose(got, want, tolerance, tolerance)
    return [call.op.name for call in model.calls]


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (
            "c = Pow(x, three)  d = Mul(c, cubic)  e = Add(x, d)  f = Mul(e, root)  t = Tanh(f)  p = Add(t, one)"
            "  h = Mul(x, half)  y = Mul(h, p)",
            "gelu_tanh",
        ),
        ("s = Sigmoid(x)  y = Mul(s, x)", "swish"),
        (
            "p = Pow(x, two)  m = ReduceMean(p, last)  v = Add(m, half)  r = Sqrt(v)  i = Div(one, r)  y = Mul(x, i)",
            "RmsNorm",
        ),
    ],
)
def test_what_was_taken_apart_is_one_step(host, body, wanted):
    numbers = {"one": 1, "two": 2, "three": 3, "half": 0.5, "cubic": 0.044715, "root": np.sqrt(2 / np.pi)}
    proto = parsed(
        f"(float[2, 8] x) => (float[2, 8] y) {{ {body} }}", last=[-1], **{k: f4(x) for k, x in numbers.items()}
    )
    model, x = load(proto), normal(2, 8)
    np.testing.assert_allclose(model(x)[0], ReferenceEvaluator(proto).run(None, {"x": x})[0], 1e-5, 1e-6)
    assert len(model.calls) == 1 and wanted in model.explain()


@pytest.mark.parametrize(
    ("masking", "fill", "is_fused"),
    [
        ("b = Where(keep, zero, fill)  m = Add(s, b)", LOWEST, True),
        ("b = Where(keep, zero, fill)  m = Add(s, b)", -np.inf, True),
        ("m = Where(keep, s, fill)", LOWEST, True),
        ("drop = Not(keep)  m = Where(drop, fill, s)", -np.inf, True),
        ("m = Where(keep, s, fill)", -1, False),
        ("i = Cast<to = 6>(s)  m = Cast<to = 1>(i)", 0, False),
        ("b = Where(keep, zero, fill)  a = Add(s, b)  m = Mul(a, fill)", 2, False),
    ],
)
@pytest.mark.parametrize(
    "guard", ["c = Cast<to = 11>(p)  w = Cast<to = 1>(c)", "nan = IsNaN(p)  w = Where(nan, zero, p)"]
)
def test_attention_is_one_kernel_after_one_product(host, masking, fill, is_fused, guard):
    """As torch's newer exporter writes it. The second text has no token that counts."""
    heads = "  ".join(
        f"{n}0 = MatMul(x, w{n})  {n}1 = Add({n}0, b{n})  {n}2 = Reshape({n}1, heads)"
        f"  {n} = Transpose<perm = [0, 2, 1, 3]>({n}2)"
        for n in "qkv"
    )
    body = f"""{heads}  k3 = Reshape(k, merged)  k4 = Transpose<perm = [0, 2, 1]>(k3)  k5 = Reshape(k4, restored)
        q3 = Mul(half, q)  s0 = MatMul(q3, k5)  s = Div(s0, three)  {masking}  p = Softmax(m)  {guard}
        o = MatMul(w, v)  o1 = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(o1, flat)"""
    weights = {f"w{n}": x for n, x in zip("qkv", normal(3, 8, 8), strict=True)}
    weights |= {f"b{n}": x for n, x in zip("qkv", normal(3, 8), strict=True)}
    weights |= {"heads": [2, 3, 2, 4], "merged": [-1, 3, 4], "restored": [2, 2, 4, 3], "flat": [2, 3, 8]}
    weights |= {"zero": f4(0), "half": f4(0.5), "three": f4(3), "fill": f4(fill)}
    inputs = {"x": normal(2, 3, 8), "keep": np.bool_([1, 1, 0, 0, 0, 0]).reshape(2, 1, 1, 3)}
    found = kernels(body, inputs, 3, 1e-4, **weights)
    assert (found.count("attention"), found.count("matmul")) == ((1, 1) if is_fused else (0, 3))


def test_a_batch_norm_joins_the_weights(host):
    body = "c = Conv(x, w, b)  y = BatchNormalization(c, scale, shift, mean, var)"
    vectors = dict(zip(("b", "scale", "shift", "mean", "var"), abs(normal(5, 2)), strict=True))
    assert kernels(body, {"x": normal(1, 3, 4)}, 3, w=normal(2, 3, 1), **vectors) == ["conv"]


def test_a_residual_after_a_transpose_is_an_epilogue(host):
    """As in ConvNeXt, and with a reshape as well, as in a ViT's patch embedding."""
    body = """c = Conv(x, w)  t = Transpose<perm = [0, 2, 3, 1]>(c)  m = MatMul(t, v)
        u = Transpose<perm = [0, 3, 1, 2]>(m)  r = Add(u, c)  d = Conv(r, v4)
        f = Reshape(d, flat)  g = Transpose<perm = [0, 2, 1]>(f)  y = Add(g, positions)"""
    weights = {"w": normal(8, 2, 1, 1), "v": normal(8, 8), "v4": normal(8, 8, 1, 1), "positions": normal(6, 8)}
    assert kernels(body, {"x": normal(2, 2, 2, 3)}, 3, **weights, flat=[2, 8, 6]) == ["conv", "matmul", "conv"]


@pytest.mark.parametrize("zero_point", [6, 7])
def test_a_quantized_block_stores_only_bytes(host, zero_point):
    """Its scales are powers of two, so it is full of exact ties."""
    body = """a = DequantizeLinear(x, half, zero)  p = MaxPool<kernel_shape = [2]>(a)
        pq = QuantizeLinear(p, half, zero)  pd = DequantizeLinear(pq, half, zero)
        wd = DequantizeLinear<axis = 0>(w, steps)  c = Conv(pd, wd, bias)  r = Relu(c)
        cq = QuantizeLinear(r, one, zero)  cd = DequantizeLinear(cq, one, zero)
        vd = DequantizeLinear(v, half)  e = Conv(pd, vd)  eq = QuantizeLinear(e, one, zero)
        ed = DequantizeLinear(eq, one, zero)  s = Add(cd, ed)  y = QuantizeLinear(s, two, zero)"""
    random = np.random.default_rng(0)
    w, v = random.integers(-3, 4, (2, 8, 4, 1), "i1")
    weights = {"w": w, "v": v, "steps": f4([0.5, 1] * 4), "bias": f4(range(8)), "zero": np.uint8(zero_point)}
    weights |= {"half": f4(0.5), "one": f4(1), "two": f4(2)}
    found = kernels(body, {"x": random.integers(0, 30, (1, 4, 9), "u1")}, 3, 0, **weights)
    assert found == ["max_pool", "conv", "conv"]


def test_shapes_share_their_packed_weights(host):
    w = normal(256, 256)
    model = load(parsed("(float[n, 256] x) => (float[n, 256] y) { y = MatMul(x, w) }", w=w))
    sizes = []
    for x in (normal(48, 256), normal(96, 256), normal(48, 256)):
        np.testing.assert_allclose(model(x)[0], x @ w, 1e-4, 1e-4)
        sizes.append(int(model.explain().partition("shared memory: ")[2].split()[0]))
    assert sizes[0] >= w.nbytes > sizes[1]


@pytest.mark.parametrize("size", [1, 5])
def test_a_shortcut_joins_the_last_convolution(host, size):
    """The shortcut has a stride, and may have to broadcast."""
    body = "a = Conv(x, w, bias)  b = Conv<strides = [2]>(z, v, bias)  y = Add(a, b)"
    weights = {"w": normal(8, 2, 1), "v": normal(8, 3, 1), "bias": normal(8)}
    assert kernels(body, {"x": normal(2, 2, 3), "z": normal(2, 3, size)}, 3, **weights).count("conv") == 1


def test_nodes_whose_attributes_print_alike_stay_apart(host):
    fills = [f"{name} = ConstantOfShape<value=float[1]{{{x}}}>(s)" for name, x in (("a", 1.001), ("b", 1.002))]
    with np.printoptions(precision=2):
        kernels(
            f"s = Shape(x)  {'  '.join(fills)}  d = Sub(b, a)  q = Div(x, d)  y = Add(q, x)", {"x": normal(2, 3)}, 2
        )


def test_runs_of_reshapes_and_transposes_keep_the_order():
    random = np.random.default_rng(0)

    def some_shape():
        cuts = np.sort(random.integers(0, 6, random.integers(1, 4)))
        return [int(part.prod()) for part in np.split(random.permutation([2, 2, 2, 3, 3]), cuts)]

    for _ in range(200):
        x = want = np.arange(72).reshape(some_shape())
        shapes, steps = [np.array(some_shape()) for _ in range(2)], []
        for shape in shapes:
            perm = random.permutation(len(shape)).tolist()
            steps += [Node("Reshape", (), (), {}), Node("Transpose", (), (), {"perm": perm})]
            want = want.reshape(shape).transpose(perm)
        np.testing.assert_array_equal(rearrange(x, *shapes, steps=steps), want, strict=True)
