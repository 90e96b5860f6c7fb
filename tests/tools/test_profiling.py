"""`dnn.profile`. A sleep stands for slow work, so that only lower bounds on time are asserted."""

import json
import time

import numpy as np
import pytest
from comparing import noise

import gpudnn as dnn


def test_it_accounts_for_all_of_the_time(engine, tmp_path):
    def pipeline(x, *, times):
        time.sleep(0.05)
        for _ in range(times):
            x = dnn.binary("add", x, 1)
        return x

    report = dnn.profile(pipeline, engine.array(np.zeros((3, 4), "f4")), times=3)
    (row,) = report.rows
    assert (dnn.to_numpy(report.result) == 3).all()
    assert (row.name, row.calls, row.bound) == ("binary vector", 3, "memory") and 0 < row.share_of_limit <= 1
    assert report.outside >= 0.05 and report.python > 0
    assert "binary vector: 3x4 -> f32 3x4" in str(report) and "outside gpudnn" in str(report)

    report.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [x["args"]["bytes"] for x in events if x["name"] == row.name] == [96] * 3
    assert sum(x["dur"] for x in events) == pytest.approx(1e6 * report.seconds)


def test_a_stencil_reads_its_array_once(host, tmp_path):
    dnn.profile(dnn.fuse(lambda x: x[2:] + x[1:-1] + x[:-2]), np.zeros(102, "f4")).save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [x["args"]["bytes"] for x in events if "args" in x] == [4 * (102 + 100)]


def test_a_capture_shows_what_it_replays_and_not_what_it_folded(engine):
    x, w = noise(engine, (64, 256), (256, 256))
    captured = dnn.capture(lambda x: dnn.matmul(x, dnn.binary("mul", w, 2)), x)
    report = dnn.profile(captured.replay)
    assert [row.primitive.op.name for row in report.rows] == ["matmul"]
    np.testing.assert_allclose(dnn.to_numpy(captured.outputs), dnn.to_numpy(x) @ dnn.to_numpy(w) * 2, atol=1e-3)


def test_a_function_without_calls_is_all_outside():
    report = dnn.profile(time.sleep, 0.01)
    assert not report.rows and report.outside >= 0.01
