"""Decides whether a call of a library's function is recorded, or made."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from inspect import signature
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from gpudnn.graph.forms import NotLazy
from gpudnn.graph.library import arithmetic, making, reductions, shaping  # noqa: F401  (they fill the table)
from gpudnn.graph.library.table import FUNCTIONS
from gpudnn.graph.trace import Trace
from gpudnn.graph.ufuncs import ufunc_of
from gpudnn.kernels.math.ops import UFUNCS

_SPECIAL = {"numpy": "scipy.special", "dpnp": "dpnp.scipy.special", "cupy": "cupyx.scipy.special"}
_SPECIAL_NAMES = ("erf", "erfc", "expit", "ndtr")
ARRAY_LIBRARIES = frozenset(_SPECIAL)
# What recording raises for arguments that it cannot take. The library then takes them, or raises its own error.
REFUSALS = (NotLazy, TypeError, ValueError, IndexError, AttributeError)


class Recorder(NamedTuple):
    package: str
    name: str
    record: Callable[..., Any]


def attempt(trace: Trace, record: Any, name: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Record a call if that can be done, and else make it."""
    try:
        return record(trace, *arguments, **keywords)
    except REFUSALS as refusal:
        reason = f"{name}: {refusal}"
    return trace.eagerly(reason, function, *arguments, **keywords)


def _find(function: Any) -> tuple[str, str] | None:
    for package, special in _SPECIAL.items():
        places = [(package, *name.rpartition(".")[::2], name) for name in (*FUNCTIONS, *UFUNCS)]
        for top, inner, own, name in places + [(special, "", name, name) for name in _SPECIAL_NAMES]:
            module = sys.modules.get(f"{top}.{inner}" if inner else top)
            if module and vars(module).get(own) is function:
                return package, name
    return None


@lru_cache(1024)
def _recorder(function: Any, method: str) -> Recorder | None:
    if (found := _find(function)) is None:
        return None
    package, name = found
    if name in FUNCTIONS:
        return None if method else Recorder(package, name, FUNCTIONS[name])
    if method == "reduce" and name in reductions.REDUCING_UFUNCS:
        return Recorder(package, f"{name}.reduce", partial(reductions.record_reduce, name))
    record: Any = {"": arithmetic.record_ufunc, "outer": arithmetic.record_outer}.get(method)
    return record and Recorder(package, name, partial(record, ufunc_of(UFUNCS[name], function)))


def recorder_of(function: Any) -> Recorder | None:
    if hasattr(owner := getattr(function, "__self__", None), "nin"):  # a method of a ufunc
        return _recorder(owner, function.__name__)
    return _recorder(function, "") if type(function) is not MethodType and function.__hash__ is not None else None


@lru_cache(1024)
def _binds(function: Any, count: int, *keywords: str) -> bool:
    """Whether this version of the library takes such arguments."""
    try:
        found = signature(function)
        found.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    except ValueError:  # it does not tell
        return True
    return {*keywords} <= {*found.parameters, "out", "constant_values"}  # which ufuncs and `pad` may not name


def call_library(trace: Trace, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """NumPy's functions also stand for those of a library that takes them over, as CuPy does."""
    recorder, library = recorder_of(function), trace.library
    if recorder is None:
        reason = f"{getattr(function, '__name__', 'a function')} is not recorded"
        return trace.eagerly(reason, function, *arguments, **keywords)
    package, name, record = recorder
    is_ours = package == getattr(library.namespace, "__name__", None)
    is_taken_over = package == "numpy" and getattr(library.array_class, "__array_ufunc__", None)
    if not ((is_ours or is_taken_over) and _binds(function, len(arguments), *keywords)):
        return trace.eagerly(f"{package}.{name} is not recorded for these arrays", function, *arguments, **keywords)
    return attempt(trace, record, name, function, *arguments, **keywords)


def call_without_lazy_arrays(trace: Any, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if function is np.errstate or function is np.seterr:
        if "raise" in (*arguments, *keywords.values()):
            trace.stop("NumPy is to raise floating-point errors")
        return function(*arguments, **keywords)
    recorder = recorder_of(function)
    if recorder and recorder.package == trace.library.namespace.__name__:
        noticed = [*map(trace.notice, arguments)]
        if recorder.name in making.MAKERS or trace.lazy_class in map(type, noticed):
            return call_library(trace, function, noticed, keywords)
    return trace.eagerly("it is not recorded", function, *arguments, **keywords)
