"""The reference's resize and pad, against PyTorch's and NumPy's."""

import itertools

import numpy as np
import pytest

from gpudnn import reference as ref

torch = pytest.importorskip("torch")
F = torch.nn.functional
TORCH_MODES = {
    "linear": ["linear", "bilinear", "trilinear"],
    "cubic": [None, "bicubic", None],
    "nearest": ["nearest"] * 3,
}


@pytest.mark.parametrize(("mode", "axes"), [(m, n) for m in TORCH_MODES for n in (1, 2, 3) if TORCH_MODES[m][n - 1]])
def test_resize_is_pytorch_s(mode, axes):
    random, flags = np.random.default_rng(axes), [False, True][: 1 + (mode != "nearest")]
    for align_corners, antialias, _ in itertools.product(flags, flags[: 1 + (axes == 2)], range(8)):
        x = random.normal(size=(2, 2, *random.integers(4, 13, axes)))
        options = {} if mode == "nearest" else {"align_corners": align_corners, "antialias": antialias}
        size, scale = random.integers(2, 30, axes).tolist(), random.choice([0.55, 0.7, 1, 1.5, 2, 3.3], axes).tolist()
        for ours, theirs in (({"size": size}, {"size": size}), ({"scale": scale}, {"scale_factor": scale})):
            want = F.interpolate(torch.tensor(x), **theirs, mode=TORCH_MODES[mode][axes - 1], **options)
            np.testing.assert_allclose(ref.resize(x, **ours, mode=mode, **options), want, atol=1e-12)


def test_the_nearest_neighbour_is_pytorch_s_where_its_rounding_shows():
    x = np.arange(26, dtype=np.float32).reshape(1, 1, -1)
    assert (
        ref.resize(x, 22).tolist() == F.interpolate(torch.tensor(x), 22).tolist() != [[list(np.arange(22) * 26 // 22)]]
    )


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [("constant",) * 2, ("reflect",) * 2, ("symmetric",) * 2, ("replicate", "edge"), ("circular", "wrap")],
)
def test_pad_is_numpy_s_and_then_crops(mode, numpy_mode):
    x = np.arange(12).reshape(3, 4)
    assert ref.pad(x, [(7, 1), (-1, 2)], mode=mode).tolist() == np.pad(x, [(7, 1), (0, 2)], numpy_mode)[:, 1:].tolist()


def test_a_constant_border_is_pytorch_s():
    x = np.arange(12.0).reshape(3, 4)
    assert (
        ref.pad(x, [(-1, 2), (3, -2)], value=2.5).tolist() == F.pad(torch.tensor(x), (3, -2, -1, 2), value=2.5).tolist()
    )
