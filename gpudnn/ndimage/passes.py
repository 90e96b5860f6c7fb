"""Runs a filter's passes: chooses the type that they compute in, and keeps their weights on the engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from gpudnn import ops
from gpudnn.api.dispatch import call
from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.types import DataType, boolean, f32, f64, u8, u16, u32, u64
from gpudnn.kernels.reduce.problem import comparing_type
from gpudnn.kernels.window.filters import MOST_PLAIN_TERMS, Operation, Stage
from gpudnn.ndimage.arguments import Array, Image

Floats = np.ndarray[Any, Any]
_INTEGER_SUMS = {u8: (u16, 128), u16: (u32, 1 << 15)}  # the type of a sum, and the most terms that it can divide
_FRACTION_BITS = 12  # of weights that can give an exact sum


class Then(NamedTuple):
    """What `ops.Filter` does to a result before it is stored."""

    steps: tuple[str, ...] = ()
    other: Array = None


NOTHING = Then()


class Weights(NamedTuple):
    """An array of f64, as a value."""

    content: bytes
    shape: Shape

    @staticmethod
    def of(values: Any) -> Weights:
        values = np.asarray(values, float)
        return Weights(values.tobytes(), values.shape)

    @property
    def values(self) -> Floats:
        return np.frombuffer(self.content).reshape(self.shape)


def _remembered(settle: Callable[..., dict[str, Any]]) -> Callable[..., Array]:
    """`settle(image, ...)` gives the arguments of `ops.Filter`. It runs once for each kind of call, with no arrays."""
    settled = lru_cache(256)(settle)

    def run(image: Image, stages: Sequence[Stage], *details: Any, then: Then = NOTHING) -> Array:
        arguments = settled(image._replace(array=None, out=None), tuple(stages), *details)
        return call(ops.Filter, arguments | {"src": image.array, "out": image.out} | then._asdict())

    return run


def _arguments(
    image: Image,
    stages: Sequence[Stage],
    operation: Operation,
    dtype: DataType,
    commutes: bool = False,
    weights: Floats | None = None,
    taps: Floats | None = None,
) -> dict[str, Any]:
    is_truncated = operation in ("dot", "sum") and not image.result_type.is_float
    growth = 1 if weights is None else np.abs(weights).sum()
    return {
        "stages": tuple(stages),
        "operation": operation,
        "computing_type": dtype,
        "result_type": image.result_type,
        "fill": image.cval if _reads_cval(stages) else 0,
        "weights": None if weights is None else image.engine.array(weights.astype(dtype.dtype)),
        "taps": None if taps is None else image.engine.array(np.ascontiguousarray(taps, np.int32)),
        "commutes": commutes,
        "is_bounded": bool(is_truncated and _largest(image, stages) < 2**30 / max(growth, 1) and growth == growth),
    }


def _reads_cval(stages: Sequence[Stage]) -> bool:
    return any(stage.mode == "zeros" and stage.window.kernel > 1 for stage in stages)


def _widest(image: Image) -> DataType:
    return f64 if image.engine.device.has_f64 or f64 in (image.dtype, image.result_type) else f32


def _largest(image: Image, stages: Sequence[Stage]) -> float:
    """The greatest magnitude that a pass with an integer result can read. A float counts as too large for f32."""
    types = image.dtype, *[image.result_type] * (len(stages) > 1)
    return max(abs(image.cval) * _reads_cval(stages), *(np.inf if x.is_float else x.highest + 1 for x in types))


def _float_type(image: Image, terms: int) -> DataType:
    """For a result that is not truncated."""
    is_wide = f64 in (image.dtype, image.result_type) or (not image.dtype.is_float and image.dtype.bits > 16)
    return _widest(image) if is_wide or terms > MOST_PLAIN_TERMS else f32


def _lifted(dtype: DataType, terms: int) -> float:
    """A factor that outweighs rounding errors, so that a sum that should be whole is not truncated to one less."""
    return 1 + 2.0**-dtype.mantissa * (1.5 + sqrt(terms - 1) / 2)


def copy(image: Image, then: Then = NOTHING) -> Array:
    return extremes(image, (), "max", then=then)


@_remembered
def means(image: Image, stages: Sequence[Stage]) -> dict[str, Any]:
    lengths, gain = [stage.window.kernel for stage in stages], 1.0
    longest, (integer_sum, most) = max(lengths), _INTEGER_SUMS.get(image.dtype, (f32, 0))
    is_own = image.result_type is image.dtype and _holds(image.dtype, image.cval) and image.cval % 1 == 0
    fits_f32 = _largest(image, stages) * longest <= 2**21
    if is_own and min(lengths) > 1 and longest <= most and not (fits_f32 and integer_sum is u32):
        dtype = integer_sum
    elif image.result_type.is_float:
        dtype = _float_type(image, longest)
    else:
        dtype = f32 if fits_f32 else _widest(image)
        gain = _lifted(dtype, 1)
    scaled = [stage._replace(scale=gain / stage.window.kernel) for stage in stages]
    return _arguments(image, scaled, "sum", dtype, image.result_type.is_float)


def _growth(weights: Floats) -> float:
    """The factor by which exact sums with these weights outgrow their terms, counted in their last place."""
    scaled = weights * 2**_FRACTION_BITS
    if not np.all(np.abs(scaled) < 2**52) or np.any(scaled % 1):
        return np.inf
    whole = np.abs(scaled).astype(np.int64)
    every = int(np.bitwise_or.reduce(whole)) | 1 << _FRACTION_BITS
    return float(whole.sum(dtype=float)) / (every & -every)


@np.errstate(all="ignore")
def _unbiased(weights: Floats) -> Floats:
    """Each rounded up or down to f32, so as to keep their sum. Otherwise a blur would scale the image a little."""
    values, places, counts = np.unique(weights, return_inverse=True, return_counts=True)
    rounded, excess = values.astype(np.float32), 0.0
    other = np.nextafter(rounded, np.where(rounded < values, np.inf, -np.inf).astype(np.float32))
    for i in np.argsort(-np.abs(values)):
        nearest, further = (excess + (float(x[i]) - values[i]) * counts[i] for x in (rounded, other))
        rounded[i], excess = (
            (other[i], further) if rounded[i] != values[i] and abs(further) < abs(nearest) else (rounded[i], nearest)
        )
    return rounded[places]


def _typed_weights(image: Image, stages: Sequence[Stage], passes: Sequence[Floats]) -> tuple[DataType, Floats]:
    """A result that is truncated gets f32 only where that is exact, or is an average of small integers."""
    terms = max(map(len, passes))
    if image.result_type.is_float:
        dtype = _float_type(image, terms)
        return dtype, np.concatenate(list(map(_unbiased, passes)) if dtype is f32 else passes)
    largest, growths = _largest(image, stages), list(map(_growth, passes))
    fits = (
        largest * growth <= 2**24 or (weights.min() >= 0 and largest * weights.sum() <= 2**17)
        for weights, growth in zip(passes, growths, strict=True)
    )
    dtype = f32 if terms <= MOST_PLAIN_TERMS and all(fits) else _widest(image)
    is_rounded = [growth == np.inf or (dtype is f32 and largest * growth > 2**24) for growth in growths]
    lifted = [x * _lifted(dtype, len(x)) if lifts else x for x, lifts in zip(passes, is_rounded, strict=True)]
    return dtype, np.concatenate(lifted)


@_remembered
def weighted(image: Image, stages: Sequence[Stage], *given: Weights) -> dict[str, Any]:
    """One pass for each stage, with its own weights."""
    passes = [weights.values for weights in given]
    dtype, weights = _typed_weights(image, stages, passes)
    numbered = [stage._replace(first_weight=sum(map(len, passes[:number]))) for number, stage in enumerate(stages)]
    is_whole = not (image.dtype.is_float or np.any(weights % 1))  # wrapping then commutes with the sums
    is_linear = image.result_type.is_float or (is_whole and image.result_type not in (boolean, u64))
    commutes = is_linear and not (image.cval and _reads_cval(stages))
    return _arguments(image, numbered, "dot", dtype, commutes, weights)


def _listed(stages: Sequence[Stage], is_used: Floats) -> tuple[list[Stage], Floats]:
    """The stages along which the window extends, and its taps along those."""
    kept = [number for number, stage in enumerate(stages) if stage.window.kernel > 1] or [0] * bool(stages)
    return [stages[number] for number in kept], np.argwhere(is_used)[:, kept]


@_remembered
def weighted_window(image: Image, stages: Sequence[Stage], given: Weights) -> dict[str, Any]:
    """As in SciPy, a weight of zero reads nothing, and so passes on no NaN."""
    weights = given.values
    is_used = ~(np.abs(weights) <= np.finfo(float).eps)
    stages, taps = _listed(stages, is_used)
    dtype, used = _typed_weights(image, stages[:1], [weights[is_used] if is_used.any() else np.zeros(1)])
    return _arguments(image, stages, "dot", dtype, weights=used, taps=taps)


def _holds(dtype: DataType, number: float) -> bool:
    return dtype.is_float or dtype.lowest <= number <= dtype.highest


@_remembered
def extremes(
    image: Image,
    stages: Sequence[Stage],
    operation: Operation,
    footprint: Weights | None = None,
    heights: Weights | None = None,
) -> dict[str, Any]:
    """They are found in the input's own type, unless a pass has to read values that it does not hold."""
    taps, dtype, result = None, image.dtype, image.result_type
    if footprint is not None:
        stages, taps = _listed(stages, footprint.values)
    reads_cval, is_one_pass = _reads_cval(stages), taps is not None or len(stages) < 2
    if reads_cval and not dtype.is_float and abs(image.cval) < 2**64:
        if taps is not None:  # SciPy casts it to the input's type
            span = dtype.highest - dtype.lowest + 1
            image = image._replace(cval=(int(image.cval) - dtype.lowest) % span + dtype.lowest)
        elif not result.is_float:
            image = image._replace(cval=int(image.cval))
    is_cval_kept = dtype is result or taps is not None or (not dtype.is_float and image.cval % 1 == 0)
    is_own = (is_one_pass or dtype is result) and (not reads_cval or (_holds(dtype, image.cval) and is_cval_kept))
    dtype, added = comparing_type(dtype) if is_own else _widest(image), None
    if footprint is not None and heights is not None:
        added = heights.values[footprint.values != 0]
        added = added if dtype.is_float else added.astype(np.int64)  # which then wraps, as in SciPy
    return _arguments(image, stages, operation, dtype, is_own, added, taps)
