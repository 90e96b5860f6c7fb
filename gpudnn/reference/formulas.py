"""The binary and eltwise algorithms, and the derivatives of the latter. Parameters follow `gpudnn.post`'s order."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpudnn.reference.values import Array, exactly, is_integer, load, magnitude, real

Formulas = dict[str, Callable[..., Any]]

COMPARISONS, _SELECTIONS = ("ge", "gt", "le", "lt", "eq", "ne"), ("max", "min", "clip", "clip_v2")
_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _times(a: Any, b: Any) -> Array:
    """`a * b`, where 0 beats infinity: in these formulas, the factor that vanishes does so faster."""
    return np.where((a == 0) & np.isinf(b) | np.isinf(a) & (b == 0), 0.0, a * b)


def _power(x: Any, exponent: Any) -> Any:
    """C's pow, with any NaN made quiet. Newer NumPy's `power` takes 0.5 for the square root, which differs at -inf."""
    return np.float_power(x * 1.0, exponent)


def _clip(x: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


def _logistic(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


def _logistic_slope(x: Any) -> Any:
    return _logistic(x) * _logistic(-x)


def _softplus(x: Any) -> Any:
    return np.logaddexp(0, x)


def _normal_cdf(x: Array) -> Array:
    return np.fromiter(map(math.erfc, np.ravel(x / -math.sqrt(2))), np.float64, x.size).reshape(x.shape) / 2


def _gelu_logit(x: Array) -> Any:
    """The `u` for which `logistic(u)` is the tanh approximation of the normal distribution function."""
    return 2 * _GELU_SCALE * (x + _GELU_CUBIC * x * x * x)


def _ramp(x: Array, slope: Array, offset: Array) -> Any:
    return _clip(_times(slope, x) + offset, 0, 1)


def _ramp_slope(x: Array, slope: Array, offset: Array) -> Array:
    height = _ramp(x, slope, offset)
    return np.where((height > 0) & (height < 1), slope, 0.0)


def _swish_slope(x: Array, beta: Array) -> Any:
    u = _times(beta, x)
    return _logistic(u) + _times(u, _logistic_slope(u))


def _mish_slope(x: Array) -> Any:
    return np.tanh(_softplus(x)) + _times(x, _logistic(x) / np.cosh(_softplus(x)) ** 2)


def _gelu_tanh_slope(x: Array) -> Any:
    u, du = _gelu_logit(x), 2 * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    return _logistic(u) + _times(x * du, _logistic_slope(u))


# These take integers to integers.
_WHOLE: Formulas = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "lt": np.less,
    "eq": np.equal,
    "ne": np.not_equal,
    "sum": lambda x, scale, zero_point, old: x + scale * (old - zero_point),
    "prelu": lambda x, weights: np.where(x >= 0, x, weights * x),
    "relu": lambda x, slope=None: np.where(x <= 0, 0 if slope is None else slope * x, x),
    "linear": lambda x, scale, shift: scale * x + shift,
    "clip": _clip,
    "clip_v2": _clip,
    "abs": np.abs,
    "square": lambda x: x * x,
    "round": lambda x: x if is_integer(x) else np.rint(x),
}

_FRACTIONAL: Formulas = {
    "div": np.divide,
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "pow": lambda x, exponent, scale: scale * _power(x, exponent),
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "logistic": _logistic,
    "soft_relu": lambda x, beta: np.where(beta * x == np.inf, x, _softplus(beta * x) / beta),
    "swish": lambda x, beta: _times(x, _logistic(_times(beta, x))),
    "mish": lambda x: _times(x, np.tanh(_softplus(x))),
    "gelu_erf": lambda x: _times(x, _normal_cdf(x)),
    "gelu_tanh": lambda x: _times(x, _logistic(_gelu_logit(x))),
    "hardsigmoid": _ramp,
    "hardswish": lambda x, *line: _times(x, _ramp(x, *line)),
}

_DERIVATIVES: Formulas = {
    "relu": lambda x, slope=0: np.where(x > 0, 1, slope),
    "elu": lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
    "linear": lambda x, scale, shift: scale,
    "clip": lambda x, low, high: (low < x) & (x <= high),
    "clip_v2": lambda x, low, high: (low < x) & (x < high),
    "pow": lambda x, exponent, scale: scale * exponent * _power(x, exponent - 1) if exponent else 0,
    "abs": np.sign,
    "square": lambda x: 2 * x,
    "sqrt": lambda x: 0.5 / np.sqrt(x),
    "exp": np.exp,
    "log": lambda x: 1 / x,
    "tanh": lambda x: 1 / np.cosh(x) ** 2,
    "logistic": _logistic_slope,
    "soft_relu": lambda x, beta: _logistic(beta * x),
    "swish": _swish_slope,
    "mish": _mish_slope,
    "gelu_erf": lambda x: _normal_cdf(x) + _times(x, np.exp(-x * x / 2)) / math.sqrt(2 * math.pi),
    "gelu_tanh": _gelu_tanh_slope,
    "hardsigmoid": _ramp_slope,
    "hardswish": lambda x, *line: _ramp(x, *line) + _times(x, _ramp_slope(x, *line)),
}


# The steps of an expression that NumPy lacks, or whose names mean something else there.
_SPECIAL: Formulas = {name: np.vectorize(getattr(math, name), otypes=[float]) for name in ("erf", "erfc")}
_SPECIAL |= {"normal_distribution": _normal_cdf}


def elementwise(op: str) -> Callable[..., Any]:
    """A step of an expression, in the arithmetic of its operands' NumPy type."""
    function: Callable[..., Any] = (_FRACTIONAL | _WHOLE | _SPECIAL).get(op) or getattr(np, op)
    return function


def _on_python_numbers(name: str, arrays: list[Array]) -> Array:
    """Python compares an integer with a float exactly. A selection stays exact as long as it picks whole numbers."""
    exact = np.asarray(_WHOLE[name](*(x.astype(object) for x in arrays)))
    if name in COMPARISONS:
        return load(exact.astype(bool))
    rounded = load(_WHOLE[name](*map(real, arrays)))
    is_whole = np.isfinite(rounded).all() and np.array_equal(rounded, np.rint(rounded))
    return np.asarray(np.frompyfunc(int, 1, 1)(exact), object) if is_whole else rounded


@np.errstate(all="ignore")
def evaluate(name: str, *operands: Any) -> Array:
    if name in COMPARISONS or name in _SELECTIONS:
        arrays = [load(operand) for operand in operands]
        has_long_integer = any(is_integer(x) and magnitude(x) > 2**53 for x in arrays)
        if has_long_integer and not all(map(is_integer, arrays)):
            return _on_python_numbers(name, arrays)
    if name in _WHOLE:
        return exactly(_WHOLE[name], *operands)
    if name not in _FRACTIONAL:
        raise ValueError(f"unknown algorithm {name!r}")
    return load(_FRACTIONAL[name](*map(real, operands)))


@np.errstate(all="ignore")
def derivative(name: str, x: Array, *parameters: Any) -> Array:
    """The slope of an eltwise algorithm at `x`. It is NaN where `x` is."""
    if name not in _DERIVATIVES:
        raise ValueError(f"{name} has no backward pass; these have: {', '.join(_DERIVATIVES)}")
    return np.where(np.isnan(x), np.nan, real(_DERIVATIVES[name](x, *map(real, parameters))))
