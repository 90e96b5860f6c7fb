"""Where engines and array libraries announce themselves. Their modules are imported only when they are first needed."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpudnn.runtime.interrupts import uninterrupted


class EngineFamily(NamedTuple):
    """Engines that one module opens, with `open_engine(where, **options)`. The module's package registers them."""

    name: str
    module: str
    ranks: Mapping[str, int]  # by the name of each engine; `Engine()` tries the lowest first
    queue: str = ""  # in words, what else than a name it opens
    is_queue: Callable[[Any], bool] = lambda where: False
    options: tuple[str, ...] = ()  # the keywords of `Engine` that it takes


class ArrayFamily(NamedTuple):
    """Arrays that one module's `LIBRARY` knows."""

    name: str
    module: str
    classes: tuple[str, ...]  # each as its top-level package and its own name: "numpy.ndarray"
    adopts: Callable[[Any], bool] = lambda array: False  # an array of another library that it can view without a copy


ENGINES: dict[str, EngineFamily] = {}
ARRAYS: dict[str, ArrayFamily] = {}


def register(*families: EngineFamily | ArrayFamily) -> None:
    for family in families:
        if isinstance(family, EngineFamily):
            ENGINES[family.name] = family
        else:
            ARRAYS[family.name] = family


def load(family: EngineFamily | ArrayFamily) -> Any:
    with uninterrupted():
        return importlib.import_module(family.module)


def engine_names() -> list[str]:
    """Most wanted first."""
    ranks = {name: rank for family in ENGINES.values() for name, rank in family.ranks.items()}
    return sorted(ranks, key=ranks.__getitem__)


def engine_family(where: Any) -> EngineFamily:
    """The one that opens this name, queue or stream."""
    is_name = isinstance(where, str)
    for family in ENGINES.values():
        if where in (family.name, *family.ranks) if is_name else family.is_queue(where):
            return family
    if is_name:
        names = ", ".join(map(repr, dict.fromkeys([*engine_names(), *ENGINES])))
        raise ValueError(f"no engine is called {where!r}; expected one of {names}")
    queues = ", ".join(family.queue for family in ENGINES.values() if family.queue)
    raise TypeError(f"expected {queues} or an engine's name, got {where!r}")


def array_family(kind: type) -> ArrayFamily | None:
    """The one whose library defines this class, or a base of it."""
    names = {f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__}
    return next((family for family in ARRAYS.values() if names.intersection(family.classes)), None)
