"""`Varying`: a number that changes from call to call, such as a time. A bound call repeats the arithmetic on it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gpudnn.graph.binding.script import Doubt, Script

PYTHON_NUMBERS = frozenset([int, float, bool])
FIXED_NUMBERS = PYTHON_NUMBERS | {np.dtype(code).type for code in "?efd" + np.typecodes["AllInteger"]}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor")
_OTHER_OPERATORS = ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "getitem")
_CONVERSIONS: dict[str, Any] = {"bool": bool, "int": int, "float": float, "index": operator.index}
_ROUNDINGS: dict[str, Any] = {"round": round, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}


class Varying:
    """What needs its value, as a branch or an index does, gets it. The bound call then requires that value."""

    __slots__ = ("_at", "_script", "_value")
    __array_ufunc__ = None  # so that NumPy's scalars defer to it

    def __init__(self, script: Script, at: str, value: Any) -> None:
        self._script, self._at, self._value = script, at, value
        script.require_type(at, type(value))

    __class__: Any = property(lambda self: type(self._value))

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        """A hash would let it into a cache that outlives the rehearsal."""
        raise Doubt("it needs the value of a number that changes")

    __hash__ = __repr__ = __str__ = __format__ = __iter__ = __array__ = _refuse

    def item(self) -> Any:
        return derived(operator.methodcaller("item"), self)


def derived(function: Callable[..., Any], *operands: Any) -> Any:
    """The result of a pure function of numbers, some of which vary."""
    script = next(x._script for x in operands if type(x) is Varying)
    value = function(*(x._value if type(x) is Varying else x for x in operands))
    listed = ", ".join(x._at if type(x) is Varying else script.constant(x) for x in operands)
    at = script.read(f"{script.constant(function)}({listed})")
    if type(value) not in FIXED_NUMBERS:
        raise Doubt(f"it makes a {type(value).__name__} of a number that changes")
    if type(value) not in (bool, np.bool_):
        return Varying(script, at, value)
    script.require_same(at, value)
    return value


def is_number(x: Any) -> bool:
    return type(x) in FIXED_NUMBERS or type(x) is Varying


def _method(function: Callable[..., Any], order: int = 1) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        takes = function is operator.getitem or all(map(is_number, operands))
        return derived(function, *operands[::order]) if takes else NotImplemented

    return method


def _equality(name: str) -> Callable[..., Any]:
    """Where neither side answers, Python would compare identities, and find `np.arange(4) == 2` false."""
    of_numbers = _method(getattr(operator, name))

    def method(self: Varying, other: Any) -> Any:
        if derived(operator.ne, self, self):  # `in` finds a NaN by its identity, which it does not have here
            self._refuse()
        if is_number(other) or other is None or type(other) is str:
            return of_numbers(self, other)
        answer = getattr(type(other), name)(other, self)
        return self._refuse() if answer is NotImplemented else answer

    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Varying) -> Any:
        value = function(self._value)
        self._script.require_equal(self._script.read(f"{self._script.constant(function)}({self._at})"), value)
        return value

    return method


def _add_methods() -> None:
    methods = {name: _method(getattr(operator, f"__{name}__")) for name in _ARITHMETIC + _OTHER_OPERATORS}
    methods |= {f"r{name}": _method(getattr(operator, f"__{name}__"), order=-1) for name in _ARITHMETIC}
    methods |= {name: _method(function) for name, function in _ROUNDINGS.items()}
    methods |= {name: _conversion(function) for name, function in _CONVERSIONS.items()}
    methods |= {name: _equality(f"__{name}__") for name in ("eq", "ne")}
    for name, method in methods.items():
        setattr(Varying, f"__{name}__", method)


_add_methods()
