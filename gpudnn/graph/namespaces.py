"""Lets a traced function call dpnp's functions, which have no dispatch protocol, without patching any module.

The function runs with stand-ins for the modules, functions and objects that its variables name. So do the user's own
functions and methods that it reaches through them. Other packages' functions get the library's own arrays.
"""

from __future__ import annotations

import builtins
import sys
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gpudnn.graph.bytecode import Usage, usage
from gpudnn.graph.containers import PLAIN, is_record, map_tree, variables
from gpudnn.graph.library.dispatch import ARRAY_LIBRARIES, call_library, call_without_lazy_arrays
from gpudnn.graph.trace import Trace, Traced
from gpudnn.runtime.observers import RECORDER

_LEFT_ALONE = sys.stdlib_module_names - {"__main__"} | {"gpudnn"}


def package_of(thing: Any) -> str:
    if type(thing) is FunctionType:  # a decorator may have given it another `__module__`
        name = thing.__globals__.get("__name__", "")
    else:
        name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(type(thing).__module__ if name is None else name).partition(".")[0]


def _is_users(function: Any, trace: Trace | None) -> bool:
    if type(function) is not FunctionType or trace is None:
        return False
    package = package_of(function)
    is_installed = "-packages" in function.__code__.co_filename and package != trace.package
    return not (is_installed or package in _LEFT_ALONE or package in ARRAY_LIBRARIES)


class StandIn:
    """It passes for its `__wrapped__` in all but `is` and `type`."""

    __wrapped__: Any

    def __init__(self, wrapped: Any) -> None:
        object.__setattr__(self, "__wrapped__", wrapped)

    __class__: Any = property(lambda self: type(self.__wrapped__))

    def __getattr__(self, name: str) -> Any:
        return substitute(getattr(self.__wrapped__, name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __eq__(self, other: Any) -> bool:
        return bool(self.__wrapped__ == (other.__wrapped__ if issubclass(type(other), StandIn) else other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return getattr, (SimpleNamespace(it=self.__wrapped__), "it")


class _Module(StandIn):
    def __getattr__(self, name: str) -> Any:
        value = getattr(self.__wrapped__, name)
        found = _Foreign(value) if value is np.errstate else substitute(value)
        if package_of(self.__wrapped__) in ARRAY_LIBRARIES and type(found) in (_Foreign, _Module):
            vars(self)[name] = found
        return found


class _Foreign(StandIn):
    """Another package's function."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        function = self.__wrapped__
        for x in arguments:
            if isinstance(x, Traced):
                return call_library(x._trace, function, arguments, keywords)
        found: list[Traced] = []
        map_tree((arguments, keywords), lambda x: found.append(x) if isinstance(x, Traced) else None)
        if found:
            return call_library(found[0]._trace, function, arguments, keywords)
        trace = RECORDER.get()
        if trace is None or trace.is_frozen:  # in a capture, a new array is a constant that the function may go on with
            return function(*arguments, **keywords)
        return call_without_lazy_arrays(trace, function, arguments, keywords)


class _Own(StandIn):
    """One of the user's functions or methods."""

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return call(self.__wrapped__, arguments, keywords)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class _Object:
    """For code that only calls the object and uses its attributes, and so cannot tell the difference."""

    __slots__ = ("parts",)

    def __init__(self, wrapped: Any, used: Usage) -> None:
        object.__setattr__(self, "parts", (wrapped, used))

    def __getattribute__(self, name: str) -> Any:
        wrapped, used = _parts(self)
        member: Any = getattr(type(wrapped), name, None)
        getter: Any = type(member) is property and member.fget
        if _is_users(getter, RECORDER.get()):
            return substitute(call(getter, (wrapped,), {}), f".{name}", used)
        return substitute(getattr(wrapped, name), f".{name}", used)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_parts(self)[0], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_parts(self)[0], name)

    def __getitem__(self, key: Any) -> Any:
        """In `layers[0](x)`, the bytecode marks `layers` as called."""
        return substitute(_parts(self)[0][key])

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return call(_parts(self)[0], arguments, keywords)


def _parts(stand_in: _Object) -> Any:
    return object.__getattribute__(stand_in, "parts")


@lru_cache(1024)
def _stand_in(thing: Any) -> Any:
    """For a module, or a function that is not the user's own."""
    if package_of(thing) in _LEFT_ALONE:
        return thing
    return _Module(thing) if isinstance(thing, ModuleType) else _Foreign(thing)


def substitute(value: Any, name: str = "", used: Usage | None = None) -> Any:
    """What a traced function finds in place of a value. With `used`, that is of the variable or attribute `name`."""
    kind = type(value)
    if kind is ModuleType:
        return _stand_in(value)
    if kind in PLAIN or issubclass(kind, (StandIn, type)) or (trace := RECORDER.get()) is None:
        return value
    if kind is trace.lazy_class and value._trace is trace:
        return value
    if kind is FunctionType:
        if id(value) not in trace.stand_ins:
            if type(value.__globals__) is _Globals or package_of(value) in _LEFT_ALONE:  # the first: made in the trace
                return value
            trace.stand_ins[id(value)] = _Own(value) if _is_users(value, trace) else _stand_in(value)
        return trace.stand_ins[id(value)]
    if kind is partial or (kind is MethodType and _is_users(value.__func__, trace)):
        return _Own(value)
    if kind in (MethodType, BuiltinFunctionType) and not isinstance(value.__self__, ModuleType | None):
        return trace.notice(value) if package_of(type(value.__self__)) in _LEFT_ALONE else _Foreign(value)
    if callable(value) and isinstance(value, Hashable) and _is_compiled(kind):
        return _stand_in(value)
    if issubclass(kind, Traced) or kind is trace.library.array_class or not (used and used.cannot_tell(name, value)):
        return trace.notice(value)
    if is_record(value) or package_of(kind) not in _LEFT_ALONE:
        return _Object(value, used)
    return trace.notice(value, is_searched=kind not in (list, deque))  # `frames.append(u)` is no use of the last frame


def is_opaque(x: Any) -> bool:
    """Whether a search for the user's arrays stops at it."""
    kind = type(x)
    if issubclass(kind, (tuple, list, dict, deque, partial, MethodType)) or is_record(x):
        return False
    package = package_of(x if kind is FunctionType else kind)
    is_installed = kind is FunctionType and "-packages" in x.__code__.co_filename
    return is_installed or package in _LEFT_ALONE or package in ARRAY_LIBRARIES or issubclass(kind, Traced)


def _is_compiled(kind: type) -> bool:
    """Whether its instances are functions, such as ufuncs."""
    return kind is BuiltinFunctionType or package_of(kind) in ARRAY_LIBRARIES | {"numba"}


class _Globals(dict[str, Any]):
    """Each lookup goes to the real ones, so none is stale."""

    __slots__ = ("real", "used")

    def __init__(self, real: dict[str, Any], used: Usage) -> None:
        self.real, self.used = real, used
        self["__name__"] = real.get("__name__")
        if used.imports:
            self["__package__"] = real.get("__package__")
            self["__builtins__"] = vars(builtins) | {"__import__": lambda *names: substitute(__import__(*names))}

    def __missing__(self, name: str) -> Any:
        return substitute(self.real[name], name, self.used)


def _closure(function: FunctionType, used: Usage, trace: Trace) -> tuple[CellType, ...]:
    cells = list(function.__closure__ or ())
    for position, (name, cell) in enumerate(zip(function.__code__.co_freevars, cells, strict=True)):
        with suppress(ValueError):  # it is not assigned yet
            value = cell.cell_contents
            if name in used.assigned_cells:
                trace.watch(value)
            elif (found := substitute(value, name, used)) is not value:
                cells[position] = CellType(found)
                trace.cells.append([cell, value, cells[position]])
    return tuple(cells)


def _refresh_cells(trace: Trace) -> None:
    """A closure that has just returned may have assigned to a variable that its callers share."""
    for entry in trace.cells:
        cell, value, twin = entry
        with suppress(ValueError):
            if cell.cell_contents is not value:
                entry[1], twin.cell_contents = cell.cell_contents, substitute(cell.cell_contents)


def _twin(function: FunctionType, used: Usage, trace: Trace) -> FunctionType:
    """The same code, whose variables give stand-ins."""
    names = function.__globals__
    if used.needs_real_globals:
        trace.watch(tuple(value for value, _ in variables(function)))
    else:
        names = _Globals(names, used)
    defaults = function.__defaults__ and tuple(map(substitute, function.__defaults__))
    closure = function.__closure__ and _closure(function, used, trace)
    twin = FunctionType(function.__code__, names, function.__name__, defaults, closure)
    twin.__qualname__ = function.__qualname__
    if function.__kwdefaults__:
        twin.__kwdefaults__ = {name: substitute(x) for name, x in function.__kwdefaults__.items()}
    return twin


def call(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """Call anything from a trace. If it is the user's own, it runs with stand-ins."""
    trace, kind = RECORDER.get(), type(function)
    if trace is None or not trace.thread:
        return function(*arguments, **keywords)
    if type(function) is MethodType:
        return call(function.__func__, (function.__self__, *arguments), keywords)
    if type(function) is partial:
        return call(function.func, (*function.args, *arguments), {**function.keywords, **keywords})
    if kind is not FunctionType and _is_users(kind.__call__, trace):
        return call(kind.__call__, (function, *arguments), keywords)
    if type(function) is not FunctionType or not _is_users(function, trace):
        is_foreign = package_of(function) not in _LEFT_ALONE
        return (_Foreign(function) if is_foreign else function)(*arguments, **keywords)
    if type(function.__globals__) is _Globals:
        return function(*arguments, **keywords)

    code, outer_cells = function.__code__, len(trace.cells)
    used, names, count = usage(code), code.co_varnames, code.co_argcount
    arguments = [
        x if type(x) is trace.lazy_class else substitute(x, names[n], used) if n < count else substitute(x)
        for n, x in enumerate(arguments)
    ]
    keywords = keywords and {name: substitute(x) for name, x in keywords.items()}
    try:
        return _twin(function, used, trace)(*arguments, **keywords)
    finally:
        del trace.cells[outer_cells:]
        _refresh_cells(trace)
