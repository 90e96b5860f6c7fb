"""Runs a primitive for a function call: finds it by a cheap key, and allocates what it returns."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import Number, PostOp, Quant, plain
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.errors import CannotCompile
from gpudnn.descriptors.limits import MAX_POST_OPS
from gpudnn.primitives.base import Primitive, describe_numbers
from gpudnn.primitives.observers import IS_COMPARING
from gpudnn.runtime.arrays import Tensor, inspect, lowest_address, read_bytes
from gpudnn.runtime.engine import Data, Engine
from gpudnn.runtime.runner import RECORDER
from gpudnn.runtime.toolchain import Recent

_PRIMITIVES = Recent(1024)
_ATOMS = frozenset([int, str, type(None), Desc])
_SCALARS = (int, float, np.generic)
_warned: set[str] = set()


def _frozen(value: Any) -> Any:
    """A hashable stand-in that tells apart all that a primitive would, such as 1, 1.0 and True."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is tuple or kind is list:
        return tuple([x if type(x) in _ATOMS else _frozen(x) for x in value]) if value else ()
    if kind is float:
        return kind, value.hex()
    if kind is PostOp:
        return value.name, _frozen(value.operands), value.formula
    if kind is Quant:
        return kind, _frozen(tuple(vars(value).values()))
    if isinstance(value, tuple | list | np.ndarray):
        return kind, _frozen(value.tolist() if isinstance(value, np.ndarray) else tuple(value))
    return kind, value if isinstance(value, Hashable) else repr(value)


def _described(name: str, value: Any, arrays: dict[str, Data]) -> Any:
    if value is None or (isinstance(value, _SCALARS) and isinstance(value := plain(value), Number)):
        return value
    arrays[name] = data = inspect(value)
    return data.desc


def _described_post(post: Any, arrays: dict[str, Data]) -> Any:
    post = [post] if isinstance(post, PostOp) else post
    if not isinstance(post, list | tuple) or len(post) > MAX_POST_OPS:
        return post  # for the primitive to refuse
    described = []
    for position, op in enumerate(post):
        if type(op) is PostOp and len(op.operands) == 1 and not isinstance(op.operands[0], int | float):
            op = PostOp(op.name, (_described(f"post[{position}]", op.operands[0], arrays),), op.formula)
        described.append(op)
    return described


def call(kind: type[Primitive], options: dict[str, Any], *tensors: str) -> Any:
    """`options` are a function's arguments. All but `out` and the named `tensors` are the primitive's keywords."""
    arrays: dict[str, Data] = {}
    keywords = dict(options)
    out = keywords.pop("out")
    for name in tensors:
        keywords[name] = _described(name, options[name], arrays)
    if options.get("post"):
        keywords["post"] = _described_post(options["post"], arrays)
    for name in ("scales", "quant"):
        if options.get(name) is not None:
            found: dict[str, Any] = {}
            keywords[name] = describe_numbers(name, options[name], found)
            arrays.update({name: inspect(array) for name, array in found.items()})
    if out is not None:
        arrays["dst"] = target = inspect(out)
        keywords["dst"] = target.desc
        if isinstance(out, np.ndarray) and target.owner is not out and out.flags.writeable:  # no Desc fits it
            results = call(kind, {**options, "out": target.owner}, *tensors)
            out[...] = target.owner
            return (out, *results[1:]) if isinstance(results, tuple) else out
    first = _leader(arrays)

    recorder = RECORDER.get()  # a primitive that was made for one has compiled nothing, and so has a key of its own
    key = kind, first.engine, recorder is None, *[x if type(x) in _ATOMS else _frozen(x) for x in keywords.values()]
    primitive = _PRIMITIVES.find(key) or _primitive(key, kind, first.engine, keywords)
    if out is None and primitive.reads_dst:
        raise ValueError("the sum post-op adds to what out= holds, so it needs one")

    results, library = [] if out is None else [out], recorder or first.library
    for name in primitive.run.outputs[len(results) :]:
        results.append(library.empty(first.engine, primitive.descs[name], first))
        arrays[name] = inspect(results[-1])
    if primitive.engine is first.engine:
        primitive.execute(arrays, (), out is None)
    else:
        _run_on_host(primitive, arrays)
    return results[0] if len(results) == 1 else tuple(results)


def _primitive(key: tuple[Any, ...], kind: type[Primitive], engine: Engine, keywords: dict[str, Any]) -> Primitive:
    """A new one for `engine`, or the host's if that cannot compile it."""
    if not _PRIMITIVES.find((*key, "host")) or IS_COMPARING.get():
        try:
            return _PRIMITIVES.get(key, lambda: kind(engine, **keywords))
        except CannotCompile as error:
            if IS_COMPARING.get():
                raise
            _warn_once(f"gpudnn is computing on the host, since {error}")
    return _PRIMITIVES.get((*key, "host"), lambda: kind("host", **keywords))


def _leader(arrays: dict[str, Data]) -> Data:
    """The array that decides the engine, and what kind of array the result is."""
    first = None
    for name, data in arrays.items():
        if first is None:
            first, first_name = data, name
        elif data.engine is not first.engine and data.engine.memory != first.engine.memory:
            queues = ", with different queues" * (data.engine.name == first.engine.name)
            raise TypeError(f"{first_name} is on {first.engine} and {name} on {data.engine}{queues}; move them to one")
    if first is None:
        raise TypeError("at least one operand must be an array")
    return first


def _warn_once(message: str) -> None:
    if message not in _warned:
        warnings.warn(message, RuntimeWarning, stacklevel=5)
        _warned.add(message)  # not before, so that a warning that was made an error is raised every time


def _run_on_host(primitive: Primitive, arrays: dict[str, Data]) -> None:
    contents = {name: read_bytes(data) for name, data in arrays.items()}
    copies = {name: inspect(Tensor(arrays[name].desc, content)) for name, content in contents.items()}
    primitive.execute({name: copy._replace(is_writable=arrays[name].is_writable) for name, copy in copies.items()})
    for name in primitive.run.outputs:
        arrays[name].library.mark_written(arrays[name])
        if size := contents[name].size:
            arrays[name].library.copy(arrays[name], lowest_address(arrays[name]), contents[name].ctypes.data, size)
