"""Judging a stored result against the unrounded reference."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpudnn.descriptors.types import DataType, boolean, f64
from gpudnn.reference.conversion import convert, spacing
from gpudnn.reference.values import Array, is_integer, real, settle

FAST_MATH_TOLERANCE = 2.0**-8  # admits TF32, which keeps ten bits of each factor, Winograd and FFT
_CHUNK = 1 << 18  # elements compared at a time, which keeps the temporaries small


def tolerance(dtype: DataType) -> float:
    """The `error` that sums of some ten thousand terms may leave in a result of this type.

    Every type but f64 is computed in f32, and `error` already forgives the final rounding.
    """
    return 2.0**-44 if dtype is f64 else 2.0**-15


@np.errstate(all="ignore")
def error(got: Any, want: Any, dtype: DataType, *, exact: bool | None = None, scale: float | None = None) -> float:
    """The worst element's error before it was stored: how far `want` must move to round to `got`.

    It is relative to that element's magnitude plus `scale`, the size of the terms that may have cancelled in it. By
    default that is the result's typical magnitude.

    It is infinite where no noise is an excuse: for a wrong NaN, infinity or truth value, and for any difference
    in an `exact` problem. By default, those are the problems that store nothing but whole numbers in an integer type.
    """
    got, want = np.asarray(got), settle(want)
    if got.shape != want.shape or got.dtype != dtype.dtype:
        raise ValueError(f"expected a {dtype.dtype} result of shape {want.shape}, got {got.dtype} of shape {got.shape}")
    pieces = want.size // _CHUNK + 1
    gots, wants = np.array_split(got.ravel(), pieces), np.array_split(want.ravel(), pieces)
    rights = [convert(piece, dtype) for piece in wants]
    if exact is None:
        exact = dtype is boolean or (not dtype.is_float and all(map(_is_whole, wants)))
    if scale is None:
        scale = typical_magnitude(rights)

    worst = 0.0
    for stored, unrounded, right in zip(gots, wants, rights, strict=True):
        wrong = (stored != right) & ~(np.isnan(real(stored)) & np.isnan(real(right)))
        if not wrong.any():
            continue
        stored, unrounded, right = (real(piece[wrong]) for piece in (stored, unrounded, right))
        if exact or not np.isfinite([stored, unrounded, right]).all():
            return math.inf
        rounding = spacing(np.minimum(np.abs(stored), np.abs(unrounded)), dtype) / 2
        beyond_rounding = np.abs(stored - unrounded) - rounding
        worst = max(worst, float(np.nanmax(beyond_rounding / (np.abs(unrounded) + scale), initial=0)))
    return worst


def _is_whole(values: Array) -> bool:
    return is_integer(values) or np.array_equal(values, np.rint(values), equal_nan=True)


def typical_magnitude(pieces: list[Array]) -> float:
    """The ninth decile of the finite, non-zero magnitudes. Unlike a mean, it lets no outlier excuse the rest."""
    sizes = (np.abs(real(piece)) for piece in pieces)
    telling = np.concatenate([size[(size > 0) & (size < np.inf)] for size in sizes])
    return float(np.quantile(telling, 0.9, method="lower", overwrite_input=True)) if telling.size else 0.0
