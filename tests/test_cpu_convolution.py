"""The ways of a CPU's convolution that only large or uneven problems take, and that random calls are too small for."""

import numpy as np
import pytest
from gpudnn.kernels.convolution import register_tile
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import post

RNG = np.random.default_rng(0)


@pytest.fixture
def cpu(engine):
    if engine.device.is_gpu:
        pytest.skip("it is for CPUs")
    return engine


def data(shape, dtype=dnn.f32, layout=None):
    return stored(RNG.integers(-3, 4, shape), dtype, layout)


def conv(src, weights, layout, weights_type=dnn.f32, **keywords):
    operands = data(src, layout=layout), data(weights, weights_type), data(weights[:1])
    residual = data(make_call("conv", *operands, **keywords).out.shape, layout=layout)
    return make_call("conv", *operands, **keywords, post=[post.add(residual), post.relu()])


@pytest.mark.parametrize(
    ("src", "weights", "layout", "keywords"),
    [
        ((2, 67, 9, 7), (135, 67, 3, 3), "abx", {"padding": 1}),
        ((1, 400, 6, 11), (70, 200, 2, 3), "axb", {"groups": 2, "stride": 2, "padding": 1}),
        ((3, 50, 40), (300, 50, 5), "axb", {"dilation": 2, "weights_type": dnn.f16}),
    ],
    ids=["a short last run", "groups", "one run of f16"],
)
def test_large_oihw_weights_need_no_packed_copy(cpu, src, weights, layout, keywords, monkeypatch):
    kinds, launch = [], register_tile.launch
    monkeypatch.setattr(register_tile, "launch", lambda *given: kinds.append(given[2].__name__) or launch(*given))
    conv(src, weights, layout, **keywords).check(cpu)
    assert set(kinds) == {"Interleaved"}


@pytest.mark.parametrize(("batch", "groups"), [(3, 1), (3, 2), (1, 2)])
def test_a_channels_first_1x1_convolution_copies_nothing(cpu, batch, groups):
    call = conv((batch, 38, 21, 19), (26, 38 // groups, 1, 1), "abx", groups=groups)
    assert not call.primitive(cpu).plan.scratch
    call.check(cpu)


def test_small_channels_first_groups_share_vectors(cpu):
    call = conv((2, 18, 11, 13), (18, 2, 3, 3), "abx", groups=9, padding=1, stride=(1, 2))
    assert call.primitive(cpu).impl == "depthwise_via_reorder"
    call.check(cpu)


@pytest.mark.parametrize("outputs", [8, 24, 72, 250])
def test_tiles_of_every_width(cpu, outputs):
    conv((2, 32, 15, 14), (outputs, 32, 1, 1), "axb").check(cpu)
