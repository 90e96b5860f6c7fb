"""Arithmetic, activations, comparisons and casts."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

import numpy as np

from gpudnn.descriptors.types import DataType, f32, f64
from gpudnn.onnx.table import operator
from gpudnn.onnx.values import SETTINGS, Value, apply, broadcast, cast, is_known, type_of
from gpudnn.runtime.observers import RECORDER

_SAME_NAME = "Abs Add Ceil Cos Cosh Exp Floor Log Mul Reciprocal Round Sign Sin Sinh Sqrt Sub Tan Tanh Where IsNaN"
_UFUNCS = {name: name.lower() for name in _SAME_NAME.split()}
_UFUNCS |= {f"A{name}": f"arc{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tanh")}
_UFUNCS |= {name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")}
_UFUNCS |= {f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")}
_UFUNCS |= {"Equal": "eq", "Greater": "gt", "GreaterOrEqual": "ge", "Less": "lt", "LessOrEqual": "le"}
_UFUNCS |= {"Neg": "negative", "BitwiseNot": "invert"}
for _name, _op in _UFUNCS.items():
    operator(_name, "fold")(partial(apply, _op))
for _name, _op in {"Erf": "erf", "Sigmoid": "logistic", "Mish": "mish"}.items():
    operator(_name)(partial(apply, _op))


def _over_all(op: str, *operands: Value) -> Value:
    return reduce(partial(apply, op), operands)


for _name, _op in {"Max": "max", "Min": "min", "Sum": "add"}.items():
    operator(_name, "fold")(partial(_over_all, _op))

operator("Mean", "fold")(lambda *operands: apply("div", _over_all("add", *operands), len(operands)))
operator("Identity", "fold")(lambda x: x)
operator("Relu")(lambda x: apply("relu", x) if type_of(x).is_float else apply("max", x, 0))
operator("LeakyRelu")(lambda x, *, alpha=0.01: apply("prelu", x, alpha))
operator("PRelu")(lambda x, slope: apply("where", apply("lt", x, 0), apply("mul", x, slope), x))
operator("ThresholdedRelu")(lambda x, *, alpha=1.0: apply("where", apply("gt", x, alpha), x, 0))
operator("Elu")(lambda x, *, alpha=1.0: apply("elu", x, alpha))
operator("Celu")(lambda x, *, alpha=1.0: apply("mul", apply("elu", apply("div", x, alpha), 1.0), alpha))
operator("Selu")(lambda x, *, alpha=1.6732632, gamma=1.050701: apply("mul", apply("elu", x, alpha), gamma))
operator("HardSigmoid")(lambda x, *, alpha=0.2, beta=0.5: apply("hardsigmoid", x, alpha, beta))
operator("HardSwish")(lambda x: apply("hardswish", x, 1 / 6, 0.5))
operator("Swish")(lambda x, *, alpha=1.0: apply("swish", x, alpha))
operator("Softplus")(lambda x: apply("soft_relu", x, 1.0))
operator("Softsign")(lambda x: apply("div", x, apply("add", apply("abs", x), 1)))
operator("Gelu")(lambda x, *, approximate="none": apply("gelu_tanh" if approximate == "tanh" else "gelu_erf", x))
operator("Mod", "fold")(lambda a, b, *, fmod=0: apply("fmod" if fmod else "remainder", a, b))
operator("BitShift", "fold")(lambda x, by, *, direction: apply(f"{direction.lower()}_shift", x, by))


@operator("Div", "fold")
def divide(a: Value, b: Value) -> Value:
    """A quotient of integers is truncated."""
    if type_of(a).is_float:
        return apply("div", a, b)
    return apply("floor_divide", apply("sub", a, apply("fmod", a, b)), b)


def widest_float() -> DataType:
    trace = RECORDER.get()
    return f64 if trace is None or trace.engine.device.has_f64 else f32


@operator("Pow", "fold")
def power(x: Value, exponent: Value) -> Value:
    if type_of(exponent).is_float and not type_of(x).is_float:
        return cast(power(cast(x, widest_float()), exponent), type_of(x))
    if is_known(exponent) and exponent.size == 1 and exponent.ndim <= x.ndim:
        return apply("power", x, exponent.item())
    return apply("power", x, exponent)


@operator("Clip", "fold")
def clip(x: Value, min: Value = None, max: Value = None) -> Value:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


@operator("IsInf", "fold")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    low, high = (sign * np.inf if is_on else np.nan for sign, is_on in ((-1, detect_negative), (1, detect_positive)))
    return apply("logical_or", apply("eq", x, low), apply("eq", x, high))


@operator("Cast", "fold")
def cast_to(x: Value, *, to: DataType, saturate: int = 1, round_mode: str = "up") -> Value:
    """The last two attributes concern only 8-bit floats."""
    return cast(x, to if is_known(x) else SETTINGS.get().converted(to))


@operator("CastLike", "fold")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast_to(x, to=type_of(like))


@operator("Dropout", "fold", static="training_mode")
def dropout(x: Value, ratio: Value = None, training_mode: Any = False, *, seed: int = 0) -> Value:
    if training_mode:
        raise ValueError("training_mode is set, but gpudnn runs models for inference only")
    return x, broadcast(np.asarray(True), x.shape)
