"""`dnn.compare`. To give it something to find, an observer spoils results on their way out."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import post
from gpudnn.descriptors.errors import CannotCompile
from gpudnn.runtime.observers import observing

X = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def device(engine):
    if engine.name == "host":
        pytest.skip("needs a second engine")
    return engine


def count(x, middle=None):
    return dnn.binary("add", dnn.binary("add", dnn.binary("add", x, 1), 1, out=middle), 1)


def compare_spoilt(x, value, **keywords):
    """The second call gives `value` at [1, 2]."""
    calls, middle = [], x.copy()

    def spoil(call):
        event = call.run()
        event.wait()
        calls.append(call)
        if len(calls) == 2:
            middle[1, 2] = value
        return event

    with observing(spoil):
        return dnn.compare(count, x, middle, **keywords)


def test_a_sound_pipeline_agrees(device):
    random = np.random.default_rng(0)
    x, w = (device.array(random.normal(size=(8, 8, n, n)).astype(np.float32)) for n in (12, 3))
    conv = dnn.Convolution(device, dnn.describe(x), dnn.Desc(w.shape, dnn.f32, "any"), padding=1, dtype=dnn.bf16)

    def net(x):
        y = device.empty(conv.dst)
        conv(src=x, weights=dnn.reorder(w, conv.weights), dst=y).wait()
        dnn.eltwise(x, [post.sum(), post.log()], out=y)  # in place, and with NaN
        return dnn.max_pool(y, (2, 2), return_indices=True)[0]

    report = dnn.compare(net, x)
    assert report
    assert (str(report), report.first) == ("all 4 calls agree with host", None)
    assert dnn.to_numpy(report.result).tobytes() == dnn.to_numpy(net(x)).tobytes()


def test_the_host_may_be_checked_against_a_device(device):
    assert str(dnn.compare(count, X, against=device)) == f"all 3 calls agree with {device.name}"


def test_only_the_call_that_went_wrong_is_blamed(device):
    report = compare_spoilt(device.array(X), 9.5)
    assert not report
    assert report.divergences == ((1, report.calls[1], "dst", (1, 2), 9.5, 9, 1),)
    assert "The first is call 1, by vector" in str(report)
    assert f"dst[1, 2] is 9.5 on {device.name} and 9.0 on host; 1 of 12 elements" in str(report)


@pytest.mark.parametrize(
    ("value", "keywords", "agrees"),
    [
        (9.00001, {}, True),
        (9.01, {}, False),
        (9.00001, {"rtol": 0, "atol": 0}, False),
        (9.5, {"atol": 0.5}, True),
        (9.5, {"rtol": 0.06}, True),
        (9.5, {"rtol": 0.05}, False),
        (np.nan, {"atol": 1e9}, False),
        (np.inf, {"rtol": 1e9}, False),
    ],
)
def test_tolerances(device, value, keywords, agrees):
    assert bool(compare_spoilt(device.array(X), value, **keywords)) == agrees


def test_integers_must_be_equal(device):
    first = compare_spoilt(device.array(np.full((3, 4), 2**60)), 2**60 + 1).first
    assert (first.value, first.expected) == (2**60 + 1, 2**60 + 2)


def test_an_engine_is_not_compared_with_itself(engine):
    with pytest.raises(ValueError, match=f"{engine.name} with itself"):
        dnn.compare(count, engine.array(X), against=engine.name)


def test_a_function_does_not_fall_back_to_the_host(device, monkeypatch):
    def refuse(self, plan):
        raise CannotCompile(f"this test has no compiler for {device.name}")

    monkeypatch.setattr(type(device), "program", refuse)
    x = device.array(np.ones((7, 13), np.float32))
    with pytest.warns(RuntimeWarning, match="on the host"):
        count(x)
    with pytest.raises(dnn.DeviceError, match="no compiler"):
        dnn.compare(count, x)


def test_calls_that_it_cannot_see_are_not_passed_as_agreeing(device):
    x = device.array(X)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="nothing to compare"):
        dnn.compare(lambda: pool.submit(count, x).result())
    with pytest.raises(ValueError, match="captured function"):
        dnn.compare(dnn.capture, count, x)


def test_a_tolerance_is_not_negative():
    with pytest.raises(ValueError, match=r"rtol.*-1"):
        dnn.compare(count, X, rtol=-1)


def test_it_sees_inside_captured_and_fused_functions(device):
    x = device.array(np.random.default_rng(0).normal(size=(1, 8, 9, 9)).astype(np.float32))

    def net(x):
        y = dnn.conv(x, x[:, :, :3, :3], padding=1) * 2 + 1
        return y[..., 1:] - y[..., :-1]

    for function in (dnn.capture(net, x), dnn.fuse(net)):
        report = dnn.compare(function, x)
        assert report and {"Convolution", "Elementwise"} <= {type(call.op).__name__ for call in report.calls}
        np.testing.assert_allclose(dnn.to_numpy(report.result), dnn.to_numpy(net(x)), atol=1e-4)
