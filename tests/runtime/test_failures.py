"""A failed build, launch or allocation raises an error of ours, and the engine goes on working."""

import importlib
import threading
from dataclasses import replace

import numpy as np
import pytest
from gpudnn.host_fallback.engine import HostEngine
from gpudnn.kernels.plan import Plan
from numpy.testing import assert_array_equal

import gpudnn as dnn
from gpudnn.api import dispatch
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Engine, survey
from gpudnn.runtime.toolchain import Recent, Toolchain

ONES = np.ones(1 << 20, np.float32)


def add_one(engine):
    return dnn.binary("add", engine.array(ONES), 1)


def assert_works(engine):
    assert_array_equal(dnn.to_numpy(add_one(engine)), 2)


def raises(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.setattr(Engine, "_kernels", Recent(16))
    monkeypatch.setattr("gpudnn.backends.cuda.engine.CudaEngine._kernels", Recent(16))
    monkeypatch.setattr(dispatch, "_PRIMITIVES", Recent(16))
    monkeypatch.setattr(dispatch, "_BOUND", Recent(16))


def test_a_compiler_that_fails(engine, unloaded, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(dnn.DeviceError, match="compile the stream kernel: no luck"):
        patch.setattr(Toolchain, "cached", lambda *_: None)
        patch.setattr(importlib.import_module(engine.toolchain.compiler), "compile_kernel", raises(OSError("no luck")))
        add_one(engine)
    assert_works(engine)


def test_code_that_the_driver_rejects(engine, unloaded, monkeypatch):
    if engine.name == "host":
        pytest.skip("there is no driver")
    with monkeypatch.context() as patch, pytest.raises(dnn.DeviceError):
        patch.setattr(Toolchain, "build", lambda *_: bytes(64))
        add_one(engine)
    assert_works(engine)


def test_a_launch_that_the_driver_rejects(every_engine, monkeypatch):
    if not every_engine.device.is_gpu:
        pytest.skip("only work-groups can be too large")
    x, plan = every_engine.array(ONES), Plan(every_engine.device)
    (launch,) = dnn.Binary(every_engine, "add", dnn.describe(x), 1).plan.launches
    plan.add(launch._replace(kernel=replace(launch.kernel, group_size=1 << 20), groups=1))
    loaded = every_engine.kernel(launch.kernel)
    with monkeypatch.context() as patch, pytest.raises(dnn.DeviceError):
        patch.setattr(type(every_engine), "kernel", lambda *_: loaded)
        every_engine.program(plan)({"a": inspect(x), "dst": inspect(x)}, {"b": 1}, ())
    assert_works(every_engine)


def test_an_allocation_that_fails(engine):
    huge = dnn.Desc((1 << 23, 1 << 23))
    ones = dnn.Tensor(dnn.Desc(huge.shape, strides=(0, 0)), engine.array(ONES))
    for attempt in (lambda: engine.empty(huge), lambda: dnn.binary("add", ones, 1)):
        with pytest.raises(MemoryError):
            attempt()
        assert_works(engine)


def test_torch_s_failed_allocation_is_caught_as_either_library_s(host):
    torch = pytest.importorskip("torch")
    for error in (MemoryError, torch.cuda.OutOfMemoryError):
        with pytest.raises(error):
            dnn.binary("add", torch.ones(1).expand(1 << 23, 1 << 23), 1)


def test_the_host_works_alone_when_no_thread_can_start(host, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", raises(RuntimeError("can't start new thread")))
    out = np.zeros_like(ONES)
    dnn.Binary(HostEngine(4), "add", dnn.describe(ONES), 1)(a=ONES, dst=out)
    assert_array_equal(out, 2)


def test_an_error_comes_before_anything_is_written(engine):
    x, out = engine.array(ONES), engine.array(ONES)
    with pytest.raises(ValueError, match=r"post\[1\]"):
        dnn.binary("add", x, 1, post=[dnn.post.relu(), dnn.post.mul(x[:3])], out=out)
    assert_array_equal(dnn.to_numpy(out), 1)


def test_an_engine_that_was_asked_for_by_name_never_turns_into_another():
    for name, found in survey().items():
        if isinstance(found, str):
            with pytest.raises(dnn.DeviceError, match=r"install|needs"):
                dnn.Engine(name)
        else:
            assert found.name == name
