"""The XMX kernel: its values with the multiply emulated on a CPU, and its listings from Intel's compiler."""

import os
import re
import shutil
import subprocess
from itertools import count, islice

import numpy as np
import pytest
import xmx_emulator
from hardware import ARC_XMX, INTEL, MAX_XMX
from harness import CLASSES, each_tensor, make_call, stored
from random_calls import GENERATORS, random_call

import gpudnn as dnn
from gpudnn import Desc, bf16, f16, f32, post, s8, u8
from gpudnn.backends.sycl.engine import build_options
from gpudnn.planning import self_check
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.offline import OfflineEngine

RNG = np.random.default_rng(0)


def data(shape, dtype, layout=None):
    low, high = (-3, 3) if dtype.is_float else (dtype.lowest, dtype.highest)
    return stored(RNG.integers(low, high + 1, shape), dtype, layout)


def uses_xmx(primitive):
    return "xmx" in {launch.kernel.body.__name__ for launch in primitive.plan.launches}


def grouped_convolution():
    operands = data((2, 64, 9, 9), bf16, "axb"), data((74, 32, 3, 3), bf16), data((74,), f32)
    return make_call("conv", *operands, groups=2, padding=1, layout="axb", post=[post.relu()])


def quantized_convolution():
    operands = data((2, 40, 7, 8), u8, "abx"), data((24, 40, 3, 2), s8)
    return make_call("conv", *operands, padding=1, stride=2, quant=dnn.Quant(src_zero_point=131))


def split_matmul():
    return make_call("matmul", data((9, 1100), f16), data((1100, 40), f16))


def weights_gradient():
    operands = data((2, 5, 9, 9), bf16), data((2, 128, 9, 9), bf16)
    return make_call("conv_backward_weights", *operands, (128, 5, 3, 3), padding=1)


QUICK = [(8, grouped_convolution), (16, quantized_convolution), (16, split_matmul)]


@pytest.mark.parametrize("sub_group", [8, 16])
@pytest.mark.parametrize("make", [*(make for _, make in QUICK), weights_gradient])
def test_emulated_values(sycl, request, sub_group, make):
    if (sub_group, make) not in QUICK and not request.config.getoption("--soak"):
        pytest.skip("needs --soak")
    engine, call = xmx_emulator.engine(sub_group), make()
    assert uses_xmx(call.primitive(engine))
    call.check(engine, tolerance=1e-9)


@pytest.mark.parametrize("sub_group", [8, 16])
def test_emulated_random_calls(sycl, request, sub_group):
    """The property tests' own calls, as far as they reach XMX."""
    if not (wanted := request.config.getoption("--soak")):
        pytest.skip("needs --soak")
    engine = xmx_emulator.engine(sub_group)
    offline = OfflineEngine(engine.toolchain)

    def reaching():
        for key in count(1000 * sub_group):
            if GENERATORS[key % len(GENERATORS)].__name__.startswith(("conv", "matmul")):
                call = random_call(key, 0, True)
                arguments, keywords = each_tensor((call.arguments, call.keywords), lambda x: x.desc)
                op = CLASSES[call.function].kind(*arguments, **keywords, dst=call.out.desc)
                if uses_xmx(Primitive.of(op, offline)):
                    yield call

    for call in islice(reaching(), wanted):
        call.check(engine)


def product(engine, **options):
    a, b = (RNG.integers(-3, 4, shape).astype(bf16.dtype) for shape in ((136, 64), (64, 40)))
    call = make_call("matmul", stored(a), stored(b), **options)
    call.check(engine, tolerance=1e-9)
    return call.primitive(engine)


def test_a_device_that_fails_the_self_check_falls_back_and_is_remembered(sycl, monkeypatch):
    engine = xmx_emulator.engine(8, "misreads")
    for _ in range(2):
        self_check._fault.cache_clear()
        with pytest.warns(RuntimeWarning, match="failed a check of bf16 by bf16"):
            assert product(engine).impl == "tiled"
        monkeypatch.setattr(self_check, "_try", None)


def test_a_device_that_flushes_subnormals_needs_fast_math(sycl):
    engine = xmx_emulator.engine(8, "flushes")
    assert "flushes bf16 subnormals" in product(engine).explain()
    assert product(engine, math="fast").impl == "xmx"


def convolution(engine, src):
    weights = Desc((128, 128, 3, 3), s8 if src is u8 else src, "any")
    image = Desc((32, 128, 28, 28), src, "nhwc")
    return dnn.Convolution(engine, image, weights, Desc((128,)), padding=1, post=[post.relu()], dtype=src)


def test_only_a_device_that_reports_xmx_gets_it():
    assert [convolution(engine, bf16).impl for engine in (INTEL, ARC_XMX)] == ["tiled", "xmx"]


def attention(engine, dtype):
    return dnn.Attention(engine, *[Desc((8, 12, 1024, 64), dtype)] * 3, mask=Desc((8, 1, 1, 1024), dtype), causal=True)


@pytest.mark.parametrize(
    ("model", "dtype", "make"),
    [
        *((*pair, convolution) for pair in [("dg2", bf16), ("dg2", u8), ("pvc", f16), ("pvc", u8)]),
        *((*pair, attention) for pair in [("dg2", f16), ("pvc", bf16)]),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_listings_have_dpas_and_no_spills(sycl, model, dtype, make, tmp_path):
    """The compiler accepts the kernel for a GPU without XMX too, so only the listing tells."""
    if not (shutil.which("ocloc") and shutil.which("spirv-val")):
        pytest.skip("needs ocloc and spirv-val")
    target = {"dg2": ARC_XMX, "pvc": MAX_XMX}[model]
    *_, launch = make(target, dtype).plan.launches
    (tmp_path / "kernel.spv").write_bytes(target.toolchain.build(launch.kernel))
    subprocess.run(["spirv-val", "kernel.spv"], cwd=tmp_path, check=True)
    options = ["-device", model, "-options", build_options(launch.kernel, target.device)]
    dumping = {**os.environ, "IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": f"{tmp_path}/"}
    command = ["ocloc", "compile", "-spirv_input", "-file", "kernel.spv", *options]
    done = subprocess.run(command, cwd=tmp_path, env=dumping, capture_output=True, text=True, check=True)
    (listing,) = (path.read_text() for path in tmp_path.glob(f"*simd{launch.kernel.sub_group}*.asm"))
    assert len(re.findall(r"\bdpas\.8x8", listing)) >= 128 // launch.kernel.sub_group
    assert "spill" not in done.stdout + done.stderr and not re.search(r"spill size [1-9]", listing)
