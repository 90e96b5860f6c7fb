"""The derivative of each differentiable eltwise op, with the op's own operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from gpudnn.kernels.language import Value, fma, minimum, select
from gpudnn.kernels.language import sqrt as square_root
from gpudnn.kernels.math import elementary, ops
from gpudnn.kernels.math.floats import quotient
from gpudnn.kernels.math.ops import OPS, ScalarOp, vanishing


def _step(condition: Value, x: Value, height: Any = 1) -> Any:
    return select(condition, x.filled(1) * height, 0)


def _logistic_slope(x: Value) -> Any:
    e = elementary.times_exp(1, -abs(x))
    return quotient(e, (e + 1) * (e + 1))


def _gated(inner: Value, outer: Value) -> Any:
    """`logistic(inner) + outer * logistic'(inner)`, from one exponential."""
    e = elementary.times_exp(1, -abs(inner))
    larger = quotient(1, e + 1)
    return select(inner < 0, e * larger, larger) + vanishing(outer, e * larger * larger)


def _mish(x: Value) -> Any:
    e = elementary.times_exp(1, minimum(x, 40))
    inverse = quotient(1, e * (e + 2) + 2)
    return e * (e + 2) * inverse + vanishing(x, select(x < 20, (e * inverse) * ((e + 1) * inverse) * 4, 0))


def _gelu_erf(x: Value) -> Any:
    tail, density = ops.normal_tail(abs(x)), elementary.times_exp(1 / math.sqrt(math.tau), abs(x) * (abs(x) * -0.5))
    return select(x < 0, tail, 1 - tail) + vanishing(x, density)


def _gelu_tanh(x: Value) -> Any:
    inner = x * fma(x * x, ops.GELU_SLOPE * ops.GELU_CUBIC, ops.GELU_SLOPE)
    outer = x * fma(x * x, 3 * ops.GELU_SLOPE * ops.GELU_CUBIC, ops.GELU_SLOPE)
    return _gated(inner, outer)


def _hardsigmoid(x: Value, slope: Value, offset: Value) -> Any:
    u = ops.linear(x, slope, offset)
    return _step((u > 0) & (u < 1), x, slope)


def _hardswish(x: Value, slope: Value, offset: Value) -> Any:
    u = ops.linear(x, slope, offset)
    return select(u <= 0, 0, select(u >= 1, 1, fma(x, slope, u)))


def _pow(x: Value, exponent: Any, scale: Any) -> Any:
    return select(exponent == 0, x.filled(0), ops.pow(x, exponent - 1, scale) * exponent)


DERIVATIVES: dict[str, Callable[..., Any]] = {
    "relu": lambda x, slope=0: select(x > 0, x.filled(1), slope),
    "elu": lambda x, alpha: select(x > 0, 1, elementary.times_exp(1, x) * alpha),
    "linear": lambda x, scale, shift: scale,
    "clip": lambda x, low, high: _step((x > low) & (x <= high), x),
    "clip_v2": lambda x, low, high: _step((x > low) & (x < high), x),
    "pow": _pow,
    "abs": lambda x: _step(x > 0, x) - _step(x < 0, x),
    "square": lambda x: x + x,
    "sqrt": lambda x: 0.5 / square_root(x),
    "exp": elementary.exp,
    "log": lambda x: 1 / x,
    "tanh": lambda x: _logistic_slope(x + x) * 4,
    "logistic": _logistic_slope,
    "soft_relu": lambda x, beta: ops.logistic(x * beta),
    "swish": lambda x, beta: _gated(x * beta, x * beta),
    "mish": _mish,
    "gelu_erf": _gelu_erf,
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": _hardsigmoid,
    "hardswish": _hardswish,
}


def _backward(derivative: Callable[..., Any], diff_dst: Value, src: Value, *operands: Any) -> Any:
    return select(src == src, diff_dst * derivative(src, *operands), src)


# Each takes `diff_dst`, `src` and the forward op's operands to `diff_src`.
OPS.update(
    (f"{name}_backward", ScalarOp(partial(_backward, derivative), constants=OPS[name].constants))
    for name, derivative in DERIVATIVES.items()
)
