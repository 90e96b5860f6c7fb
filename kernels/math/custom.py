"""A user's formula as an op."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpudnn.kernels.language import Value, select
from gpudnn.kernels.math import elementary
from gpudnn.kernels.math.ops import OPS

from gpudnn.descriptors.formula import Formula
from gpudnn.descriptors.types import MASK

_OPS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "maximum": "max", "minimum": "min"}
_OPS |= {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "equal": "eq", "not_equal": "ne"}
_OPS |= {"absolute": "abs", "rint": "round", "exp": "exp", "log": "log", "tanh": "tanh", "sqrt": "sqrt"}


@dataclass(frozen=True)
class Custom:
    formula: Formula

    def __call__(self, x: Value) -> Any:
        def number(operand: Any) -> Value:
            return operand.cast(x.dtype) if isinstance(operand, Value) else x.filled(operand)

        def truth(operand: Any) -> Any:
            return operand if isinstance(operand, Value) and operand.dtype is MASK else number(operand) != 0

        def on(kind: Callable[[Any], Value], function: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *operands: function(*map(kind, operands))

        def power(base: Any, exponent: Any) -> Any:
            is_constant = not isinstance(exponent, Value) and exponent in OPS["pow"].constants
            return OPS["pow"].function(number(base), exponent if is_constant else number(exponent), 1)

        words = {word: on(number, OPS[name].function) for word, name in _OPS.items()}
        words |= {"negative": on(number, operator.neg), "erf": on(number, elementary.erf), "power": power}
        words |= {"bitwise_and": on(truth, operator.and_), "bitwise_or": on(truth, operator.or_)}
        words |= {"invert": on(truth, operator.invert), "where": lambda c, a, b: select(truth(c), number(a), number(b))}
        return self.formula.evaluate(x, words)
