"""The hyperbolic functions and their inverses, for f32 and f64."""

from __future__ import annotations

import math
from typing import Any

from gpudnn.kernels.language import Value, fma, minimum, select, shortcut, sqrt
from gpudnn.kernels.math.elementary import LN2, exponent_limit, log1p, moderate_expm1, negative_expm1, split_exp
from gpudnn.kernels.math.floats import copysign, quotient, times_power_of_two, times_sign

_HUGE = 2.0**30  # from here on, 1 is lost beside a square


def _half_exp(x: Value) -> tuple[Value, Value, Value]:
    """`exp(abs(x)) / 2`, which is finite for longer than `exp` is; and the `q` and `n` of `split_exp`."""
    q, n = split_exp(minimum(abs(x), exponent_limit(x.dtype)))
    return times_power_of_two(q + 1, n - 1), q, n


def sinh(x: Value) -> Value:
    half, q, n = _half_exp(x)
    t = moderate_expm1(q, n)
    return times_sign(select(abs(x) < 40, (t + t / (t + 1)) * 0.5, half), x)


def cosh(x: Value) -> Value:
    half, _, _ = _half_exp(x)
    return half + 0.25 / half


@shortcut
def tanh(x: Value) -> Value:
    t = negative_expm1(abs(x) * -2)
    return copysign(quotient(t, t + 2), x)


def _log_of_sum(x: Value, sum_less_one: Value) -> Any:
    """`log(x + sqrt(x² ± 1))`, which is `log(2x)` where the square might overflow."""
    is_huge = x > _HUGE
    return log1p(select(is_huge, x - 1, sum_less_one)) + select(is_huge, LN2, x.filled(0))


def arcsinh(x: Value) -> Value:
    size = abs(x)
    return times_sign(_log_of_sum(size, fma(size, size / (sqrt(fma(x, x, 1)) + 1), size)), x)


def arccosh(x: Value) -> Any:
    t = x - 1
    return select(x < 1, math.nan, _log_of_sum(x, t + sqrt(fma(t, t, t + t))))


def arctanh(x: Value) -> Value:
    size = abs(x)
    return times_sign(select(size > 1, math.nan, log1p((size + size) / (1 - size)) * 0.5), x)
