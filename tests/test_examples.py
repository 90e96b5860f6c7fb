"""The examples, run as a user would. GPUDNN_TEST_WEIGHTS names a file of ResNet-50's weights, for use offline."""

import importlib
import json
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
WEIGHTS = os.environ.get("GPUDNN_TEST_WEIGHTS")
WEIGHTS_OPTION = ("--weights", WEIGHTS) if WEIGHTS else ()
EGYPTIAN_CAT = 285

downloads = pytest.mark.skipif(bool(WEIGHTS), reason="GPUDNN_TEST_WEIGHTS says that there is no network")


def launch(script, *arguments):
    """In a process of its own, for a script that starts others."""
    result = subprocess.run([sys.executable, ROOT / script, *arguments], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example in this process, whose compilers have started already, and returns what it printed."""
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def top_five(output):
    classes = [int(number) for number in re.findall(r"%  class (\d+)", output)]
    assert len(classes) == 5
    return classes


@pytest.fixture
def example(monkeypatch):
    """Imports one of the classifiers' modules. Skips the test where their packages are missing."""
    for package in ("PIL", "skimage", "safetensors", *([] if WEIGHTS else ["huggingface_hub"])):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def one_engine():
    """A GPU if there is one, and else the engine that compiles fastest."""
    return dnn.Engine().name if dnn.Engine().device.is_gpu else "host"


def cat(example, crop):
    return example("imagenet").load_photos([example("imagenet").sample("chelsea.png")], crop)


class Unfolded:
    """A checkpoint in torch, with batch norm as a step of its own."""

    def __init__(self, tensors):
        self.torch = pytest.importorskip("torch")
        self.functional = self.torch.nn.functional
        self.tensors = {name: self.torch.from_numpy(tensor) for name, tensor in tensors.items()}

    def conv(self, x, conv, norm, stride=1, groups=1):
        weights = self.tensors[f"{conv}.weight"]
        x = self.functional.conv2d(x, weights, stride=stride, padding=weights.shape[-1] // 2, groups=groups)
        statistics = (self.tensors[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return self.functional.batch_norm(x, *statistics)

    def classify(self, x, name):
        return self.functional.linear(x.mean((2, 3)), self.tensors[f"{name}.weight"], self.tensors[f"{name}.bias"])

    def resnet50(self, images):
        x = self.conv(self.torch.from_numpy(images), "conv1", "bn1", 2).relu()
        x = self.functional.max_pool2d(x, 3, 2, 1)
        for stage, strides in enumerate([(1, 1, 1), (2, 1, 1, 1), (2, 1, 1, 1, 1, 1), (2, 1, 1)], start=1):
            for index, stride in enumerate(strides):
                block = f"layer{stage}.{index}"
                y = self.conv(x, f"{block}.conv1", f"{block}.bn1").relu()
                y = self.conv(y, f"{block}.conv2", f"{block}.bn2", stride).relu()
                skip = x if index else self.conv(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
                x = (self.conv(y, f"{block}.conv3", f"{block}.bn3") + skip).relu()
        return self.classify(x, "fc").numpy()

    def mobilenet(self, images):
        x = self.conv(self.torch.from_numpy(images), "conv_stem", "bn1", 2).clamp(0, 6)
        x = self.conv(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1", groups=32).clamp(0, 6)
        x = self.conv(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
        for block in sorted(name.removesuffix(".bn3.bias") for name in self.tensors if name.endswith(".bn3.bias")):
            stride = 2 if block in ("blocks.1.0", "blocks.2.0", "blocks.3.0", "blocks.5.0") else 1
            y = self.conv(x, f"{block}.conv_pw", f"{block}.bn1").clamp(0, 6)
            y = self.conv(y, f"{block}.conv_dw", f"{block}.bn2", stride, groups=y.shape[1]).clamp(0, 6)
            y = self.conv(y, f"{block}.conv_pwl", f"{block}.bn3")
            x = x + y if x.shape == y.shape else y
        return self.classify(self.conv(x, "conv_head", "bn2").clamp(0, 6), "classifier").numpy()


def test_resnet_finds_the_cat_as_torch_does_on_tuned_kernels(example, run, engine, monkeypatch):
    resnet, captures, capture = example("resnet"), [], dnn.capture
    monkeypatch.setattr(dnn, "capture", lambda *arguments: captures.append(capture(*arguments)) or captures[-1])

    assert top_five(run("examples/resnet.py", "--engine", engine.name, *WEIGHTS_OPTION))[0] == EGYPTIAN_CAT

    (net,) = captures
    torch_net = Unfolded(example("pretrained").read(resnet.MODELS["resnet50"], WEIGHTS))
    expected = torch_net.resnet50(cat(example, resnet.CROP))
    np.testing.assert_allclose(dnn.to_numpy(net.outputs)[:, :, 0, 0], expected, rtol=0, atol=1e-3)
    implementations = re.findall(r"(\w+): Convolution", net.explain())
    assert len(implementations) == 54
    assert "general" not in implementations


@pytest.mark.parametrize("dtype", ["bf16", "f16", "int8"])
def test_resnet_finds_the_cat_in_narrow_types(example, run, one_engine, dtype):
    output = run("examples/resnet.py", "--engine", one_engine, "--dtype", dtype, *WEIGHTS_OPTION)
    assert top_five(output)[0] == EGYPTIAN_CAT


@downloads
def test_resnet18_names_the_class_of_a_given_photograph(example, run, one_engine):
    photo = example("imagenet").sample("coffee.png")
    assert "espresso" in run("examples/resnet.py", photo, "--engine", one_engine, "--model", "resnet18").splitlines()[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.jpg"], "cannot read the photograph missing.jpg: No such file"),
        ([__file__], "cannot identify image file"),
        (["--engine", "abacus"], "no engine is called 'abacus'"),
        (["--engine", "host", "--weights", __file__], "cannot read the weights"),
    ],
    ids=["no photograph", "not a photograph", "no such engine", "not weights"],
)
def test_resnet_refuses_bad_input_in_one_line(example, run, arguments, message):
    with pytest.raises(SystemExit) as stop:
        run("examples/resnet.py", *arguments)
    (line,) = stop.value.code.splitlines()
    assert message in line


@downloads
def test_preprocessing_follows_the_published_configs(example):
    imagenet, resnet, mobilenet = map(example, ("imagenet", "resnet", "mobilenet"))
    for repository, crop in {
        **dict.fromkeys(resnet.MODELS.values(), resnet.CROP),
        mobilenet.MODEL: mobilenet.CROP,
    }.items():
        config = json.loads(example("pretrained").fetch(repository, "config.json").read_text())["pretrained_cfg"]
        assert (config["crop_pct"], config["crop_mode"], config["interpolation"]) == (crop, "center", "bicubic")
        assert config["input_size"] == [3, imagenet.SIZE, imagenet.SIZE]
        np.testing.assert_allclose([imagenet.MEAN, imagenet.STD], [config["mean"], config["std"]], rtol=1e-6)


@downloads
def test_mobilenet_matches_torch(example, run, one_engine):
    mobilenet = example("mobilenet")
    logits = Unfolded(example("pretrained").read(mobilenet.MODEL)).mobilenet(cat(example, mobilenet.CROP))[0]
    best, odds = np.argsort(-logits)[:5], np.exp(logits)

    output = run("examples/mobilenet.py", "--engine", one_engine)

    assert top_five(output) == list(best)
    percentages = [float(number) for number in re.findall(r"([\d.]+)%  class", output)]
    np.testing.assert_allclose(percentages, 100 * odds[best] / odds.sum(), atol=0.06)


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


@downloads
def test_a_published_onnx_model_finds_the_answer(example, run, one_engine):
    pytest.importorskip("onnx")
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
