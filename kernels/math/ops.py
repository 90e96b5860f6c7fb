"""Every op, defined once for the binary primitive, post-ops and fused expressions, on values of any width.

An op's operands have one type, and a post-op takes the running value first. An op that NumPy has keeps NumPy's meaning.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.language import Value, alike, fma, maximum, minimum, rint, select, shortcut
from gpudnn.kernels.language import sqrt as square_root
from gpudnn.kernels.math import division, elementary, floats, gaussian, hyperbolic, trigonometry, ufuncs
from gpudnn.kernels.math.branches import rarely

from gpudnn.descriptors.types import MASK, s32


class ScalarOp(NamedTuple):
    function: Callable[..., Any]
    # For an op that is exact on integers: how large its result can be, from how large its operands can be.
    bound: Callable[..., int] | None = None
    # Numbers that are compiled in when they are operands, because they save work. Others are kernel arguments.
    constants: tuple[float, ...] = ()
    is_predicate: bool = False
    ufuncs: tuple[str, ...] = ()  # its names in NumPy or scipy.special


@dataclass(frozen=True)
class _Ufunc:
    """A function on values of one type and width, which also takes numbers and booleans."""

    name: str  # which stands for it in a kernel's cache key
    function: Callable[..., Any] = field(repr=False)
    takes_numbers: bool = field(repr=False)
    is_predicate: bool = field(repr=False)

    def __call__(self, *operands: Any) -> Any:
        dtypes = [getattr(x, "dtype", None) for x in operands if not isinstance(x, bool)]
        if dtypes and all(dtype is MASK for dtype in dtypes):  # NumPy computes on 0 and 1, and tests the result
            result = self.function(*(x.cast(s32) for x in alike(*operands)))
            return result if self.is_predicate else result != 0
        return self.function(*(operands if self.takes_numbers else alike(*operands)))


def _largest(*bounds: int) -> int:
    return max(bounds)


def _ufunc(
    function: Callable[..., Any], *names: str, bound: Callable[..., int] | None = None, is_predicate: bool = False
) -> ScalarOp:
    """An op that is exact on integers gets numbers and `Wide` integers as they are."""
    names = names or (function.__name__,)
    return ScalarOp(_Ufunc(names[0], function, bound is not None, is_predicate), bound, (), is_predicate, names)


def _ufuncs(*functions: Callable[..., Any], is_predicate: bool = False) -> list[ScalarOp]:
    return [_ufunc(function, is_predicate=is_predicate) for function in functions]


_COMPARISONS = {"gt": "greater", "lt": "less", "eq": "equal"}
_COMPARISONS |= {"ge": "greater_equal", "le": "less_equal", "ne": "not_equal"}
BINARY = {
    "add": _ufunc(operator.add, bound=operator.add),
    "sub": _ufunc(operator.sub, "subtract", bound=operator.add),
    "mul": _ufunc(operator.mul, "multiply", bound=operator.mul),
    "div": ScalarOp(operator.truediv, ufuncs=("divide",)),
    "max": _ufunc(maximum, bound=_largest),
    "min": _ufunc(minimum, bound=_largest),
    **{op: _ufunc(getattr(operator, op), name, bound=_largest, is_predicate=True) for op, name in _COMPARISONS.items()},
}
_NAMED_AS_IN_NUMPY = [
    *_ufuncs(elementary.exp, elementary.exp2, elementary.expm1, elementary.logaddexp, elementary.logaddexp2),
    *_ufuncs(elementary.log, elementary.log2, elementary.log10, elementary.log1p),
    *_ufuncs(square_root, elementary.cbrt, gaussian.erf, gaussian.erfc),
    *_ufuncs(trigonometry.sin, trigonometry.cos, trigonometry.tan, trigonometry.hypot),
    *_ufuncs(trigonometry.arcsin, trigonometry.arccos, trigonometry.arctan, trigonometry.arctan2),
    *_ufuncs(hyperbolic.sinh, hyperbolic.cosh, hyperbolic.tanh),
    *_ufuncs(hyperbolic.arcsinh, hyperbolic.arccosh, hyperbolic.arctanh),
    *_ufuncs(division.floor, division.ceil, division.trunc, division.reciprocal),
    *_ufuncs(division.fmod, division.remainder, division.floor_divide),
    *_ufuncs(floats.copysign, floats.nextafter, ufuncs.sign, ufuncs.heaviside, ufuncs.fmax, ufuncs.fmin),
    *_ufuncs(ufuncs.left_shift, ufuncs.right_shift),
    *_ufuncs(floats.signbit, ufuncs.isnan, ufuncs.isinf, ufuncs.isfinite, is_predicate=True),
    *(
        ScalarOp(logic, _largest, (), True, (logic.__name__,))
        for logic in (ufuncs.logical_and, ufuncs.logical_or, ufuncs.logical_xor, ufuncs.logical_not)
    ),
    ScalarOp(operator.and_, ufuncs=("bitwise_and",)),
    ScalarOp(operator.or_, ufuncs=("bitwise_or",)),
    ScalarOp(operator.xor, ufuncs=("bitwise_xor",)),
    ScalarOp(operator.invert, ufuncs=("invert",)),
    ScalarOp(ufuncs.power, constants=ufuncs.SIMPLE_EXPONENTS, ufuncs=("power", "float_power")),
    ScalarOp(ufuncs.where, _largest, ufuncs=("where",)),
    _ufunc(operator.neg, "negative", bound=_largest),
    _ufunc(ufuncs.positive, "positive", "conjugate", bound=_largest),
    _ufunc(ufuncs.deg2rad, "deg2rad", "radians"),
    _ufunc(ufuncs.rad2deg, "rad2deg", "degrees"),
]
OPS = BINARY | {op.ufuncs[0]: op for op in _NAMED_AS_IN_NUMPY}
OPS |= {"abs": _ufunc(abs, "absolute", "fabs", bound=_largest), "round": _ufunc(rint, bound=_largest)}


def _op(
    bound: Callable[..., int] | None = None, constants: tuple[float, ...] = (), ufunc: str | None = None
) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        op = _ufunc(function, ufunc, bound=bound) if ufunc else ScalarOp(function, bound, constants)
        OPS[function.__name__] = op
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
    return select(x > 0, x, elementary.negative_expm1(minimum(x, 0)) * alpha)


@_op(lambda x, scale, shift: x * scale + shift)
def linear(x: Any, scale: Any, shift: Any) -> Any:
    return fma(x, scale, shift)


@_op(_largest, ufunc="clip")
def clip(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


OPS["clip_v2"] = OPS["clip"]._replace(ufuncs=())


@_op(constants=(-2, -1, 0, 1, 2, 3, 4))
def pow(x: Value, exponent: Any, scale: Any) -> Any:
    return ufuncs.power(x, exponent) * scale


@_op(lambda x: x * x, ufunc="square")
def square(x: Any) -> Any:
    return x * x


@_op(ufunc="expit")
def logistic(x: Value) -> Any:
    return floats.quotient(1, elementary.exp(-x) + 1)


@_op(constants=(1, -1))
def soft_relu(x: Value, beta: Any) -> Any:
    scaled = x * beta
    return select(scaled > 0, x, 0) + elementary.log1p(elementary.exp(-abs(scaled))) / beta


@_op(constants=(1,))
def swish(x: Value, beta: Any) -> Any:
    divisor = elementary.times_exp(1, x * -beta) + 1
    return select(divisor == math.inf, 0, floats.quotient(x, divisor))


def _tanh_of_softplus(x: Value) -> Any:
    e = elementary.times_exp(1, minimum(x, 40))
    n = e * (e + 2)
    return floats.quotient(n, n + 2)


@_op()
def mish(x: Value) -> Any:
    return vanishing(x, _tanh_of_softplus(x))


def normal_tail(size: Value, is_precise: bool = False) -> Value:
    return gaussian.erfc_tail(size, 2, 0.5, is_precise)


@_op(ufunc="ndtr")
def normal_distribution(x: Value) -> Any:
    tail = normal_tail(abs(x), is_precise=True)
    return select(x < 0, tail, 1 - tail)


@_op()
@shortcut
def gelu_erf(x: Value) -> Any:
    def from_tail(tail: Callable[[Value], Value], most: float) -> Any:
        size = minimum(abs(x), most)
        return [fma(-size, tail(size), maximum(x, 0))]

    computed = partial(from_tail, normal_tail, 64)  # the tail is zero from there on, and must not meet an infinity
    if not gaussian.has_tables(x):
        return computed()[0]
    return rarely(x < -gaussian.TABULATED, computed, from_tail(gaussian.tabulated_tail, gaussian.TABULATED))[0]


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


UFUNCS = {ufunc: name for name, op in OPS.items() for ufunc in op.ufuncs}
