"""The SYCL CPU driver's machine code, kept in the kernel cache."""

import sys

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn.runtime import cache
from gpudnn.runtime.engine import Engine
from gpudnn.runtime.toolchain import Recent


@pytest.fixture
def builds(sycl, tmp_path, monkeypatch):
    """Adds as a new process would, and says how many kernels the driver built from SPIR-V for that."""
    if sycl.device.is_gpu or sys.platform != "linux":
        pytest.skip("needs the CPU driver on Linux")
    import dpctl.program

    built, build = [], dpctl.program.create_program_from_spirv
    monkeypatch.setenv("GPUDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dpctl.program, "create_program_from_spirv", lambda *given: built.append(1) or build(*given))

    def add():
        built.clear()
        monkeypatch.setattr(Engine, "_kernels", Recent(4))
        x = sycl.array(np.arange(4, dtype="f4"))
        dnn.Binary(sycl, "add", dnn.describe(x), 1)(a=x, dst=x)
        assert x.asnumpy().tolist() == [1, 2, 3, 4]
        return len(built)

    return add


def test_the_driver_builds_a_kernel_once_for_each_of_its_settings(builds, monkeypatch):
    assert [builds(), builds()] == [1, 0]
    monkeypatch.setenv("CL_CONFIG_USE_VECTORIZER", "True")
    assert [builds(), builds()] == [1, 0]


@pytest.mark.parametrize("binary", [b"", b"no program" * 10])
def test_a_binary_that_the_driver_refuses_is_built_again(builds, monkeypatch, binary):
    write = cache.write
    with monkeypatch.context() as patch:
        patch.setattr(cache, "write", lambda key, code: write(key, binary if key.startswith("binary") else code))
        builds()
    assert [builds(), builds()] == [1, 0]
