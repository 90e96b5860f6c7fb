"""Every tile, operand direction and type of the tensor-core kernel, on ragged shapes, with both main loops."""

from dataclasses import replace

import numpy as np
import pytest
from gpudnn.kernels.gemm.tensor_core import tuning
from harness import Stored, make_call, stored
from ptx import InterpretedGpu

import gpudnn as dnn
from gpudnn import post
from gpudnn.backends.cuda import engine as cuda_engine

RNG = np.random.default_rng(0)


def data(shape, dtype, layout=None):
    """Small whole numbers, whose products and sums are exact even in TF32."""
    return stored(RNG.integers(0 if dtype is dnn.u8 else -3, 4, shape), dtype, layout)


def conv(dtype=dnn.bf16, inputs=72, outputs=136, kernel=(3, 3), size=(13, 11), layout="axb", out=None, **keywords):
    groups = keywords.get("groups", 1)
    weights = data((outputs, inputs // groups, *kernel), dnn.s8 if dtype is dnn.u8 else dtype, layout)
    bare = make_call("conv", data((3, inputs, *size), dtype, layout), weights, data((outputs,), dnn.f32), **keywords)
    chain = [post.add(data(bare.out.shape, dtype, layout)), post.relu()]
    return make_call("conv", *bare.arguments, **keywords, post=chain, dtype=out or dtype, layout=layout)


def gradient(function, inputs=72, outputs=136, kernel=(3, 3), layout="axb", **keywords):
    forward = conv(dnn.bf16, inputs, outputs, kernel, (14, 12), layout, **keywords)
    (src, weights, _), diff_dst = forward.arguments, data(forward.out.shape, dnn.bf16, layout)
    operands = (diff_dst, weights, src.shape) if function == "data" else (src, diff_dst, weights.shape)
    return make_call(f"conv_backward_{function}", *operands, **keywords, dtype=dnn.bf16, layout=layout)


def matmul(a_layout, b_layout, dtype=dnn.f16, out=dnn.f16):
    return make_call("matmul", data((2, 200, 88), dtype, a_layout), data((2, 88, 72), dtype, b_layout), dtype=out)


def spoiled(layout):
    """A transposed convolution with a NaN weight at the tap that meets the most padding."""
    weights = RNG.integers(-3, 4, (16, 24, 3, 3)).astype(np.float32)
    weights[1, 2, 0, 0] = np.nan
    operands = data((1, 16, 3, 4), dnn.bf16, layout), stored(weights, dnn.bf16, layout)
    return make_call("conv_transpose", *operands, dtype=dnn.bf16, layout=layout)


SCALES = Stored(dnn.Desc((136,)), RNG.choice([0.25, 0.5], 136))
CALLS = {
    "bf16": conv(padding=1),
    "f16 dilated": conv(dnn.f16, stride=2, dilation=2, padding=((3, 0), (1, 2))),
    "tf32": conv(dnn.f32, padding=1, math="fast"),
    "fp8": conv(dnn.f8_e4m3, out=dnn.f32),
    "fp8 fast": conv(dnn.f8_e5m2, 80, out=dnn.f32, math="fast"),
    "int8": conv(dnn.u8, 80, padding=1, quant=dnn.Quant(0.5, SCALES)),
    "int8 zero point": conv(dnn.s8, padding=1, groups=2, quant=dnn.Quant(0.5, SCALES, 2, -2, 3)),
    "int8 stem": conv(dnn.u8, 3, kernel=(7, 7), stride=2, padding=3, quant=dnn.Quant(0.5, SCALES, 1, 2)),
    "stem": conv(inputs=3, outputs=64, kernel=(7, 7), size=(30, 33), stride=2, padding=3),
    "stem channels-first": conv(inputs=1, outputs=24, layout="abx", padding=1),
    "odd channels": conv(inputs=19, outputs=37, padding=1),
    "groups": conv(inputs=48, outputs=72, groups=3, padding=1),
    "pointwise": conv(kernel=(1, 1), stride=2),
    "channels-first": conv(layout="abx", padding=1),
    "channels-first pointwise": conv(kernel=(1, 1), size=(12, 10), layout="abx"),
    "channels-first aligned": conv(size=(12, 10), layout="abx", padding=1),
    "channels-first pointwise ragged": conv(kernel=(1, 1), layout="abx"),
    "channels-first pointwise strided": conv(kernel=(1, 1), layout="abx", stride=2, groups=2),
    "channels-first pointwise fp8": conv(dnn.f8_e4m3, kernel=(1, 1), layout="abx", out=dnn.f32),
    "pointwise, with channels between the spatial axes": conv(kernel=(1, 1), layout="adbc"),
    "blocked": conv(layout="aBx16b", padding=1),
    "1-D": conv(kernel=(5,), size=(150,), padding=2),
    "3-D": conv(inputs=16, kernel=(3, 2, 3), size=(5, 6, 7), padding=1),
    "backward data": gradient("data", padding=1),
    "backward data strided": gradient("data", stride=2, padding=1),
    "NaN weight": spoiled("axb"),
    "NaN weight channels-first": spoiled("abx"),
    "windows in place": make_call(
        "conv_transpose", data((2, 24, 5, 7), dnn.bf16, "axb"), data((24, 16, 2, 2), dnn.bf16), stride=2, layout="axb"
    ),
    "backward weights": gradient("weights", padding=1),
    "backward weights pointwise": gradient("weights", kernel=(1, 1), stride=2),
    "backward weights channels-first": gradient("weights", layout="abx", padding=1),
    "backward weights odd": gradient("weights", 38, 42, groups=2, padding=1),
    "backward weights stem": gradient("weights", 3, 64, (7, 7), stride=2, padding=3),
    "backward weights of one image whose end is not aligned": make_call(
        "conv_backward_weights", *(data((1, 20, size), dnn.f16, "axb") for size in (67, 34)), (20, 20, 1), stride=2
    ),
    "backward weights fp8 fast": make_call(
        "conv_backward_weights", *[data((2, 24, 9), dnn.f8_e5m2, "axb")] * 2, (24, 24, 3), padding=1, math="fast"
    ),
    **{f"matmul {a} {b}": matmul(a, b) for a in ("abc", "acb") for b in ("abc", "acb")},
    "matmul into f32": matmul("abc", "abc", dnn.bf16, dnn.f32),
}


@pytest.fixture(autouse=True)
def without_tma(monkeypatch):
    """`test_tma.py` has the tests of that pipeline."""
    monkeypatch.setattr("gpudnn.kernels.gemm.tma.setup.cost_model", lambda *_: None)


@pytest.fixture(params=["wgmma", "mma.sync"])
def gpu(request, cuda, monkeypatch):
    """A fresh engine, which the functions find in place of the usual one."""
    if ("sm_90a" if request.param == "wgmma" else "sm_80") not in cuda.device.features:
        pytest.skip(f"this GPU has no {request.param}")
    engine = cuda_engine.CudaEngine(cuda.ordinal)
    if request.param == "mma.sync":
        engine.device = replace(engine.device, features=engine.device.features - {"sm_90a"})
    monkeypatch.setattr(cuda_engine, "engine_of", lambda ordinal: engine)
    return engine


@pytest.fixture
def interpret(host, monkeypatch):
    """Makes the functions send NumPy arrays to an interpreter of PTX for this compute capability."""
    pytest.importorskip("numba_cuda")

    def use(capability):
        monkeypatch.setattr(host.library, "_engine", engine := InterpretedGpu(capability))
        return engine

    return use


@pytest.fixture(autouse=True)
def without_gathering(monkeypatch):
    """Problems this small would not be worth their aligned copies."""
    monkeypatch.setattr("gpudnn.planning.gemm.gathering._LAUNCH_CYCLES", -1e9)


def check(call, engine):
    assert any(x.kernel.body.__name__ == "tensor_core" for x in call.primitive(engine).plan.launches)
    call.check(engine)


def force(shape, monkeypatch):
    monkeypatch.setattr("gpudnn.planning.gemm.tensor_core.choose_tile", lambda *_: shape)


def tile_id(shape):
    return "x".join(map(str, shape[:4]))


@pytest.mark.parametrize("name", CALLS)
def test_operands_of_every_kind(gpu, name):
    check(CALLS[name], gpu)


@pytest.mark.parametrize("shape", tuning.TILES, ids=tile_id)
@pytest.mark.parametrize(
    ("name", "splits"),
    [("bf16", 1), ("backward weights", 2), ("int8", 3), ("channels-first", 1), ("channels-first aligned", 2)],
)
def test_every_tile(gpu, shape, name, splits, monkeypatch):
    if shape.columns % 64 and name == "backward weights":
        pytest.skip("a transposed operand comes in slabs of 64")
    force(shape._replace(splits=splits), monkeypatch)
    check(CALLS[name], gpu)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *((name, 90) for name in ("bf16", "tf32", "int8 stem", "odd channels", "channels-first pointwise")),
        *((name, 90) for name in ("backward data", "backward weights odd", "backward weights stem")),
        *((name, 90) for name in ("channels-first pointwise ragged", "channels-first pointwise strided")),
        *((name, 90) for name in ("backward weights fp8 fast", "pointwise, with channels between the spatial axes")),
        ("backward weights of one image whose end is not aligned", 90),
        *((name, 90) for name in ("NaN weight", "NaN weight channels-first", "windows in place")),
        *((name, 80) for name in ("groups", "int8 stem", "matmul acb abc")),
    ],
)
def test_interpreted(interpret, name, capability):
    check(CALLS[name], interpret(capability))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [tuning.TILES[-1], tuning.TILES[len(tuning.TILES) // 2]], ids=tile_id)
def test_interpreted_tiles(interpret, shape, monkeypatch):
    force(shape._replace(splits=2), monkeypatch)
    check(CALLS["f16 dilated"], interpret(90))


@pytest.mark.slow
@pytest.mark.parametrize("splits", [1, 3])
def test_interpreted_planes_of_any_alignment(interpret, splits, monkeypatch):
    force(tuning.TILES[1]._replace(splits=splits), monkeypatch)
    engine = interpret(90)
    for size in (8, 8), (10, 10), (9, 9):
        check(conv(inputs=16, outputs=24, size=size, layout="abx", padding=1), engine)
