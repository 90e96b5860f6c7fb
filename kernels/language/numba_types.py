"""Teaches Numba's targets about records, and inlines the functions that a kernel calls.

Only the compilers import this module, since it imports Numba.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any

from gpudnn.kernels.language.loops import Advance, Grid, Once, Span
from gpudnn.kernels.language.memory import pointer_type
from gpudnn.kernels.language.records import Kernel, Slot, Structure, flatten, rebuild, slots
from gpudnn.kernels.language.target import Target, builder, current_target, emitting
from gpudnn.kernels.language.value import Value, constant
from llvmlite import ir
from numba.core import types
from numba.core.datamodel import models, register_default
from numba.core.typing.templates import AttributeTemplate, Signature

from gpudnn.descriptors.types import INDEX, MASK, s64, u64

_serial = itertools.count()
_known: weakref.WeakValueDictionary[tuple[Target, Structure], Record] = weakref.WeakValueDictionary()


class Record(types.Callable):  # type: ignore[misc]
    """The Numba type of anything that inlined code hands to a kernel: a struct of its registers."""

    def __init__(self, target: Target, structure: Structure) -> None:
        self.target, self.structure, self.slots = target, structure, slots(structure)
        self._results: dict[Any, Any] = {}
        with emitting(target):
            self.llvm_type = ir.LiteralStructType([_llvm_type(slot) for slot in self.slots])
        super().__init__(f"{getattr(structure[0], '__name__', 'Value')}{next(_serial)}")

    def result_type(self, key: Any, function: Callable[..., Any], argument_types: Sequence[Any]) -> Any:
        """What `function` returns for this record and these arguments, found by running it on placeholders."""
        if key not in self._results:
            with emitting(self.target):
                stand_ins = [_unpack(kind, None) for kind in (self, *argument_types)]
                self._results[key] = _numba_type(function(*stand_ins))
        return self._results[key]

    def get_call_type(self, context: Any, args: Sequence[Any], kws: Any) -> Signature:
        args = tuple(types.unliteral(kind) for kind in args)
        return Signature(self.result_type(args, _call, args), args, self)

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        return [], True

    def get_impl_key(self, signature: Signature) -> Any:
        return _call


class Iterator(types.SimpleIteratorType):  # type: ignore[misc]
    """The Numba type of a `Grid` or a `Once`."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.opened: list[Advance] = []  # from `getiter` to its `iternext`
        item = record.result_type(type(self), lambda loop: loop.open()()[0], ())
        super().__init__(f"Iterator{record}", item)


@register_default(Iterator)
class IteratorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, iterator: Iterator) -> None:
        super().__init__(manager, iterator, iterator.record.llvm_type)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _llvm_type(slot: Slot) -> ir.Type:
    return pointer_type(slot.dtype, slot.space) if slot.space else current_target().llvm_type(slot.dtype, slot.width)


def _record_type(target: Target, structure: Structure) -> Record:
    record = _known.get((target, structure))
    if record is None:
        record = _known[target, structure] = Record(target, structure)
    return record


@register_default(Record)
class RecordModel(models.PrimitiveModel):  # type: ignore[misc]
    """As a kernel's parameter, a record spreads into one argument for each slot."""

    def __init__(self, manager: Any, record: Record) -> None:
        super().__init__(manager, record, record.llvm_type)

    def get_argument_type(self) -> tuple[Any, ...]:
        target = self.fe_type.target
        return (*self.be_type.elements, *[ir.IntType(64)] * (target.takes_group_id or target.is_split))

    def from_argument(self, emit: ir.IRBuilder, arguments: Sequence[Any]) -> ir.Value:
        return _struct(emit, self.be_type, arguments[: len(self.be_type.elements)])


def _struct(emit: ir.IRBuilder, kind: ir.Type, fields: Sequence[ir.Value]) -> ir.Value:
    struct = ir.Constant(kind, ir.Undefined)
    for position, field in enumerate(fields):
        struct = emit.insert_value(struct, field, position)
    return struct


def _numba_type(thing: Any) -> Any:
    """Indices, truth values and plain tuples become Numba's own, so that a kernel can loop, branch and unpack."""
    scalar = thing.dtype if isinstance(thing, Value) and thing.width == 1 else None
    if thing is None:
        return types.none
    if isinstance(thing, bool) or scalar is MASK:
        return types.boolean
    if isinstance(thing, int) or scalar is INDEX:
        return types.int64
    if isinstance(thing, Span):
        return types.range_state64_type
    if type(thing) is tuple:
        return types.BaseTuple.from_types([_numba_type(item) for item in thing])
    record = _record_type(current_target(), flatten(thing, []))
    return Iterator(record) if isinstance(thing, Grid | Once) else record


def _pack(context: Any, kind: Any, thing: Any) -> ir.Value:
    if kind is types.none:
        return context.get_dummy_value()
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder(), kind, [_pack(context, *pair) for pair in zip(kind, thing, strict=True)])
    if isinstance(kind, types.RangeType):
        return _struct(builder(), context.get_value_type(kind), [_pack(context, types.int64, end) for end in thing])
    if isinstance(kind, Iterator):
        return _pack(context, kind.record, thing)
    if isinstance(kind, Record):
        leaves: list[ir.Value] = []
        flatten(thing, leaves)
        return _struct(builder(), kind.llvm_type, leaves)
    dtype = MASK if kind is types.boolean else s64
    return (thing.cast(dtype) if isinstance(thing, Value) else constant(thing, dtype)).ir


def _unpack(kind: Any, register: ir.Value | None) -> Any:
    """What inlined code sees of one of Numba's values, or of a placeholder if `register` is None."""

    def field(position: int) -> ir.Value | None:
        return None if register is None else builder().extract_value(register, position)

    if isinstance(kind, types.BaseTuple):
        return tuple(_unpack(item, field(position)) for position, item in enumerate(kind))
    if isinstance(kind, Record):
        elements = enumerate(kind.llvm_type.elements)
        return rebuild(kind.structure, (field(i) or ir.Constant(element, ir.Undefined) for i, element in elements))
    if kind is types.none:
        return None
    if kind is types.boolean:
        return Value(register or ir.IntType(1)(0), MASK)
    return Value(register or ir.IntType(64)(0), s64 if kind.signed else u64).cast(INDEX)


class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = Record

    def generic_resolve(self, record: Record, name: str) -> Any:
        if name.startswith("__"):
            return None
        return record.result_type(name, lambda thing: getattr(thing, name), ())


def _lower_attribute(context: Any, emit: ir.IRBuilder, record: Record, register: ir.Value, name: str) -> ir.Value:
    kind = context.typing_context.resolve_getattr(record, name)
    if getattr(getattr(kind, "structure", None), "children", None) == (record.structure,):
        return register  # a method holds the same registers as its record
    with emitting(record.target, emit):
        return _pack(context, kind, getattr(_unpack(record, register), name))


def _lower_call(context: Any, emit: ir.IRBuilder, signature: Signature, registers: Sequence[ir.Value]) -> ir.Value:
    with emitting(signature.args[0].target, emit):
        return _pack(context, signature.return_type, _call(*map(_unpack, signature.args, registers)))


def _lower_getiter(context: Any, emit: ir.IRBuilder, signature: Signature, registers: Sequence[ir.Value]) -> ir.Value:
    (iterator,), (register,) = signature.args, registers
    with emitting(iterator.record.target, emit):
        iterator.opened.append(_unpack(iterator.record, register).open())
    return register


def _lower_iternext(context: Any, emit: ir.IRBuilder, signature: Signature, registers: Sequence[ir.Value]) -> ir.Value:
    (iterator,) = signature.args
    with emitting(iterator.record.target, emit):
        item, exists = iterator.opened.pop()()
        pair = context.make_helper(emit, signature.return_type)
        pair.first, pair.second = _pack(context, iterator.yield_type, item), exists.ir
    return pair._getvalue()


def _lower_function(context: Any, emit: ir.IRBuilder, record: Record, function: Any) -> ir.Value:
    return ir.Constant(record.llvm_type, ir.Undefined)


def install(typing_context: Any, target_context: Any) -> None:
    """Make one of Numba's targets understand records. Call it once for each."""
    typing_context.insert_attributes(_Attributes(typing_context))
    target_context.insert_func_defn([(_lower_call, _call, (Record, types.VarArg(types.Any)))])
    target_context.insert_func_defn(
        [(_lower_getiter, "getiter", (Iterator,)), (_lower_iternext, "iternext", (Iterator,))]
    )
    target_context._insert_getattr_defn([(_lower_attribute, None, (Record,))])
    target_context._insert_get_constant_defn([(_lower_function, (Record,))])


class _Inlined(SimpleNamespace):
    """Stands for a function in a kernel's globals."""


def for_numba(kernel: Kernel, target: Target) -> tuple[Callable[..., None], Record]:
    """The function to give to Numba, and the type of its parameter."""
    body = kernel.body
    names = dict(body.__globals__)
    for name in body.__code__.co_names:
        if isinstance(names.get(name), FunctionType):
            names[name] = _Inlined(_numba_type_=_record_type(target, flatten(names[name], [])))
    return FunctionType(body.__code__, names), _record_type(target, kernel.structure)
