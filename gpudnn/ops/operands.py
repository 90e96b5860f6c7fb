"""Finds the arrays and numbers inside an operation's arguments, and gives each the name that a call supplies it by."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import fields
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.numbers import plain

QUANT_FIELDS = tuple(field.name for field in fields(Quant))
LISTS = frozenset(["post", "scales", "arrays"])  # the arguments that are lists of operands
_ATOMS = frozenset([type(None), bool, int, str])  # most options are, and each call looks at them all


def operand_name(name: str, position: int) -> str:
    """Of a post-op's operand."""
    return f"{name}[{position}]" if position else name


def map_operands(name: str, argument: Any, visit: Callable[[str, Any], Any]) -> Any:
    """The argument, with `visit(name, operand)` in place of each array, descriptor or number in it."""
    if argument is None:
        return None
    kind = type(argument)  # `isinstance` would ask a lazy array for its `__class__`, which is slow
    if issubclass(kind, PostOp):
        if name == "post":
            return map_operands(name, [argument], visit)
        operands = [map_operands(operand_name(name, i), x, visit) for i, x in enumerate(argument.operands)]
        return PostOp(argument.name, tuple(operands), argument.formula)
    if name == "quant" and isinstance(argument, Quant):
        return Quant(*(visit(field, getattr(argument, field)) for field in QUANT_FIELDS))
    if name in LISTS and isinstance(argument, list | tuple):
        return tuple([map_operands(f"{name}[{i}]", item, visit) for i, item in enumerate(argument)])
    return visit(name, plain(argument) if issubclass(kind, np.generic) else argument)


def frozen(option: Any) -> Any:
    """An option that its caller can no longer change: lists, and arrays of any library, become tuples."""
    if type(option) in _ATOMS:
        return option
    if hasattr(option, "tolist") and not isinstance(option, type):
        option = option.tolist()
    return tuple(map(frozen, option)) if type(option) in (list, tuple) or _is_size(option) else option


def _is_size(option: Any) -> bool:
    """Such as `torch.Size`, or a range."""
    return isinstance(option, list | tuple | range) and not hasattr(option, "_fields")


def exactly(value: Any) -> Any:
    """A stand-in that tells apart all that an operation would, such as 1, 1.0 and True, or 0.0 and -0.0."""
    if type(value) in _ATOMS:
        return type(value), value
    if isinstance(value, Quant):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        return type(value), *map(exactly, value)
    return type(value), value if isinstance(value, Hashable) and not isinstance(value, float) else repr(value)
