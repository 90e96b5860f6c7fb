"""The circular functions and their inverses, for f32 and f64."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache
from typing import Any

from gpudnn.kernels.language import Value, current_target, fma, maximum, minimum, rint, select, sqrt, vector
from gpudnn.kernels.math.branches import rarely
from gpudnn.kernels.math.floats import (
    bias,
    bits,
    copysign,
    fast_two_sum,
    parts,
    rounder,
    signbit,
    times_sign,
    two_product,
    two_sum,
)
from gpudnn.kernels.math.series import Series

from gpudnn.descriptors.types import DataType, f32, f64

# Each is a series in x² for (f(x) - x) / x³, or for (cos(x) - 1) / x².
_SIN = Series(lambda k: Fraction((-1) ** (k + 1), math.factorial(2 * k + 3)), 0, 0.64, weight=0.7)
_COS = Series(lambda k: Fraction((-1) ** (k + 1), math.factorial(2 * k + 2)), 0, 0.64, weight=0.9)
_ARCSIN = Series(lambda k: Fraction(math.comb(2 * k + 2, k + 1), 4 ** (k + 1) * (2 * k + 3)), 0, 0.25, weight=0.5)
_ARCTAN = Series(lambda k: Fraction((-1) ** (k + 1), 2 * k + 3), 0, 0.172, weight=0.18)

_ORDINARY = {f32: 2.0**17, f64: 2.0**40}  # up to here, three parts of π/2 reduce any argument to full precision
_WORDS = 5  # of 2/π, that decide the remainder of a huge argument: an f64 can be within 2⁻⁶¹ of a multiple of π/2


@cache
def _half_pi() -> Fraction:
    """To 2,000 bits, by Euler's series."""
    total, term, k = 0, 1 << 2048, 0
    while term:
        total, k = total + term, k + 1
        term = term * k // (2 * k + 1)
    return Fraction(total, 1 << 2048)


@cache
def _words_of_two_over_pi(dtype: DataType, count: int) -> list[float]:
    """Its digits in base `2 ** (mantissa + 1)`, each divided by that base."""
    base = 2 << dtype.mantissa
    return [int(base ** (k + 1) / _half_pi()) % base / base for k in range(count)]


def _reduce_huge(x: Value) -> list[Value]:
    """Payne and Hanek's reduction. Words of 2/π whose product with `x` is a multiple of 4 are skipped."""
    dtype, digits = x.dtype, x.dtype.mantissa + 1
    skip = 1 << (bias(dtype) // digits - 1).bit_length() - 1
    words = [x.filled(word) for word in _words_of_two_over_pi(dtype, 2 * skip - 1 + _WORDS)]
    while skip:  # a binary search by `select`, since a table would need a gather
        skips = abs(x) >= 2.0 ** (digits * (skip + 1) + 1)
        x = select(skips, x * 2.0 ** (-digits * skip), x)
        words = [select(skips, later, word) for word, later in zip(words, words[skip:], strict=False)]
        skip //= 2
    pieces = [piece for k, word in enumerate(words) for piece in two_product(x, word * 2.0 ** (-digits * k))]
    pieces[:4] = [fma(rint(piece * 0.25), -4, piece) for piece in pieces[:4]]  # modulo 4; the rest are below that
    turns, high, low = x.filled(0), pieces[0], x.filled(0)
    for piece in pieces[1:-1]:
        high, error = two_sum(high, piece)
        whole = rint(high)
        turns, (high, low) = turns + whole, fast_two_sum(high - whole, low + error)
    unit, unit_low = parts(_half_pi(), dtype)
    return [fma(high, unit, fma(high, unit_low, low * unit)), turns + rounder(dtype)]


def _sine_and_cosine(x: Value) -> tuple[Value, Value, Value]:
    """Those of `r`, where `x == r + n * π/2` and `abs(r) <= π/4`; and an integer with the low bits of `n`."""
    if x.width > 1 and current_target().device.is_gpu:  # lane by lane, or the huge case would take half the registers
        sine, cosine, n = map(vector, zip(*map(_sine_and_cosine, x.lanes()), strict=True))
        return sine, cosine, n
    rounded = fma(x, 2 / math.pi, rounder(x.dtype))
    r, n = x, rounded - rounder(x.dtype)
    for part in parts(_half_pi(), x.dtype, 3):
        r = fma(n, -part, r)
    r, rounded = rarely(abs(x) > _ORDINARY[x.dtype], lambda: _reduce_huge(x), [r, rounded])
    square = r * r
    return fma(r * square, _SIN(square), r), fma(square, _COS(square), 1), bits(rounded)


def _in_quadrant(sine: Value, cosine: Value, n: Value) -> Value:
    return times_sign(select(n & 1 == 0, sine, cosine), (n << n.dtype.bits - 2).view(sine.dtype))


def sin(x: Value) -> Value:
    return times_sign(_in_quadrant(*_sine_and_cosine(abs(x))), x)


def cos(x: Value) -> Value:
    sine, cosine, n = _sine_and_cosine(abs(x))
    return _in_quadrant(sine, cosine, n + 1)


def tan(x: Value) -> Value:
    sine, cosine, n = _sine_and_cosine(abs(x))
    is_even = n & 1 == 0
    return times_sign(select(is_even, sine, -cosine) / select(is_even, cosine, sine), x)


def _plus_eighths(angle: Value, eighths: Any) -> Value:
    """`angle + eighths * π/4`."""
    high, low = parts(_half_pi() / 2, angle.dtype)
    return fma(eighths, high, fma(eighths, low, angle))


def _arcsine(x: Value) -> tuple[Value, Value]:
    """Whether `abs(x) > 1/2`; and then `arccos(abs(x))`, or else `arcsin(abs(x))`."""
    size = abs(x)
    is_steep = size > 0.5
    square = select(is_steep, fma(size, -0.5, 0.5), x * x)
    s = select(is_steep, sqrt(square) * 2, size)
    return is_steep, fma(s * square, _ARCSIN(square), s)


def arcsin(x: Value) -> Value:
    is_steep, angle = _arcsine(x)
    return times_sign(select(is_steep, _plus_eighths(-angle, x.filled(2)), angle), x)


def arccos(x: Value) -> Value:
    is_steep, angle = _arcsine(x)
    eighths = select(is_steep, select(x < 0, 4, x.filled(0)), 2)
    return _plus_eighths(times_sign(select(is_steep, angle, -angle), x), eighths)


def arctan2(y: Value, x: Value) -> Value:
    """The angle from the nearest multiple of π/4 takes one division."""
    long = maximum(abs(x), abs(y))
    scale = select(long > 2.0**64, 0.5, x.filled(2.0**60))  # so that the sum cannot overflow, nor a product underflow
    short, long = minimum(abs(x), abs(y)) * scale, long * scale
    is_diagonal = (short > long * math.tan(math.pi / 8)) | (short == math.inf)
    t = select(is_diagonal, short - long, short) / select(is_diagonal, short + long, long)
    t = select(short == long, 0, t)
    angle, eighths = fma(t * (t * t), _ARCTAN(t * t), t), is_diagonal.cast(x.dtype)
    for is_mirrored, axis in ((abs(y) > abs(x), 2), (signbit(x), 4)):
        angle, eighths = select(is_mirrored, -angle, angle), select(is_mirrored, axis - eighths, eighths)
    return copysign(_plus_eighths(angle, eighths), y)


def arctan(x: Value) -> Value:
    return arctan2(x, x.filled(1))


def hypot(a: Value, b: Value) -> Value:
    """Scaled by a power of two where a square would overflow or underflow. An infinity outweighs a NaN."""
    long, edge = maximum(abs(a), abs(b)), 2.0 ** (bias(a.dtype) * 2 // 5)
    down, up = (select(long > edge, s, select(long < 1 / edge, 1 / s, a.filled(1))) for s in (edge**-2, edge**2))
    x, y = a * down, b * down
    return select((abs(a) == math.inf) | (abs(b) == math.inf), math.inf, sqrt(fma(x, x, y * y)) * up)
