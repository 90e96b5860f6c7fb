"""The error function and its complement, for f32 and f64."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache, partial
from typing import Any

import numpy as np
from gpudnn.kernels.language import Value, constant, current_target, fma, minimum, permute_lanes, select, shuffle
from gpudnn.kernels.math.elementary import exponent_limit, split_exp, times_exp
from gpudnn.kernels.math.floats import bits, quotient, rounder, times_power_of_two, times_sign, two_product
from gpudnn.kernels.math.series import Series, polynomial

from gpudnn.descriptors.types import f32, f64

_SLOPE = 2 / math.sqrt(math.pi)
_PIECES, _PIECE, _PIECE_DEGREE = 16, 23 / 64, 6
TABULATED = 5.5  # beyond which the tail is too small to change a positive GELU


@cache
def _hermite(n: int, x: float) -> Fraction:
    """The coefficient of `t**n` in `exp(-2xt - t²)`."""
    return Fraction(n == 0) if n < 1 else (Fraction(x) * _hermite(n - 1, x) + _hermite(n - 2, x)) * Fraction(-2, n)


def _erfc_term(centre: float, k: int) -> Fraction:
    scale = Fraction(-_SLOPE * math.exp(-centre * centre))
    return scale * _hermite(k - 1, centre) / k if k else Fraction(math.erfc(centre))


# (erf(x) / slope - x) / x³ in x², up to 1. From there until erf rounds to 1, erfc needs only a small absolute error.
_NEAR = Series(lambda k: Fraction((-1) ** (k + 1), math.factorial(k + 1) * (2 * k + 3)), 0, 1, weight=1)
_FAR = {t: Series(partial(_erfc_term, 1 + radius), -radius, radius, weight=1) for t, radius in ((f32, 1.5), (f64, 2.5))}


def erf(x: Value) -> Value:
    square, far = x * x, _FAR[x.dtype]
    near = fma(x, fma(square * _SLOPE, _NEAR(square), _SLOPE - 1), x)
    t = abs(x) - (1 + far.high)
    return select(square < 1, near, times_sign(select(t > far.high, 1, 1 - far(t)), x))


def _scaled_erfc(z: float) -> float:
    """`erfc(z) * exp(z * z)`, from a continued fraction where that product would lose digits."""
    if z < 1:
        return math.erfc(z) * math.exp(z * z)
    tail = z
    for k in range(400, 0, -1):
        tail = z + k / 2 / tail
    return 1 / (tail * math.sqrt(math.pi))


@cache
def _erfc_coefficients(degree: int) -> list[float]:
    """A polynomial in `t - 1/2` for `erfc(z) * exp(z * z) / t`, where `t = 1 / (1 + 0.4 * z)`."""

    def target(points: Any) -> Any:
        return np.array([_scaled_erfc((1 / t - 1) / 0.4) / t for t in (points + 1) / 2])

    chebyshev: Any = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(target, degree)
    # Its own rounding leaves that fit 60 steps of an f64 off, so what remains is fitted too.
    series += chebyshev.chebinterpolate(lambda points: target(points) - chebyshev.chebval(points, series), degree)
    return [float(c * 2**k) for k, c in enumerate(chebyshev.cheb2poly(series))]


def erfc_tail(z: Value, spread: float = 1, factor: float = 1, is_precise: bool = False) -> Value:
    """`factor * erfc(z / sqrt(spread))`, for `z >= 0`. The constants cost nothing.

    Far in the tail the rounding of `z * z` costs digits, unless `is_precise`.
    """
    t = quotient(1, fma(z, 0.4 / math.sqrt(spread), 1))
    series = polynomial(t - 0.5, [factor * c for c in _erfc_coefficients(9 if z.dtype is f32 else 22)])
    if not is_precise:
        return times_exp(t * series, z * (z * (-1 / spread)))
    z = minimum(z, math.sqrt(exponent_limit(z.dtype) * spread))
    q, n = split_exp(*two_product(z, z * (-1 / spread)))
    return times_power_of_two(fma(q, t, t) * series, n)


@cache
def log_tail_coefficients(degree: int, end: float) -> list[float]:
    """A polynomial in `z`, from 0 to `end`, for the base-2 logarithm of the normal distribution's tail beyond it."""
    target = np.vectorize(lambda z: math.log2(math.erfc(z / math.sqrt(2)) / 2))
    chebyshev: Any = np.polynomial.Chebyshev
    series = chebyshev.interpolate(target, degree, (0, end))
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


@cache
def _tail_pieces() -> Any:
    """For each power of the distance from a piece's centre, its coefficient in each piece."""
    nodes, pieces = np.cos(np.linspace(0, math.pi, 200)) * _PIECE / 2, []
    fit: Any = np.polynomial.polynomial.polyfit
    for centre in _PIECE * np.arange(_PIECES):
        tails = np.array([math.erfc((centre + t) / math.sqrt(2)) / 2 for t in nodes])
        pieces.append(fit(nodes, tails, _PIECE_DEGREE, w=1 / tails))
    return np.transpose(pieces).tolist()


def has_tables(x: Value) -> bool:
    """Whether one instruction looks each lane up in a register that holds a coefficient of every piece."""
    return x.dtype is f32 and x.width <= _PIECES and "avx512f" in current_target().device.features


def tabulated_tail(size: Value) -> Any:
    """The normal distribution's, up to `TABULATED`. It takes neither a division nor an exponential."""
    shifted = fma(size, 1 / _PIECE, rounder(f32))
    distance, picks = (
        fma(shifted - rounder(f32), -_PIECE, size),
        shuffle([bits(shifted)], [*range(size.width)] * (_PIECES // size.width)),
    )
    looked_up: Any = [shuffle([permute_lanes(constant(row, f32), picks)], range(size.width)) for row in _tail_pieces()]
    return polynomial(distance, looked_up)


def erfc(x: Value) -> Value:
    tail = erfc_tail(abs(x), is_precise=True)
    return select(x < 0, 2 - tail, tail)
