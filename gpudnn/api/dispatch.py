"""Runs a function's call: as one that is bound, or else by finding its primitive and allocating what it returns."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.errors import CannotCompile
from gpudnn.descriptors.numbers import Number
from gpudnn.ops import Op
from gpudnn.ops.operands import exactly, frozen, map_operands
from gpudnn.planning.binding import bind, operand_names, plan_key
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import Tensor, inspect, lowest_address, read_bytes
from gpudnn.runtime.engine import Data, Engine
from gpudnn.runtime.observers import IS_COMPARING, RECORDER
from gpudnn.runtime.timeline import PYTHON, spending
from gpudnn.runtime.toolchain import Recent
from gpudnn.runtime.untraced import is_traced, outside_trace

_PRIMITIVES = Recent(1024)
_BOUND = Recent(1024)  # lists of bound calls, by their kind of op and the shape of their first operand
_warned: set[str] = set()


def call(kind: type[Op], arguments: dict[str, Any]) -> Any:
    """`arguments` are a function's: those of its op, with arrays for descriptors, and `out` and `impl`."""
    if is_traced():
        return outside_trace(call)(kind, arguments)
    try:  # the index only has to keep the lists short
        index = kind, getattr(arguments[kind.operands[0] if kind.operands else "out"], "shape", None)
        known = _BOUND.find(index, ())
    except (TypeError, RuntimeError):  # a ragged or symbolic tensor
        index, known = (kind, None), ()
    for bound in known:
        if (results := bound(arguments, ())) is not None:
            return results
    return _general_call(kind, arguments, index)


@spending(PYTHON)
def _general_call(kind: type[Op], arguments: dict[str, Any], index: Any) -> Any:
    arrays: dict[str, Data] = {}
    numbers: dict[str, Number] = {}

    def describe(name: str, operand: Any) -> Any:
        if issubclass(type(operand), Number):
            return numbers.setdefault(name, operand)
        if issubclass(type(operand), str) or callable(operand):
            return operand  # for the op to refuse
        return arrays.setdefault(name, inspect(operand)).desc

    options = {name: frozen(x) for name, x in arguments.items() if name not in kind.operands and name != "out"}
    operands = {name: map_operands(name, arguments[name], describe) for name in kind.operands}
    out, impl = arguments["out"], options.pop("impl", None)
    if out is not None:
        options["dst"] = describe("dst", out)
        if (
            issubclass(type(out), np.ndarray) and arrays["dst"].owner is not out and out.flags.writeable
        ):  # no Desc fits it
            if (recorder := RECORDER.get()) is not None:
                return recorder.eagerly(f"out has type {out.dtype} and strides {out.strides}", call, kind, arguments)
            results = call(kind, {**arguments, "out": arrays["dst"].owner})
            out[...] = arrays["dst"].owner
            return (out, *results[1:]) if isinstance(results, tuple) else out

    first, recorder = _leader(arrays, lambda: kind(**operands, **options)), RECORDER.get()
    forms = [map_operands(name, x, lambda *_: 1) if type(x) is not Desc else None for name, x in operands.items()]
    classes = [(name, plan_key(name, x)) for name, x in numbers.items()] + [
        (name, x.desc) for name, x in arrays.items()
    ]
    key = kind, first.engine, impl, recorder is None, exactly((*options.values(), *forms)), *classes
    primitive = _PRIMITIVES.find(key)
    if primitive is None or (primitive.engine is not first.engine and IS_COMPARING.get()):
        op = kind(**operands, **options, has_f64=first.engine.device.has_f64)
        primitive = _PRIMITIVES.get(key, lambda: _primitive(op, first.engine, impl))
    if out is None and primitive.op.reads_dst:
        raise ValueError("the sum post-op adds to what out= holds, so it needs one")
    results, library = [] if out is None else [out], recorder or first.library
    for name in primitive.op.outputs[len(results) :]:
        results.append(library.empty(first.engine, primitive.descs[name], first))
        arrays[name] = inspect(results[-1])
    if primitive.engine is first.engine:
        primitive.execute(arrays, numbers, (), out is None)
        if primitive.is_bindable():
            names = {name: operand_names(name, arguments[name]) for name in kind.operands} | {"out": ["dst"]}
            bind(_BOUND.get(index, list), primitive.run, primitive.checks, arguments, names, arrays, numbers, first)
    elif IS_COMPARING.get():
        Primitive.of(primitive.op, first.engine, impl).compile()
    else:
        _run_on_host(primitive, arrays, numbers)
    return results[0] if len(results) == 1 else tuple(results)


def _primitive(op: Op, engine: Engine, impl: str | None) -> Primitive:
    """A new one for `engine`, or the host's if that cannot compile it."""
    if RECORDER.get() is not None:
        return Primitive.of(op, engine, impl)
    try:
        return Primitive.of(op, engine, impl).compile()
    except CannotCompile as error:
        if IS_COMPARING.get():
            raise
        _warn_once(f"gpudnn is computing on the host, since {error}")
    return Primitive.of(op, Engine("host"), impl).compile()


def _leader(arrays: Mapping[str, Data], check: Any) -> Data:
    """The array that decides the engine, and what kind of array the result is."""
    first = None
    for name, data in arrays.items():
        if first is None:
            first, first_name = data, name
        elif data.engine is not first.engine and data.engine.memory != first.engine.memory:
            queues = ", with different queues" * (data.engine.name == first.engine.name)
            raise TypeError(f"{first_name} is on {first.engine} and {name} on {data.engine}{queues}; move them to one")
    if first is None:
        check()
        raise TypeError("at least one operand must be an array")
    return first


def _warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, RuntimeWarning, stacklevel=9)
        _warned.add(message)  # not before, so that a warning that was made an error is raised every time


def _run_on_host(primitive: Primitive, arrays: Mapping[str, Data], numbers: Mapping[str, Number]) -> None:
    contents = {name: read_bytes(data) for name, data in arrays.items()}
    copies = {name: inspect(Tensor(arrays[name].desc, content)) for name, content in contents.items()}
    primitive.execute({name: x._replace(is_writable=arrays[name].is_writable) for name, x in copies.items()}, numbers)
    for name in primitive.op.outputs:
        arrays[name].library.mark_written(arrays[name])
        if size := contents[name].size:
            arrays[name].library.copy(arrays[name], lowest_address(arrays[name]), contents[name].ctypes.data, size)
