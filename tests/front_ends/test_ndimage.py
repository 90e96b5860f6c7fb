"""gpudnn.ndimage against SciPy. Most calls share kernels, since sizes and modes are arguments; --soak draws any."""

import inspect

import numpy as np
import pytest

import gpudnn as dnn
from gpudnn import ndimage

scipy_ndimage = pytest.importorskip("scipy.ndimage")
calls = pytest.importorskip("ndimage_calls")
IMAGE = np.random.default_rng(0).random((9, 70), np.float32)


@pytest.mark.parametrize("name", ndimage.__all__)
def test_signatures_are_those_of_scipy(name):
    ours, theirs = (inspect.signature(getattr(x, name)).parameters.values() for x in (ndimage, scipy_ndimage))
    assert [(x.name, x.kind, x.default) for x in ours][: len(theirs)] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.parametrize("name", ndimage.__all__)
def test_every_function(host, name):
    random = np.random.default_rng(0)
    for _ in range(2):
        calls.draw(random, name, "f4", (21, 70), longest=13).check(host)


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("gaussian_filter", "u1", (23, 2300)),
        ("uniform_filter", "u1", (140, 2300)),
        ("maximum_filter", "u2", (6, 9, 130)),
        ("convolve", "i2", (5, 6, 70)),
    ],
)
def test_sizes_origins_and_modes(every_engine, name, dtype, shape):
    """The wide images take several strips."""
    random, longest = np.random.default_rng(1), 131 if name == "uniform_filter" else 40
    for _ in range(10 if every_engine.name == "host" else 1):
        calls.draw(random, name, dtype, shape, longest=longest).check(every_engine)


def test_a_gpu_pads_beforehand_under_many_taps(gpu_engine, monkeypatch):
    monkeypatch.setattr("gpudnn.planning.window.filters._LEAST_COPIED", 0)
    random = np.random.default_rng(0)
    volume, weights = calls.values(random, (13, 14, 33), "u1"), random.integers(1, 9, (3, 2, 4)) / 128
    for mode in ("constant", "reflect"):
        keywords = {"weights": weights, "mode": mode, "cval": 2.5, "origin": (1, 0, -1)}
        calls.Call("correlate", volume, keywords).check(gpu_engine)


def test_random_calls(every_engine, request):
    for seed in range(request.config.getoption("--soak") or (3 if every_engine.name == "host" else 1)):
        calls.any_call(seed).check(every_engine)


def test_interleaved_channels_are_left_alone(host):
    photo = calls.values(np.random.default_rng(0), (12, 900, 3), "u1")
    for mode in calls.MODES:
        calls.Call("uniform_filter", photo, {"size": (4, 35, 1), "mode": mode, "cval": 9}).check(host)


@pytest.mark.parametrize(("name", "dtype"), [("grey_closing", "f4"), ("morphological_gradient", "i2")])
def test_a_structure_has_heights(every_engine, name, dtype):
    random = np.random.default_rng(0)
    image, heights = (random.integers(-99, 99, shape).astype(dtype) for shape in ((9, 70), (2, 5)))
    element = {"structure": heights, "footprint": heights % 3 > 0, "origin": (0, 1), "mode": "constant", "cval": 7}
    result = getattr(ndimage, name)(every_engine.array(image), **element)
    np.testing.assert_array_equal(dnn.to_numpy(result), getattr(scipy_ndimage, name)(image, **element))


def test_a_running_sum_does_not_drift(host):
    signal = np.full(10**6, 0.1, np.float32)
    signal[10] = 1e30
    np.testing.assert_allclose(ndimage.uniform_filter1d(signal, 101)[100:], 0.1, 1e-6)


@pytest.mark.parametrize("name", ["uniform_filter", "maximum_filter", "minimum_filter"])
def test_a_nan_reaches_only_its_windows(host, name):
    image = np.ones((40, 70), np.float32)
    image[20, 30] = np.nan
    expected = np.zeros(image.shape, bool)
    expected[16:25, 13:48] = True
    np.testing.assert_array_equal(np.isnan(getattr(ndimage, name)(image, (9, 35))), expected)


def test_a_flat_region_keeps_its_value(host):
    image = np.repeat(np.arange(256, dtype=np.uint8), 4 * 70).reshape(256, 4, 70)
    for width in range(1, 40):
        np.testing.assert_array_equal(ndimage.gaussian_filter(image, width / 3, axes=(1, 2)), image)
        np.testing.assert_array_equal(ndimage.uniform_filter(image, width + 1, axes=(1, 2)), image)


def test_a_blur_keeps_the_total(host):
    ramp = np.arange(100 * 100, dtype=np.float32).reshape(100, 100)
    assert abs(ndimage.gaussian_filter(ramp, 1).sum(dtype=float) - ramp.sum(dtype=float)) < 1


@pytest.mark.parametrize(("dtype", "longest"), [("u1", 128), ("u2", 40)])
def test_a_mean_of_integers_is_truncated_exactly(host, dtype, longest):
    line = np.iinfo(dtype).max - np.random.default_rng(0).integers(0, 3, (4, 300), dtype)
    for size in range(2, longest + 1):
        sums = np.lib.stride_tricks.sliding_window_view(line, size, 1).sum(-1)
        means = ndimage.uniform_filter1d(line, size, origin=-(size // 2))
        np.testing.assert_array_equal(means[:, : sums.shape[1]], sums // size)


def test_the_output_may_be_the_input(host):
    image = IMAGE.copy()
    assert ndimage.gaussian_filter(image, 2, output=image) is image
    np.testing.assert_array_equal(image, ndimage.gaussian_filter(IMAGE, 2))


def test_what_follows_a_filter_fuses_into_it(engine):
    def sharpened(x):
        return x + 2 * (x - ndimage.gaussian_filter(x, 1.5))

    fused, x = dnn.fuse(sharpened), engine.array(IMAGE)
    expected = IMAGE + 2 * (IMAGE - scipy_ndimage.gaussian_filter(IMAGE, 1.5))
    np.testing.assert_allclose(dnn.to_numpy(fused(x)), expected, atol=1e-5)
    assert "computed early" not in fused.explain(x)


def test_a_filter_can_be_captured(host):
    captured = dnn.capture(lambda x: ndimage.gaussian_filter(x, 1.5), np.zeros_like(IMAGE))
    np.testing.assert_array_equal(captured(IMAGE), ndimage.gaussian_filter(IMAGE, 1.5))


@pytest.mark.parametrize(
    ("name", "arguments", "error", "words"),
    [
        ("sobel", {"input": IMAGE * 1j}, TypeError, "input is complex"),
        ("correlate1d", {"weights": [1j]}, TypeError, "weights is complex"),
        ("sobel", {"output": complex}, TypeError, "output must be"),
        ("sobel", {"output": IMAGE.T}, RuntimeError, r"output has shape \(70, 9\)"),
        ("sobel", {"mode": "edge"}, RuntimeError, "mode must be .* 'edge'"),
        ("sobel", {"axis": 2}, ValueError, "axis 2"),
        ("laplace", {"axes": (0, -2)}, ValueError, "axes must be unique"),
        ("convolve", {"weights": [1, 2]}, RuntimeError, r"weights.ndim \(1\)"),
        ("uniform_filter", {"size": 4, "origin": 2}, ValueError, "origin must be from -2 to 1"),
        ("uniform_filter", {"size": (3, 3, 3)}, RuntimeError, r"size is \(3, 3, 3\)"),
        ("gaussian_filter", {"sigma": 1, "radius": 1.5}, ValueError, "radius 1.5"),
        (
            "grey_erosion",
            {"structure": np.ones((3, 3)), "footprint": [[1]]},
            ValueError,
            r"structure has shape \(3, 3\)",
        ),
        ("grey_erosion", {"footprint": np.zeros((3, 3))}, ValueError, "footprint has no element"),
        ("maximum_filter", {}, RuntimeError, "size or footprint"),
    ],
)
def test_a_refusal_names_its_argument(name, arguments, error, words):
    with pytest.raises(error, match=words):
        getattr(ndimage, name)(**{"input": IMAGE} | arguments)
