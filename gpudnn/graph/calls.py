"""Records gpudnn's own operations, and the reductions and products of array libraries, which become them."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np

from gpudnn import ops
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.expression import COPY, Builder, Built
from gpudnn.descriptors.numbers import Number, Scalar
from gpudnn.descriptors.types import DataType, boolean, f32, f64, s64, u64
from gpudnn.graph import ufuncs
from gpudnn.graph.forms import NotLazy
from gpudnn.graph.statements import Assign, Call
from gpudnn.graph.states import Array, Given, State
from gpudnn.graph.trace import Trace, Traced
from gpudnn.graph.views import View, whole_box
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.reduce import reducers
from gpudnn.planning.primitive import Primitive

_ELEMENTWISE = (ops.Binary, ops.Eltwise, ops.EltwiseBackward, ops.Where, ops.Reorder)
_UNROLLED, _MOST_UNROLLED = {"sum": "add", "mean": "add", "max": "max", "min": "min"}, 9


def _as_assign(output: Output, arrays: Mapping[str, Array], names: Mapping[str, str]) -> Assign:
    """An epilogue on its own, so that it fuses as the library's operators do."""

    def view_of(operand: Operand) -> View:
        view, desc = arrays[operand.name].view, arrays[operand.name].form.desc
        steps = dict(zip(zip(desc.shape, desc.strides, strict=True), view.steps, strict=True))
        moves = (steps.get((size, operand.stride(axis))) for axis, size in enumerate(operand.shape))
        return view._replace(shape=operand.shape, steps=tuple(step or (0,) * len(view.origin) for step in moves))

    builder = Builder()
    tensors = [builder.tensor(view_of(operand)) for operand in output.inputs]
    scalars = [builder.scalar(x._replace(name=names[x.name]) if isinstance(x, Scalar) else x) for x in output.scalars]
    (result,) = builder.splice(output.expression, tensors, scalars)
    return Assign((arrays["dst"].view,), builder.finish(builder.apply("convert", output.dst.dtype, result)))


def _is_epilogue_alone(op: ops.Op) -> bool:
    """A reorder that gives weights an axis for their groups is more than that."""
    return isinstance(op, _ELEMENTWISE) and (not isinstance(op, ops.Reorder) or op.src.rank == op.output.dst.rank)


def _is_plain_concat(op: ops.Op, views: Mapping[str, View]) -> bool:
    """Whether it only copies, to a buffer that it does not read."""
    is_apart = [view.buffer for view in views.values()].count(views["dst"].buffer) == 1
    return isinstance(op, ops.Concat) and is_apart and not op.post and len({x.dtype for x in op.tensors.values()}) == 1


def _copy(dst: View, src: View) -> Assign:
    return Assign((dst,), Built(COPY, (src,)))


def _part(view: View, axis: int, start: int, stop: int) -> View:
    box = whole_box(view.shape)
    return view.cut((*box[:axis], range(start, stop), *box[axis + 1 :]))


def _as_copies(op: Any, views: Mapping[str, View]) -> list[Assign]:
    """A concatenation as writes to slices, so that whatever computes a part stores it there."""
    axis, parts = op.problem.axis, [views[part.name] for part in op.problem.parts]
    bounds = pairwise(accumulate((part.shape[axis] for part in parts), initial=0))
    return [_copy(_part(views["dst"], axis, *ends), x) for x, ends in zip(parts, bounds, strict=True) if x.size]


def record_primitive(
    trace: Trace, primitive: Primitive, arrays: Mapping[str, Traced], numbers: Mapping[str, Number]
) -> None:
    """One that the user made runs as it is. A function's only says what the op is. A capture keeps each call whole."""

    def describe(trace: Trace, state: State, *operands: Any) -> None:
        op, found = primitive.op, dict(zip([*arrays, *numbers], operands, strict=True))
        names = {name: x.name for name, x in found.items() if isinstance(x, Given)}
        views = {name: x.view for name, x in found.items() if isinstance(x, Array)}
        call = Call(op, views, names, primitive.forced_impl, primitive if primitive.is_given else None)
        dissolves = call.is_flexible and not trace.is_frozen
        if dissolves and _is_epilogue_alone(op):
            state.statements.append(_as_assign(op.output, found, names))
        elif dissolves and _is_plain_concat(op, views):
            state.statements += _as_copies(op, views)
        else:
            state.statements.append(call)

    trace.step((primitive.run, *arrays), (*arrays.values(), *numbers.values()), describe)


def _add_call(state: State, op: ops.Op, is_value: bool, **arrays: Array) -> None:
    desc = op.tensors["dst"]
    views = {name: x.view for name, x in arrays.items()} | {"dst": state.new(desc, is_value and not desc.rank)}
    state.statements.append(Call(op, views))


def _reduced_type(trace: Trace, name: str, x: Array) -> DataType:
    dtype = ufuncs.result_type(trace, lambda array: array, x)
    if name in ("any", "all") or name.startswith("arg"):
        return boolean if name in ("any", "all") else s64
    if dtype.is_float or name in ("max", "min"):
        return dtype
    if name in ("sum", "prod"):
        return u64 if dtype.kind == "unsigned" else s64
    return ufuncs.result_type(trace, lambda array: array.astype(np.int64) / 1, x)


def _unrolled(op: ops.Reduce, src: View, dst: View) -> Assign:
    """A reduction of small blocks, as in `x.reshape(h, 2, w, 2).max(axis=(1, 3))`, as elementwise work on slices."""
    builder, axes, dtype = Builder(), op.problem.axes, op.tensors["dst"].dtype
    kept = tuple(step for axis, step in enumerate(src.steps) if op.keepdims or axis not in axes)
    sides = [
        [range(n, n + 1) for n in range(size)] if axis in axes else [range(size)] for axis, size in enumerate(src.shape)
    ]
    slices = (View.of(src.buffer, dst.shape, src.cut(box).origin, kept, src.is_flat) for box in product(*sides))
    result = reducers.pairwise(partial(builder.apply, _UNROLLED[op.op], dtype), [*map(builder.tensor, slices)])
    if op.op == "mean":
        result = builder.apply("div", dtype, result, builder.constant(float(op.problem.count), dtype))
    return Assign((dst,), builder.finish(result))


def reduce(trace: Trace, name: str, x: Any, axis: Any, keepdims: bool, correction: float = 0) -> Any:
    if axis is not None:
        axis = tuple(map(operator.index, axis)) if isinstance(axis, tuple) else operator.index(axis)

    def describe(trace: Trace, state: State, src: Array) -> None:
        dtype, desc = _reduced_type(trace, name, src), src.form.desc
        if not desc.size or (name.startswith("arg") and isinstance(axis, tuple)):
            raise NotLazy("the library has its own rules for these axes")
        options: Any = {"keepdims": keepdims, "correction": correction, "wraps": True, "dtype": dtype}
        op = ops.Reduce(name, desc, axis, **options, has_f64=trace.engine.device.has_f64)
        if desc.size <= correction * op.tensors["dst"].size:
            raise NotLazy("there are no degrees of freedom")
        is_value, problem = trace.library.namespace is np, op.problem
        are_apart = problem.axes and problem.axes[-1] - problem.axes[0] >= len(problem.axes)
        if are_apart and problem.count <= _MOST_UNROLLED and name in _UNROLLED and desc.dtype in (f32, f64):
            state.statements.append(_unrolled(op, src.view, state.new(op.tensors["dst"])))
        else:
            _add_call(state, op, is_value, src=src)

    return trace.step((name, axis, keepdims, correction), (x,), describe)


def matmul(trace: Trace, operands: Sequence[Any]) -> Any:
    def describe(trace: Trace, state: State, a: Any, b: Any) -> None:
        if isinstance(a, Given) or isinstance(b, Given):
            raise NotLazy("an operand is a number")
        dtype = ufuncs.result_type(trace, operator.mul, a, b)
        if not (a.form.desc.dtype.is_float and b.form.desc.dtype.is_float and dtype.is_native):
            raise NotLazy("a product of integers wraps")
        device = trace.engine.device
        if dtype is f64 and device.is_gpu and "sm_90a" not in device.features and not trace.is_frozen:
            raise NotLazy("the library multiplies f64 faster on this GPU")
        op = ops.Matmul(a.form.desc, b.form.desc, dtype=dtype, has_f64=trace.engine.device.has_f64)
        _add_call(state, op, trace.library.namespace is np, a=a, b=b)

    return trace.step("matmul", operands, describe)


def rolled(trace: Trace, x: Any, shift: int, axis: int) -> Any:
    size = x.shape[axis]
    shift %= size

    def describe(trace: Trace, state: State, src: Array) -> None:
        dtype = ufuncs.result_type(trace, lambda array: array, src)
        dst = state.new(ufuncs.result_desc(trace, src.form.shape, dtype, [src.form.desc]))
        state.statements.append(_copy(_part(dst, axis, shift, size), _part(src.view, axis, 0, size - shift)))
        if shift:
            state.statements.append(_copy(_part(dst, axis, 0, shift), _part(src.view, axis, size - shift, size)))

    return trace.step(("roll", shift, axis), (x,), describe)


def new_array(trace: Trace, shape: Any, dtype: Any, like: Sequence[Desc] = ()) -> Any:
    """Uninitialized, with its axes in the order of those that it is `like`."""
    shape, dtype, like = tuple(map(operator.index, shape)), ufuncs.lazy_type(trace, dtype), tuple(like)
    if min(shape, default=0) < 0:
        raise NotLazy("a size is negative")
    return trace.step(
        (shape, dtype, like), (), lambda trace, state: state.new(ufuncs.result_desc(trace, shape, dtype, like))
    )
