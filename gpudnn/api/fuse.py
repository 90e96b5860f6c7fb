"""`fuse`: run a function of arrays as a few fused kernels, with the meaning that it has without them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from functools import cache, wraps
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from sys import gettrace
from types import FunctionType, ModuleType
from typing import Any, ParamSpec, Protocol, TypeVar, cast
from weakref import ref

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.errors import CannotCompile
from gpudnn.graph import namespaces
from gpudnn.graph.binding.bound_calls import BoundCalls, Invocation, rehearse
from gpudnn.graph.binding.rehearsal import numpy_raises
from gpudnn.graph.binding.sandbox import FUSED
from gpudnn.graph.containers import PLAIN, Copy, is_record, map_tree, replace_within
from gpudnn.graph.fusing import Fusing, Tree
from gpudnn.graph.library.dispatch import ARRAY_LIBRARIES
from gpudnn.graph.namespaces import StandIn, is_opaque, package_of
from gpudnn.graph.trace import Traced, is_describable
from gpudnn.runtime import registry
from gpudnn.runtime.arrays import Tensor, inspect
from gpudnn.runtime.engine import Engine
from gpudnn.runtime.observers import OBSERVERS, RECORDER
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


def _trace(call: Invocation, log: list[str] | None = None) -> Any:
    """Run the function's Python on lazy arrays."""
    function, arguments, keywords, example, leader, tree = call
    trace = Fusing(example, leader, tree)
    trace.log, trace.package = log, package_of(function)
    result, token = None, RECORDER.set(trace)
    try:
        result = namespaces.call(function, [*map(trace.argument, arguments)], keywords and trace.argument(keywords))
    finally:
        RECORDER.reset(token)
        trace.stop()
        originals = trace.copies and _write_back(trace.copies)
        result = _made_real(result, originals)
        if any(map(ref.__call__, trace.storages)):  # it has left a lazy array somewhere
            _made_real((function, arguments, keywords), originals)
    return result


def _is_watched() -> bool:
    """Whether something would miss the function's Python: gpudnn's observers, another trace, or a debugger."""
    return bool(OBSERVERS.get() or RECORDER.get() or gettrace())


class _Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._trees, self.bound_calls = function, dict[Any, Tree](), BoundCalls()
        self._runs_later = any(x(function) for x in (isgeneratorfunction, iscoroutinefunction, isasyncgenfunction))

    def _call(self, arguments: Any, keywords: Any) -> Invocation | None:
        """None if it must run unfused."""
        if self._runs_later or (example := _example(self._function, (*arguments, *keywords.values()))) is None:
            return None
        leader = inspect(example)
        if not _compiles(leader.engine) or (leader.library.namespace is np and numpy_raises()):
            return None
        key = leader.engine, leader.library
        tree = self._trees.get(key) or self._trees.setdefault(key, Tree())
        return Invocation(self._function, arguments, keywords, example, leader, tree)

    def run(self, arguments: Any, keywords: Any) -> Any:
        if RECORDER.get() is not None and not self._runs_later:  # it becomes part of the function that called it
            return namespaces.call(self._function, arguments, keywords)
        if (call := self._call(arguments, keywords)) is None:
            return self._function(*arguments, **keywords)
        found = None if _is_watched() else self.bound_calls.learn(call)
        return found[0] if found else _trace(call)

    def explain(self, /, *arguments: Any, **keywords: Any) -> str:
        """List the kernels, what each fused, and what makes it compute early or run its Python on every call.

        Where that Python cannot be skipped, it is run on copies of the arrays.
        """
        if (call := self._call(*map_tree((arguments, keywords), _copied))) is None:
            return "nothing is fused"
        bound, log = rehearse(call)
        if bound is None:
            reasons = [f"its Python runs on every call: {reason}" for reason in log]
            _trace(call, log := [])
            log += reasons if log and not any(line.startswith("computed early") for line in log) else []
        return "\n".join(log) or "nothing is fused"


def fuse(function: Callable[P, R]) -> Fused[P, R]:
    """Run `function` on lazy arrays, and compute what it does to them in as few kernels as possible.

    Operators and the functions of NumPy, dpnp and CuPy keep their library's meaning. Whatever cannot be fused computes
    what is pending, runs in that library, and goes on. Its Python is skipped only where nothing could tell.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, got {function!r}")
    own = _Function(function)
    known = own.bound_calls.known

    @wraps(function, updated=() if type(function) is not FunctionType else ["__dict__"])
    def fused(*arguments: Any, **keywords: Any) -> Any:
        if not _is_watched():
            for bound in known:
                if found := bound(arguments, keywords):
                    return found[0]
        return own.run(arguments, keywords)

    entry: Any = untraced(fused)
    entry.explain = untraced(own.explain)
    FUSED.add(entry)
    return cast("Fused[P, R]", entry)
