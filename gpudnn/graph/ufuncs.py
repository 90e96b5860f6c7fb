"""Records elementwise work with the semantics of the arrays' library: its promotion, and its wrapping integers.

The library itself says what type a result has, or that the operands are invalid, when it is tried on empty arrays.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc, Shape, broadcast_shapes
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Scalar, rounded_to_odd
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import MASK, DataType, as_type, bf16, boolean, f32, f64, s32, s64, u64
from gpudnn.graph import reciprocals
from gpudnn.graph.forms import NotLazy
from gpudnn.graph.selections import first_selection, selection_of
from gpudnn.graph.statements import Assign
from gpudnn.graph.states import Array, Given, State
from gpudnn.graph.trace import Trace, Traced
from gpudnn.graph.views import View
from gpudnn.kernels.math.ops import OPS, UFUNCS

Operand = Array | Given
_EXPONENTS = tuple(OPS["power"].constants)  # not a set, since a number that varies has no hash
_DIVISORS = (int, float, np.float64)
_OF_FLOATS = frozenset(["isnan", "isinf", "isfinite", "signbit"])


def lazy_type(trace: Trace, dtype: Any) -> DataType:
    """The type, if lazy arrays of it take the library's operations."""
    try:
        found = as_type(dtype)
    except TypeError as error:
        raise NotLazy(str(error)) from None
    is_plain = found.is_native and (isinstance(dtype, DataType) or np.dtype(dtype).isnative)
    if trace.library.namespace is None or not (
        (is_plain or found is bf16) and trace.library.has_type(trace.engine, found)
    ):
        raise NotLazy(f"it is not recorded for these arrays of {found}")
    return found


def result_type(trace: Trace, function: Callable[..., Any], *operands: Operand) -> DataType:
    def stand_in(x: Operand) -> Any:
        if isinstance(x, Given):
            return x.kind(1)
        if not x.form.desc.is_native:
            raise NotLazy(f"{x.form.desc} is not an array of the library")
        dtype = lazy_type(trace, x.form.desc.dtype)
        if trace.library.namespace is not np or x.form.shape:
            return trace.library.empty(trace.engine, Desc((0,), dtype))
        return np.ones((), dtype.dtype)[() if x.form.is_scalar else ...]

    stand_ins = [*map(stand_in, operands)]
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error")
            dtype = function(*stand_ins).dtype
    except Exception as error:
        raise NotLazy(str(error)) from None
    return lazy_type(trace, dtype)


def result_desc(trace: Trace, shape: Shape, dtype: DataType, like: Sequence[Desc]) -> Desc:
    """With its axes in the order that NumPy gives the result of these operands."""
    if len(shape) < 2 or not trace.library.keeps_order or not all(shape):
        return Desc(shape, dtype)

    def miniature(desc: Desc) -> Any:
        order = desc.layout.order
        sizes = [2 if desc.shape[axis] > 1 and desc.strides[axis] else 1 for axis in order]
        return np.empty(sizes, np.uint8).transpose(np.argsort(order))

    full = np.broadcast_to(np.uint8(0), [min(size, 2) for size in shape])
    operands: Any = [*map(miniature, like), full, None]
    strides = np.nditer(operands).operands[-1].strides
    return Desc(shape, dtype, Layout(tuple(sorted(range(len(shape)), key=lambda axis: -strides[axis]))))


def computing_type(dtype: DataType) -> DataType:
    return MASK if dtype is boolean else f32 if dtype.is_float and dtype.bits < 32 else dtype


def cast_node(builder: Builder, node: int, source: DataType, dtype: DataType) -> int:
    """As `astype` does it."""
    return (
        node
        if source is dtype
        else builder.apply("convert" if dtype.is_float or dtype is boolean else "truncate", dtype, node)
    )


def _leaf(builder: Builder, state: State, x: Operand, shape: Shape, dtype: DataType) -> int:
    """An operand as a value of `dtype`. An integer that does not fit is left to the library, which refuses it."""
    if isinstance(x, Array):
        return cast_node(builder, builder.tensor(x.view.broadcast(shape)), x.form.desc.dtype, dtype)
    is_float = issubclass(x.kind, float | np.floating)
    if dtype.is_float or dtype is boolean:
        state.limits += [] if is_float else [(x.name, s64.lowest, u64.highest)]
        is_narrow = dtype.bits < 32
        node = builder.scalar(Scalar(x.name, f32, rounded_to_odd) if is_narrow else Scalar(x.name, dtype))
        return builder.apply("convert", dtype, node) if is_narrow else node
    if is_float:
        raise NotLazy("a float is stored as an integer")
    state.limits.append((x.name, dtype.lowest, dtype.highest))
    carrier = dtype if dtype.bits == 64 else s64 if dtype.bits == 32 else s32
    return cast_node(builder, builder.scalar(Scalar(x.name, carrier)), carrier, dtype)


def _shape(operands: Sequence[Operand]) -> Shape:
    shapes = [x.form.shape for x in operands if isinstance(x, Array)]
    if not shapes or (shape := broadcast_shapes(*shapes)) is None:
        raise NotLazy(f"the shapes {shapes} do not broadcast")
    return shape


def _new(
    trace: Trace, state: State, shape: Shape, dtype: DataType, operands: Sequence[Operand], is_value: bool
) -> View:
    desc = result_desc(trace, shape, dtype, [x.form.desc for x in operands if isinstance(x, Array)])
    return state.new(desc, is_value and not shape and trace.library.namespace is np)


def _operand_type(trace: Trace, op: str, result: DataType, operands: Sequence[Operand]) -> DataType:
    """That the library's loop converts the operands to."""
    if op.startswith("logical") or not OPS[op].is_predicate:
        return result
    dtype = result_type(trace, operator.add, operands[0], operands[-1])
    is_float = (
        issubclass(x.kind, float | np.floating) if isinstance(x, Given) else x.form.desc.dtype.is_float
        for x in operands
    )
    if dtype.is_float != any(is_float) or (op in _OF_FLOATS and not dtype.is_float):
        raise NotLazy(f"{op} is not recorded for these integers")
    return dtype


def _check_integer_power(state: State, exponent: Any, dtype: DataType) -> None:
    """NumPy refuses a negative exponent."""
    if isinstance(exponent, Given):
        state.limits.append((exponent.name, 0, dtype.highest))
    elif (exponent.form.desc.dtype.lowest if isinstance(exponent, Array) else exponent) < 0:
        raise NotLazy("an integer's exponent may be negative")


@dataclass(frozen=True, eq=False)
class Ufunc:
    """An operator or a library's elementwise `function`, which the op table calls `op`."""

    op: str
    function: Callable[..., Any]
    in_place: Callable[..., Any] | None = None  # the operator that writes to its first operand
    exponent: float | None = None  # that is compiled in, and so is no operand
    has_moderate_divisor: bool = False

    def _call(self, *operands: Any, **out: Any) -> Any:
        operands += () if self.exponent is None else (self.exponent,)
        return self.in_place(*operands) if out and self.in_place else self.function(*operands, **out)

    def _node(
        self, trace: Trace, state: State, builder: Builder, operands: Sequence[Operand], shape: Shape
    ) -> tuple[int, DataType]:
        op, result = self.op, result_type(trace, self._call, *operands)
        dtype = _operand_type(trace, op, result, operands)
        if op == "nextafter" and dtype.bits < 32:
            raise NotLazy("nextafter is not recorded for narrow floats")
        if op == "power" and not dtype.is_float:
            _check_integer_power(state, operands[-1] if self.exponent is None else self.exponent, dtype)
        types = [boolean if (op, position) == ("where", 0) else dtype for position in range(len(operands))]
        nodes = [_leaf(builder, state, x, shape, each) for x, each in zip(operands, types, strict=True)]
        if self.has_moderate_divisor and dtype in (f32, f64) and isinstance(divisor := operands[-1], Given):
            return reciprocals.quotient(builder, nodes[0], divisor.name, dtype), result
        nodes += [] if self.exponent is None else [builder.constant(self.exponent)]
        node = builder.apply(op, computing_type(dtype), *nodes)
        return builder.apply("convert", result, node) if computing_type(result) not in (result, MASK) else node, result

    def describe(self, trace: Trace, state: State, *operands: Operand) -> None:
        builder, shape = Builder(), _shape(operands)
        node, dtype = self._node(trace, state, builder, operands, shape)
        dst = _new(trace, state, shape, dtype, operands, is_value=self.op != "where")
        state.statements.append(Assign((dst,), builder.finish(node)))

    def describe_write(self, trace: Trace, state: State, *arguments: Any) -> None:
        (*operands, out), builder, shape = arguments, Builder(), _shape(arguments)
        node, dtype = self._node(trace, state, builder, operands, shape)
        result_type(trace, lambda *x: self._call(*x[:-1], out=x[-1]), *arguments)
        if shape != out.form.shape:
            raise NotLazy(f"the result has shape {shape}, but out has {out.form.shape}")
        node = cast_node(builder, node, dtype, out.form.desc.dtype)
        state.statements.append(Assign((out.view,), builder.finish(node)))


ufunc_of = lru_cache(None, typed=True)(Ufunc)  # an edge knows one by its identity


def named(trace: Trace, name: str) -> Ufunc:
    """One of the library's."""
    return ufunc_of(UFUNCS[name], getattr(trace.library.namespace, name))


def apply(trace: Trace, ufunc: Ufunc, operands: Sequence[Any], out: Any = None) -> Any:
    if trace.has_selections and (selection := first_selection(operands)):
        operands = [*map(selection.unselected, operands)]
        if out is None:
            return selection._replace(values=apply(trace, ufunc, operands)).lazy(trace)
        if not selection_of(out):
            raise NotLazy("the number of elements that the mask selects is not known")
        apply(trace, ufunc, operands, selection.unselected(out))
        return out
    if ufunc.op == "power" and (kind := operands[-1].__class__) in (int, float) and operands[-1] in _EXPONENTS:
        ufunc, operands = ufunc_of("power", ufunc.function, ufunc.in_place, kind(operands[-1])), operands[:-1]
    elif ufunc.op == "div" and operands[-1].__class__ in _DIVISORS and reciprocals.is_moderate(operands[-1]):
        ufunc = ufunc_of("div", ufunc.function, ufunc.in_place, None, True)
    if out is None:
        return trace.step(ufunc, operands, ufunc.describe)
    trace.write((ufunc, "out"), operands, out, ufunc.describe_write)
    return out


def _describe_copy(trace: Trace, state: State, source: Operand, dst: Array) -> None:
    shape, dtype, builder = dst.form.shape, lazy_type(trace, dst.form.desc.dtype), Builder()
    if isinstance(source, Array):
        lazy_type(trace, source.form.desc.dtype)
        padded = (1,) * len(source.form.shape) + shape
        if broadcast_shapes(source.form.shape, padded) != padded or not source.form.desc.is_native:
            raise NotLazy(f"the shape {source.form.shape} does not broadcast to {shape}")
        if not source.form.shape and source.form.desc.dtype is not dtype and not dtype.is_float:
            raise NotLazy("a value may not fit the type")  # NumPy checks a single one
    if not dst.form.desc.is_native:
        raise NotLazy(f"{dst.form.desc} is not an array of the library")
    state.statements.append(Assign((dst.view,), builder.finish(_leaf(builder, state, source, shape, dtype))))


def assign(trace: Trace, dst: Any, value: Any) -> None:
    """`dst[...] = value`."""
    trace.check_writable(dst)
    if not (isinstance(value, Traced) and value._storage is dst._storage and value._form is dst._form):
        trace.write("assign", (value,), dst, _describe_copy)


def cast(trace: Trace, x: Any, dtype: DataType, keeps_order: bool = True, is_value: bool = False) -> Any:
    """A copy of an array in a type."""

    def describe(trace: Trace, state: State, source: Array) -> None:
        if not source.form.desc.is_native:
            raise NotLazy(f"{source.form.desc} is not an array of the library")
        shape, builder = source.form.shape, Builder()
        dst = _new(trace, state, shape, dtype, [source] * keeps_order, is_value)
        state.statements.append(Assign((dst,), builder.finish(_leaf(builder, state, source, shape, dtype))))

    return trace.step(("cast", lazy_type(trace, dtype), keeps_order, is_value), (x,), describe)
