"""The linear filters. Each pass's result takes the output's type, so an integer one is truncated, as in SciPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np
from numpy.polynomial import hermite_e

from gpudnn.descriptors.types import boolean, u64
from gpudnn.ndimage import passes
from gpudnn.ndimage.arguments import Array, Image, for_each, on_host
from gpudnn.ndimage.passes import NOTHING, Then, Weights
from gpudnn.runtime.untraced import untraced

_DIFFERENCE, _SECOND_DIFFERENCE = Weights.of([-1, 0, 1]), Weights.of([1, -2, 1])
_TENT, _BOX = Weights.of([1, 2, 1]), Weights.of([1, 1, 1])
_NEGLIGIBLE_SIGMA = 1e-15


def _along(image: Image, weights: Any, axis: int, mode: str, origin: int, is_flipped: bool) -> Array:
    weights = on_host("weights", weights, float)
    if weights.ndim != 1 or not weights.size:
        raise RuntimeError(f"weights must have one axis and at least one value, got shape {weights.shape}")
    stage = image.stage(image.axis(axis), weights.size, origin, mode)
    if is_flipped:
        weights, stage = weights[::-1], stage.flipped()
    return passes.weighted(image, [stage], Weights.of(weights))


@untraced
def correlate1d(
    input: Array,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """The sum of `weights[k] * input[i + k - len(weights) // 2 - origin]` along `axis`."""
    return _along(Image.of(input, output, cval), weights, axis, mode, origin, is_flipped=False)


@untraced
def convolve1d(
    input: Array,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """`correlate1d` with the weights reversed."""
    return _along(Image.of(input, output, cval), weights, axis, mode, origin, is_flipped=True)


def _over(image: Image, weights: Any, mode: str, origin: Any, axes: Any, is_flipped: bool) -> Array:
    weights = on_host("weights", weights, float)
    stages = image.whole_window("weights", weights.shape, image.axes(axes), origin, mode)
    if is_flipped:
        weights, stages = np.flip(weights), [stage.flipped() for stage in stages]
    return passes.weighted_window(image, stages, Weights.of(weights))


@untraced
def correlate(
    input: Array,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`correlate1d` for weights that have an axis for each of `axes`."""
    return _over(Image.of(input, output, cval), weights, mode, origin, axes, is_flipped=False)


@untraced
def convolve(
    input: Array,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`correlate` with the weights reversed along every axis."""
    return _over(Image.of(input, output, cval), weights, mode, origin, axes, is_flipped=True)


@untraced
def uniform_filter1d(
    input: Array,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> Array:
    """The mean of `size` neighbours along `axis`."""
    image = Image.of(input, output, cval)
    return passes.means(image, [image.stage(image.axis(axis), size, origin, mode)])


@untraced
def uniform_filter(
    input: Array,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """The mean of a box."""
    image = Image.of(input, output, cval)
    stages = image.box(image.axes(axes), size, origin, mode)
    return passes.means(image, stages) if stages else passes.copy(image)


@lru_cache(256)
def _sampled_gaussian(sigma: float, order: int, radius: int) -> Weights:
    """A derivative is the Gaussian times a Hermite polynomial, whose sign the mirroring of a convolution cancels."""
    x = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-x * x / 2)
    polynomial = hermite_e.hermeval(x, [0] * order + [1])  # type: ignore[no-untyped-call, unused-ignore]
    return Weights.of(bell / bell.sum() * polynomial / sigma**order)


def _gaussian_weights(sigma: float, order: int, truncate: float, radius: int | None) -> Weights:
    radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(radius, Integral) or radius < 0:
        raise ValueError(f"Radius must be a nonnegative integer; got radius {radius!r} for sigma {sigma}")
    if order < 0 or sigma == 0:
        raise ValueError(f"order must be non-negative, and sigma not zero; got order {order} and sigma {sigma}")
    return _sampled_gaussian(float(sigma), int(order), int(radius))


@untraced
def gaussian_filter1d(
    input: Array,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """Convolution with a Gaussian, or its derivative of `order`, cut off at `radius` or at `truncate` sigmas."""
    return correlate1d(input, _gaussian_weights(sigma, order, truncate, radius).values, axis, output, mode, cval)


def _gaussian(
    image: Image,
    axes: list[int],
    sigma: Any,
    order: Any,
    mode: Any,
    then: Then,
    truncate: float = 4.0,
    radius: Any = None,
) -> Array:
    given = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    rows = zip(axes, *(for_each(name, value, len(axes)) for name, value in given.items()), strict=True)
    stages, weights = [], []
    for axis, own_sigma, own_order, own_mode, own_radius in rows:
        if own_sigma > _NEGLIGIBLE_SIGMA:
            weights.append(_gaussian_weights(own_sigma, own_order, truncate, own_radius))
            stages.append(image.stage(axis, weights[-1].shape[0], 0, own_mode))
    return passes.weighted(image, stages, *weights, then=then) if stages else passes.copy(image, then)


@untraced
def gaussian_filter(
    input: Array,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    """`gaussian_filter1d` along each of `axes`."""
    image = Image.of(input, output, cval)
    return _gaussian(image, image.axes(axes), sigma, order, mode, NOTHING, truncate, radius)


def _edges(image: Image, axis: int, mode: Any, smoothing: Weights) -> Array:
    axis, modes = image.axis(axis), for_each("mode", mode, len(image.shape))
    others = [other for other in range(len(modes)) if other != axis]
    stages = [image.stage(each, 3, 0, modes[each]) for each in (axis, *others)]
    return passes.weighted(image, stages, _DIFFERENCE, *[smoothing] * len(others))


@untraced
def sobel(input: Array, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: float = 0.0) -> Array:
    """The difference `[-1, 0, 1]` along `axis`, smoothed by `[1, 2, 1]` along all others."""
    return _edges(Image.of(input, output, cval), axis, mode, _TENT)


@untraced
def prewitt(input: Array, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: float = 0.0) -> Array:
    """The difference `[-1, 0, 1]` along `axis`, smoothed by `[1, 1, 1]` along all others."""
    return _edges(Image.of(input, output, cval), axis, mode, _BOX)


def _summed(
    image: Image, axes: list[int], mode: Any, term: Callable[[Image, int, str, Then], Array], is_norm: bool = False
) -> Array:
    """The sum of a term for each axis, or their Euclidean norm. Each term's kernel adds it to those before."""
    total = None if axes else passes.copy(image)
    for axis, own_mode in zip(axes, for_each("mode", mode, len(axes)), strict=True):
        is_last = axis == axes[-1]
        steps = ("square",) * is_norm + ("add",) * (total is not None) + ("sqrt",) * (is_norm and is_last)
        total = term(image if is_last else image.intermediate(), axis, own_mode, Then(steps, total))
    return total


@untraced
def laplace(input: Array, output: Any = None, mode: Any = "reflect", cval: float = 0.0, *, axes: Any = None) -> Array:
    """The sum of the second differences `[1, -2, 1]` along `axes`."""
    image = Image.of(input, output, cval)
    axes = image.axes(axes)
    has_no_fractions = not image.dtype.is_float and image.cval % 1 == 0 and image.result_type not in (boolean, u64)
    if 1 < len(axes) <= 3 and isinstance(mode, str) and (image.result_type.is_float or has_no_fractions):
        distances = np.abs(np.indices([3] * len(axes)) - 1).sum(0)
        return _over(image, (distances == 1) - 2 * len(axes) * (distances == 0), mode, 0, axes, is_flipped=False)

    def term(image: Image, axis: int, mode: str, then: Then) -> Array:
        return passes.weighted(image, [image.stage(axis, 3, 0, mode)], _SECOND_DIFFERENCE, then=then)

    return _summed(image, axes, mode, term)


def _gaussian_derivatives(image: Image, sigma: Any, order: int, mode: Any, axes: Any, options: dict[str, Any]) -> Array:
    if unknown := options.keys() - {"truncate", "radius"}:
        raise TypeError(f"unexpected keyword arguments {sorted(unknown)}; a Gaussian takes truncate and radius")
    axes, every = image.axes(axes), image.axes(None)
    if order == 2 and len(axes) < len(every):  # SciPy's gradient, unlike its Laplacian, also smooths the other axes
        sigmas = dict(zip(axes, for_each("sigma", sigma, len(axes)), strict=True))
        sigma = [sigmas.get(axis, 0) for axis in every]

    def term(image: Image, axis: int, mode: str, then: Then) -> Array:
        return _gaussian(image, every, sigma, [order * (other == axis) for other in every], mode, then, **options)

    return _summed(image, axes, mode, term, is_norm=order == 1)


@untraced
def gaussian_laplace(
    input: Array,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """The sum of the second Gaussian derivatives along `axes`. It also takes `truncate` and `radius`."""
    return _gaussian_derivatives(Image.of(input, output, cval), sigma, 2, mode, axes, kwargs)


@untraced
def gaussian_gradient_magnitude(
    input: Array,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: float = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """The norm of the first Gaussian derivatives along `axes`. It also takes `truncate` and `radius`."""
    return _gaussian_derivatives(Image.of(input, output, cval), sigma, 1, mode, axes, kwargs)
