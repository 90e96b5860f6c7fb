"""What operators compute with. A value is a NumPy array if it is known while the graph is built, and else lazy.

ONNX's elementwise rules are simpler than any array library's: operands share one type, integers wrap, and casts
truncate. So statements are recorded here directly, and mean the same for every library and type.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
from ml_dtypes import finfo

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.limits import MAX_RANK
from gpudnn.descriptors.numbers import Scalar
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType, as_type, boolean, f32, f64
from gpudnn.graph.forms import NotLazy, reshaped
from gpudnn.graph.library.table import checked_axis
from gpudnn.graph.library.viewing import view
from gpudnn.graph.statements import Assign
from gpudnn.graph.states import Given, State
from gpudnn.graph.trace import Trace, Traced
from gpudnn.graph.ufuncs import cast_node, computing_type
from gpudnn.kernels.math.ops import OPS
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.engine import Data
from gpudnn.runtime.observers import RECORDER

Value = Any
_MOST_ELEMENTS = 2**33
_MOST_COPIED = 1 << 16  # bytes of a constant on the host. Kernels read small ones in place, so a copy aligns those


@dataclass
class Settings:
    """All the captures of one model share them, but for `constants`."""

    float_type: DataType | None
    math: str
    weights: Mapping[int, Value] = field(default_factory=dict)  # by identity
    uploads: dict[Any, Data] = field(default_factory=dict)  # of those
    constants: dict[Any, Value] = field(default_factory=dict)  # of the graph that is being recorded

    def converted(self, dtype: DataType) -> DataType:
        return self.float_type if self.float_type and dtype.is_float else dtype


SETTINGS: ContextVar[Settings] = ContextVar("settings")


def is_known(*values: Value) -> bool:
    return not any(isinstance(x, Traced) for x in values)


def type_of(x: Value) -> DataType:
    return as_type(x.dtype) if is_known(x) else inspect(x).desc.dtype


def checked_shape(shape: Sequence[int]) -> Shape:
    if min(shape, default=0) < 0 or prod(shape) > _MOST_ELEMENTS:
        raise ValueError(f"the shape {tuple(shape)} needs sizes of 0 or more, and at most {_MOST_ELEMENTS} elements")
    if len(shape) > MAX_RANK:
        raise ValueError(f"the shape {tuple(shape)} has more than {MAX_RANK} axes")
    return tuple(shape)


def lazy(x: Value, dtype: DataType | None = None) -> Value:
    """A known value becomes a constant of the graph, in `dtype` or else the model's type.

    A weight is uploaded once for all graphs. Equal constants are one, so that what is computed from them is too.
    """
    if x is None or not is_known(x):
        return x
    trace: Any = RECORDER.get()
    settings, dtype, values = SETTINGS.get(), dtype or SETTINGS.get().converted(type_of(x)), distinct(x)
    is_weight = id(x) in settings.weights
    key = id(x) if is_weight else (values.shape, values.dtype, values.tobytes()), dtype, trace.engine, trace.library
    if key not in settings.constants:
        uploads = settings.uploads if is_weight else {}
        if key not in uploads:
            values = _within(values, dtype).astype(dtype.dtype, copy=False)
            is_there = trace.library.array_class is np.ndarray and values.nbytes > _MOST_COPIED and values.flags.aligned
            uploads[key] = inspect(values if is_there else trace.library.upload(trace.engine, values))
        settings.constants[key] = trace.wrap(None, uploads[key])
        trace.enter(settings.constants[key]._storage, "constant")
    return broadcast(settings.constants[key], x.shape)


def _within(x: Value, dtype: DataType) -> Value:
    """Finite values stay finite, since models mask with the lowest f32, and multiply that by 0."""
    if dtype.is_float and dtype.bits < type_of(x).bits:
        largest = float(finfo(dtype.dtype).max)  # type: ignore[no-untyped-call]
        if not -largest <= x.min(initial=0) <= x.max(initial=0) <= largest:
            x = np.where(np.isfinite(x), np.clip(x, -largest, largest), x)
    return x


# Views.


def _viewed(x: Value, key: Any, change: Callable[[Any], Any]) -> Value:
    return change(x) if is_known(x) else view(x, ("onnx", key), change)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    return _viewed(x, ("transpose", *axes), lambda array: array.transpose(axes))


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    shape = checked_shape(shape)
    return x if x.shape == shape else _viewed(x, ("broadcast", *shape), lambda array: np.broadcast_to(array, shape))


def along(x: Value, axis: int, index: int | slice) -> Value:
    return _viewed(x, (axis, repr(index)), lambda array: array[(*[slice(None)] * axis, index, ...)])


def distinct(x: Value) -> Value:
    """Without the repeats of a broadcast. A known mask also loses the axes that it does not vary along."""
    if not getattr(x, "size", 0):
        return x
    is_mask = is_known(x) and x.dtype == bool
    for axis, (size, stride) in enumerate(zip(x.shape, (x if is_known(x) else inspect(x).desc).strides, strict=True)):
        if size > 1 and (not stride or (is_mask and (x == along(x, axis, slice(1))).all())):
            x = along(x, axis, slice(1))
    return x


def swapped(x: Value, a: int = -2, b: int = -1) -> Value:
    axes = list(range(x.ndim))
    axes[a], axes[b] = axes[b], axes[a]
    return transpose(x, axes)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    shape = checked_shape(np.broadcast_to(0, x.shape).reshape(shape).shape)
    if is_known(x) or shape == x.shape:
        return x if shape == x.shape else x.reshape(shape)
    try:
        return _viewed(x, ("reshape", *shape), lambda array: reshaped(array, shape))
    except NotLazy:
        return reshape(contiguous(x), shape)


def per_axis(x: Value, axis: int, rank: int) -> Value:
    """A vector that broadcasts along one axis."""
    return reshape(x, (-1, *[1] * (rank - 1 - checked_axis(axis, rank)))) if x.size != 1 else reshape(x, ())


# Statements.


def _new(shape: Shape, dtype: DataType, like: Sequence[Value] = ()) -> Value:
    """With its axes in the memory order of the largest operand that has them all."""
    descs = [inspect(x).desc for x in like if not is_known(x) and x.ndim == len(shape)]
    largest = max(descs, key=lambda x: prod(n for n, by in zip(x.shape, x.strides, strict=True) if by), default=None)
    is_usual = largest is None or largest.is_c_contiguous or not all(largest.strides)
    trace: Any = RECORDER.get()
    return trace.empty(trace.engine, Desc(shape, dtype, None if is_usual else Layout(largest.layout.order)))  # type: ignore[union-attr]


def _store(dst: Value, operands: Sequence[Value], formula: Callable[..., int] | None = None) -> Value:
    """Record `dst[...] = formula(builder, *nodes)`, or a copy. A number among the operands is a run-time scalar."""

    def describe(trace: Trace, state: State, target: Any, *sources: Any) -> None:
        builder, floating = Builder(), f64 if any(type_of(x) is f64 for x in operands if not is_known(x)) else f32
        nodes = [
            builder.scalar(Scalar(x.name, floating))
            if isinstance(x, Given)
            else builder.tensor(x.view.broadcast(dst.shape))
            for x in sources
        ]
        state.statements.append(
            Assign((target.view,), builder.finish(formula(builder, *nodes) if formula else nodes[0]))
        )

    if dst.size:
        dst._trace.step(describe, (dst, *operands), describe)
    return dst


def contiguous(x: Value) -> Value:
    """A lazy copy in C order."""
    return _store(_new(x.shape, type_of(x)), [lazy(x, type_of(x))])


def cast(x: Value, dtype: DataType) -> Value:
    if (source := type_of(x)) is dtype:
        return x
    if (once := distinct(x)) is not x:
        return broadcast(cast(once, dtype), x.shape)
    if is_known(x):
        return x.astype(dtype.dtype)
    return _store(_new(x.shape, dtype, [x]), [x], lambda builder, node: cast_node(builder, node, source, dtype))


def saturated(x: Value, dtype: DataType) -> Value:
    """A float, rounded to the nearest integer that the type holds."""
    if is_known(x):
        return np.clip(np.rint(np.nan_to_num(x)), dtype.lowest, dtype.highest).astype(dtype.dtype)
    return _store(_new(x.shape, dtype, [x]), [x], lambda builder, node: builder.apply("convert", dtype, node))


def common_type(values: Sequence[Value]) -> DataType:
    """Known values keep the types that the file gives them, so a lazy one decides, or the model's own type."""
    arrays = sorted((x for x in values if hasattr(x, "dtype")), key=is_known)
    return SETTINGS.get().converted(type_of(arrays[0])) if is_known(arrays[0]) else type_of(arrays[0])


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    axis = checked_axis(axis, parts[0].ndim)
    if len({(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in parts}) > 1:
        raise ValueError(f"the shapes {[x.shape for x in parts]} may differ only along axis {axis}")
    shape = checked_shape((*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :]))
    if is_known(*parts):
        return np.concatenate(parts, axis)
    result, start = _new(shape, dtype := common_type(parts), parts), 0
    for part in (x for x in parts if x.size):
        _store(along(result, axis, slice(start, start := start + part.shape[axis])), [cast(lazy(part, dtype), dtype)])
    return result


def _operand(x: Value, dtype: DataType) -> Value:
    """A single known float is a number, and any other known value a constant."""
    if not is_known(x):
        return cast(x, dtype)
    if np.size(x) == 1 and dtype.is_float:
        return _within(np.asarray(x, np.float64), dtype).item()
    return lazy(np.asarray(x), dtype)


def _common_shape(operands: Sequence[Value]) -> Shape:
    return checked_shape(np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands)))


def apply(op: str, *operands: Value) -> Value:
    """One of the kernels' elementwise ops, with broadcasting. A Python number takes the type of the arrays."""
    whole, operands = _common_shape(operands), tuple(map(distinct, operands))
    if (shape := _common_shape(operands)) != whole:
        return broadcast(apply(op, *operands), whole)
    conditions, values = operands[: op == "where"], operands[op == "where" :]
    function = np.where if conditions else next((vars(np)[x] for x in OPS[op].ufuncs if x in vars(np)), None)
    if function and is_known(*operands):
        own = next(x.dtype for x in values if hasattr(x, "dtype"))
        return np.asarray(function(*conditions, *values)).astype(bool if OPS[op].is_predicate else own, copy=False)

    dtype = common_type(values)
    result = boolean if OPS[op].is_predicate else dtype
    computing = computing_type(dtype)
    is_fixed = op == "power" and type(values[1]) in (int, float) and values[1] in OPS[op].constants
    fixed, values = (values[1:], values[:1]) if is_fixed else ((), values)
    inputs = [*map(lazy, conditions), *(_operand(x, dtype) for x in values)]
    if is_known(*inputs[len(conditions) :]):
        inputs[-1] = lazy(np.asarray(inputs[-1]), dtype)

    def formula(builder: Builder, *nodes: int) -> int:
        node = builder.apply(op, computing, *nodes, *map(builder.constant, fixed))
        return builder.apply("convert", result, node) if result.is_float and result is not computing else node

    return _store(_new(shape, result, inputs), inputs, formula)
