"""The functions outside a sandbox that are known to depend on their arguments alone, and to change nothing else."""

from __future__ import annotations

import builtins
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial, reduce
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import Quant
from gpudnn.descriptors.types import DataType
from gpudnn.graph.binding.library_steps import REPEATABLE
from gpudnn.graph.binding.rehearsal import Rehearsal
from gpudnn.graph.binding.script import Doubt, Script
from gpudnn.graph.binding.stand_ins import StandIn
from gpudnn.graph.binding.varying import FIXED_NUMBERS, Varying, derived, is_number
from gpudnn.graph.eager import FEW
from gpudnn.graph.library.dispatch import ARRAY_LIBRARIES, call_library, recorder_of
from gpudnn.graph.library.making import MAKERS
from gpudnn.graph.namespaces import package_of
from gpudnn.graph.trace import Traced

# These use their arguments only through operators, which the sandbox's values answer for or refuse.
_BUILTINS = "abs all any bool complex dict enumerate filter float int iter len list map max min next pow"
_BUILTINS += " range reversed round slice sorted str sum tuple zip"
_OPERATORS = "add sub mul truediv floordiv mod pow neg matmul and_ or_ xor lt le gt ge eq ne index getitem itemgetter"
_AS_THEY_ARE = [
    *map(vars(builtins).get, _BUILTINS.split()),
    *map(vars(operator).get, _OPERATORS.split()),
    *(x for x in vars(itertools).values() if getattr(x, "__module__", None) == "itertools"),
    *FIXED_NUMBERS,
    *(reduce, partial, np.dtype, np.ndarray, np.floating, np.integer, np.number, Quant),
]
_HARMLESS = frozenset(map(id, [*_AS_THEY_ARE, None, ..., True, False]))
# Beside the ufuncs, the functions that a trace records, and those that are `REPEATABLE`.
_OF_CONSTANTS = "arange linspace logspace geomspace eye identity tri diag indices hanning hamming blackman"
_OF_CONSTANTS += " finfo iinfo result_type promote_types issubdtype broadcast_shapes"
_GPUDNN_MODULES = {f"api.{name}" for name in ("functions", "reductions", "shaping", "gradients", "attention")}
_GPUDNN_MODULES |= {"post", "math", "ndimage.linear"}  # whose sibling may warn


def is_harmless(x: Any) -> bool:
    """Whether the function may have the thing itself, which it cannot change."""
    return id(x) in _HARMLESS or type(x) is DataType or (issubclass(type(x), np.dtype) and x.names is None)


def as_float(x: Any = 0.0, /) -> Any:
    """In place of `float`, whose result could not be followed."""
    return (
        x._read("float", float)
        if issubclass(type(x), Traced)
        else derived(float, x)
        if type(x) is Varying
        else float(x)
    )


def _is_libraries(function: Any) -> bool:
    if type(function) is not np.ufunc and package_of(function) not in ARRAY_LIBRARIES | {"cupyx", "builtins"}:
        return False
    if recorder_of(function):
        return True
    modules = [vars(sys.modules[name]) for name in ARRAY_LIBRARIES if name in sys.modules]
    return any(names.get(name) is function for names in modules for name in (*_OF_CONSTANTS.split(), *REPEATABLE))


def _leaves(x: Any) -> Iterator[Any]:
    if type(x) in (list, tuple, dict):
        for item in x.values() if type(x) is dict else x:
            yield from _leaves(item)
    else:
        yield x


def _errstate(**settings: str) -> Any:
    """A rehearsal raises NumPy's errors, so one that ends has had none to ignore. Kernels report none."""
    if not set(settings.values()) <= {"ignore", "warn"} or not settings.keys() <= {"all", *np.geterr()}:
        raise Doubt("NumPy is to report floating-point errors")
    return nullcontext()


def pure_call(function: Any, trace: Rehearsal, script: Script) -> Callable[..., Any] | None:
    """What to call in its place, if it is one of those functions."""

    def on_numbers(*arguments: Any, **keywords: Any) -> Any:
        varies = Varying in map(type, arguments) and all(map(is_number, arguments)) and not keywords
        return derived(function, *arguments) if varies else function(*arguments, **keywords)

    def on_arrays(*arguments: Any, **keywords: Any) -> Any:
        kinds, recorder = {*map(type, _leaves((arguments, keywords)))}, recorder_of(function)
        if StandIn in kinds:
            raise Doubt("it passes an object to the library")
        if any(issubclass(kind, Traced) for kind in kinds) and not (recorder and recorder.name in MAKERS):
            return call_library(trace, function, arguments, keywords)
        if trace.library.namespace is not np:
            is_default = partial(trace.library.is_default, trace.engine)
            script.require_same(f"{script.constant(is_default)}()", is_default())
        if recorder and recorder.name in MAKERS and recorder.package == trace.library.namespace.__name__:
            return call_library(trace, function, arguments, keywords)
        result = on_numbers(*arguments, **{name: trace.real_places.get(id(x), x) for name, x in keywords.items()})
        if type(result) in (np.finfo, np.iinfo):
            return StandIn(type(result), get=result.__getattribute__)
        is_new = trace.takes(result) and type(result) not in kinds
        return trace.adopt(result) if is_new and (type(result) is not np.ndarray or result.size > FEW) else result

    if function is vars(trace.library.namespace).get("get_array_module"):  # CuPy's
        return lambda x: x.__array_namespace__()
    if function is np.errstate:
        return _errstate
    if type(function) is BuiltinFunctionType and function.__self__ is math:
        return on_numbers
    if type(function) is FunctionType and str(function.__module__).startswith("gpudnn."):
        is_public = not function.__name__.startswith("_") and function.__module__[7:] in _GPUDNN_MODULES
        return function if is_public else None
    return on_arrays if callable(function) and _is_libraries(function) else None
