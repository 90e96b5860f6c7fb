"""Every op, defined once for the binary primitive and for post-ops, on values of any width.

An op takes the running value and then the operands of its `PostOp`.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from gpudnn.kernels.language import Value, fma, maximum, minimum, rint, select
from gpudnn.kernels.language import sqrt as square_root
from gpudnn.kernels.math import elementary


class ScalarOp(NamedTuple):
    function: Callable[..., Any]
    # For an op that takes integers to integers: how large its result can be, from how large its operands can be.
    bound: Callable[..., int] | None = None
    # Numbers that are compiled in when they are operands, because they save work. Others are kernel arguments.
    constants: tuple[float, ...] = ()
    is_predicate: bool = False


def _largest(*bounds: int) -> int:
    return builtins.max(bounds)


BINARY = {
    "add": ScalarOp(operator.add, operator.add),
    "sub": ScalarOp(operator.sub, operator.add),
    "mul": ScalarOp(operator.mul, operator.mul),
    "div": ScalarOp(operator.truediv),
    "max": ScalarOp(maximum, _largest),
    "min": ScalarOp(minimum, _largest),
    **{name: ScalarOp(getattr(operator, name), _largest, (), True) for name in ("ge", "gt", "le", "lt", "eq", "ne")},
}
OPS = dict(BINARY)


def _op(bound: Callable[..., int] | None = None, constants: tuple[float, ...] = ()) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        OPS[function.__name__] = ScalarOp(function, bound, constants)
        return function

    return register


def vanishing(x: Value, factor: Value) -> Any:
    """`x * factor`, where a factor that has decayed to zero outweighs an infinite `x`."""
    return select(factor == 0, factor, x * factor)


@_op(lambda x, old, scale, zero_point: x + scale * (old + zero_point), (0, 1))
def sum(x: Any, old: Any, scale: Any, zero_point: Any) -> Any:
    return x + (old - zero_point) * scale


@_op(lambda x, slope=1: x * _largest(slope, 1))
def relu(x: Any, slope: Any = None) -> Any:
    return maximum(x, 0) if slope is None else select(x < 0, x * slope, x)


OPS["prelu"] = OPS["relu"]


@_op()
def elu(x: Value, alpha: Value) -> Any:
    return select(x > 0, x, elementary.expm1(minimum(x, 0)) * alpha)


@_op(lambda x, scale, shift: x * scale + shift)
def linear(x: Any, scale: Any, shift: Any) -> Any:
    return fma(x, scale, shift)


@_op(_largest)
def clip(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


OPS["clip_v2"] = OPS["clip"]


@_op(constants=(-2, -1, 0, 1, 2, 3, 4))
def pow(x: Value, exponent: Any, scale: Any) -> Any:
    return (elementary.pow(x, exponent) if isinstance(exponent, Value) else x ** int(exponent)) * scale


@_op(_largest)
def abs(x: Any) -> Any:
    return builtins.abs(x)


@_op(lambda x: x * x)
def square(x: Any) -> Any:
    return x * x


OPS |= {
    "round": ScalarOp(rint, _largest),
    "sqrt": ScalarOp(square_root),
    "exp": ScalarOp(elementary.exp),
    "log": ScalarOp(elementary.log),
    "tanh": ScalarOp(elementary.tanh),
}


@_op()
def logistic(x: Value) -> Any:
    return 1 / (elementary.exp(-x) + 1)


@_op(constants=(1, -1))
def soft_relu(x: Value, beta: Any) -> Any:
    scaled = x * beta
    return select(scaled > 0, x, 0) + elementary.log1p(elementary.exp(-abs(scaled))) / beta


@_op(constants=(1,))
def swish(x: Value, beta: Any) -> Any:
    divisor = elementary.exp(x * -beta) + 1
    return select(divisor == math.inf, 0, x / divisor)


def tanh_of_softplus(x: Value) -> Any:
    e = elementary.exp(minimum(x, 40))
    n = e * (e + 2)
    return n / (n + 2)


@_op()
def mish(x: Value) -> Any:
    return vanishing(x, tanh_of_softplus(x))


def _normal_tail(size: Value) -> Value:
    return elementary.erfc(size, spread=2, factor=0.5)


def normal_distribution(x: Value) -> Any:
    tail = _normal_tail(abs(x))
    return select(x < 0, tail, 1 - tail)


@_op()
def gelu_erf(x: Value) -> Any:
    size = minimum(abs(x), 64)  # the tail is zero from there on, and must not meet an infinity
    return fma(-size, _normal_tail(size), maximum(x, 0))


GELU_SLOPE, GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@_op()
def gelu_tanh(x: Value) -> Any:
    """`(1 + tanh(u)) / 2` is `logistic(2 * u)`, which does not cancel."""
    return swish(x, fma(x * x, GELU_SLOPE * GELU_CUBIC, GELU_SLOPE))


@_op()
def hardsigmoid(x: Value, slope: Value, offset: Value) -> Any:
    return clip(linear(x, slope, offset), 0, 1)


@_op()
def hardswish(x: Value, slope: Value, offset: Value) -> Any:
    return vanishing(x, hardsigmoid(x, slope, offset))
