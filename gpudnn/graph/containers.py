"""Finds and replaces the arrays inside tuples, lists, dicts and objects."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from gpudnn.graph.trace import NUMBERS

PLAIN = NUMBERS | {str, bytes, complex, slice, range, type, type(None), type(...)}  # values that hold no array
_DEEPEST = 6  # levels that are searched


class Copy(NamedTuple):
    """A list or a dict that `map_tree` has copied, and the items that it gave the copy."""

    original: Any
    copy: Any
    items: list[Any]

    @property
    def is_changed(self) -> bool:
        items = _flat(self.copy)
        return len(items) != len(self.items) or not all(map(operator.is_, items, self.items))

    def holds_only(self, kind: type) -> bool:
        """Apart from plain values."""
        return {*map(type, self.items)} - PLAIN <= {kind}

    def write_back(self) -> None:
        self.original.clear()
        (self.original.update if type(self.original) is dict else self.original.extend)(self.copy)


def is_record(x: Any) -> bool:
    """Whether it is an object that stands for its fields."""
    return type(x) is SimpleNamespace or (hasattr(type(x), "__dataclass_fields__") and hasattr(x, "__dict__"))


def _flat(container: Any) -> list[Any]:
    return [*container, *container.values()] if type(container) is dict else [*container]


def _is_tuple(kind: type) -> bool:
    return kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def _is_plain(sequence: Any) -> bool:
    return PLAIN.issuperset(map(type, sequence))


def map_tree(
    tree: Any, change: Callable[[Any], Any], copies: dict[int, Copy] | None = None, depth: int = _DEEPEST
) -> Any:
    """Tuples, lists and dicts with every leaf changed. Only those that differ are copied, and noted in `copies`."""
    kind = type(tree)
    if not depth or not (kind is dict or kind is list or _is_tuple(kind)):
        return change(tree)
    if copies and id(tree) in copies:
        return copies[id(tree)].copy
    old = tree.values() if kind is dict else () if _is_plain(tree) else tree
    new = [x if type(x) in PLAIN else map_tree(x, change, copies, depth - 1) for x in old]
    if all(map(operator.is_, old, new)):
        return tree
    found = dict(zip(tree, new, strict=True)) if kind is dict else getattr(kind, "_make", kind)(new)
    if copies is not None and kind in (list, dict):
        copies[id(tree)] = Copy(tree, found, _flat(found))
    return found


def variables(function: FunctionType) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """The value of each cell and global that it names, and how to assign another."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            yield cell.cell_contents, partial(setattr, cell, "cell_contents")
    names = function.__globals__
    for name in names.keys() & function.__code__.co_names:
        yield names[name], partial(names.__setitem__, name)


def _members(holder: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """The same for the items of a container, or the attributes of an object."""
    kind = type(holder)
    if issubclass(kind, dict) or (issubclass(kind, list | deque) and not _is_plain(holder)):
        pairs = list(holder.items() if isinstance(holder, dict) else enumerate(holder))
        yield from ((x, partial(holder.__setitem__, key)) for key, x in pairs if type(x) not in PLAIN)
    elif kind is FunctionType:
        yield from variables(holder)
    elif kind is MethodType:
        yield from _members([holder.__self__, holder.__func__])
    elif kind is partial:
        yield from _members([holder.func, holder.args, holder.keywords])
    elif not issubclass(kind, type | ModuleType):
        if kind.__dictoffset__:
            yield from _members(vars(holder))
        for base in kind.__mro__ if hasattr(kind, "__slots__") else ():
            for slot in (x for x in vars(base).values() if type(x) is MemberDescriptorType):
                with suppress(AttributeError):
                    yield slot.__get__(holder), partial(slot.__set__, holder)


def replace_within(holder: Any, change: Callable[[Any], Any], seen: set[int], depth: int = _DEEPEST) -> Any:
    """Change in place whatever can be reached from `holder`. `change` returns None to have a value searched."""
    if type(holder) in PLAIN:
        return holder
    if (found := change(holder)) is not None:
        return found
    if _is_tuple(kind := type(holder)):
        new = holder if _is_plain(holder) else [replace_within(x, change, seen, depth) for x in holder]
        return holder if all(map(operator.is_, holder, new)) else getattr(kind, "_make", kind)(new)
    if depth and id(holder) not in seen:
        if kind is not MethodType:  # which is made anew for each use, often at the same address
            seen.add(id(holder))
        for value, assign in _members(holder):
            if (found := replace_within(value, change, seen, depth - 1)) is not value:
                assign(found)
    return holder
