"""The GPU's products beside the aligned tensor-core kernel: f64, gathered operands, few vectors, and all phases."""

import hardware
import numpy as np
import pytest
from gpudnn.kernels.gemm.tensor_core_f64 import tuning
from harness import make_call, stored
from test_tensor_core import conv, data, gpu, interpret  # noqa: F401 (two are fixtures)

import gpudnn as dnn
from gpudnn import bf16, f16, f32, f64, post
from gpudnn.backends.cuda.engine import gpu_device, toolchain
from gpudnn.runtime.offline import OfflineEngine

RNG = np.random.default_rng(0)


def matmul(dtype, rows, depth, columns, layouts=("abc", "abc"), out=None):
    a, b = data((2, rows, depth), dtype, layouts[0]), data((2, depth, columns), dtype, layouts[1])
    bias = data((columns,), f32)
    return make_call("matmul", a, b, bias, dtype=out or dtype)


def weights_gradient(dtype, layout):
    src, diff = data((2, 12, 7, 6), dtype, layout), data((2, 20, 4, 3), dtype, layout)
    return make_call("conv_backward_weights", src, diff, (20, 12, 3, 3), stride=2, padding=1, dtype=dtype)


def transposed(dtype, layout, kernel, outputs=8, size=(5, 6), inputs=8, out=None, **keywords):
    groups = keywords.get("groups", 1)
    src, weights = data((2, inputs, *size), dtype, layout), data((inputs, outputs // groups, *kernel), dtype, layout)
    bare = make_call("conv_transpose", src, weights, data((outputs,), f32), **keywords)
    chain = [post.add(data(bare.out.shape, dtype, layout))]
    return make_call("conv_transpose", *bare.arguments, **keywords, post=chain, dtype=out or dtype, layout=layout)


LAYOUTS = [(a, b) for a in ("abc", "acb") for b in ("abc", "acb")]
F64 = {
    **{f"f64 {a} {b}": matmul(f64, 70, 38, 44, (a, b)) for a, b in LAYOUTS},
    **{f"f32 {a} {b}": matmul(f32, 72, 36, 44, (a, b)) for a, b in LAYOUTS},
    "odd sizes": matmul(f64, 33, 19, 35),
    "wide integers": matmul(dnn.s32, 33, 20, 36, out=dnn.s64),
    "channels-last": conv(f64, 10, 20, size=(6, 5), padding=1, groups=2),
    "channels-first": conv(f32, 5, 20, size=(6, 5), layout="abx", stride=2, padding=1),
    "channels-first pointwise": conv(f32, 20, 20, (1, 1), (6, 6), "abx"),
    "blocked": conv(f32, 20, 20, size=(6, 5), layout="aBx16b", padding=1),
    "weights gradient": weights_gradient(f64, "axb"),
    "weights gradient channels-first": weights_gradient(f32, "abx"),
}
GATHERED = {
    **{f"{a} {b}": matmul(bf16, 67, 77, 69, (a, b)) for a, b in LAYOUTS},
    "even sizes": matmul(f16, 66, 76, 72),
    "pairs and whole chunks": matmul(f16, 66, 74, 72),
    "fp8": matmul(dnn.f8_e4m3, 20, 70, 24, out=f32),
    "dilated": conv(f16, 1, 16, (5, 5), (9, 8), "abx", dilation=2, padding=4),
    "stem": conv(bf16, 3, 16, (5, 5), (9, 8), stride=2, padding=2),
    "channels-first": conv(f16, 10, 20, size=(6, 5), layout="abx", padding=1, groups=2),
}
PHASES = {
    "whole strides": lambda t: transposed(t, "axb", (4, 4), stride=2, padding=1),
    "rounded up": lambda t: transposed(t, "abx", (3, 3), 3, stride=2, padding=1, output_padding=(1, 0)),
    "gaps": lambda t: transposed(t, "axb", (1, 2), 6, stride=(2, 3), groups=2),
    "far in the padding": lambda t: transposed(t, "abx", (8,), size=(9,), stride=4, padding=[(9, 2)]),
    "one axis dilated": lambda t: transposed(t, "axb", (2, 3, 2), size=(3, 4, 2), stride=(2, 1, 2), dilation=(1, 2, 1)),
    "split": lambda t: transposed(t, "axb", (3,), size=(4,), inputs=2000, out=f32, stride=2, padding=1),
}


def grouped_gradient(function, layout="axb", kernel=(3, 3), groups=6, spoiled=False):
    """Groups that take 4 channels to 8. If `spoiled`, `diff_dst` has an infinity that only its group may see."""
    keywords = {"groups": groups, "padding": [size // 2 for size in kernel]}
    src, weights = data((2, 4 * groups, 5, 6), bf16, layout), data((8 * groups, 4, *kernel), bf16)
    values = RNG.integers(1, 4, (2, 8 * groups, 5, 6)).astype(np.float32)
    values[1, 9, 2, 3] = np.inf if spoiled else 1
    diff_dst = stored(values, bf16, layout)
    operands = (diff_dst, weights, src.shape) if function == "data" else (src, diff_dst, weights.shape)
    return make_call(f"conv_backward_{function}", *operands, **keywords, dtype=f32, layout=layout)


JOINED = {
    "data": (grouped_gradient("data", groups=16), "joined_groups"),
    "data, spoiled": (grouped_gradient("data", spoiled=True), "joined_groups"),
    "data, channels-first": (grouped_gradient("data", "abx", spoiled=True), "joined_groups"),
    "data, pointwise": (grouped_gradient("data", kernel=(1, 1), spoiled=True), "joined_groups"),
    "weights": (grouped_gradient("weights", groups=16), "tensor_core"),
    "weights, spoiled": (grouped_gradient("weights", "abx", (1, 1), spoiled=True), "tensor_core"),
}


def test_sixteen_small_groups_take_two_tiles_of_weights():
    """Each joins eight, so the scratch memory holds two blocks of 64 outputs by 32 inputs."""
    for name, dtype in (("data", bf16), ("weights", f32)):
        call, impl = JOINED[name]
        assert dtype.nbytes(2 * 64 * 32 * 9) in call.primitive(hardware.HOPPER, impl).plan.scratch.values()


@pytest.mark.parametrize("name", JOINED)
def test_small_groups_are_joined(cuda, name):
    call, impl = JOINED[name]
    call.check(cuda, impl)


@pytest.mark.parametrize(
    ("a", "b", "dtype", "kernel"),
    [((3, 40, 10), (3, 10, 12), bf16, "tiled"), ((50, 5, 8), (50, 8, 7), dnn.s8, "general")],
    ids=["tall", "tiny"],
)
def test_narrow_products(any_gpu, a, b, dtype, kernel):
    call = make_call("matmul", data(a, dtype), data(b, dtype), dtype=f32)
    chosen = call.primitive(hardware.HOPPER)
    assert (chosen.impl, [x.kernel.body.__name__ for x in chosen.plan.launches]) == ("narrow", [kernel])
    call.check(any_gpu, "narrow")


@pytest.mark.parametrize("name", F64)
def test_the_f64_tensor_cores(cuda, name):
    if not {"sm_90", "fast_f64"} <= cuda.device.features and F64[name].arguments[0].desc.dtype is f32:
        pytest.skip("only Hopper's take f32")
    F64[name].check(cuda, "tensor_core_f64")


@pytest.mark.parametrize("tile", tuning.TILES, ids=lambda tile: "x".join(map(str, tile[:5])))
@pytest.mark.parametrize(("name", "splits"), [("f64 abc acb", 1), ("odd sizes", 1), ("channels-last", 2)])
def test_every_f64_tile(cuda, tile, name, splits, monkeypatch):
    if not tuning.CostModel((8, 8), (2, 2), 0, True).residents(tile, cuda.device):
        pytest.skip("this GPU has too little shared memory")
    monkeypatch.setattr("gpudnn.planning.gemm.tensor_core_f64.choose_tile", lambda *_: tile._replace(splits=splits))
    F64[name].check(cuda, "tensor_core_f64")


@pytest.mark.parametrize("tile", tuning.TILES[3:], ids=lambda tile: "x".join(map(str, tile[:5])))
def test_no_step_starts_before_the_last_has_written_its_sums(cuda, tile, monkeypatch):
    """ptxas once dropped that wait from this layer's loop, which showed on a GPU full of work-groups."""
    if not {"sm_90", "fast_f64"} <= cuda.device.features:
        pytest.skip("only Hopper's f64 tensor cores take f32")
    monkeypatch.setattr("gpudnn.planning.gemm.tensor_core_f64.choose_tile", lambda *_: tile)
    make_call("conv", data((8, 40, 56, 56), f32), data((24, 40, 3, 3), f32), padding=4, dilation=4).check(cuda)


def test_a_dilated_window_over_one_channel_gets_no_padded_copy():
    src, weights = dnn.Desc((8, 1, 224, 224), f16), dnn.Desc((32, 1, 7, 7), f16)
    assert dnn.Convolution(hardware.HOPPER, src, weights, dilation=2, padding=6).impl == "tensor_core_gather"


def test_f32_keeps_to_the_f32_units_where_f64_is_slow():
    slow, matrix = OfflineEngine(toolchain(gpu_device(90, 78, 227 << 10, f64_slowdown=32))), dnn.Desc((512, 512))
    assert [dnn.Matmul(x, matrix, matrix).impl for x in (slow, hardware.HOPPER)] == ["tiled", "tensor_core_f64"]


def test_f32_products_lose_no_digit_on_the_f64_tensor_cores(interpret):  # noqa: F811
    """Their sum is rounded once, so it is the nearest f32 to the exact one."""
    interpret(90)
    a, b = RNG.standard_normal((2, 32, 32), np.float32)
    assert np.array_equal(dnn.matmul(a, b, impl="tensor_core_f64"), (a.astype("f8") @ b).astype("f4"))


@pytest.mark.parametrize("name", GATHERED)
def test_gathered_operands(gpu, name):  # noqa: F811
    GATHERED[name].check(gpu, "tensor_core_gather")


@pytest.mark.parametrize("dtype", [bf16, f32], ids=str)
@pytest.mark.parametrize("name", PHASES)
def test_all_phases_on_the_tensor_cores(gpu, name, dtype):  # noqa: F811
    PHASES[name](dtype).check(gpu, "all_phases")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "impl", "capability"),
    [
        (F64["f64 acb abc"], "tensor_core_f64", 80),
        (F64["channels-first"], "tensor_core_f64", 90),
        (GATHERED["abc abc"], "tensor_core_gather", 90),
        (GATHERED["stem"], "tensor_core_gather", 80),
        (GATHERED["pairs and whole chunks"], "tensor_core_gather", 90),
        (PHASES["rounded up"](f32), "all_phases", 90),
        *((*JOINED[name], 90) for name in ("data, spoiled", "data, pointwise", "weights, spoiled")),
    ],
    ids=[
        "f64",
        "f32",
        "gathered",
        "gathered stem",
        "vectors",
        "all phases",
        "joined",
        "joined pointwise",
        "joined weights",
    ],
)
def test_interpreted_products(interpret, call, impl, capability):  # noqa: F811
    call.check(interpret(capability), impl)


@pytest.fixture
def any_gpu(every_engine):
    if not every_engine.device.is_gpu:
        pytest.skip("it is for GPUs")
    return every_engine


@pytest.mark.parametrize("name", PHASES)
def test_all_phases(any_gpu, name):
    PHASES[name](f32).check(any_gpu, "all_phases")


@pytest.mark.parametrize(
    "call",
    [
        transposed(f16, "axb", (3, 3), stride=2, padding=1, groups=8),
        transposed(f32, "abx", (3, 4), 2, (4, 6), 3, stride=2, padding=1),
        transposed(f32, "abx", (3,), 4, (9,), 2, stride=3, dilation=2, padding=[(5, 0)], groups=2),
    ],
    ids=["depthwise", "rows", "dilated"],
)
def test_small_groups_are_transposed_in_one_launch(any_gpu, call):
    assert [x.kernel.body.__name__ for x in call.primitive(any_gpu).plan.launches] == ["few_channels"]
    call.check(any_gpu)


def test_groups_may_cut_through_the_blocks_of_a_transposed_source():
    src, weights = dnn.Desc((1, 12, 9, 9), bf16, "nChw16c"), dnn.Desc((12, 8, 4, 4), bf16)
    dst = dnn.Desc((1, 16, 20, 20), bf16)
    assert dnn.ConvolutionTranspose(hardware.HOPPER, src, weights, stride=2, groups=2, dst=dst).impl == "all_phases"


def test_a_source_that_is_not_finite_meets_no_tap_that_rounds_the_kernel_up(any_gpu):
    values = RNG.integers(1, 4, (1, 4, 6)).astype(np.float32)
    values[0, 1, 2] = np.inf
    call = make_call("conv_transpose", stored(values), stored(np.ones((4, 2, 3), np.float32)), stride=2)
    assert np.isinf(call.expected[0][0, 0]).sum() == 3
    call.check(any_gpu, "all_phases")


@pytest.mark.parametrize("target", [hardware.HOPPER, hardware.INTEL], ids=["Hopper", "Intel"])
@pytest.mark.parametrize("layout", ["abx", "axb"])
@pytest.mark.parametrize(("size", "kernel", "stride"), [((999,), 16, 8), ((40, 40), 4, 2), ((9, 9, 9), 2, 2)])
def test_a_strided_transposed_convolution_is_one_launch(target, layout, size, kernel, stride):
    src, weights = dnn.Desc((4, 32, *size), f32, layout), dnn.Desc((32, 16, *[kernel] * len(size)), f32, layout)
    primitive = dnn.ConvolutionTranspose(target, src, weights, stride=stride, padding=(kernel - stride) // 2)
    assert len(primitive.plan.launches) == 1


@pytest.mark.parametrize(
    "call",
    [
        matmul(f32, 1, 700, 24),
        matmul(bf16, 3, 136, 21, ("acb", "acb")),
        matmul(dnn.s8, 45, 37, 2, out=dnn.s32),
        conv(f32, 12, 6, (1, 1), (6, 6), "abx", groups=2),
    ],
    ids=["one row", "three rows", "two columns", "pointwise groups"],
)
def test_a_matrix_times_few_vectors(any_gpu, call):
    assert [x.kernel.body.__name__ for x in call.primitive(any_gpu).plan.launches] == ["matrix_vector"]
    call.check(any_gpu)
