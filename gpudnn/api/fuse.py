"""`fuse`: run a function of arrays as a few fused kernels, with the meaning that it has without them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from functools import cache, wraps
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from types import FunctionType, ModuleType
from typing import Any, ParamSpec, Protocol, TypeVar, cast
from weakref import ref

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.errors import CannotCompile
from gpudnn.graph.containers import PLAIN, Copy, is_record, map_tree, replace_within
from gpudnn.graph.fusing import Fusing, Tree
from gpudnn.graph.library.dispatch import ARRAY_LIBRARIES
from gpudnn.graph.namespaces import StandIn, call, is_opaque, package_of
from gpudnn.graph.trace import Traced, is_describable
from gpudnn.runtime import registry
from gpudnn.runtime.arrays import Tensor, inspect
from gpudnn.runtime.engine import Engine
from gpudnn.runtime.observers import RECORDER
from gpudnn.runtime.runner import copier
from gpudnn.runtime.untraced import untraced

P = ParamSpec("P")
R = TypeVar("R", covariant=True)


class Fused(Protocol[P, R]):
    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def explain(self, *arguments: P.args, **keywords: P.kwargs) -> str: ...


@cache
def _is_lazy_class(kind: Any) -> bool:
    """Whether arrays of exactly this class can be lazy. A subclass may mean anything by an operator."""
    family = registry.array_family(kind)
    library = family and registry.load(family).LIBRARY
    return bool(library and library.namespace and library.array_class is kind)


def _can_be_lazy(x: Any) -> bool:
    kind: Any = type(x)
    return is_describable(x) if _is_lazy_class(kind) else kind is Tensor and _can_be_lazy(x.raw)


def _within(values: Any) -> Iterator[Any]:
    """The arrays in containers and objects, and the modules of array libraries."""
    found: list[Any] = []

    def note(x: Any) -> Any:
        found.append(x._trace.real(x, "another fused function") if isinstance(x, Traced) else x)
        return x if is_opaque(x) else None

    replace_within(values, note, set(), depth=3)
    return (x for x in found if _can_be_lazy(x) or (type(x) is ModuleType and x.__name__ in ARRAY_LIBRARIES))


def _example(function: Any, arguments: tuple[Any, ...]) -> Any:
    """An array that decides where the function runs. NumPy's often serve as tables beside those of a device."""
    host, modules = None, []
    for x in arguments:
        if type(x) not in PLAIN and (host is None or type(x) is not np.ndarray):
            for found in (x,) if _can_be_lazy(x) else _within((x,)):
                if type(found) is ModuleType:
                    modules.append(found)
                elif type(found) is np.ndarray:
                    host = found
                else:
                    return found
    if host is not None or any(hasattr(type(x), "__dlpack__") for x in arguments):  # as torch's tensors have
        return host
    candidates = [*modules, *_within((function,))]
    best = min(candidates, key=lambda x: (x is np or type(x) is np.ndarray, type(x) is ModuleType), default=None)
    return best.empty(0) if type(best) is ModuleType else best


@cache
def _compiles(engine: Engine) -> bool:
    try:
        return bool(copier(engine, Desc((2,)), Desc((2,))).program)
    except CannotCompile:
        return False


def _made_real(holder: Any, originals: dict[int, Any]) -> Any:
    """Put the library's own arrays in place of lazy ones, and the caller's containers in place of their copies."""

    def real(x: Any) -> Any:
        if isinstance(x, Traced):
            return x._trace.real(x, "")
        if issubclass(type(x), StandIn):
            return x.__wrapped__
        return originals.get(id(x)) if type(x) in (list, dict) else x if is_opaque(x) else None

    return replace_within(holder, real, set())


def _write_back(copies: dict[int, Copy]) -> dict[int, Any]:
    """Returns each original by the identity of its copy, which is dropped."""
    originals = {id(x.copy): x.original for x in copies.values()}
    for each in copies.values():
        if each.is_changed:
            each.write_back()
            _made_real(each.original, originals)
    copies.clear()
    return originals


def _copied(x: Any) -> Any:
    kind: Any = type(x)
    if is_record(x):
        vars(x := copy(x)).update(map_tree(vars(x), _copied))
    return x.copy("K") if _is_lazy_class(kind) else x


def _run(function: Any, trees: dict[Any, Tree], arguments: Any, keywords: Any, log: list[str] | None = None) -> Any:
    if RECORDER.get() is not None:  # it becomes part of the function that called it
        return call(function, arguments, keywords)
    if (example := _example(function, (*arguments, *keywords.values()))) is None:
        return function(*arguments, **keywords)
    leader = inspect(example)
    if not _compiles(leader.engine) or (leader.library.namespace is np and "raise" in np.geterr().values()):
        return function(*arguments, **keywords)

    key = leader.engine, leader.library
    trace = Fusing(example, leader, trees.get(key) or trees.setdefault(key, Tree()))
    trace.log, trace.package = log, package_of(function)
    result, token = None, RECORDER.set(trace)
    try:
        result = call(function, [*map(trace.argument, arguments)], keywords and trace.argument(keywords))
    finally:
        RECORDER.reset(token)
        trace.stop()
        originals = trace.copies and _write_back(trace.copies)
        result = _made_real(result, originals)
        if any(map(ref.__call__, trace.storages)):  # it has left a lazy array somewhere
            _made_real((function, arguments, keywords), originals)
    return result


def fuse(function: Callable[P, R]) -> Fused[P, R]:
    """Run `function` on lazy arrays, and compute what it does to them in as few kernels as possible.

    Its Python runs on every call. Operators and the functions of NumPy, dpnp and CuPy keep their library's meaning.
    Whatever cannot be fused computes what is pending, runs in that library, and goes on.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, got {function!r}")
    trees: dict[Any, Tree] = {}
    runs_later = isgeneratorfunction(function) or iscoroutinefunction(function) or isasyncgenfunction(function)

    @wraps(function, updated=() if type(function) is not FunctionType else ["__dict__"])
    def fused(*arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords) if runs_later else _run(function, trees, arguments, keywords)

    def explain(*arguments: Any, **keywords: Any) -> str:
        """Call it on copies of the arrays, and list the kernels, what each fused, and what made it compute early."""
        log: list[str] = []
        arguments, keywords = map_tree((arguments, keywords), _copied)
        _run(function, trees, arguments, keywords, log)
        return "\n".join(log) or "nothing is fused"

    entry: Any = untraced(fused)
    entry.explain = untraced(explain)
    return cast("Fused[P, R]", entry)
