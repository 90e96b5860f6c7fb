"""A user's function of one value, recorded as a formula.

The record is a plain value, so it pickles, and it makes a cache key that follows everything the function depends on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

MOST_STEPS = 256
# By NumPy's name, with Python's operator where there is one.
_UNARY = {"negative": "neg", "absolute": "abs", "invert": "invert"}
_BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"}
_BINARY |= {"bitwise_and": "and", "bitwise_or": "or"}
_COMPARISONS = {
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
_FUNCTIONS = ("exp", "log", "tanh", "erf", "sqrt", "rint", "maximum", "minimum", "where")
WORDS = (*_UNARY, *_BINARY, *_COMPARISONS, *_FUNCTIONS)


@dataclass(frozen=True)
class Formula:
    """Steps of a word and its operands. An int operand is the result of that step, where step 0 is the input.

    A str operand is a number, as `float.hex` spells it. The last step gives the result.
    """

    steps: tuple[tuple[str, tuple[int | str, ...]], ...]

    def evaluate(self, x: Any, words: Mapping[str, Callable[..., Any]]) -> Any:
        values = [x]
        for word, operands in self.steps:
            values.append(words[word](*(values[i] if isinstance(i, int) else float.fromhex(i) for i in operands)))
        return values[-1]


class Term:
    """What the function sees in place of a number."""

    def __init__(self, steps: list[Any]) -> None:
        self._steps, self._number = steps, len(steps)

    def apply(self, word: str, *operands: Any) -> Term:
        if len(self._steps) >= MOST_STEPS:
            raise ValueError(f"a custom post-op has at most {MOST_STEPS} steps")
        self._steps.append((word, tuple(map(self._operand, operands))))
        return Term(self._steps)

    def _operand(self, x: Any) -> int | str:
        if isinstance(x, Term) and x._steps is self._steps:
            return x._number
        if not isinstance(x, int | float | np.integer | np.floating | np.bool_):
            raise TypeError(
                f"it met a {type(x).__name__}, and can use only numbers; give an array to dnn.post.add or the like"
            )
        return float(x).hex()

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Term:
        if function.__name__ not in WORDS or method != "__call__" or options:
            raise TypeError(f"numpy.{function.__name__} cannot be fused")
        return self.apply(function.__name__, *operands)

    def __array_function__(self, function: Any, kinds: Any, operands: Any, options: Any) -> Term:
        if function is not np.where or len(operands) != 3:
            raise TypeError(f"numpy.{function.__name__} cannot be fused")
        return self.apply("where", *operands)

    def __pos__(self) -> Term:
        return self

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "it branches on its argument, as `if`, `and`, `or`, min() and max() do; use select, &, |, minimum, maximum"
        )

    def __float__(self) -> NoReturn:
        raise TypeError("its argument is a whole vector, which float() and Python's math module cannot take")


def _add_operators() -> None:
    def operator(word: str, is_reflected: bool = False) -> Callable[..., Term]:
        def method(self: Term, *others: Any) -> Term:
            return self.apply(word, *others, self) if is_reflected else self.apply(word, self, *others)

        return method

    for word, name in (_UNARY | _BINARY | _COMPARISONS).items():
        setattr(Term, f"__{name}__", operator(word))
    for word, name in _BINARY.items():
        setattr(Term, f"__r{name}__", operator(word, is_reflected=True))


_add_operators()


def record(function: Callable[[Any], Any]) -> Formula:
    steps: list[Any] = []
    x = Term(steps)
    try:
        x.apply("multiply", function(x), 1)
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"{getattr(function, '__name__', function)} cannot be a post-op: {error}. "
            "It may use + - * / ** abs(), comparisons, & | ~, and the functions of dnn.math"
        ) from error
    return Formula(tuple(steps))
