"""Lets a traced function call dpnp's functions, which have no dispatch protocol, without patching any module.

The function runs with stand-ins for the modules and functions that its variables name. So do the user's own functions
that it calls by name. Other packages' functions get the library's own arrays.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gpudnn.graph.lazy import call_library, recorder_of
from gpudnn.graph.trace import Traced, map_tree
from gpudnn.runtime.observers import RECORDER

_ARRAY_LIBRARIES = frozenset(["numpy", "dpnp", "cupy"])
LIBRARIES = _ARRAY_LIBRARIES | {"gpudnn"}
_LEFT_ALONE = sys.stdlib_module_names - {"__main__"} | {"gpudnn", "builtins"}
_PLAIN = frozenset([int, float, bool, str, tuple, list, dict, type, type(None)])
_NEED_REAL_GLOBALS = frozenset(["STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"])


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name or type(thing).__module__).partition(".")[0]


class _Function:
    """Another package's function."""

    def __init__(self, function: Any) -> None:
        _, name, _ = recorder_of(function) or (None, None, None)
        self.__wrapped__, self._makes_array = function, name in ("empty", "zeros", "ones", "full")

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        function, found = self.__wrapped__, [x for x in arguments if isinstance(x, Traced)]
        if not found:
            map_tree((arguments, keywords), lambda x: found.append(x) if isinstance(x, Traced) else None)
        if found:
            return call_library(found[0]._trace, function, *arguments, **keywords)
        trace = RECORDER.get()
        if trace and not trace.is_frozen:  # in a capture, a new array is a constant that the function may go on to use
            if self._makes_array:
                return call_library(trace, function, *arguments, **keywords)
            if function in (np.errstate, np.seterr) and "raise" in (*arguments, *keywords.values()):
                trace.stop("NumPy is to raise floating-point errors")
        return function(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return substitute(getattr(self.__wrapped__, name))

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class _Module:
    def __init__(self, module: ModuleType) -> None:
        vars(self)["__wrapped__"] = module

    def __getattr__(self, name: str) -> Any:
        module = vars(self)["__wrapped__"]
        value = getattr(module, name)
        found = _Function(value) if name == "errstate" else substitute(value)
        if _package(module) in _ARRAY_LIBRARIES and isinstance(found, _Function | _Module):
            vars(self)[name] = found
        return found

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(vars(self)["__wrapped__"], name, value)


class _Globals(dict[str, Any]):
    """Each lookup goes to the real ones, so none is stale."""

    def __init__(self, real: dict[str, Any]) -> None:
        super().__init__(
            (name, real[name]) for name in ("__name__", "__package__", "__spec__", "__builtins__") if name in real
        )
        self.real = real

    def __missing__(self, name: str) -> Any:
        return substitute(self.real[name])


@lru_cache(1024)
def _stand_in(thing: Any) -> Any:
    """For a module or a function that is not the user's own."""
    if _package(thing) in _LEFT_ALONE:
        return thing
    return _Module(thing) if isinstance(thing, ModuleType) else _Function(thing)


@lru_cache(4096)
def _takes_stand_ins(code: CodeType) -> bool:
    """Not if it needs the variables themselves, as to assign to them."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in _NEED_REAL_GLOBALS or instruction.argval in ("globals", "eval", "exec"):
            return False
    return all(_takes_stand_ins(x) for x in code.co_consts if isinstance(x, CodeType))


@lru_cache(4096)
def _assigned_cells(code: CodeType) -> frozenset[str]:
    own = {x.argval for x in dis.get_instructions(code) if x.opname in ("STORE_DEREF", "DELETE_DEREF")}
    return frozenset(own.union(*(_assigned_cells(x) for x in code.co_consts if isinstance(x, CodeType))))


def _is_users(function: FunctionType) -> bool:
    trace, package = RECORDER.get(), _package(function)
    is_installed = "-packages" in function.__code__.co_filename and package != getattr(trace, "package", None)
    return not (is_installed or package in _LEFT_ALONE or package in LIBRARIES)


def _cell(cell: CellType) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # it is not assigned yet
        return cell
    # A function that refers to itself must not be bound again before it is called.
    is_own = type(value) is FunctionType and _is_users(value)
    found = partial(_call_rebound, value) if is_own else substitute(value)
    return cell if found is value else CellType(found)


def _call_rebound(function: FunctionType, *arguments: Any, **keywords: Any) -> Any:
    return rebound(function)(*arguments, **keywords)


def rebound(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same code, whose variables give stand-ins."""
    if isinstance(function, MethodType):
        return MethodType(rebound(function.__func__), function.__self__)
    if isinstance(function, partial):
        return partial(substitute(function.func), *map(substitute, function.args), **function.keywords)
    if not isinstance(function, FunctionType):
        return function
    code, names, closure = function.__code__, function.__globals__, function.__closure__
    if type(names) is _Globals:
        return function
    if closure:
        assigned = _assigned_cells(code)
        closure = tuple(
            [x if name in assigned else _cell(x) for name, x in zip(code.co_freevars, closure, strict=True)]
        )
    defaults = function.__defaults__ and tuple(map(substitute, function.__defaults__))
    twin = FunctionType(code, _Globals(names) if _takes_stand_ins(code) else names, None, defaults, closure)
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
    return twin


def substitute(value: Any) -> Any:
    """What a traced function finds in place of the value of a variable."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is ModuleType:
        return _stand_in(value)
    if kind is FunctionType:
        return rebound(value) if _is_users(value) else _stand_in(value)
    if kind is partial or (kind is MethodType and type(value.__func__) is FunctionType and _is_users(value.__func__)):
        return rebound(value)
    if isinstance(value, Traced | type | _Function | _Module):
        return value
    if callable(value):
        is_function = kind is BuiltinFunctionType or _package(kind) in _ARRAY_LIBRARIES or hasattr(value, "py_func")
        is_method = kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None)
        return _stand_in(value) if is_function and not is_method and isinstance(value, Hashable) else value
    trace = RECORDER.get()
    return trace.notice(value) if trace else value
