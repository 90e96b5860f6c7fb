import gc
import os
import zlib
from functools import cache
from pathlib import Path

# Tests keep their kernels out of the user's own cache. Subprocesses inherit this.
os.environ.setdefault("GPUDNN_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "gpudnn"))

import pytest

import gpudnn as dnn
from gpudnn.runtime.registry import engine_names as registered_names

# The SYCL CPU device, planned for as a GPU, runs the work-group kernels where there is no GPU.
AS_GPU = "sycl:cpu-as-gpu"
pytest.register_assert_rewrite("harness")
gc.set_threshold(50_000, 20, 20)  # with the default, collecting takes a tenth of the compilers' time

# These two engines run the same plans, and compiling is what tests spend their time on. So in the tests below they take
# turns, unless the command names its engines.
CPUS = ("host", "sycl:cpu")
TAKING_TURNS = (
    *("kernels/", "ops/", "graph/", "descriptors/", "test_examples.py", "api/test_gradients.py", "api/test_limits.py"),
    *("front_ends/test_ndimage.py", "front_ends/test_onnx.py"),
)


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        action="append",
        choices=[*registered_names(), AS_GPU],
        help="test only this engine; may be repeated",
    )
    parser.addoption("--intel-gpu", action="append", metavar="BACKEND:MODEL", help="what Intel's driver poses as")
    parser.addoption("--soak", type=int, default=0, metavar="N", help="run N random problems on each engine")


@cache
def open_engine(name):
    try:
        if name != AS_GPU:
            return dnn.Engine(name)
        import dpctl

        from gpudnn.backends.sycl import engine as sycl

        # Functions find their engine by the arrays' queue, so this one gets a queue of its own.
        return sycl.engine_of(dpctl.SyclQueue(dnn.Engine("sycl:cpu").queue.sycl_device)).plan_as_gpu()
    except (dnn.DeviceError, ImportError):
        return None


def engine_names(config):
    """The engines that were asked for, which must work; or else all that do."""
    return config.getoption("--engine") or [name for name in (*registered_names(), AS_GPU) if open_engine(name)]


def pytest_generate_tests(metafunc):
    """`engine` ranges over the real engines, and `every_engine` takes in the pretended GPU too."""
    for fixture in {"engine", "every_engine"} & set(metafunc.fixturenames):
        names = [name for name in engine_names(metafunc.config) if fixture == "every_engine" or name != AS_GPU]
        metafunc.parametrize(fixture, names, indirect=True)


def is_another_engine_s_turn(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    name = parameters.get("engine") or parameters.get("every_engine")
    path = item.path.relative_to(Path(__file__).parent).as_posix()
    if name not in CPUS or not path.startswith(TAKING_TURNS) or item.get_closest_marker("each_engine"):
        return False
    return CPUS[zlib.crc32(item.name.replace(name, "").encode()) % 2] != name


def pytest_collection_modifyitems(config, items):
    if not (config.getoption("--engine") or config.getoption("--soak")) and all(map(open_engine, CPUS)):
        config.hook.pytest_deselected(items=[*filter(is_another_engine_s_turn, items)])
        items[:] = [item for item in items if not is_another_engine_s_turn(item)]


@pytest.fixture
def engine(request):
    return open_engine(request.param) or dnn.Engine(request.param)


@pytest.fixture
def every_engine(request):
    return open_engine(request.param) or dnn.Engine(request.param)


@pytest.fixture
def gpu_engine(every_engine):
    if not every_engine.device.is_gpu:
        pytest.skip("it is for GPUs")
    return every_engine


def needs(request, name):
    if name not in engine_names(request.config):
        pytest.skip(f"needs the {name} engine")
    return dnn.Engine(name)


@pytest.fixture
def host(request):
    return needs(request, "host")


@pytest.fixture
def sycl(request):
    return needs(request, "sycl:gpu" if "sycl:gpu" in engine_names(request.config) else "sycl:cpu")


@pytest.fixture
def cuda(request):
    return needs(request, "cuda")


@pytest.fixture
def device(engine):
    """Where torch keeps the tensors of each engine."""
    torch = pytest.importorskip("torch")
    if engine.name not in ("host", "cuda") or (engine.name == "cuda" and not torch.cuda.is_available()):
        pytest.skip("torch has no tensors on this engine")
    return "cpu" if engine.name == "host" else "cuda"
