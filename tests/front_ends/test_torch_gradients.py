"""`gpudnn.torch` under autograd, against `torch.nn.functional`."""

import random
import subprocess
from functools import partial

import numpy as np
import pytest
from surroundings import PYTHON
from torch_cases import F, fast, leaves, torch

import gpudnn as dnn
from gpudnn.runtime.observers import observing

assert_close = partial(np.testing.assert_allclose, rtol=1e-11, atol=1e-11)


def assert_same_gradients(ours, theirs, inputs):
    diff = leaves(ours.device, theirs.shape)[0].detach()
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
def test_convolution_matches_autograd(device, seed):
    draw, sizes, kernel, keywords = geometry(seed)
    groups, inputs, outputs = [(1, 3, 5), (2, 3, 2), (1, 2, 3), (5, 1, 1)][seed]
    shapes = (draw.randint(1, 3), groups * inputs, *sizes), (groups * outputs, inputs, *kernel), (groups * outputs,)
    tensors, theirs = leaves(device, *shapes), getattr(F, f"conv{len(sizes)}d")
    keywords["groups"] = groups
    assert_same_gradients(fast.conv(*tensors, **keywords), theirs(*tensors, **keywords), tensors)


@pytest.mark.parametrize("seed", range(2))
def test_transposed_convolution_matches_autograd(device, seed):
    _, sizes, kernel, keywords = geometry(seed)
    tensors = leaves(device, (2, 6, *sizes), (6, 2, *kernel), (2 * (seed + 1),))
    keywords |= {"groups": seed + 1, "output_padding": [stride - 1 for stride in keywords["stride"]]}
    theirs = getattr(F, f"conv_transpose{len(sizes)}d")
    assert_same_gradients(fast.conv_transpose(*tensors, **keywords), theirs(*tensors, **keywords), tensors)


@pytest.mark.parametrize("seed", range(4))
def test_pooling_matches_autograd(device, seed):
    _, sizes, kernel, keywords = geometry(seed)
    (x,), keywords["ceil_mode"] = leaves(device, (2, 5, *sizes)), seed % 2 == 1
    theirs = getattr(F, f"max_pool{len(sizes)}d")
    assert_same_gradients(fast.max_pool(x, kernel, **keywords), theirs(x, kernel, **keywords), [x])
    del keywords["dilation"]
    keywords["count_include_pad"] = seed < 2
    theirs = getattr(F, f"avg_pool{len(sizes)}d")
    assert_same_gradients(fast.avg_pool(x, kernel, **keywords), theirs(x, kernel, **keywords), [x])


def test_gradcheck_with_padding_that_torch_lacks(device):
    def net(x, w, bias):
        y = fast.conv(x, w, bias, stride=2, padding=[(2, -1)])
        y = fast.conv_transpose(y, w, stride=2, padding="same")
        y, _ = fast.max_pool(y, (2,), padding="same", return_indices=True)
        return fast.avg_pool(y, (2,), stride=1, padding=[(0, 1)])

    assert torch.autograd.gradcheck(net, leaves(device, (1, 2, 8), (3, 2, 3), (3,)))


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
def test_only_needed_gradients_are_computed_and_nothing_is_copied(host, needed, calls):
    tensors = [x.requires_grad_(i in needed) for i, x in enumerate(leaves("cpu", (2, 3, 9), (5, 3, 3), (5,)))]
    seen, wanted = [], [tensors[i] for i in needed]
    with observing(lambda call: seen.append(call) or call.run()):
        y = fast.conv(*tensors)
        got = torch.autograd.grad(y.sum(), wanted)
    forward, *backward = seen
    assert [data.address for data in forward.arrays.values()] == [x.data_ptr() for x in (*tensors, y)]
    assert [(type(call.primitive).__name__, "diff_bias" in call.arrays) for call in backward] == calls
    torch.testing.assert_close(got, torch.autograd.grad(F.conv1d(*tensors).sum(), wanted))


def test_gradients_have_the_type_and_layout_of_their_tensors(device):
    x, w = (
        tensor.detach().to(torch.bfloat16, memory_format=torch.channels_last).requires_grad_()
        for tensor in leaves(device, (2, 3, 5, 5), (4, 3, 2, 2))
    )
    for tensor, gradient in zip((x, w), torch.autograd.grad(fast.conv(x, w).sum(), (x, w)), strict=True):
        assert (gradient.dtype, gradient.stride()) == (tensor.dtype, tensor.stride())


def test_importing_gpudnn_does_not_import_torch():
    assert subprocess.run([*PYTHON, "-c", "import sys, gpudnn; sys.exit('torch' in sys.modules)"]).returncode == 0


def test_a_gradient_with_no_storage_is_zero(device):
    """That of sgn is a ZeroTensor."""
    x, w = leaves(device, (2, 3, 9), (5, 3, 3))
    for y in (fast.conv(x, w), fast.max_pool(x, (2,)), fast.avg_pool(x, (2,))):
        assert not torch.autograd.grad(y.sgn().sum(), x)[0].any()


@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
def test_arguments_that_change_after_the_call_do_not_reach_backward(device, container):
    x, w = leaves(device, (2, 3, 9), (3, 3, 3))
    kernel, padding, stride = container([3]), container([1]), container([2])
    window = {"stride": stride, "padding": padding}
    ours = [fast.conv(x, w, **window), fast.conv_transpose(x, w, **window)]
    ours += [fast.max_pool(x, kernel, **window), fast.avg_pool(x, kernel, **window)]
    kernel[0], padding[0], stride[0] = 1, 0, 1
    theirs = [F.conv1d(x, w, None, 2, 1), F.conv_transpose1d(x, w, None, 2, 1)]
    theirs += [F.max_pool1d(x, 3, 2, 1), F.avg_pool1d(x, 3, 2, 1)]
    for a, b in zip(ours, theirs, strict=True):
        assert_same_gradients(a, b, [x])


def test_one_number_in_a_tuple_means_every_axis(device):
    x, w = leaves(device, (1, 2, 7, 7), (2, 2, 2, 2))
    window = {"stride": (2,), "padding": (2,), "dilation": (2,)}
    assert_same_gradients(fast.conv(x, w, **window), F.conv2d(x, w, **window), [x])
    with torch.no_grad():
        torch.testing.assert_close(dnn.conv(x, w, **window), F.conv2d(x, w, **window))
        window["output_padding"] = (1,)
        torch.testing.assert_close(dnn.conv_transpose(x, w, **window), F.conv_transpose2d(x, w, **window))
        torch.testing.assert_close(dnn.max_pool(x, (2, 2), stride=(1,), padding=[1]), F.max_pool2d(x, 2, 1, 1))
        with pytest.raises(ValueError, match="for each of 2 axes"):
            dnn.conv(x, w, padding=[(0, 1)])


def test_weights_may_have_an_axis_of_groups(device):
    x, w = leaves(device, (2, 6, 9), (2, 2, 3, 3))
    assert_same_gradients(fast.conv(x, w), F.conv1d(x, w.flatten(0, 1), groups=2), [x, w])


def test_a_window_wholly_in_padding_has_no_derivative(device):
    (x,) = leaves(device, (1, 2, 4))
    y, tangent = torch.func.jvp(lambda x: fast.max_pool(x, (2,), padding=[(2, 0)]), (x,), (torch.ones_like(x),))
    assert y[..., 0].isneginf().all()
    assert tangent.tolist() == [[[0, 1, 1]] * 2]


def test_only_what_backward_needs_is_saved(host):
    x, w = leaves("cpu", (2, 3, 9), (5, 3, 3))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        fast.avg_pool(fast.conv(x, w.detach()), (2,))
    assert saved == [w.shape]


def test_max_pool_finds_indices_only_for_a_gradient(host):
    (x,), seen = leaves("cpu", (2, 3, 9)), []
    with observing(lambda call: seen.append("indices" in call.arrays) or call.run()):
        fast.max_pool(x, (2,))
        fast.max_pool(x.detach(), (2,))
        with torch.no_grad():
            fast.max_pool(x, (2,))
    assert seen == [True, False, False]
