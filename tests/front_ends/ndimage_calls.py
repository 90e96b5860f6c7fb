"""Seeded random calls of gpudnn.ndimage, and their check against SciPy."""

from typing import NamedTuple

import numpy as np
import scipy.ndimage

import gpudnn as dnn
from gpudnn import ndimage

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
TYPES = ["u1", "u2", "f4", "f8", "i1", "i2", "i4", "u4", "i8"]
EXTREMES = [name for name in ndimage.__all__ if name.startswith(("m", "grey")) or name.endswith("tophat")]


class Call(NamedTuple):
    name: str
    input: np.ndarray
    arguments: dict

    def __repr__(self):
        return f"{self.name}({self.input.dtype}{self.input.shape} strides {self.input.strides}, {self.arguments})"

    def check(self, engine):
        expected = getattr(scipy.ndimage, self.name)(self.input, **self.arguments)
        out = engine.array(np.full_like(expected, 77))
        got = getattr(ndimage, self.name)(engine.array(self.input), **self.arguments | {"output": out})
        assert got is out, self
        got = dnn.to_numpy(got)
        if self.name in EXTREMES:
            np.testing.assert_array_equal(got, expected, repr(self))
        elif got.dtype.kind == "f":
            precision = max(np.finfo(x.dtype).eps for x in (got, self.input) if x.dtype.kind == "f")
            scale = max(np.abs(expected).max(), np.abs(self.input.astype(float)).max())
            np.testing.assert_allclose(got, expected, 0, 30 * precision * scale, err_msg=repr(self))
        else:
            # Each pass may truncate a sum that should be whole to one less. Differences wrap.
            counts = np.abs((got - expected).astype(f"i{got.itemsize}").astype(int))
            is_exact = self.name in ("sobel", "prewitt", "laplace") or "weights" in self.arguments
            assert counts.max() <= (0 if is_exact else max(self.input.shape.count(1), 1)), self


def values(random, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return (100 * random.standard_normal(shape)).astype(dtype)
    limits = np.iinfo(dtype)
    return random.integers(max(limits.min, -(10**6)), min(limits.max, 10**6), shape, dtype, endpoint=True)


def draw(random, name, dtype, shape=None, output=None, longest=40):
    """With a shape, every axis is filtered."""

    def pick(options):
        return options[random.integers(len(options))]

    def for_axes(options):
        return [pick(options) for _ in axes]

    is_free = shape is None
    if is_free:
        shape = [pick([1, 2, 3, 7, 20, 45]) for _ in range(random.integers(3))] + [pick([3, 9, 17, 70, 300, 2500])]
        shape = [*shape[:2], pick([2, 3, 4, 24])] if random.random() < 0.3 else shape
    x, axes = values(random, shape, dtype), list(range(len(shape)))
    arguments = {"mode": pick(MODES), "cval": pick([0, 3, 100]), "output": output}
    if is_free and random.random() < 0.3:
        x = x.transpose(random.permutation(x.ndim))
    if name.endswith("1d") or name in ("sobel", "prewitt"):
        axes = [arguments.setdefault("axis", int(random.integers(-x.ndim, x.ndim)))]
    elif is_free and random.random() < 0.5:
        axes = arguments["axes"] = random.permutation(x.ndim)[: random.integers(x.ndim) + 1].tolist()

    has_footprint = name in EXTREMES and not name.endswith("1d") and random.random() < 0.3
    is_whole = has_footprint or name in ("correlate", "convolve")
    sizes = for_axes([1, 2, 3, 4, 5] if is_whole else [n for n in (1, 2, 3, 4, 7, 8, 13, 33, 40, 131) if n <= longest])
    if is_whole:  # SciPy reads out of bounds where a window is several times as long as the image
        sizes = [min(n, 2 * x.shape[axis]) for n, axis in zip(sizes, sorted(axes), strict=True)]
    origins = [int(random.integers(-(n // 2), (n + 1) // 2)) for n in sizes]
    origins = [0] * len(axes) if is_whole and axes != sorted(axes) else origins
    sigmas = for_axes([0.6, 1.0, 2.5, longest / 8])
    if name.endswith("1d"):
        sizes, origins, sigmas = sizes[0], origins[0], sigmas[0]
    if name.startswith("gaussian"):
        arguments["sigma"] = sigmas[0] if name == "gaussian_gradient_magnitude" else sigmas
        if "filter" in name and np.dtype(output or dtype).kind == "f":
            arguments["order"] = pick([0, 1, 2, 3])
    elif name.startswith("co"):
        arguments |= {"weights": random.integers(-8, 9, sizes) / 4, "origin": origins}
    elif has_footprint:
        footprint = random.random(sizes) < 0.6
        footprint.flat[random.integers(footprint.size)] = True
        arguments |= {"footprint": footprint, "origin": origins if axes == sorted(axes) else 0}
    elif name not in ("sobel", "prewitt", "laplace"):
        arguments |= {"size": sizes, "origin": origins}
    if not is_whole and not name.endswith("1d") and random.random() < 0.3:
        arguments["mode"] = [pick(MODES) for _ in (x.shape if "axis" in arguments else axes)]
    return Call(name, x, arguments)


def any_call(seed):
    random = np.random.default_rng(seed)
    name, dtype = ndimage.__all__[seed % len(ndimage.__all__)], random.choice(TYPES)
    output = random.choice(TYPES) if random.random() < 0.25 and name != "morphological_gradient" else None
    if name in ("gaussian_laplace", "gaussian_gradient_magnitude") or (output and "tophat" in name):
        output = None if np.dtype(dtype).kind == "f" else "f8"  # wrapping would magnify a count
    if name.startswith(("gaussian", "uniform")) and output and np.dtype(output).kind != "f":
        output = "i4"
    return draw(random, name, dtype, output=output, longest=131)
