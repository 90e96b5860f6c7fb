"""The host's machine code is self-contained, and loads on every system and whatever else the process holds."""

import ctypes
import platform
import shutil
import subprocess
from fractions import Fraction

import llvmlite.binding as llvm
import numpy as np
import pytest
from gpudnn.host_fallback import baseline, cpu, native, symbols
from gpudnn.host_fallback.engine import HostEngine
from gpudnn.kernels.language import Value
from gpudnn.kernels.language.target import Target, emitting
from llvmlite import ir
from numpy.testing import assert_array_equal
from surroundings import PRELUDE, PYTHON, python

import gpudnn as dnn
from gpudnn import Desc, post, reference
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.runtime.toolchain import Toolchain

needs_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs Linux on x86-64"
)
AVX2 = {"sse2", "sse4.1", "avx2", "fma", "f16c"}
SYSTEMS = {  # LLVM's triple and processor, and the features that kernels are told of
    "SSE2": ("x86_64-linux-gnu", "x86-64", {"sse2"}),
    "AVX2": ("x86_64-linux-gnu", "haswell", AVX2),
    "Windows": ("x86_64-pc-windows-msvc", "haswell", AVX2),
    "Apple silicon": ("arm64-apple-darwin", "apple-m1", {"neon"}),
}
ROOTS = """
for x in (np.arange(64, dtype="f4"), np.arange(64, dtype="f8")):
    assert (dnn.eltwise(x * x, dnn.post.sqrt()) == x).all()
print("numba" in sys.modules)
"""


def machine_for(system):
    triple, processor, _ = SYSTEMS[system]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        return native.target_machine(triple, (processor, ""))
    except RuntimeError:
        pytest.skip(f"this build of llvmlite cannot target {triple}")


def objects_for(system, *problems):
    from gpudnn.host_fallback import compiler

    device, machine = cpu.describe(1, frozenset(SYSTEMS[system][2])), machine_for(system)
    engine = OfflineEngine(Toolchain(compiler.__name__, (), device))
    kernels = {launch.kernel for problem in problems for launch in problem(engine).plan.launches}
    return [compiler.compile_kernel(kernel, device, machine) for kernel in kernels]


def convolution(engine):
    src, weights = Desc((1, 16, 9, 9), layout="nhwc"), Desc((32, 16, 3, 3), layout="any")
    return dnn.Convolution(engine, src, weights, padding=1, post=[post.relu()])


def calling_out(name):
    return llvm.parse_assembly(
        f"declare void @{name}() define void @gpudnn_kernel() {{ call void @{name}() ret void }}"
    )


@pytest.mark.parametrize("system", SYSTEMS)
def test_an_object_names_no_outside_symbol(host, system):
    steps = [post.sqrt(), post.round(), post.exp()]
    problems = (
        convolution,
        lambda engine: dnn.Eltwise(engine, Desc((64,), dnn.f16), steps, dtype=dnn.s8),
        lambda engine: dnn.Eltwise(engine, Desc((64,), dnn.f64), steps),
        lambda engine: dnn.ZeroPad(engine, Desc((2, 3, 5, 5), layout="nChw16c")),
    )
    for code in objects_for(system, *problems):
        assert symbols.undefined(code) == set()
    assert {name.lstrip("_") for name in symbols.undefined(machine_for(system).emit_object(calling_out("f")))} == {"f"}


def test_the_loader_refuses_an_object_that_names_one(host):
    with pytest.raises(dnn.DeviceError, match=r"outside itself.*__svml_sqrtf16_ha"):
        native.NativeCode(native.target_machine().emit_object(calling_out("__svml_sqrtf16_ha")))


@needs_x86_linux
def test_a_convolution_for_windows_loads_and_runs(host):
    """It is called with Windows' convention."""
    if not cpu.usable_features() >= AVX2:
        pytest.skip("needs AVX2")
    (code,) = objects_for("Windows", convolution)
    assert code.startswith(b"\x7fELF")
    kernel = native.NativeCode(code)
    caller = native.NativeCode(f"""
        define void @gpudnn_kernel(i64 %arguments, i64 %group) {{
            %kernel = inttoptr i64 {kernel.address()} to void (i64, i64)*
            call win64cc void %kernel(i64 %arguments, i64 %group)
            ret void
        }}""")
    engine = HostEngine(1)
    engine.device, engine.kernel = cpu.describe(1, frozenset(AVX2)), lambda _: caller
    conv, rng = convolution(engine), np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, desc.shape).astype("f4") for desc in (conv.src, conv.weights))
    y = engine.empty(conv.dst)
    conv(src=dnn.reorder(x, conv.src), weights=dnn.reorder(w, conv.weights), dst=y)
    assert_array_equal(y, reference.conv(x, w, padding=1, post=[post.relu()]))


@needs_x86_linux
@pytest.mark.parametrize("emulated", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["native", "Haswell"])
def test_kernels_compiled_beside_svml_run_without_it(host, tmp_path, monkeypatch, emulated):
    """dpnp loads SVML, and Numba then tells LLVM to call it."""
    pytest.importorskip("dpnp")
    if emulated and not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user")
    monkeypatch.setenv("GPUDNN_CACHE_DIR", str(tmp_path))
    command = [*["qemu-x86_64", "-cpu", "Haswell"] * emulated, *PYTHON, "-c"]
    for start, compiles in [("import dpnp; dpnp.ones(1)", "True"), ("", "False")]:
        done = subprocess.run([*command, PRELUDE + start + ROOTS], capture_output=True, text=True, timeout=600)
        assert (done.returncode, done.stdout.strip()) == (0, compiles), done.stderr
    entries = [entry.read_bytes()[32:] for entry in (tmp_path / "kernels").iterdir()]
    assert entries and not any(map(symbols.undefined, entries))


@needs_x86_linux
def test_code_and_constants_stay_together_among_large_arrays(host):
    """Each object leaves a gap of one page, which could take the next one's code but not its constants."""
    script = """
        import mmap
        from gpudnn.host_fallback.native import NativeCode
        engine = dnn.Engine("host")
        (launch,) = dnn.Eltwise(engine, dnn.Desc((64,)), [dnn.post.exp()]).plan.launches
        code, kept = engine.toolchain.build(launch.kernel), []
        for round in range(150):
            gaps = [mmap.mmap(-1, 4096) for _ in range(2)]
            kept += [gaps.pop(), mmap.mmap(-1, 2500 << 20, prot=0)]
            del gaps
            kept.append(NativeCode(code))
        print(len(kept))
    """
    assert python(script) == "450"


def test_a_processor_that_llvm_cannot_describe_runs_its_baseline(host):
    """On x86 that is SSE2, which has no instruction to round or to multiply and add."""
    script = """
        import llvmlite.binding as llvm

        def fail():
            raise RuntimeError("failed to get host cpu features.")

        llvm.get_host_cpu_features, llvm.get_host_cpu_name = fail, lambda: "generic"
        from gpudnn.tools.cli import main
        words = "compare mb2ic16oc16_ih9kh3ph1 --engine host --post gelu_erf+round --dtype"
        print(*dnn.Engine("host").device.features)
        sys.exit(any(main([*words.split(), dtype]) for dtype in ("f32", "f64")))
    """
    output = python(script)
    assert output.split()[0] in ("sse2", "neon") and output.count("1 ok") == 2


def test_apple_silicon_is_taken_to_have_neon(monkeypatch):
    def fail():
        raise RuntimeError("failed to get host cpu features.")

    monkeypatch.setattr(llvm, "get_host_cpu_features", fail)
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    assert cpu.feature_flags.__wrapped__() == {"neon": True}


def compiled(function, dtype, operands):
    """One of the baseline's functions of scalars, as a function of arrays."""
    target, module = Target(cpu.describe(1)), ir.Module()
    kind, c_type = target.llvm_type(dtype), np.ctypeslib.as_ctypes_type(dtype.dtype)
    emit = ir.IRBuilder(ir.Function(module, ir.FunctionType(kind, [kind] * operands), "f").append_basic_block())
    with emitting(target, emit):
        emit.ret(function(*(Value(x, dtype) for x in emit.function.args)).ir)
    code = native.NativeCode(str(module), ["f"])
    call = ctypes.CFUNCTYPE(*[c_type] * (1 + operands))(code.address("f"))
    return lambda *arrays, keep_alive=code: np.array([call(*row) for row in zip(*arrays, strict=True)], dtype.dtype)


@pytest.mark.parametrize("dtype", [dnn.f32, dnn.f64], ids=str)
def test_the_baseline_rounds_as_the_instruction_does(dtype):
    edges = [2.0**bits + step for bits in (22, 23, 24, 51, 52, 53) for step in (-1, -0.5, 0, 0.5, 1)]
    x = np.array([0, 0.3, 0.5, 1.5, 2.5, 1e30, np.inf, np.nan, *edges], dtype.dtype)
    x = np.concatenate([x, -x])
    rounded = compiled(baseline.rint, dtype, 1)(x)
    assert_array_equal(rounded, np.rint(x))
    assert_array_equal(np.signbit(rounded), np.signbit(x))


@pytest.mark.parametrize("dtype", [dnn.f32, dnn.f64], ids=str)
def test_the_baseline_s_multiply_add_keeps_the_product_exact(dtype):
    fma, largest = compiled(baseline.fma, dtype, 3), np.finfo(dtype.dtype).max
    a, b, c = np.random.default_rng(0).standard_normal((3, 200)).astype(dtype.dtype)
    for addend in (c, -(a * b)):
        rows = zip(a.tolist(), b.tolist(), addend.tolist(), strict=True)
        exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in rows]
        assert_array_equal(fma(a, b, addend), np.array(exact, dtype.dtype))
    special = fma([np.inf, largest, np.nan, 1], [2, 0.5, 1, 1], [1, 0, 1, -np.inf])
    assert_array_equal(special, [np.inf, largest / 2, np.nan, -np.inf])
