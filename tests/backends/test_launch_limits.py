"""Launches that are past what a GPU's driver takes at once, and devices that are too old."""

import importlib.util
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from gpudnn.kernels.language import records
from hardware import HOPPER, INTEL, INTEL_MAX
from numpy.testing import assert_array_equal
from surroundings import python

import gpudnn as dnn
from gpudnn import Desc, post
from gpudnn.backends.cuda.driver import refuse_if_too_old
from gpudnn.backends.sycl.engine import build_options
from gpudnn.backends.sycl.launches import takes_a_table

SHAPE = (2,) * 10


def long_chain(wrap):
    """No two axes merge in all of these operands, so each brings a stride for every one."""
    rng = np.random.default_rng(0)
    terms = [rng.integers(-9, 9, SHAPE).astype("f4").transpose(rng.permutation(len(SHAPE))) for _ in range(32)]
    return terms, [post.add(wrap(term)) for term in terms]


def on_intel(kernel, device, model, folder, monkeypatch):
    """The assembly that Intel's compiler makes of it."""
    if not shutil.which("ocloc"):
        pytest.skip("needs ocloc")
    folder.mkdir()
    (folder / "kernel.spv").write_bytes(INTEL.toolchain.build(kernel))
    monkeypatch.setenv("IGC_ShaderDumpEnable", "1")
    monkeypatch.setenv("IGC_DumpToCurrentDir", "1")
    options = ["-device", model, "-options", build_options(kernel, device)]
    command = ["ocloc", "compile", "-spirv_input", "-file", "kernel.spv", *options]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=300)
    return next(folder.glob("*.asm")).read_text()


def test_more_arguments_than_a_sycl_gpu_takes(every_engine):
    if not every_engine.device.is_gpu:
        pytest.skip("a CPU takes any number")
    terms, steps = long_chain(every_engine.array)
    x = every_engine.array(np.arange(2 << len(SHAPE), dtype="f4").reshape(2, *SHAPE))
    for half in range(2):  # the second is at an offset into its allocation
        assert_array_equal(dnn.to_numpy(dnn.eltwise(x[half], steps)), dnn.to_numpy(x[half]) + sum(terms))


def test_intel_s_compiler_takes_them_as_a_table(sycl, tmp_path, monkeypatch):
    (launch,) = dnn.Eltwise(INTEL, Desc(SHAPE), long_chain(dnn.describe)[1]).plan.launches
    assert 8 * len(launch.arguments) > 2048 and takes_a_table(launch.kernel, INTEL.device)
    assert on_intel(launch.kernel, INTEL.device, "dg2", tmp_path / "dg2", monkeypatch)


def test_a_launch_runs_in_parts(every_engine, monkeypatch):
    if every_engine.name == "host":
        pytest.skip("the host has no limit")
    values = np.arange(3 * 100_003, dtype=np.int32).reshape(-1, 3)
    x, row, y = (every_engine.array(array) for array in (values, values[1], values * 0))
    (whole,) = dnn.Binary(every_engine, "add", dnn.describe(x), dnn.describe(row)).plan.launches
    monkeypatch.setattr(records, "MOST_WORK_ITEMS", whole.kernel.group_size * max(1, whole.groups // 3))
    assert len(whole.parts()) >= min(3, whole.groups)
    dnn.Binary(every_engine, "add", dnn.describe(x), dnn.describe(row))(a=x, b=row, dst=y)
    assert_array_equal(dnn.to_numpy(y), values + values[1])


def test_the_parts_of_a_huge_launch_fit_an_int_and_cover_it():
    (whole,) = dnn.Binary(HOPPER, "add", Desc((2**40 // 3, 3), dnn.u8), Desc((3,), dnn.u8)).plan.launches
    parts = whole.parts()
    assert len(parts) > 1 and all(0 < part.groups * part.kernel.group_size < 2**31 for part in parts)
    ends = np.cumsum([part.groups for part in parts]).tolist()
    assert [part.arguments[-1] for part in parts] + [whole.groups] == [0, *ends]


def test_nvidia_s_compiler_takes_a_part_with_over_4_kib_of_arguments():
    if not importlib.util.find_spec("numba_cuda"):
        pytest.skip("needs numba-cuda")
    from gpudnn.backends.cuda import compiler

    (launch,) = dnn.Binary(HOPPER, "add", Desc((64,)), 1).plan.launches
    ptx = compiler.compile_ptx(replace(launch.kernel, index_bits=64, is_split=True), HOPPER.device)
    last = f"param_{len(launch.arguments)}"
    assert re.search(rf"ld\.param\S*\s+%\w+, \[\w+{last}\]", ptx)
    padded = re.sub(rf"({last})\s*\)", rf"\1, .param .align 8 .b8 more[{HOPPER.device.argument_bytes - 1024}])", ptx)
    assert padded != ptx and compiler.assemble(padded, HOPPER.device)


@pytest.mark.parametrize("model", ["tgllp", "dg2"])
def test_allocations_over_4_gib_are_addressed_with_64_bits(sycl, model, tmp_path, monkeypatch):
    (launch,) = dnn.Binary(INTEL, "add", Desc((4096,)), Desc((4096,))).plan.launches
    relaxed = replace(INTEL.device, allocation_bytes=16 << 30)
    listings = [
        on_intel(launch.kernel, x, model, tmp_path / str(x.allocation_bytes), monkeypatch)
        for x in (INTEL.device, relaxed)
    ]
    usual, wide = (re.findall(r"(?:a64 )?\w+ (?:gathering read|scattering write|surface \w+)", x) for x in listings)
    assert any("a64" not in access for access in usual)
    assert wide and all("a64" in access for access in wide), wide


def test_the_large_register_file_follows_from_the_sub_groups_and_not_from_float64():
    def options(gpu, has_f64):
        conv = dnn.Convolution(gpu, Desc((8, 64, 28, 28), layout="nhwc"), Desc((64, 64, 3, 3), layout="any"))
        return build_options(conv.plan.launches[-1].kernel, replace(gpu.device, has_f64=has_f64))

    assert "large-register-file" in options(INTEL_MAX, has_f64=False)
    assert "large-register-file" not in options(INTEL, has_f64=True)


def test_an_old_nvidia_gpu_or_driver_is_refused_with_the_reason():
    refuse_if_too_old("T4", 75, 13000, 13050)
    refuse_if_too_old("V100", 70, 13000, 12090)
    with pytest.raises(dnn.DeviceError, match="V100 is sm_70, and CUDA 13 needs sm_75"):
        refuse_if_too_old("V100", 70, 13000, 13050)
    with pytest.raises(dnn.DeviceError, match=r"supports CUDA 12\.4; install the driver for CUDA 13"):
        refuse_if_too_old("H100", 90, 12040, 13050)


def test_the_default_engine_passes_over_an_old_nvidia_gpu():
    if not importlib.util.find_spec("numba_cuda"):
        pytest.skip("needs numba-cuda")
    script = """
        from cuda.bindings import driver
        from gpudnn.runtime.engine import survey

        answers = {"Init": 0, "CtxGetCurrent": 0, "DeviceGet": 0, "DeviceGetName": b"V100", "DriverGetVersion": 13000}
        for name, answer in answers.items():
            setattr(driver, f"cu{name}", lambda *_, answer=answer: (0, answer))
        driver.cuDeviceGetAttribute = lambda name, gpu: (0, 7 * name.name.endswith("MAJOR"))
        driver.CUDA_VERSION = 13000
        print(survey()["cuda"], dnn.Engine().name == "cuda")
    """
    assert python(script) == "V100 is sm_70, and CUDA 13 needs sm_75 or later False"


def test_the_cpu_device_is_found_when_only_opencl_is_selected(sycl):
    script = "import dpnp; print(dpnp.ones(1).sycl_device.is_cpu, dnn.Engine('sycl').name)"
    assert python(script, ONEAPI_DEVICE_SELECTOR="opencl:cpu") == "True sycl:cpu"
