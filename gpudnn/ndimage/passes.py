"""Runs a filter's passes: chooses the type that they compute in, and keeps their weights on the engine."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from gpudnn import ops
from gpudnn.api.dispatch import call
from gpudnn.descriptors.types import DataType, f32, f64
from gpudnn.kernels.reduce.problem import comparing_type
from gpudnn.kernels.window.filters import MOST_PLAIN_TERMS, Operation, Stage
from gpudnn.ndimage.arguments import Array, Image
from gpudnn.runtime.engine import Engine

Weights = np.ndarray[Any, Any]
_FRACTION_BITS = 12  # of weights that can give an exact sum


class Then(NamedTuple):
    """What `ops.Filter` does to a result before it is stored."""

    steps: tuple[str, ...] = ()
    other: Array = None


NOTHING = Then()


@lru_cache(256)
def _uploaded(engine: Engine, content: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    return engine.array(np.frombuffer(content, dtype).reshape(shape))


def _on_engine(image: Image, values: Weights | None, dtype: Any) -> Array:
    if values is None:
        return None
    return _uploaded(image.engine, values.astype(dtype).tobytes(), np.dtype(dtype).str, values.shape)


def _run(
    image: Image,
    stages: Sequence[Stage],
    operation: Operation,
    dtype: DataType,
    then: Then,
    commutes: bool = False,
    weights: Weights | None = None,
    taps: Weights | None = None,
) -> Array:
    arguments = {
        "src": image.array,
        "stages": tuple(stages),
        "operation": operation,
        "computing_type": dtype,
        "result_type": image.result_type,
        "fill": image.cval if _reads_cval(stages) else 0,
        "weights": _on_engine(image, weights, dtype.dtype),
        "taps": _on_engine(image, taps, np.int32),
        "commutes": commutes,
        "steps": then.steps,
        "other": then.other,
        "out": image.out,
    }
    return call(ops.Filter, arguments)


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
    return extremes(image, "max", [], then)


def means(image: Image, stages: Sequence[Stage]) -> Array:
    if not stages:
        return copy(image)
    longest, gain = max(stage.window.kernel for stage in stages), 1.0
    if image.result_type.is_float:
        dtype = _float_type(image, longest)
    else:
        dtype = f32 if _largest(image, stages) * longest <= 2**21 else _widest(image)
        gain = _lifted(dtype, 1)
    scaled = [stage._replace(scale=gain / stage.window.kernel) for stage in stages]
    return _run(image, scaled, "sum", dtype, NOTHING, image.result_type.is_float)


def _growth(weights: Weights) -> float:
    """The factor by which exact sums with these weights outgrow their terms, counted in their last place."""
    scaled = weights * 2**_FRACTION_BITS
    if not np.all(np.abs(scaled) < 2**52) or np.any(scaled % 1):
        return np.inf
    whole = np.abs(scaled).astype(np.int64)
    every = int(np.bitwise_or.reduce(whole)) | 1 << _FRACTION_BITS
    return float(whole.sum(dtype=float)) / (every & -every)


def _typed_weights(image: Image, stages: Sequence[Stage], passes: Sequence[Weights]) -> tuple[DataType, Weights]:
    """A result that is truncated gets f32 only where that is exact, or is an average of small integers."""
    terms = max(map(len, passes))
    if image.result_type.is_float:
        return _float_type(image, terms), np.concatenate(passes)
    largest, growths = _largest(image, stages), list(map(_growth, passes))
    fits = (
        largest * growth <= 2**24 or (weights.min() >= 0 and largest * weights.sum() <= 2**17)
        for weights, growth in zip(passes, growths, strict=True)
    )
    dtype = f32 if terms <= MOST_PLAIN_TERMS and all(fits) else _widest(image)
    is_rounded = [growth == np.inf or (dtype is f32 and largest * growth > 2**24) for growth in growths]
    lifted = [x * _lifted(dtype, len(x)) if lifts else x for x, lifts in zip(passes, is_rounded, strict=True)]
    return dtype, np.concatenate(lifted)


def weighted(image: Image, stages: Sequence[Stage], passes: Sequence[Weights], then: Then = NOTHING) -> Array:
    """One pass for each stage, with its own weights."""
    if not stages:
        return copy(image, then)
    dtype, weights = _typed_weights(image, stages, passes)
    numbered = [stage._replace(first_weight=sum(map(len, passes[:number]))) for number, stage in enumerate(stages)]
    is_linear = image.result_type.is_float or not (image.dtype.is_float or np.any(weights % 1))
    commutes = is_linear and not (image.cval and _reads_cval(stages))
    return _run(image, numbered, "dot", dtype, then, commutes, weights)


def _listed(stages: Sequence[Stage], is_used: Weights) -> tuple[list[Stage], Weights]:
    """The stages along which the window extends, and its taps along those."""
    kept = [number for number, stage in enumerate(stages) if stage.window.kernel > 1] or [0] * bool(stages)
    return [stages[number] for number in kept], np.argwhere(is_used)[:, kept]


def weighted_window(image: Image, stages: Sequence[Stage], weights: Weights) -> Array:
    """As in SciPy, a weight of zero reads nothing, and so passes on no NaN."""
    is_used = ~(np.abs(weights) <= np.finfo(float).eps)
    stages, taps = _listed(stages, is_used)
    dtype, used = _typed_weights(image, stages[:1], [weights[is_used] if is_used.any() else np.zeros(1)])
    return _run(image, stages, "dot", dtype, NOTHING, weights=used, taps=taps)


def _holds(dtype: DataType, number: float) -> bool:
    return dtype.is_float or dtype.lowest <= number <= dtype.highest


def extremes(
    image: Image, operation: Operation, stages: Sequence[Stage], then: Then = NOTHING, footprint: Weights | None = None
) -> Array:
    """They are found in the input's own type, unless a pass has to read values that it does not hold."""
    taps, dtype, result = None, image.dtype, image.result_type
    if footprint is not None:
        stages, taps = _listed(stages, footprint)
    reads_cval, is_one_pass = _reads_cval(stages), taps is not None or len(stages) < 2
    if reads_cval and not dtype.is_float and abs(image.cval) < 2**64:
        if taps is not None:  # SciPy casts it to the input's type
            span = dtype.highest - dtype.lowest + 1
            image = image._replace(cval=(int(image.cval) - dtype.lowest) % span + dtype.lowest)
        elif not result.is_float:
            image = image._replace(cval=int(image.cval))
    is_cval_kept = dtype is result or taps is not None or (not dtype.is_float and image.cval % 1 == 0)
    is_own = (is_one_pass or dtype is result) and (not reads_cval or (_holds(dtype, image.cval) and is_cval_kept))
    return _run(image, stages, operation, comparing_type(dtype) if is_own else _widest(image), then, is_own, taps=taps)
