"""`fuse`: run a function of arrays as a few fused kernels, with the meaning that it has without them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from types import FunctionType
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.errors import CannotCompile
from gpudnn.graph.fusing import Fusing, Tree
from gpudnn.graph.namespaces import rebound, substitute
from gpudnn.graph.trace import Traced, is_describable, map_tree
from gpudnn.runtime import registry
from gpudnn.runtime.arrays import Tensor, inspect
from gpudnn.runtime.engine import Engine
from gpudnn.runtime.observers import RECORDER
from gpudnn.runtime.runner import copier
from gpudnn.runtime.untraced import untraced

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
_DEEPEST = 4  # levels of containers and attributes in which a lazy array that outlives its call is replaced


class Fused(Protocol[P, R]):
    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R: ...

    def explain(self, *arguments: P.args, **keywords: P.kwargs) -> str: ...


@cache
def _is_lazy_class(kind: Any) -> bool:
    """Whether arrays of exactly this class can be lazy. A subclass may mean anything by an operator."""
    family = registry.array_family(kind)
    library = family and registry.load(family).LIBRARY
    return bool(library and library.namespace and library.array_class is kind)


def _first_array(values: Any) -> Any:
    for x in values:
        kind: Any = type(x)
        if kind in (tuple, list, dict) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            if (x := _first_array(x.values() if kind is dict else x)) is not None:
                return x
        elif issubclass(kind, Traced):
            return _first_array([x._trace.real(x, "another fused function")])
        elif (_is_lazy_class(kind) and is_describable(x)) or (
            kind is Tensor and _is_lazy_class(cast(Any, type(x.raw)))
        ):
            return x
    return None


@cache
def _compiles(engine: Engine) -> bool:
    try:
        return bool(copier(engine, Desc((2,)), Desc((2,))).program)
    except CannotCompile:
        return False


def _replace_lazy(holder: Any, depth: int = _DEEPEST) -> Any:
    """Put the library's own arrays in place of lazy ones that a function has left in an object."""
    if isinstance(holder, Traced):
        return holder._trace.real(holder, "")
    kind = type(holder)
    if depth and kind is tuple and any(isinstance(x, Traced) for x in holder):
        return tuple(_replace_lazy(x, depth - 1) for x in holder)
    if depth and kind is FunctionType:
        for cell in holder.__closure__ or ():
            with suppress(ValueError):  # it is not assigned yet
                cell.cell_contents = _replace_lazy(cell.cell_contents, depth - 1)
        names = holder.__globals__
        names.update(
            {name: _replace_lazy(names[name], depth - 1) for name in holder.__code__.co_names if name in names}
        )
    elif depth and not isinstance(holder, type | type(np)):
        items = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", None)
        pairs = enumerate(items) if isinstance(items, list) else items.items() if isinstance(items, dict) else ()
        for key, value in list(pairs):
            if (found := _replace_lazy(value, depth - 1)) is not value:
                items[key] = found  # type: ignore[index]
    return holder


def _write_back(original: Any, given: Any, trace: Fusing) -> None:
    """The function got a copy of each list or dict that holds arrays, and may have changed it."""
    if given is not original and type(original) in (list, dict):
        changed = trace.unwrapped(given)
        pairs = zip(*((x.items() if type(x) is dict else enumerate(x)) for x in (original, changed)), strict=False)
        if len(changed) != len(original) or any(a[0] != b[0] or a[1] is not b[1] for a, b in pairs):
            original.clear()
            (original.update if type(original) is dict else original.extend)(changed)


def _copied(x: Any) -> Any:
    kind: Any = type(x)
    return x.copy("K") if _is_lazy_class(kind) else x


def _run(function: Any, trees: dict[Any, Tree], arguments: Any, keywords: Any, log: list[str] | None = None) -> Any:
    if (outer := RECORDER.get()) is not None:  # it becomes part of the function that called it
        return (
            rebound(function)(*map(substitute, arguments), **keywords)
            if outer.thread
            else function(*arguments, **keywords)
        )
    example = _first_array(arguments)
    if example is None and (example := _first_array(keywords.values())) is None:
        return function(*arguments, **keywords)
    leader = inspect(example)
    if not _compiles(leader.engine) or (leader.library.namespace is np and "raise" in np.geterr().values()):
        return function(*arguments, **keywords)

    key = leader.engine, leader.library
    trace = Fusing(example, leader, trees.get(key) or trees.setdefault(key, Tree()))
    trace.log, trace.package = log, (function.__module__ or "").partition(".")[0]
    token, copies = RECORDER.set(trace), list[tuple[Any, Any]]()

    def argument(x: Any) -> Any:
        lazy = trace.argument(x)
        return substitute(x) if lazy is x and (callable(x) or type(x) is type(np)) else lazy

    try:
        lazy_arguments, lazy_keywords = (
            map_tree(arguments, argument, copies),
            keywords and map_tree(keywords, argument, copies),
        )
        result = rebound(function)(*lazy_arguments, **lazy_keywords)
    finally:
        RECORDER.reset(token)
        trace.close()
        for original, given in copies:
            _write_back(original, given, trace)
    result = trace.unwrapped(result)
    lazy_arguments = lazy_keywords = copies = given = None  # type: ignore[assignment]
    if any(storage() for storage in trace.storages):
        _replace_lazy([function, result, *arguments, *keywords.values()])
    return result


def fuse(function: Callable[P, R]) -> Fused[P, R]:
    """Run `function` on lazy arrays, and compute what it does to them in as few kernels as possible.

    Its Python runs on every call. Operators and the functions of NumPy, dpnp and CuPy keep their library's meaning.
    Whatever cannot be fused computes what is pending, runs in that library, and goes on.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, got {function!r}")
    trees: dict[Any, Tree] = {}

    @wraps(function)
    def fused(*arguments: Any, **keywords: Any) -> Any:
        return _run(function, trees, arguments, keywords)

    def explain(*arguments: Any, **keywords: Any) -> str:
        """Call it on copies of the arrays, and list the kernels, what each fused, and what made it compute early."""
        log: list[str] = []
        arguments, keywords = map_tree((arguments, keywords), _copied)
        _run(function, trees, arguments, keywords, log)
        return "\n".join(log) or "nothing is fused"

    entry: Any = untraced(fused)
    entry.explain = untraced(explain)
    return cast("Fused[P, R]", entry)
