"""No tensor-core kernel spills or serializes its multiplies. Either would leave the result right, and only be slow."""

import re

import pytest
from gpudnn.kernels.gemm.tensor_core_f64 import tuning as f64_tuning
from hardware import AMPERE, HOPPER

import gpudnn as dnn
from gpudnn import Desc, bf16, f16, f32, f64, post, s8, s32, u8
from gpudnn.planning.planner import plan
from gpudnn.tools.cli import survey
from gpudnn.tools.cli.options import parse

pytest.importorskip("numba_cuda")
from gpudnn.backends.cuda import compiler

IMAGE = (8, 256, 28, 28)
CHANNELS = Desc((256, 1, 1))


def residual(dtype):
    return post.add(Desc(IMAGE, dtype, "nhwc"))


def layer(target, dtype, *chain, out=None, bias=f32, **options):
    weights = Desc((256, 256, 3, 3), s8 if dtype is u8 else dtype, "any")
    operands = Desc(IMAGE, dtype, "nhwc"), weights, Desc((256,), bias)
    return dnn.Convolution(target, *operands, padding=1, post=chain, dtype=out or dtype, **options)


def quantized(target, *chain):
    return layer(target, u8, *chain, quant=dnn.Quant(0.5, Desc((256,)), 2, 0, 1))


def assert_no_spills(launches, target):
    kernels = [x.kernel for x in launches if re.fullmatch("tensor_core.*|persistent.*|tiled", x.kernel.body.__name__)]
    for kernel in kernels:
        assembled = compiler.assemble(compiler.compile_ptx(kernel, target.device), target.device)
        assert set(re.findall(r"(\d+) bytes (?:stack|spill)", assembled.log)) == {"0"}
        assert "Performance Loss" not in assembled.log
    return len(kernels)


def check_tiles(primitive, picks):
    """`picks` are positions among the tiles that the planner would consider."""
    for pick in picks:
        launches = plan(primitive.op, primitive.engine.device, primitive.forced_impl, pick).plan.launches
        assert assert_no_spills(launches, primitive.engine) == 1, primitive.plan.candidates[pick]


def fullest(primitive, kind):
    """For each kind of tile, where the one with the most accumulators is."""
    whole = [(pick, tile) for pick, tile in enumerate(primitive.plan.candidates) if tile.splits == 1]
    return {kind(tile): pick for pick, tile in sorted(whole, key=lambda x: x[1].accumulators)}.values()


def arrangement(tile):
    return type(tile), tile.rows, tile.slabs


@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=["sm_80", "sm_90a"])
def test_the_largest_tile_of_each_arrangement(target):
    primitive = layer(target, bf16, residual(bf16), post.relu())
    check_tiles(primitive, fullest(primitive, arrangement))


EPILOGUES = {
    "GELU": lambda: layer(HOPPER, f16, post.gelu_erf()),
    "an f32 residual": lambda: layer(HOPPER, bf16, residual(f32), out=f32),
    "a logarithm": lambda: layer(HOPPER, bf16, post.soft_relu(), out=f32),
    "f64": lambda: layer(HOPPER, bf16, post.add(CHANNELS.with_type(f64)), post.tanh()),
    "exact integers": lambda: layer(HOPPER, u8, residual(f32), bias=s32),
    "int8": lambda: quantized(HOPPER, post.relu()),
    "an int8 residual": lambda: quantized(HOPPER, residual(u8), post.mul(CHANNELS), post.swish()),
    "fp8": lambda: layer(HOPPER, dnn.f8_e4m3, residual(bf16), out=bf16),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_each_pipeline_leaves_room_for_its_epilogue(name):
    primitive = EPILOGUES[name]()
    check_tiles(primitive, fullest(primitive, type))


@pytest.mark.parametrize(
    ("target", "dtype", "layout", "sizes"),
    [(HOPPER, f64, "abx", (28, 28)), (HOPPER, f32, "axb", (28, 28)), (AMPERE, f64, "axb", (12, 12, 12))],
    ids=["f64 channels-first", "f32", "sm_80, 3-D"],
)
def test_every_tile_of_the_f64_units(target, dtype, layout, sizes):
    """In each of these, some tiles need more registers than their model expects."""
    src, weights = Desc((8, 40, *sizes), dtype, layout), Desc((136, 40, *[3] * len(sizes)), dtype, layout)
    chain = [post.add(Desc((8, 136, *sizes), f32, layout)), post.relu()]
    primitive = dnn.Convolution(target, src, weights, Desc((136,), dtype), padding=1, post=chain)
    picks = {tile: pick for pick, tile in enumerate(primitive.plan.candidates) if tile in f64_tuning.TILES}
    assert len(picks) > len(f64_tuning.TILES) // 2
    check_tiles(primitive, picks.values())


@pytest.mark.parametrize("impl", ["tensor_core_f64", "tiled"])
@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=["sm_80", "sm_90a"])
def test_large_f64_products(target, impl):
    check_tiles(dnn.Matmul(target, *[Desc((4096, 4096), f64)] * 2, impl=impl), [0])
    check_tiles(layer(target, f64, impl=impl), [0])


def test_the_kernels_of_problems_drawn_at_random(request):
    count = max(request.config.getoption("--soak") // 10, 20)
    words = f"bench --survey 1 conv deconv matmul attention --min-elements 100000 --count {count}"
    cases = survey.cases(parse(words.split()), HOPPER.device)
    launches = {x.kernel: x for case in cases for x in case.primitive(HOPPER).plan.launches}
    assert assert_no_spills(launches.values(), HOPPER) > count // 4
