"""Hopper's pipeline, on a GPU and in the interpreter, with so few work-groups that each takes many tiles."""

from dataclasses import replace

import numpy as np
import pytest
from gpudnn.kernels.gemm.tma.tuning import TILES, TmaTile
from gpudnn.kernels.plan import Direction, Plan
from hardware import HOPPER
from harness import Stored, make_call
from numpy.testing import assert_array_equal
from test_tensor_core import CALLS, RNG, conv, data, force, gradient, interpret, tile_id  # noqa: F401

import gpudnn as dnn
from gpudnn import Desc, bf16, f16, f32, post
from gpudnn.backends.cuda import engine as cuda_engine


def linear(*operands, out=bf16, a=None):
    """A batched product, and the sum of some operands."""
    a, b = a or data((2, 72, 88), bf16), data((2, 88, 80), bf16)
    return make_call("matmul", a, b, post=[post.add(data(*operand)) for operand in operands], dtype=out)


def heads(*shape):
    """With the heads of each position side by side, so that the two batch axes do not merge."""
    return data((2, 3, *shape), f16, "acbd")


FROM_BOTH = (
    *("bf16", "f16 dilated", "tf32", "stem", "pointwise", "1-D", "3-D", "matmul into f32"),
    *("channels-first aligned", "channels-first pointwise", "backward data", "NaN weight"),
    *(f"backward weights{kind}" for kind in ("", " pointwise", " stem")),
    *(name for name in CALLS if name.startswith("matmul a")),
)
PRODUCTS = {
    **{name: CALLS[name] for name in FROM_BOTH},
    "groups": conv(inputs=128, outputs=48, groups=2, padding=1),
    "groups between gaps": replace(
        conv(inputs=128, outputs=128, kernel=(1, 1), size=(3, 5), groups=2),
        out=Stored(Desc((3, 128, 3, 5), bf16, strides=(2304, 1, 768, 128)), np.ones((3, 128, 3, 5))),
    ),
    "uneven 3-D": conv(inputs=16, outputs=8, kernel=(1, 2, 3), size=(5, 6, 7), stride=(2, 1, 3), padding=(0, 1, 2)),
    "cropped": conv(outputs=8, stride=2, padding=((1, -2), (0, -1))),
    "dilated": conv(outputs=8, kernel=(2, 3), stride=(2, 1), dilation=(1, 2), padding=((1, 0), (3, 1))),
    "zero point": conv(dnn.u8, 80, 48, padding=1, quant=dnn.Quant(0.5, data((48,), f32), 2, 3)),
    "short lines": conv(inputs=24, outputs=40, padding=1),
    "short transposed lines": gradient("data", 72, 16, padding=1),
    "short product": make_call("matmul", data((72, 24), f16, "ba"), data((24, 136), f16), dtype=f16),
    "fp8": conv(dnn.f8_e4m3, 144, 48, (1, 2), (5, 7), out=f32, math="fast"),
    "bytes": conv(dnn.s8, 48, 144, padding=1, quant=dnn.Quant(0.5, 0.25, 8)),
    "grouped gradient": gradient("weights", 128, 48, groups=2, padding=1),
    "operands of every kind": linear(((80,), f16), ((72, 1), f32), ((2, 72, 80), f32), ((72, 80), bf16)),
    "many operands": linear(((2, 1, 80), dnn.s8), ((2, 72, 80), dnn.u8), ((2, 72, 80), f16), out=f32),
    "heads": make_call("matmul", heads(72, 40), heads(40, 24), dtype=f16, layout="acbd"),
    "broadcast batch": make_call("matmul", heads(72, 40), data((2, 1, 40, 24), f16), dtype=f16),
    "overlapping rows": linear(a=Stored(Desc((2, 72, 88), bf16, strides=(8, 16, 1)), RNG.integers(-3, 4, (2, 72, 88)))),
}
SMALL, SHARED, HALO = TmaTile(64, 64, 2), TmaTile(128, 64, 1), TmaTile(64, 64, 2, has_halo=True)
HALVED = TmaTile(192, 128, 1)


@pytest.fixture
def hopper(cuda, monkeypatch):
    if "sm_90a" not in cuda.device.features:
        pytest.skip("needs a Hopper GPU")
    engine = cuda_engine.CudaEngine(cuda.ordinal)
    engine.device = replace(engine.device, units=2)
    monkeypatch.setattr(cuda_engine, "engine_of", lambda ordinal: engine)
    return engine


def check(call, engine, tile, monkeypatch):
    force(tile, monkeypatch)
    assert any(x.kernel.body.__name__ == "tensor_core_tma" for x in call.primitive(engine).plan.launches)
    call.check(engine)


@pytest.mark.parametrize("tile", [SMALL, SHARED, HALVED], ids=tile_id)
@pytest.mark.parametrize("name", PRODUCTS)
def test_operands_of_every_kind(hopper, name, tile, monkeypatch):
    check(PRODUCTS[name], hopper, tile, monkeypatch)


@pytest.mark.parametrize("tile", [HALO, TmaTile(128, 256, 1, True), TmaTile(192, 160, 1, True)], ids=tile_id)
@pytest.mark.parametrize(
    "name", ["bf16", "tf32", "bytes", "1-D", "3-D", "dilated", "short lines", "backward data", "NaN weight"]
)
def test_a_source_with_a_halo(hopper, name, tile, monkeypatch):
    check(PRODUCTS[name], hopper, tile, monkeypatch)


@pytest.mark.parametrize("tile", TILES, ids=tile_id)
@pytest.mark.parametrize(("name", "splits"), [("bf16", 1), ("bytes", 2), ("backward weights", 2)])
def test_every_tile(hopper, tile, name, splits, monkeypatch):
    if tile.own_columns % 64 and name == "backward weights":
        pytest.skip("a transposed operand comes in slabs of 64")
    check(PRODUCTS[name], hopper, tile._replace(splits=splits), monkeypatch)


def test_tensor_maps_follow_the_arrays_of_each_call(hopper, monkeypatch):
    """Bound calls, captures and CUDA graphs all hold on to what an earlier call has set up."""
    cupy, _ = pytest.importorskip("cupy"), force(SMALL, monkeypatch)

    def layer(a, b, residual):
        return dnn.matmul(a, b, post=[post.add(residual)])

    values = [[RNG.integers(-3, 4, shape).astype("f2") for shape in ((200, 72), (72, 80), (200, 80))] for _ in range(4)]
    arrays = [list(map(cupy.asarray, each)) for each in values]
    for function in (layer, dnn.fuse(layer), dnn.capture(layer, *arrays[0])):
        results = [function(*each).copy() for each in arrays]
        with cupy.cuda.Stream() as stream:
            stream.begin_capture()
            replayed = [layer(*each) for each in arrays]
            stream.end_capture().launch()
            stream.synchronize()
        for (a, b, residual), *got in zip(values, results, replayed, strict=True):
            assert_array_equal([x.get() for x in got], [a @ b + residual] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tile"),
    [
        ("cropped", TmaTile(64, 48, 2, splits=4)),
        ("uneven 3-D", SHARED),
        ("channels-first pointwise", SHARED),
        ("NaN weight", SMALL),
        ("backward weights stem", SMALL._replace(splits=2)),
        ("operands of every kind", TmaTile(64, 32, 2)),
        ("groups between gaps", SHARED),
        ("heads", SMALL),
        ("short lines", HALO),
        ("fp8", SHARED),
        ("operands of every kind", TmaTile(64, 64, 1)),
        ("short lines", TmaTile(64, 32, 1, has_halo=True)),
    ],
)
def test_interpreted(interpret, name, tile, monkeypatch):  # noqa: F811
    engine = interpret(90)
    engine.device = replace(engine.device, units=1)
    check(PRODUCTS[name], engine, tile, monkeypatch)


def test_launches_take_turns_in_their_direction():
    def directions(plan):
        return [x for launch in plan.launches for x in launch.arguments if isinstance(x, Direction)]

    product, joined = dnn.Matmul(HOPPER, *[Desc((2048, 2048), bf16)] * 2).plan, Plan(HOPPER.device)
    joined.add(*product.launches * 3)
    assert (directions(product), directions(joined)) == ([0], [0, 1, 0])
