"""Intel's real GPU driver, with no GPU. These tests check launches, and not values.

In its capture mode it answers queries, builds SPIR-V, checks arguments and accepts launches. No kernel executes.
Debian 12's driver poses as Iris Xe and Arc under OpenCL. With a current one, add `--intel-gpu level_zero:pvc`, say.
"""

import os
from pathlib import Path

import pytest
from surroundings import python

pytestmark = pytest.mark.slow
# Slices, subslices and execution units.
SHAPES = {"tgllp": "1x6x16", "dg2": "8x4x16", "pvc": "8x8x8", "bmg": "5x4x8"}
IDENTITIES = {"bmg": {"ForceDeviceId": "0xe20b", "OverrideHwIpVersion": 20 << 22 | 1 << 14}}  # of an Arc B580
WITH_XMX = ("dg2", "pvc", "bmg")
CAPTURING = {"NEOReadDebugKeys": 1, "SetCommandStreamReceiver": 1, "AUBDumpCaptureFileName": os.devnull}
CAPTURING |= dict.fromkeys(("UseAubStream", "UseBindlessMode", "UseExternalAllocatorForSshAndDsh"), 0)  # or it crashes
CAPTURING |= {"SYCL_UR_USE_LEVEL_ZERO_V2": 0}  # the newer adapter, which Xe2 would get, makes no context in this mode


def pytest_generate_tests(metafunc):
    metafunc.parametrize("gpu", metafunc.config.getoption("--intel-gpu") or ["opencl:tgllp", "opencl:dg2"])


def on_driver(gpu, script, *arguments):
    if not Path("/etc/OpenCL/vendors/intel.icd").exists():
        pytest.skip("needs intel-opencl-icd")
    backend, model = gpu.split(":")
    posing = {"ProductFamilyOverride": model, "HardwareInfoOverride": SHAPES[model], **IDENTITIES.get(model, {})}
    return python(script, *arguments, **CAPTURING, **posing, ONEAPI_DEVICE_SELECTOR=f"{backend}:gpu")


def test_xmx_is_reported_where_there_is_some_and_fails_its_self_check(sycl, gpu):
    """Since nothing executes, it must."""
    script = """
        import warnings
        engine, matrix = dnn.Engine("sycl:gpu"), dnn.Desc((64, 64), dnn.bf16)
        with warnings.catch_warnings(record=True) as caught:
            impl = dnn.Matmul(engine, matrix, matrix).impl
        print(sorted(engine.device.features), impl, any("failed a check" in str(x.message) for x in caught))
    """
    assert on_driver(gpu, script) == ("['xmx'] tiled True" if gpu.endswith(WITH_XMX) else "[] tiled False")


def test_the_launches_of_every_implementation_and_of_fuse_and_capture_are_accepted(sycl, request, gpu):
    """`--soak 1` takes the problems of `gpudnn compare --engine sycl:gpu` too."""
    script = """
        sys.path += sys.argv[2:]
        from gpudnn.planning import self_check
        from gpudnn.runtime.arrays import inspect
        from gpudnn.tools.cli import acceptance
        from hardware import INTEL
        from test_offline import PROBLEMS

        engine, self_check._fault = dnn.Engine("sycl:gpu"), lambda engine, types: ""
        if not engine.device.has_f64:  # its SPIR-V is Iris Xe's, which other tests have left in the cache
            engine.toolchain = INTEL.toolchain
        problems = list(PROBLEMS.values())
        if int(sys.argv[1]):
            problems += [case.primitive for case in acceptance.cases(engine)]
        for primitive in (problem(engine) for problem in problems):
            arrays = {name: inspect(engine.empty(desc)) for name, desc in primitive.descs.items()}
            primitive.run(arrays, primitive.op.numbers).wait()
            print(*(launch.kernel.body.__name__ for launch in primitive.plan.launches))

        x = engine.array(np.ones((64, 64), "f4"))
        dnn.fuse(lambda x: (2 * x[1:] + x[:-1]).sum(0))(x)
        dnn.capture(lambda x: dnn.binary("add", x, x), x)(x)
        engine.wait()
    """
    here = Path(__file__).parent
    launched = set(on_driver(gpu, script, request.config.getoption("--soak"), here, here.parent).split())
    assert {"tiled", "stream"} <= launched and ("xmx" in launched) == gpu.endswith(WITH_XMX)
