"""The few words of the kernel language that each engine spells for itself."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, TypeVar, cast

from llvmlite import ir

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import INDEX, DataType, f32, f64

Space = Literal["global", "shared", "private"]
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Target:
    """Emits LLVM IR for one kernel on one kind of device.

    A subclass may also define a method named after any `@shortcut` function, to use a better instruction for it.
    """

    device: Device
    index_bits: int = 64
    is_split: bool = False  # whether the last argument is the number of the launch's first work-group

    address_spaces: ClassVar[dict[Space, int]] = {"global": 0, "shared": 0, "private": 0}
    takes_group_id: ClassVar[bool] = False  # whether the group's number arrives as the last argument

    def group_id(self) -> ir.Value:
        raise NotImplementedError

    def work_item_id(self) -> ir.Value:
        raise NotImplementedError

    def barrier(self) -> None:
        raise NotImplementedError

    def exchange(self, word: ir.Value, distance: int) -> ir.Value:
        """A sub-group's butterfly shuffle of 32 bits."""
        raise NotImplementedError

    def shared_memory(self, element: ir.Type, count: int) -> ir.Value:
        """A pointer to `count` elements that the work-items of a work-group share."""
        module = builder().module
        array = ir.GlobalVariable(module, ir.ArrayType(element, count), module.get_unique_name("shared"), addrspace=3)
        array.linkage, array.align, array.initializer = "internal", 16, ir.Constant(array.value_type, ir.Undefined)
        return builder().bitcast(array, element.as_pointer(3))

    def math(self, name: str, *operands: ir.Value) -> ir.Value:
        """fma, sqrt, rint or fabs, of numbers or of vectors."""
        return self.call(f"llvm.{name}.{suffix(operands[0].type)}", operands[0].type, operands)

    def alignment(self, element_bytes: int, width: int) -> int:
        """What may be assumed of an address. Work-group kernels promise to align their vectors."""
        return min(element_bytes * width, 16)

    def has_masks(self, dtype: DataType) -> bool:
        """Whether a vector access of this type can leave lanes out."""
        return False

    def call(self, name: str, returns: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
        module = builder().module
        declared = module.globals.get(name)
        function = declared or ir.Function(module, ir.FunctionType(returns, [x.type for x in operands]), name)
        return builder().call(function, operands)

    def register_bits(self, dtype: DataType) -> int:
        """4-bit values are held one to a byte."""
        return self.index_bits if dtype is INDEX else 8 if dtype.bits == 4 else dtype.bits

    def llvm_type(self, dtype: DataType, width: int = 1) -> ir.Type:
        """Floats narrower than f32 are held as their bits."""
        if dtype in (f32, f64):
            scalar = ir.FloatType() if dtype is f32 else ir.DoubleType()
        else:
            scalar = ir.IntType(self.register_bits(dtype))
        return scalar if width == 1 else ir.VectorType(scalar, width)


def suffix(kind: ir.Type) -> str:
    """How the name of an LLVM intrinsic spells a type."""
    return f"v{kind.count}{suffix(kind.element)}" if isinstance(kind, ir.VectorType) else str(kind.intrinsic_name)


_emitting = threading.local()


@contextmanager
def emitting(target: Target, into: ir.IRBuilder | None = None) -> Iterator[None]:
    """Within this block, operations on values append instructions to `into`, or to a function that is thrown away."""
    if into is None:
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [ir.IntType(64)]), "scratch")
        into = ir.IRBuilder(scratch.append_basic_block())
    outer = getattr(_emitting, "state", None)
    _emitting.state = target, into
    try:
        yield
    finally:
        _emitting.state = outer


def current_target() -> Target:
    return cast(Target, _emitting.state[0])


def builder() -> ir.IRBuilder:
    return _emitting.state[1]


def shortcut(portable: Function) -> Function:
    """Lets a target replace this function with a method of the same name, which returns None where it cannot."""

    @functools.wraps(portable)
    def dispatch(*operands: Any) -> Any:
        native = getattr(current_target(), portable.__name__, None)
        result = native(*operands) if native else None
        return portable(*operands) if result is None else result

    return cast(Function, dispatch)
