"""The examples, run as a user would. HF_HUB_OFFLINE leaves out the one that downloads a model."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpudnn as dnn

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def launch(script, *arguments):
    """In a process of its own, for a script that starts others."""
    result = subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example in this process, whose compilers have started already, and returns what it printed."""

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def one_engine():
    """A GPU if there is one, and else the engine that compiles fastest."""
    return dnn.Engine().name if dnn.Engine().device.is_gpu else "host"


def test_filter_image_matches_scipy(run, sycl, tmp_path):
    data, image, ndimage = map(pytest.importorskip, ("skimage.data", "PIL.Image", "scipy.ndimage"))

    run("examples/filter_image.py", "--folder", tmp_path, "--threshold", "8")

    photo, edges = (np.asarray(image.open(tmp_path / name)) for name in ("before.png", "after.png"))
    np.testing.assert_array_equal(photo, data.astronaut())
    binomial = np.array([1, 4, 6, 4, 1]) / 16
    grey = ndimage.correlate(photo @ [0.299, 0.587, 0.114], np.outer(binomial, binomial), mode="mirror")
    slope = np.hypot(*(ndimage.sobel(grey, axis, mode="nearest") for axis in (0, 1))) / 8
    is_clear = abs(slope - 8) > 1e-3
    np.testing.assert_array_equal(edges[is_clear], 255 * (slope > 8)[is_clear])


def test_the_fused_wave_solver_agrees_with_the_plain_one(run, sycl):
    output = run("examples/waves.py", "--size", 60, "--steps", 20)
    crest, difference = map(float, re.search(r"crest is (\S+); the fields differ by (\S+)", output).groups())
    assert difference < 1e-5 < crest
    assert "computed early" not in output


def test_the_fused_unet_agrees_with_the_plain_one(run, sycl):
    output = run("examples/unet.py", "--size", 8, "--width", 8, "--levels", 1)
    assert float(re.search(r"differ by (\S+)", output)[1]) < 1e-4


@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="HF_HUB_OFFLINE says that there is no network")
def test_a_published_onnx_model_finds_the_answer(run, one_engine):
    pytest.importorskip("onnx")
    pytest.importorskip("huggingface_hub")
    _, best, *others = run("examples/sentences.py", "--engine", one_engine).splitlines()
    assert "Young cats" in best and float(best.split()[0]) > 0.5 > float(others[0].split()[0])


def test_two_queues_agree_with_one(run, sycl):
    assert "all 8 frames equal" in run("examples/two_queues.py")


def test_dask_chunks_agree_with_the_whole_volume(host):
    pytest.importorskip("dask.array")
    pytest.importorskip("distributed")
    assert "8 chunks of a (96, 128, 128) volume equal" in launch("examples/dask_volume.py")


def test_training_reaches_97_percent(run, engine):
    pytest.importorskip("sklearn")
    accuracies = re.findall(r"([\d.]+)% of the held-out", run("examples/train_digits.py", "--engine", engine.name))
    assert float(accuracies[-1]) >= 97
