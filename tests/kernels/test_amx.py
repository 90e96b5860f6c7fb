"""Convolution and matmul on AMX. Where the processor has none, its instructions are emulated."""

import re
from dataclasses import replace

import amx_emulator
import llvmlite.binding as llvm
import numpy as np
import pytest
from gpudnn.host_fallback import compiler, cpu, native, numpy_arrays
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import Desc, bf16, f32, post, s8, s32, u8
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.runtime.toolchain import Toolchain

RNG = np.random.default_rng(0)


def with_amx(engine):
    if "avx512bw" not in engine.device.features:
        pytest.skip("the kernel's vectors need AVX-512")
    return engine if "amx-tile" in engine.device.features else amx_emulator.emulating(engine)


@pytest.fixture
def amx(host):
    with numpy_arrays.LIBRARY.running_on(engine := with_amx(host)):
        yield engine


def data(shape, dtype, layout=None):
    low, high = (-3, 3) if dtype.is_float else (dtype.lowest, dtype.highest)
    return stored(RNG.integers(low, high + 1, shape), dtype, layout)


def check(call, engine):
    """Every sum is a small integer, so any error shows."""
    assert "matrix_tiles" in {launch.kernel.body.__name__ for launch in call.primitive(engine).plan.launches}
    call.check(engine, tolerance=1e-9)


@pytest.mark.parametrize(
    ("src", "weights", "types", "layout", "keywords"),
    [
        ((3, 64, 19, 15), (40, 64, 3, 3), (bf16, bf16), "axb", {"padding": 1}),
        (
            (2, 128, 5, 83),
            (40, 128, 3, 3),
            (s8, s8),
            "axb",
            {"padding": 1, "stride": (1, 2), "quant": dnn.Quant(src_zero_point=3)},
        ),
        ((2, 3, 23, 20), (24, 3, 7, 7), (bf16, bf16), "abx", {"padding": 3, "stride": 2}),
        ((2, 2440, 21), (70, 1220, 2), (bf16, bf16), "axb", {"groups": 2, "dilation": 3, "padding": 2}),
        ((2, 520, 9, 7), (72, 520, 3, 3), (u8, s8), "axb", {"padding": 1, "quant": dnn.Quant(src_zero_point=131)}),
    ],
    ids=[
        "one part",
        "some tiles in place",
        "few channels, first",
        "runs of channels in groups",
        "a zero point and parts of taps",
    ],
)
def test_convolution(amx, src, weights, types, layout, keywords):
    operands = data(src, types[0], layout), data(weights, types[1])
    residual = data(make_call("conv", *operands, **keywords).out.shape, f32, layout)
    check(make_call("conv", *operands, **keywords, layout=layout, post=[post.add(residual), post.relu()]), amx)


@pytest.mark.parametrize("types", [(bf16, bf16), (s8, s8), (s8, u8), (u8, u8)], ids=str)
def test_matmul(amx, types):
    for rows, depth, columns in (9, 36, 11), (70, 1204, 530), (801, 64, 33), (75, 1280, 64):
        a, b = data((2, rows, depth), types[0]), data((2, depth, columns), types[1])
        check(make_call("matmul", a, b, dtype=f32 if types[0] is bf16 else s32), amx)


@pytest.mark.parametrize(("types", "layout"), [((bf16, bf16), "ab"), ((u8, s8), "ba")], ids=str)
def test_a_job_packs_the_weights_of_a_plain_product(amx, types, layout):
    call = make_call("matmul", data((40, 1204), types[0]), data((1204, 75), types[1], layout), dtype=f32)
    assert not call.primitive(amx).plan.scratch
    check(call, amx)


def test_the_sycl_cpu_device(sycl):
    """The kernel with the most private memory."""
    check(make_call("matmul", data((70, 1280), bf16), data((1280, 530), bf16), dtype=f32), with_amx(sycl))


@pytest.mark.parametrize(("layout", "size", "stride"), [("axb", 40, 1), ("abx", 13, 2)])
def test_the_gradient_of_weights(amx, layout, size, stride):
    src, diff_dst = data((3, 5, size, size), bf16, layout), data((3, 130, *[-(-size // stride)] * 2), bf16, layout)
    options = {"stride": stride, "padding": 1, "dtype": f32}
    check(make_call("conv_backward_weights", src, diff_dst, (130, 5, 3, 3), **options), amx)


def test_random_convolutions(amx, request):
    if not (count := request.config.getoption("--soak")):
        pytest.skip("needs --soak")
    for seed in range(count):
        draw = np.random.default_rng(seed)
        axes, groups = draw.integers(1, 4), int(draw.choice([1, 1, 3]))
        inputs, outputs = int(draw.choice([3, 17, 35, 64, 131, 600, 1301]) // axes), int(draw.integers(9, 100))
        kernel, stride, padding = (draw.integers(low, 4, axes).tolist() for low in (1, 1, 0))
        types = [(bf16, bf16), (u8, s8), (s8, s8)][seed % 3]
        layouts = draw.choice(["axb", "axb", "abx", "aBx16b"], 2).tolist()
        src = data((3, groups * inputs, *draw.integers(5, 12, axes).tolist()), types[0], layouts[0])
        quant = dnn.Quant(src_zero_point=7) if seed % 3 and seed % 2 else None
        options = {"stride": stride, "padding": padding, "groups": groups, "quant": quant, "layout": layouts[1]}
        make_call("conv", src, data((groups * outputs, inputs, *kernel), types[1]), **options).check(
            amx, tolerance=1e-9
        )


def test_the_phases_of_a_transposed_convolution(amx):
    src, weights = data((2, 64, 9, 9), bf16, "axb"), data((64, 48, 4, 4), bf16)
    check(make_call("conv_transpose", src, weights, stride=2, padding=1, layout="axb"), amx)


@pytest.mark.parametrize(
    ("depth", "columns"),
    [(36, 530), (1204, 530), (1216, 64)],
    ids=["the source is checked", "the sums are", "in place"],
)
@pytest.mark.parametrize(
    ("value", "others", "weight"),
    [(2.0**-130, 1, 2.0**30), (2.0**-130, 2.0**-10, 2.0**120), (2.0**100, 0, 2.0**-131), (2.0**-70, 0, 2.0**-70)],
    ids=["a subnormal source", "beside ordinary terms", "a subnormal weight", "a subnormal product"],
)
def test_bf16_subnormals_are_not_flushed(amx, depth, columns, value, others, weight):
    a, b = np.full((2, 80, depth), others, np.float64), np.ones((2, depth, columns))
    a[..., -1], b[..., -1], b[:, -2, -1] = 0, 0, others != 1
    a[1, -1, -1], b[1, -1, -1] = value, weight
    result = dnn.matmul(a.astype(bf16.dtype), b.astype(bf16.dtype), dtype=f32, impl="amx")
    assert result[1, -1, -1] == value * weight + others * (others != 1)


def test_a_short_last_step_does_not_meet_the_next_columns_weights(amx):
    a, b = np.ones((2, 9, 36), bf16.dtype), np.ones((2, 36, 11), bf16.dtype)
    b[1] = np.inf
    result = dnn.matmul(a, b, dtype=f32, impl="amx")
    assert (result[0] == 36).all() and (result[1] == np.inf).all()


def xeon():
    features = amx_emulator.FEATURES | {"sse2", "avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512vnni"}
    return OfflineEngine(Toolchain(compiler.__name__, (), cpu.describe(1, features)))


def test_a_xeon_gets_the_real_instructions(host):
    if "sse2" not in host.device.features:
        pytest.skip("it needs an x86 assembler")
    engine, machine = xeon(), native.target_machine(chip=("sapphirerapids", ""))
    primitive = dnn.Matmul(engine, Desc((64, 256), u8), Desc((256, 64), s8, "any"))
    (launch,) = primitive.plan.launches
    assembly = machine.emit_assembly(compiler.optimized_module(launch.kernel, engine.device, machine))
    found = " ".join(re.findall(r"^\s+(ldtilecfg|tile\w+|tdp\w+)", assembly, re.MULTILINE))
    assert found.count("tdpbusd") == found.count("tileloadd") == found.count("tilestored") == 4
    assert "ldtilecfg" in found and "tilerelease" in found


def test_the_sycl_cpu_driver_builds_the_real_instructions(sycl):
    planner = OfflineEngine(replace(sycl.toolchain, device=with_amx(sycl).device))
    (launch,) = dnn.Matmul(planner, Desc((64, 256), u8), Desc((256, 64), s8, "any")).plan.launches
    code = planner.toolchain.build(launch.kernel)
    assert b"tdpbusd" in code and sycl._load(code, launch.kernel)


def test_packed_weights_start_on_a_cache_line(host):
    """A tile load of rows that straddle two lines takes twice as long."""
    packed = [dnn.reorder(np.ones((32, 64), np.int8), "AB16a16b") for _ in range(8)]
    assert not any(inspect(tensor).address % 64 for tensor in packed)


@pytest.mark.parametrize(
    ("a", "b", "reason"),
    [
        (Desc((64, 64)), Desc((64, 64)), "not f32 by f32"),
        (Desc((1, 64), bf16), Desc((64, 64), bf16), "mostly empty"),
        (Desc((99, 16, 32), bf16), Desc((99, 32, 16), bf16), "set-up"),
    ],
)
def test_what_amx_declines(a, b, reason):
    with pytest.raises(dnn.Unsupported, match=reason):
        dnn.Matmul(xeon(), a, b, impl="amx")


@pytest.mark.parametrize("is_granted", [False, True])
def test_amx_is_used_only_with_the_operating_system_s_consent(monkeypatch, is_granted):
    monkeypatch.delenv("GPUDNN_MAX_CPU_ISA", raising=False)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: dict.fromkeys(amx_emulator.FEATURES, True))
    monkeypatch.setattr(cpu, "request_amx", lambda: is_granted)
    assert cpu.feature_flags.__wrapped__() == {x: is_granted or x == "avx512bf16" for x in amx_emulator.FEATURES}
