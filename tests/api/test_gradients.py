"""The backward functions against torch's autograd and against their own laws, and `gpudnn.torch`."""

import importlib
import random
import subprocess
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from harness import CLASSES
from surroundings import PYTHON

import gpudnn as dnn
from gpudnn import post, reference
from gpudnn.runtime.observers import observing

assert_close = partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def fast(torch):
    return importlib.import_module("gpudnn.torch")


@pytest.fixture
def device(engine, torch):
    if engine.name not in ("host", "cuda") or (engine.name == "cuda" and not torch.cuda.is_available()):
        pytest.skip("torch has no tensors on this engine")
    return "cpu" if engine.name == "host" else "cuda"


def leaves(torch, device, *shapes):
    generator = np.random.default_rng(0)
    return [torch.tensor(generator.normal(size=shape), device=device, requires_grad=True) for shape in shapes]


def assert_same_gradients(torch, ours, theirs, inputs):
    diff = leaves(torch, ours.device, theirs.shape)[0].detach()
    got, want = ([y.detach(), *torch.autograd.grad(y, inputs, diff)] for y in (ours, theirs))
    for a, b in zip(got, want, strict=True):
        assert_close(a.cpu().numpy(), b.cpu().numpy(), strict=True)


def geometry(seed):
    draw, axes = random.Random(seed), 1 + seed % 3
    kernel, stride, dilation = ([draw.randint(1, most) for _ in range(axes)] for most in (3, 3, 2))
    sizes = [(k - 1) * d + draw.randint(3, 7) for k, d in zip(kernel, dilation, strict=True)]
    padding = [draw.randint(0, k // 2) for k in kernel]
    return draw, sizes, kernel, {"stride": stride, "dilation": dilation, "padding": padding}


@pytest.mark.parametrize("seed", range(4))
def test_convolution_matches_autograd(torch, fast, device, seed):
    draw, sizes, kernel, keywords = geometry(seed)
    groups, inputs, outputs = [(1, 3, 5), (2, 3, 2), (1, 2, 3), (5, 1, 1)][seed]
    shapes = (draw.randint(1, 3), groups * inputs, *sizes), (groups * outputs, inputs, *kernel), (groups * outputs,)
    tensors, theirs = leaves(torch, device, *shapes), getattr(torch.nn.functional, f"conv{len(sizes)}d")
    keywords["groups"] = groups
    assert_same_gradients(torch, fast.conv(*tensors, **keywords), theirs(*tensors, **keywords), tensors)


@pytest.mark.parametrize("seed", range(2))
def test_transposed_convolution_matches_autograd(torch, fast, device, seed):
    _, sizes, kernel, keywords = geometry(seed)
    tensors = leaves(torch, device, (2, 6, *sizes), (6, 2, *kernel), (2 * (seed + 1),))
    keywords |= {"groups": seed + 1, "output_padding": [stride - 1 for stride in keywords["stride"]]}
    theirs = getattr(torch.nn.functional, f"conv_transpose{len(sizes)}d")
    assert_same_gradients(torch, fast.conv_transpose(*tensors, **keywords), theirs(*tensors, **keywords), tensors)


@pytest.mark.parametrize("seed", range(4))
def test_pooling_matches_autograd(torch, fast, device, seed):
    _, sizes, kernel, keywords = geometry(seed)
    (x,), keywords["ceil_mode"] = leaves(torch, device, (2, 5, *sizes)), seed % 2 == 1
    theirs = getattr(torch.nn.functional, f"max_pool{len(sizes)}d")
    assert_same_gradients(torch, fast.max_pool(x, kernel, **keywords), theirs(x, kernel, **keywords), [x])
    del keywords["dilation"]
    keywords["count_include_pad"] = seed < 2
    theirs = getattr(torch.nn.functional, f"avg_pool{len(sizes)}d")
    assert_same_gradients(torch, fast.avg_pool(x, kernel, **keywords), theirs(x, kernel, **keywords), [x])


def test_eltwise_matches_autograd(torch, host):
    f, (x,) = torch.nn.functional, leaves(torch, "cpu", (500,))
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


def test_gradcheck_with_padding_that_torch_lacks(torch, fast, device):
    def net(x, w, bias):
        y = fast.conv(x, w, bias, stride=2, padding=[(2, -1)])
        y = fast.conv_transpose(y, w, stride=2, padding="same")
        y, _ = fast.max_pool(y, (2,), padding="same", return_indices=True)
        return fast.avg_pool(y, (2,), stride=1, padding=[(0, 1)])

    assert torch.autograd.gradcheck(net, leaves(torch, device, (1, 2, 8), (3, 2, 3), (3,)))


@pytest.mark.parametrize(
    ("needed", "calls"),
    [
        ([0], [("ConvolutionBackwardData", False)]),
        ([1], [("ConvolutionBackwardWeights", False)]),
        ([2], [("ConvolutionBackwardWeights", True)]),
        ([1, 2], [("ConvolutionBackwardWeights", True)]),
    ],
    ids=["src", "weights", "bias", "weights and bias"],
)
def test_only_needed_gradients_are_computed_and_nothing_is_copied(torch, fast, host, needed, calls):
    tensors = [x.requires_grad_(i in needed) for i, x in enumerate(leaves(torch, "cpu", (2, 3, 9), (5, 3, 3), (5,)))]
    seen, wanted = [], [tensors[i] for i in needed]
    with observing(lambda call: seen.append(call) or call.run()):
        y = fast.conv(*tensors)
        got = torch.autograd.grad(y.sum(), wanted)
    forward, *backward = seen
    assert [data.address for data in forward.arrays.values()] == [x.data_ptr() for x in (*tensors, y)]
    assert [(type(call.primitive).__name__, "diff_bias" in call.arrays) for call in backward] == calls
    torch.testing.assert_close(got, torch.autograd.grad(torch.nn.functional.conv1d(*tensors).sum(), wanted))


def test_gradients_have_the_type_and_layout_of_their_tensors(torch, fast, device):
    x, w = (
        tensor.detach().to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
        for tensor in leaves(torch, device, (2, 3, 5, 5), (4, 3, 2, 2))
    )
    for tensor, gradient in zip((x, w), torch.autograd.grad(fast.conv(x, w).sum(), (x, w)), strict=True):
        assert (gradient.dtype, gradient.stride()) == (tensor.dtype, tensor.stride())


def test_plain_functions_refuse_to_cut_autograd_off(torch):
    with pytest.raises(TypeError, match=r"gpudnn\.torch"):
        dnn.softmax(leaves(torch, "cpu", (3,))[0], 0)


def test_importing_gpudnn_does_not_import_torch():
    assert subprocess.run([*PYTHON, "-c", "import sys, gpudnn; sys.exit('torch' in sys.modules)"]).returncode == 0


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


@pytest.mark.parametrize("impl", ["vector", "general"])
def test_indices_outside_their_window_are_ignored(engine, impl):
    """Among them are some that equal a valid index in their low 32 bits."""
    indices = np.array([[[0, -1, 16, 0, 2**32 + 8, -(2**32) + 10, -(2**63), 15]]])
    memory = engine.array(np.full((3, 1, 16), 7, np.float32))
    diff = engine.array(np.ones(indices.shape, np.float32))
    dnn.max_pool_backward(diff, engine.array(indices), (1, 1, 16), (2,), out=memory[1:2], impl=impl)
    assert dnn.to_numpy(memory)[:, 0].tolist() == [[7] * 16, [1, *[0] * 14, 1], [7] * 16]
