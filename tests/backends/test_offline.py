"""Kernels for hardware that is not at hand go through that hardware's own compilers."""

import importlib
import pkgutil
import re
import shutil
import subprocess
from pathlib import Path
from types import FunctionType

import llvmlite.binding as llvm
import numpy as np
import op_table
import pytest
from gpudnn.host_fallback import cpu
from gpudnn.kernels.language.records import ENTRY
from gpudnn.kernels.math.ops import UFUNCS
from hardware import AMPERE, FOR_CPUS, FOR_NVIDIA, HOPPER, INTEL, INTEL_MAX
from surroundings import python

import gpudnn as dnn
from gpudnn import Desc, bf16, f16, f32, f64, kernels, post, s8, u8
from gpudnn.backends.sycl.engine import build_options
from gpudnn.graph.capturing import Capturing
from gpudnn.graph.fusion import optimize
from gpudnn.graph.schedule import Schedule
from gpudnn.graph.states import State
from gpudnn.planning.planner import IMPLEMENTATIONS
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.offline import OfflineEngine
from gpudnn.runtime.toolchain import Toolchain

INTEL_MODELS = {"tgllp": INTEL, "dg2": INTEL, "pvc": INTEL_MAX}
NOT_FOR_INTEL_GPUS = (
    *FOR_CPUS,
    *FOR_NVIDIA,
    "filter_in_tiles",
    "xmx",  # which kernels/test_xmx.py compiles
    "matrix_tiles",
    "persistent_attention",
    "attention_",  # the two for CPUs
    "depthwise_via_reorder",
    "depthwise_in_tiles",
    "pad_rows",
    "short_rows",
    "normalize_in_passes",
)
SHAPE, GRID = (8, 64, 28, 28), (300, 1000)


def image(dtype, layout="nhwc", shape=SHAPE):
    return Desc(shape, dtype, layout)


def conv(target, dtype, layout="nhwc", kernel=3, groups=1, shape=SHAPE, **options):
    weights = Desc((64, shape[1] // groups, kernel, kernel), s8 if dtype is u8 else dtype, "any")
    options |= {"quant": dnn.Quant(0.5, Desc((64,)), 2, 3), "dtype": u8} if dtype is u8 else {}
    options = {"padding": kernel // 2, "groups": groups, "post": [post.relu()], **options}
    return dnn.Convolution(target, image(dtype, layout, shape), weights, Desc((64,)), **options)


def weight_gradient(target, dtype, groups=1, **options):
    shape = (64, 64 // groups, 3, 3)
    return dnn.ConvolutionBackwardWeights(
        target, image(dtype), image(dtype), shape, padding=1, groups=groups, **options
    )


def pooling_gradient(target, impl):
    pooled = (8, 64, 14, 14)
    return dnn.MaxPoolBackward(target, image(f32, shape=pooled), image(dnn.s64, shape=pooled), SHAPE, (2, 2), impl=impl)


def scheduled(target, function, shape):
    """What a graph makes of a function of one array of f32."""
    trace = Capturing(data := inspect(np.zeros(shape, "f4")), State())
    graph, _ = trace.finish([function(trace.wrap(None, data))])
    optimize(graph, target.device)
    return Schedule(graph, target)


def joint_reduction(target, function):
    (step,) = scheduled(target, function, GRID).steps
    return step.primitive


# Between them they use every kernel and implementation of a GPU without tensor cores, and each main type.
PROBLEMS = {
    "conv f32": lambda e: conv(e, f32),
    "conv f16 channels-first": lambda e: conv(e, f16, "nchw"),
    "conv bf16 pointwise": lambda e: conv(e, bf16, kernel=1),
    "conv bf16 large": lambda e: conv(e, bf16, shape=(32, 64, 56, 56), post=[post.sum(), post.relu()]),
    "conv int8": lambda e: conv(e, u8),
    "conv depthwise, reflected": lambda e: conv(e, f16, groups=64, padding_mode="reflect"),
    "conv depthwise, large": lambda e: conv(e, f32, kernel=11, groups=64),
    "conv general": lambda e: conv(e, u8, impl="general"),
    "transposed": lambda e: dnn.ConvolutionTranspose(e, image(f32), Desc((64, 8, 8, 8)), stride=6),
    "transposed phases": lambda e: dnn.ConvolutionTranspose(e, image(f32), Desc((64, 8, 3, 3)), stride=2, padding=1),
    "transposed depthwise": lambda e: dnn.ConvolutionTranspose(
        e, image(f16), Desc((64, 1, 3, 3), f16), stride=2, groups=64
    ),
    "narrow products": lambda e: dnn.Matmul(e, *[Desc((4000, 8, 8))] * 2),
    "transposed groups": lambda e: dnn.ConvolutionTranspose(
        e, image(f16, shape=(24, 64, 28, 28)), Desc((64, 8, 3, 3), f16), groups=8
    ),
    "matrix times vector": lambda e: dnn.Matmul(e, Desc((1, 4096), f16), Desc((4096, 1000), f16)),
    "transposed general": lambda e: dnn.ConvolutionTranspose(e, image(f32), Desc((64, 8, 3, 3)), impl="general"),
    "conv of wide integers": lambda e: dnn.Convolution(e, image(dnn.s32), Desc((64, 64, 3, 3), dnn.s32)),
    "weight gradient": lambda e: weight_gradient(e, bf16),
    "weight gradient depthwise": lambda e: weight_gradient(e, f32, 64, with_bias=False),
    "attention": lambda e: dnn.Attention(e, *[Desc((8, 12, 197, 64))] * 3, mask=Desc((8, 1, 1, 197)), causal=True),
    "attention in parts": lambda e: dnn.Attention(e, Desc((1, 4, 1, 32)), *[Desc((1, 1, 4096, 32))] * 2),
    "max pool": lambda e: dnn.MaxPool(e, image(s8), (3, 3), stride=2, padding=1, return_indices=True),
    "average pool": lambda e: dnn.AvgPool(e, image(bf16, "nchw"), (3, 3), padding=1, impl="general"),
    "large pool": lambda e: dnn.AvgPool(e, image(f32), (7, 7), stride=1, padding=3, impl="vector"),
    "separable pool": lambda e: dnn.AvgPool(e, image(u8, "nchw"), (9, 3), stride=1, padding=1, count_include_pad=False),
    "global pool": lambda e: dnn.AvgPool(e, image(f16, "nchw"), SHAPE[2:]),
    "pooling gradient": lambda e: pooling_gradient(e, "vector"),
    "pooling gradient general": lambda e: pooling_gradient(e, "general"),
    "average's gradient": lambda e: dnn.AvgPoolBackward(e, image(f32), SHAPE, (3, 3), stride=1, padding=1),
    "global gradient": lambda e: dnn.AvgPoolBackward(e, Desc((8, 64, 1, 1)), SHAPE, SHAPE[2:]),
    "softmax": lambda e: dnn.Softmax(e, Desc((64, 1000), f16), 1),
    "resize": lambda e: dnn.Resize(e, image(bf16, "nchw"), scale=1.5, mode="cubic"),
    "antialiased resize": lambda e: dnn.Resize(e, image(u8), 10, mode="linear", antialias=True, dtype=u8),
    "pad": lambda e: dnn.Pad(e, image(f32, "nchw"), [(0, 0), (0, 0), (1, 2), (40, 0)], mode="symmetric"),
    "concat": lambda e: dnn.Concat(e, [Desc((1000, 3)), Desc((1000, 1))], 1),
    "wide concat": lambda e: dnn.Concat(e, [image(bf16)] * 3, 1),
    "take": lambda e: dnn.Take(e, image(f16), Desc((100,), dnn.s64), 1),
    "variance": lambda e: dnn.Reduce(e, "var", image(bf16), (0, 2, 3)),
    "argmax": lambda e: dnn.Reduce(e, "argmax", Desc((3, 100000), s8), 1),
    "exact product": lambda e: dnn.Reduce(e, "prod", Desc((100, 64), dnn.s64), 1),
    "long log softmax": lambda e: dnn.LogSoftmax(e, Desc((4, 100000)), 1),
    "softmax of odd lines": lambda e: dnn.Softmax(e, Desc((128, 50257), bf16), 1),
    "layer norm": lambda e: dnn.LayerNorm(e, image(f32, "nchw"), Desc((64,)), Desc((64,)), axis=1),
    "rms norm": lambda e: dnn.RmsNorm(e, Desc((64, 4096), bf16), Desc((4096,), bf16)),
    "group norm": lambda e: dnn.GroupNorm(e, image(f16, "nchw"), 8, Desc((64,)), Desc((64,))),
    "batch norm": lambda e: dnn.BatchNorm(e, image(f32), *[Desc((64,))] * 4),
    "joint rows": lambda e: joint_reduction(e, lambda x: (x - x.max(1, keepdims=True)) / x.std(1, keepdims=True)),
    "joint pass": lambda e: joint_reduction(e, lambda x: x.argmax() + x.sum().astype(int)),
    "transcendentals": lambda e: dnn.Eltwise(
        e, Desc((4096,)), [post.gelu_erf(), post.mish(), post.pow(1.5), post.log(), post.sqrt(), post.round()]
    ),
    "integer division": lambda e: dnn.Binary(e, "div", image(dnn.s32), Desc((64, 1, 1), u8), dtype=s8),
    "reorder into blocks": lambda e: dnn.Reorder(e, image(f32, "nchw", (8, 30, 28, 28)), "nChw16c", dtype=bf16),
}
TENSOR_CORE_TYPES = {"f16": (f16, "f16"), "bf16": (bf16, "bf16"), "f32": (f32, "tf32"), "int8": (u8, "u8.s8")}


def kernels_of(primitive):
    plans = primitive.plan, *(check.plan for check in primitive.checks)
    return list(dict.fromkeys(launch.kernel for plan in plans for launch in plan.launches))


def tool(*command, folder=None):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def launch_with_borders(target):
    (linked,) = scheduled(target, lambda x: np.roll(x, 1, 0) + np.roll(x, 1, 1), GRID).side_by_side()
    return linked.launch


def kernel_with_borders(target):
    return launch_with_borders(target).kernel


def kernel_bodies():
    modules = [
        importlib.import_module(found.name) for found in pkgutil.walk_packages(kernels.__path__, "gpudnn.kernels.")
    ]
    functions = [x for module in modules for x in vars(module).values() if isinstance(x, FunctionType)]
    return {x.__name__ for x in functions if x.__code__.co_varnames[: x.__code__.co_argcount] == ("p",)}


def test_the_problems_cover_every_kernel_and_implementation():
    bodies, primitives = kernel_bodies(), [problem(INTEL) for problem in PROBLEMS.values()]
    kernels_used = [kernel for primitive in primitives for kernel in kernels_of(primitive)]
    used = {kernel.body.__name__ for kernel in (*kernels_used, kernel_with_borders(INTEL))}
    assert all(name.startswith(NOT_FOR_INTEL_GPUS) for name in bodies - used), bodies - used
    offered = {each.name for primitive in primitives for each in IMPLEMENTATIONS[type(primitive.op)]}
    unused = offered - {primitive.impl for primitive in primitives} - {"via_reorder"}  # which has no kernel of its own
    assert all(name.startswith(NOT_FOR_INTEL_GPUS) for name in unused), unused


def has_float64(spirv):
    """A module must declare the capability, number 10, with an instruction of two words whose opcode is 17."""
    words = memoryview(spirv).cast("I")[5:]
    return (2 << 16 | 17, 10) in zip(words[:40:2], words[1:40:2], strict=True)


def spills_on_intel(kernel, spirv, models, folder):
    """The models on which a valid module, which they all must build, spills registers."""
    (folder / "kernel.spv").write_bytes(spirv)
    tool("spirv-val", "kernel.spv", folder=folder)
    spilling = []
    for model in models:
        options = ["-device", model, "-options", build_options(kernel, INTEL_MODELS[model].device)]
        if "spill" in tool("ocloc", "compile", "-spirv_input", "-file", "kernel.spv", *options, folder=folder):
            spilling.append(model)
    return spilling


@pytest.mark.parametrize("name", PROBLEMS)
def test_intel_s_gpus_accept(sycl, name, tmp_path):
    """The driver builds these for Iris Xe and Arc, in test_intel_driver_launches.py, but does not tell of spills."""
    for kernel in kernels_of(PROBLEMS[name](INTEL)):
        spirv = INTEL.toolchain.build(kernel)
        assert kernel.group_size <= INTEL.device.largest_group
        assert not has_float64(spirv)
        is_tile = kernel.body.__name__.startswith("tiled")
        assert spills_on_intel(kernel, spirv, INTEL_MODELS if is_tile else ["pvc"], tmp_path) == [] or not is_tile


def test_intel_s_gpus_accept_streams_side_by_side(sycl, tmp_path):
    kernel = kernel_with_borders(INTEL)
    assert spills_on_intel(kernel, INTEL.toolchain.build(kernel), ["tgllp"], tmp_path) == []


def test_float64_is_used_where_the_problem_has_it(sycl, tmp_path):
    for kernel in kernels_of(conv(INTEL_MAX, f64)):
        spirv = INTEL_MAX.toolchain.build(kernel)
        assert has_float64(spirv)
        assert spills_on_intel(kernel, spirv, ["pvc"], tmp_path) == []


def test_intel_s_max_gpus_hold_the_largest_tile_in_registers(sycl, tmp_path):
    product = dnn.Matmul(INTEL_MAX, Desc((4096, 4096)), Desc((4096, 4096)))
    (kernel,) = kernels_of(product)
    assert product.plan.tunings[0][:5] == (128, 128, 16, 8, 8)
    assert spills_on_intel(kernel, INTEL_MAX.toolchain.build(kernel), ["pvc"], tmp_path) == []


def kernel_of_every_ufunc(target):
    names = [name for name in UFUNCS if not name.endswith(("shift", "invert")) and not name.startswith("bitwise")]
    return op_table.launch(target.device, list(map(op_table.call, names)), f32).kernel


def test_intel_s_gpus_accept_every_ufunc_without_float64(sycl, tmp_path):
    spirv = INTEL.toolchain.build(kernel := kernel_of_every_ufunc(INTEL))
    assert not has_float64(spirv)
    spills_on_intel(kernel, spirv, ["tgllp"], tmp_path)


def clamp_by_selects(x):
    x = dnn.math.select(x < 0, 0, x)
    return dnn.math.select(x > 1, 1, x)


def test_no_clamp_becomes_a_saturation_on_intel_s_gpus(sycl, tmp_path, monkeypatch):
    """A saturation takes NaN to 0."""
    monkeypatch.setenv("IGC_ShaderDumpEnable", "1")
    monkeypatch.setenv("IGC_DumpToCustomDir", f"{tmp_path}/")
    x, custom = Desc((4096,)), [clamp_by_selects, lambda x: dnn.math.maximum(dnn.math.minimum(x, 1), 0)]
    clamps = [post.hardsigmoid(), post.hardswish(), post.clip(0, 1), *map(post.custom, custom)]
    chain = [step for clamp in clamps for step in (post.linear(3, -0.5), clamp)]
    for primitive in (dnn.Eltwise(INTEL, x, chain), *(dnn.EltwiseBackward(INTEL, x, x, op) for op in clamps[:2])):
        (kernel,) = kernels_of(primitive)
        spills_on_intel(kernel, INTEL.toolchain.build(kernel), ["tgllp"], tmp_path)
    listings = [path.read_text() for path in tmp_path.glob("*.asm")]
    assert len(listings) >= 3 and not any("(sat)" in listing for listing in listings)


def ptx_of(target, kernel):
    """It is assembled too. The engine passes one argument for each slot, so the entry must take just those."""
    if not importlib.util.find_spec("numba_cuda"):
        pytest.skip("needs numba-cuda")
    from gpudnn.backends.cuda import compiler as cuda_compiler

    ptx = cuda_compiler.compile_ptx(kernel, target.device)
    assert len(re.findall(r"\.param ", re.search(rf"\.entry {ENTRY}\(.*?\)", ptx, re.S)[0])) == len(kernel.slots)
    assembled = cuda_compiler.assemble(ptx, target.device)
    assert assembled.cubin.startswith(b"\x7fELF")
    if "mma" in ptx:
        assert not assembled.spilled_bytes and "Performance Loss" not in assembled.log, kernel.body.__name__
    return ptx


@pytest.mark.parametrize("target", [AMPERE, HOPPER], ids=["sm_80", "sm_90a"])
def test_every_kernel_compiles_for_nvidia(target):
    by_body = {kernel.body: kernel for problem in PROBLEMS.values() for kernel in kernels_of(problem(target))}
    for body, kernel in by_body.items():
        if body.__name__ not in ("tensor_core", "tensor_core_tma"):
            assert ".local" not in ptx_of(target, kernel), f"{body.__name__} keeps an array in memory"


def test_loads_of_f32_that_become_f64_compile_for_nvidia():
    """NVVM has folded the conversion into the load of a vector."""
    weights, chain = Desc((136, 40, 3, 3), s8, "nhwc"), [post.add(image(f32, shape=(8, 136, 28, 28))), post.relu()]
    operands = image(u8, shape=(8, 40, 28, 28)), weights, Desc((136,), dnn.s32)
    for kernel in kernels_of(dnn.Convolution(HOPPER, *operands, padding=1, post=chain, dtype=u8)):
        ptx_of(HOPPER, kernel)


def test_every_ufunc_compiles_for_nvidia_without_float64():
    assert not re.search(r"\.f64|\.local", ptx_of(HOPPER, kernel_of_every_ufunc(HOPPER)))


@pytest.mark.parametrize("name", TENSOR_CORE_TYPES)
@pytest.mark.parametrize(("target", "instruction"), [(AMPERE, "mma.sync"), (HOPPER, "wgmma")], ids=["sm_80", "sm_90a"])
def test_every_type_compiles_for_the_tensor_cores(target, instruction, name):
    dtype, multiplied = TENSOR_CORE_TYPES[name]
    (kernel,) = [x for x in kernels_of(conv(target, dtype, math="fast")) if x.body.__name__.startswith("tensor_core")]
    assert re.search(rf"{instruction}\S*\.{multiplied}", ptx_of(target, kernel))


AVX2 = {"sse2", "avx2", "fma", "f16c"}
PROCESSORS = {  # LLVM's names, the features, and a multiply-add at full width
    "NEON": ("aarch64-linux-gnu", "neoverse-n1", {"neon"}, r"fmla\sv\d+\.4s"),
    "AVX2": ("x86_64-linux-gnu", "haswell", AVX2, r"vfmadd\d+ps\s.*ymm"),
    "AVX-512": ("x86_64-linux-gnu", "skylake-avx512", {*AVX2, "avx512f", "avx512bw"}, r"vfmadd\d+ps\s.*zmm"),
}


@pytest.mark.parametrize("name", PROCESSORS)
@pytest.mark.parametrize("groups", [1, 2], ids=["64 outputs", "32 outputs"])
def test_a_register_tile_keeps_its_sums_in_registers_on_other_processors(name, groups):
    triple, processor, features, instruction = PROCESSORS[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu=processor, opt=2)
    except RuntimeError:
        pytest.skip(f"this build of llvmlite cannot target {triple}")
    from gpudnn.host_fallback import compiler

    device = cpu.describe(1, frozenset(features))
    (kernel,) = kernels_of(conv(OfflineEngine(Toolchain(compiler.__name__, (), device)), f32, groups=groups))
    assembly = machine.emit_assembly(compiler.optimized_module(kernel, device, machine))
    products = list(re.finditer(instruction, assembly))
    assert kernel.body.__name__ == "register_tile" and len(products) >= 8
    inner_loop = assembly[products[0].start() : products[-1].end()]
    assert not re.search(r"mm\d+, -?\d*\(%r[sb]p\)|st[rp]\sq", inner_loop)


def test_results_are_right_with_avx2_alone(host):
    if not cpu.feature_flags().get("avx512f"):
        pytest.skip("the other tests use no more than that on this processor")
    script = """
        import pytest
        assert dnn.Engine("host").device.vector_bytes == 32
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--engine", "host", *sys.argv[1:]]))
    """
    tests = [
        Path(__file__).parents[1] / "test_faults.py",
        "-k",
        "uneven or zero_point or operand or size_1 or padding",
    ]
    assert "passed" in python(script, *tests, GPUDNN_MAX_CPU_ISA="avx2")


@pytest.mark.parametrize(("target", "needs"), [("corei7", "sse4.2"), ("core-avx2", "avx2"), ("skx", "avx512bw")])
def test_kernels_keep_to_what_the_sycl_driver_is_told_to_target(sycl, target, needs):
    if not cpu.feature_flags().get(needs):
        pytest.skip(f"this processor has no {needs}")
    script = """
        from gpudnn.tools.cli import main
        words = "compare mb2ic32oc64_ih9kh3ph1 --engine sycl:cpu --dtype"
        sys.exit(main(f"{words} f32 --post relu+swish".split()) or main(f"{words} u8:s8:f16".split()))
    """
    assert python(script, CL_CONFIG_CPU_TARGET_ARCH=target).count("1 ok") == 2
