"""Intel's real GPU driver, with no GPU. These tests check launches, and not values.

In its capture mode it answers queries, builds SPIR-V, checks arguments and accepts launches. No kernel executes.
"""

import os
from pathlib import Path

import pytest
from surroundings import python

pytestmark = pytest.mark.slow
SHAPES = {"tgllp": "1x6x16", "dg2": "8x4x16"}  # slices, subslices and execution units


def on_driver(model, script, *arguments):
    if not Path("/etc/OpenCL/vendors/intel.icd").exists():
        pytest.skip("needs intel-opencl-icd")
    capturing = {"NEOReadDebugKeys": 1, "SetCommandStreamReceiver": 1, "AUBDumpCaptureFileName": os.devnull}
    return python(script, *arguments, **capturing, ProductFamilyOverride=model, HardwareInfoOverride=SHAPES[model])


def test_iris_xe_accepts_the_launches_of_fuse_and_capture(sycl):
    script = """
        engine = dnn.Engine("sycl:gpu")
        x = engine.array(np.ones((64, 64), "f4"))
        dnn.fuse(lambda x: 2 * x + 1)(x)
        dnn.capture(lambda x: dnn.binary("add", x, x), x)(x)
        engine.wait()
        print(engine.name, sorted(engine.device.features))
    """
    assert on_driver("tgllp", script) == "sycl:gpu []"


def test_arc_reports_xmx_and_accepts_its_launch(sycl):
    """Since nothing executes, the self-check must fail."""
    script = """
        import pytest
        engine, matrix = dnn.Engine("sycl:gpu"), dnn.Desc((64, 64), dnn.bf16)
        with pytest.warns(RuntimeWarning, match="failed a check"):
            print(sorted(engine.device.features), dnn.Matmul(engine, matrix, matrix).impl)
    """
    assert on_driver("dg2", script) == "['xmx'] tiled"


@pytest.mark.parametrize("model", SHAPES)
def test_the_launches_of_every_implementation_are_accepted(sycl, request, model):
    """`--soak 200` takes all of the acceptance test's problems, and a smaller number takes an even sample."""
    if not (wanted := request.config.getoption("--soak")):
        pytest.skip("needs --soak")
    script = """
        from gpudnn.planning import self_check
        from gpudnn.planning.tuning import filled
        from gpudnn.tools.cli import acceptance

        self_check._fault = lambda engine, types: ""
        cases = list(acceptance.cases(engine := dnn.Engine("sycl:gpu")))
        for case in cases[:: max(1, len(cases) // int(sys.argv[1]))]:
            primitive = case.primitive(engine)
            primitive.run({name: filled(engine, desc) for name, desc in primitive.descs.items()}, primitive.op.numbers)
            engine.wait()
            print(primitive.impl)
    """
    assert len(on_driver(model, script, wanted).split()) >= min(wanted, 100)
