"""Post-ops: steps that a primitive applies to each result before it stores it.

    dnn.conv(x, w, bias, post=[dnn.post.add(skip), dnn.post.relu()])

An operand is a number, or an array that broadcasts to the result. When making a primitive, give its `Desc`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.numbers import Number, plain
from gpudnn.ops.custom import record

_RELU = PostOp("relu")


def _with_numbers(name: str, /, **parameters: Any) -> PostOp:
    values = []
    for key, value in parameters.items():
        if type(value) not in (int, float) and not isinstance(value := plain(value), Number):
            raise TypeError(f"{name}: {key} must be a number, got {type(value).__name__}")
        if value != value:
            raise ValueError(f"{name}: {key} must not be NaN")
        values.append(value)
    return PostOp(name, tuple(values))


def _binary(name: str, result: str) -> Callable[[Any], PostOp]:
    def post_op(other: Any) -> PostOp:
        return PostOp(name, (plain(other),))

    post_op.__name__ = post_op.__qualname__ = name
    post_op.__doc__ = f"`{result}`, where `other` is a number or an array."
    return post_op


add = _binary("add", "x + other")
sub = _binary("sub", "x - other")
mul = _binary("mul", "x * other")
div = _binary("div", "x / other")
max = _binary("max", "maximum(x, other)")
min = _binary("min", "minimum(x, other)")
ge = _binary("ge", "x >= other")
gt = _binary("gt", "x > other")
le = _binary("le", "x <= other")
lt = _binary("lt", "x < other")
eq = _binary("eq", "x == other")
ne = _binary("ne", "x != other")


def sum(scale: Number = 1, zero_point: int = 0) -> PostOp:
    """`x + scale * (old - zero_point)`, where `old` is what `out` held before the call."""
    return _with_numbers("sum", scale=scale, zero_point=zero_point)


def prelu(weights: Any) -> PostOp:
    """`x` where it is not negative, else `weights * x`. 1-D weights have one value per channel."""
    return PostOp("prelu", (plain(weights),))


def relu(*, negative_slope: Number = 0) -> PostOp:
    """`x` where it is positive, else `negative_slope * x`."""
    if isinstance(plain(negative_slope), Number) and not negative_slope:
        return _RELU
    return _with_numbers("relu", negative_slope=negative_slope)


def elu(alpha: Number = 1.0) -> PostOp:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _with_numbers("elu", alpha=alpha)


def linear(scale: Number = 1, shift: Number = 0) -> PostOp:
    """`scale * x + shift`."""
    return _with_numbers("linear", scale=scale, shift=shift)


def clip(low: Number, high: Number) -> PostOp:
    """`x` limited to `[low, high]`. Its gradient is 1 where `low < x <= high`."""
    op = _with_numbers("clip", low=low, high=high)
    if low > high:
        raise ValueError(f"clip: low ({low}) is above high ({high})")
    return op


def clip_v2(low: Number, high: Number) -> PostOp:
    """`clip`, with a gradient of 1 where `low < x < high`."""
    return clip(low, high)._replace(name="clip_v2")


def pow(exponent: Number, *, scale: Number = 1) -> PostOp:
    """`scale * x ** exponent`."""
    op = _with_numbers("pow", exponent=exponent, scale=scale)
    if math.isinf(exponent):
        raise ValueError(f"pow: exponent must be finite, got {exponent}")
    return op


def abs() -> PostOp:
    """`|x|`."""
    return PostOp("abs")


def square() -> PostOp:
    """`x * x`."""
    return PostOp("square")


def sqrt() -> PostOp:
    """The square root."""
    return PostOp("sqrt")


def exp() -> PostOp:
    """`e ** x`."""
    return PostOp("exp")


def log() -> PostOp:
    """The natural logarithm."""
    return PostOp("log")


def tanh() -> PostOp:
    """The hyperbolic tangent."""
    return PostOp("tanh")


def logistic() -> PostOp:
    """The sigmoid, `1 / (1 + exp(-x))`."""
    return PostOp("logistic")


def soft_relu(beta: Number = 1.0) -> PostOp:
    """`log(1 + exp(beta * x)) / beta`: softplus for `beta=1`, log-sigmoid for `beta=-1`."""
    op = _with_numbers("soft_relu", beta=beta)
    if beta == 0:
        raise ValueError("soft_relu: beta must not be 0")
    return op


def swish(beta: Number = 1.0) -> PostOp:
    """`x * logistic(beta * x)`: SiLU for `beta=1`."""
    return _with_numbers("swish", beta=beta)


def mish() -> PostOp:
    """`x * tanh(log(1 + exp(x)))`."""
    return PostOp("mish")


def gelu_erf() -> PostOp:
    """GELU: `x` times the normal distribution function of `x`."""
    return PostOp("gelu_erf")


def gelu_tanh() -> PostOp:
    """GELU in its tanh approximation."""
    return PostOp("gelu_tanh")


def hardsigmoid(slope: Number = 1 / 6, offset: Number = 0.5) -> PostOp:
    """`slope * x + offset`, limited to `[0, 1]`."""
    return _with_numbers("hardsigmoid", slope=slope, offset=offset)


def hardswish(slope: Number = 1 / 6, offset: Number = 0.5) -> PostOp:
    """`x * hardsigmoid(x)`."""
    return _with_numbers("hardswish", slope=slope, offset=offset)


def round() -> PostOp:
    """The nearest whole number; ties go to the even one."""
    return PostOp("round")


def custom(function: Callable[..., Any], *operands: Any) -> PostOp:
    """`function(x, *operands)`, fused like any built-in op. It may use operators, NumPy's real ufuncs and `dnn.math`.

    Each operand is a number or an array. The function runs once, now, on stand-ins, so the op keeps the values that it
    closes over at this moment.
    """
    if not callable(function):
        raise TypeError(f"custom: expected a function of one value, got {function!r}")
    return PostOp("custom", tuple(map(plain, operands)), record(function, 1 + len(operands)))
