"""The backward functions against torch's autograd and against their own laws."""

from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from harness import CLASSES

import gpudnn as dnn
from gpudnn import post, reference

assert_close = partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)


def test_eltwise_matches_autograd(host):
    torch = pytest.importorskip("torch")
    f, x = torch.nn.functional, torch.tensor(np.random.default_rng(0).normal(size=500), requires_grad=True)
    for op, theirs in [
        (post.elu(), f.elu),
        (post.swish(), f.silu),
        (post.mish(), f.mish),
        (post.soft_relu(), f.softplus),
        (post.gelu_erf(), f.gelu),
        (post.gelu_tanh(), partial(f.gelu, approximate="tanh")),
        (post.hardswish(), f.hardswish),
    ]:
        (want,) = torch.autograd.grad(theirs(x).sum(), x)
        assert_close(dnn.eltwise_backward(np.ones(500), x.detach().numpy(), op), want.numpy(), err_msg=str(op))


def channels_last(values, dtype=np.float32):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(values, 1, -1), dtype), -1, 1)


def on_each_implementation(function, *arguments, **keywords):
    results = {}
    for implementation in CLASSES[function].implementations:
        with suppress(dnn.Unsupported):
            result = getattr(dnn, function)(*arguments, **keywords, impl=implementation.name)
            results[implementation.name] = dnn.to_numpy(result).astype(np.float64)
    assert len(results) > 1
    return results


@pytest.mark.parametrize(
    ("weights_shape", "keywords"),
    [
        ((16, 16, 3, 2), {"stride": (2, 1), "padding": ((1, 0), (2, -1))}),
        ((16, 1, 3, 3), {"groups": 16, "padding": 1}),
        ((8, 16, 1, 1), {}),
    ],
    ids=["dense", "depthwise", "pointwise"],
)
def test_each_convolution_gradient_is_the_adjoint(every_engine, weights_shape, keywords):
    """<conv(x, w), dy> == <x, dx> == <w, dw>, exactly, since all are whole numbers."""
    generator, dtype = np.random.default_rng(0), np.float16 if every_engine.name == "cuda" else np.float32
    x, w = generator.integers(-3, 4, (2, 16, 9, 8)), generator.integers(-3, 4, weights_shape)
    y = reference.conv(x, w, **keywords)
    dy = generator.integers(-3, 4, y.shape)
    product = (y * dy).sum()
    src, weights, diff = (every_engine.array(channels_last(values, dtype)) for values in (x, w, dy))
    keywords = keywords | {"dtype": dnn.f32}
    for impl, dx in on_each_implementation("conv_backward_data", diff, weights, x.shape, **keywords).items():
        assert (x * dx).sum() == product != 0, impl
    for impl, dw in on_each_implementation(
        "conv_backward_weights", src, diff, w.shape, with_bias=False, **keywords
    ).items():
        assert (w * dw).sum() == product, impl


def test_each_pooling_gradient_is_the_adjoint(engine):
    generator, window = np.random.default_rng(0), {"kernel": (2, 4), "stride": (1, 2), "padding": 1}
    x = generator.integers(-9, 10, (2, 5, 7, 9)).astype(np.float32)
    (maxima, indices), means = reference.max_pool(x, **window, return_indices=True), reference.avg_pool(x, **window)
    dy = generator.integers(-3, 4, means.shape).astype(np.float32)
    for impl, dx in on_each_implementation(
        "max_pool_backward", engine.array(dy), engine.array(indices), x.shape, **window
    ).items():
        assert (x * dx).sum() == (maxima * dy).sum() != 0, impl
    for impl, dx in on_each_implementation("avg_pool_backward", engine.array(dy), x.shape, **window).items():
        assert (x * dx).sum() == (means * dy).sum() != 0, impl


def test_repeated_runs_give_the_same_bits(engine):
    generator = np.random.default_rng(0)
    x, dy, w = (engine.array(channels_last(generator.normal(size=(16, 16, n, n)))) for n in (24, 24, 3))

    def run():
        gradients = dnn.conv_backward_weights(x, dy, w.shape, padding=1)
        return [dnn.to_numpy(y).tobytes() for y in (*gradients, dnn.conv_backward_data(dy, w, x.shape, padding=1))]

    first = run()
    assert all(run() == first for _ in range(5))


def test_an_empty_batch_gives_zero_gradients(engine):
    x, dy, out = (engine.array(np.ones(shape, np.float32)) for shape in [(0, 4, 8, 8), (0, 6, 6, 6), (6, 2, 3, 3)])
    diff_weights, diff_bias = map(dnn.to_numpy, dnn.conv_backward_weights(x, dy, out.shape, groups=2, out=out))
    assert (diff_weights.any(), diff_bias.tolist()) == (False, [0] * 6)


@pytest.mark.parametrize("impl", [None, "vector", "general"])
def test_indices_outside_their_window_are_ignored(engine, impl):
    """Among them are some that equal a valid index in their low 32 bits."""
    indices = np.array([[[0, -1, 16, 0, 2**32 + 8, -(2**32) + 10, -(2**63), 15]]])
    memory = engine.array(np.full((3, 1, 16), 7, np.float32))
    diff = engine.array(np.ones(indices.shape, np.float32))
    dnn.max_pool_backward(diff, engine.array(indices), (1, 1, 16), (2,), out=memory[1:2], impl=impl)
    assert dnn.to_numpy(memory)[:, 0].tolist() == [[7] * 16, [1, *[0] * 14, 1], [7] * 16]


@pytest.mark.parametrize("impl", [None, "vector", "general"])
def test_indices_count_the_columns_that_padding_crops(engine, impl):
    """Three of six columns are left, and the last window overhangs them. Index 9 is there, and 15 in another window."""
    indices, window = (
        np.array([[[[7, 8], [15, 20]], [[7, 9], [19, 14]]]]),
        {"padding": [(0, 0), (0, -3)], "ceil_mode": True},
    )
    diff, wanted = np.ones(indices.shape, np.float32), np.zeros((2, 24))
    wanted[0, [7, 8, 20]] = wanted[1, [7, 19, 14]] = 1
    found = dnn.max_pool_backward(*map(engine.array, (diff, indices)), (1, 2, 4, 6), (2, 2), **window, impl=impl)
    for gradient in (dnn.to_numpy(found), reference.max_pool_backward(diff, indices, (1, 2, 4, 6), (2, 2), **window)):
        np.testing.assert_array_equal(gradient.reshape(2, 24), wanted)
