"""`Value`: a register of any type and width, with Python's operators."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
from gpudnn.kernels.language.target import builder, current_target, shortcut
from llvmlite import ir

from gpudnn.descriptors.types import INDEX, MASK, DataType, f32, f64

_LANE = ir.IntType(32)


def _arithmetic(on_floats: str | None, on_integers: str | None, neutral: int | None = None) -> Callable[..., Value]:
    def apply(a: Any, b: Any) -> Value:
        if not isinstance(b, Value) and b == neutral:
            return a
        a, b = alike(a, b)
        instruction = on_floats if a.dtype.is_float else on_integers
        if instruction is None:
            raise TypeError(f"this operator does not apply to {a.dtype} values")
        return a.like(getattr(builder(), instruction)(a.ir, b.ir))

    return apply


def _reflected(apply: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, b: apply(b, a)


def _comparison(symbol: str) -> Callable[[Value, Any], Value]:
    return lambda a, b: compare(symbol, a, b)


@shortcut
def compare(symbol: str, a: Any, b: Any) -> Value:
    a, b = alike(a, b)
    emit = builder()
    if a.dtype.is_float:
        test = emit.fcmp_unordered if symbol == "!=" else emit.fcmp_ordered
    else:
        test = emit.icmp_signed if a.dtype.kind == "signed" else emit.icmp_unsigned
    return Value(test(symbol, a.ir, b.ir), MASK, a.width)


class Value:
    """A number, or a vector of `width` numbers, that is known only when the kernel runs.

    Operands must have one type; a Python number takes it, and a scalar spreads to the width of a vector.
    Integers wrap, and `//` and `%` are for operands that are not negative.
    """

    __slots__ = ("dtype", "ir", "width")
    __array_ufunc__ = None  # a NumPy scalar on the left then defers to our operators

    def __init__(self, register: Any, dtype: DataType, width: int = 1) -> None:
        self.ir, self.dtype, self.width = register, dtype, width

    def like(self, register: Any) -> Value:
        return Value(register, self.dtype, self.width)

    def filled(self, number: float) -> Value:
        """A constant of this type and width."""
        return constant(number, self.dtype, self.width)

    __add__ = __radd__ = _arithmetic("fadd", "add", 0)
    __sub__ = _arithmetic("fsub", "sub", 0)
    __rsub__ = _reflected(__sub__)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul", 1)
    __truediv__ = _arithmetic("fdiv", None, 1)
    __rtruediv__ = _reflected(__truediv__)
    __floordiv__ = _arithmetic(None, "udiv", 1)
    __rfloordiv__ = _reflected(__floordiv__)
    __mod__ = _arithmetic(None, "urem")
    __rmod__ = _reflected(__mod__)
    __and__ = __rand__ = _arithmetic(None, "and_")
    __or__ = __ror__ = _arithmetic(None, "or_", 0)
    __lshift__ = _arithmetic(None, "shl", 0)
    __rlshift__ = _reflected(__lshift__)
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __xor__(self, other: Any) -> Value:
        """Intel's GPU compiler of 2022 crashes on the exclusive or of two vectors of truth values."""
        a, b = alike(self, other)
        if a.dtype is MASK and a.width > 1 and current_target().device.is_gpu:
            return vector([x ^ y for x, y in zip(a.lanes(), b.lanes(), strict=True)])
        return _arithmetic(None, "xor", 0)(self, other)

    __rxor__ = __xor__

    def __rshift__(self, count: Index) -> Value:
        return _arithmetic(None, "ashr" if self.dtype.kind == "signed" else "lshr", 0)(self, count)

    def __divmod__(self, divisor: Any) -> tuple[Value, Value]:
        if not isinstance(divisor, int | Value):
            return NotImplemented
        quotient = self // divisor
        return quotient, self - quotient * divisor

    def __rdivmod__(self, dividend: int) -> tuple[Value, Value]:
        return divmod(constant(dividend, self.dtype), self)

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype is MASK else -1)

    def __abs__(self) -> Value:
        return _math("fabs", self) if self.dtype.is_float else self.where(self >= 0, -self)

    def __pow__(self, exponent: int) -> Value:
        if not isinstance(exponent, int):
            raise TypeError(f"** takes a constant whole exponent, got {exponent!r}; use pow() for others")
        if exponent < 2:
            return 1 / self**-exponent if exponent < 0 else self if exponent else self.filled(1)
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __bool__(self) -> NoReturn:
        raise TypeError("a kernel's value cannot decide `if`, `and`, `or`, min() or max(); use select(), & and |")

    def __index__(self) -> int:
        raise TypeError("a kernel's value is not a Python number, so `math` and NumPy functions cannot take it")

    def __getitem__(self, lane: int) -> Value:
        """One lane. A scalar stands for any of them."""
        return self if self.width == 1 else Value(builder().extract_element(self.ir, _LANE(lane)), self.dtype)

    def at(self, lane: Value) -> Value:
        """A lane that is known only when the kernel runs."""
        return Value(builder().extract_element(self.ir, lane.ir), self.dtype)

    def lanes(self) -> list[Value]:
        return [self[lane] for lane in range(self.width)]

    def spread(self, width: int) -> Value:
        """This scalar in every lane of a vector."""
        if self.width == width:
            return self
        empty = ir.Constant(current_target().llvm_type(self.dtype, width), ir.Undefined)
        first = Value(builder().insert_element(empty, self.ir, _LANE(0)), self.dtype, width)
        return shuffle([first], [0] * width)

    def where(self, mask: Value, otherwise: Any) -> Value:
        a, b = alike(self, otherwise)
        if mask.width > 1:
            a, b = a.spread(mask.width), b.spread(mask.width)
        elif current_target().device.is_gpu:  # before version 1.4, SPIR-V wants a condition for each lane
            mask = mask.spread(a.width)
        return a.like(builder().select(mask.ir, a.ir, b.ir))

    def cast(self, dtype: DataType) -> Value:
        """As a C cast: integers wrap, and floats truncate to integers. `convert` is the careful conversion."""
        emit, kind = builder(), current_target().llvm_type(dtype, self.width)
        if self.ir.type == kind:
            return Value(self.ir, dtype, self.width)
        if self.dtype is MASK:
            return constant(1, dtype, self.width).where(self, 0)
        if self.dtype.is_float:
            to_float = emit.fpext if dtype is f64 else emit.fptrunc
            how = to_float if dtype.is_float else emit.fptosi if dtype.kind == "signed" else emit.fptoui
        elif dtype.is_float:
            how = emit.sitofp if self.dtype.kind == "signed" else emit.uitofp
        elif register_bits(dtype) < register_bits(self.dtype):
            how = emit.trunc
        else:
            how = emit.sext if self.dtype.kind == "signed" else emit.zext
        return Value(how(self.ir, kind), dtype, self.width)

    def view(self, dtype: DataType) -> Value:
        """The same bits as another type, which may change the number of lanes."""
        width = self.width * register_bits(self.dtype) // register_bits(dtype)
        return Value(builder().bitcast(self.ir, current_target().llvm_type(dtype, width)), dtype, width)


Index = int | Value  # a constant of the kernel, or known only when it runs
Truth = bool | Value


def register_bits(dtype: DataType) -> int:
    return current_target().register_bits(dtype)


def constant(number: Any, dtype: DataType, width: int = 1) -> Value:
    """A number, or a list with one for each lane. Narrow floats are given by their bits."""
    target = current_target()

    def scalar(x: Any) -> ir.Constant:
        if dtype in (f32, f64):
            with np.errstate(over="ignore"):
                return ir.Constant(target.llvm_type(dtype), float(dtype.dtype.type(x)))
        return ir.Constant(target.llvm_type(dtype), operator.index(x))

    lanes = [scalar(x) for x in number] if isinstance(number, list) else [scalar(number)] * width
    register = lanes[0] if len(lanes) == 1 else ir.Constant(target.llvm_type(dtype, len(lanes)), lanes)
    return Value(register, dtype, len(lanes))


def index(number: Index) -> Value:
    return number.cast(INDEX) if isinstance(number, Value) else constant(number, INDEX)


def iota(width: int, dtype: DataType = INDEX) -> Value:
    """Each lane's own number."""
    return constant(list(range(width)), dtype)


def vector(lanes: Sequence[Value]) -> Value:
    if len(lanes) == 1:
        return lanes[0]
    register = ir.Constant(current_target().llvm_type(lanes[0].dtype, len(lanes)), ir.Undefined)
    for position, lane in enumerate(lanes):
        register = builder().insert_element(register, lane.ir, _LANE(position))
    return Value(register, lanes[0].dtype, len(lanes))


def shuffle(sources: Sequence[Value], picks: Iterable[int]) -> Value:
    """The lanes `picks` of vectors laid end to end. From more than two, it picks as many lanes as each has."""
    a, b, picks = sources[0], sources[-1], list(picks)
    if len(sources) > 2:
        first = shuffle(sources[:2], [pick % (2 * a.width) for pick in picks])
        return shuffle([first, *sources[2:]], [i if x < 2 * a.width else x - a.width for i, x in enumerate(picks)])
    if len(picks) == 1 or a.width == 1:
        return vector([sources[pick // a.width][pick % a.width] for pick in picks])
    order = ir.Constant(ir.VectorType(_LANE, len(picks)), picks)
    return Value(builder().shuffle_vector(a.ir, b.ir, order), a.dtype, len(picks))


@shortcut
def permute_lanes(x: Value, picks: Value) -> Value:
    """The lanes `picks` of a vector, modulo its width."""
    return vector(list(map(x.at, (picks & x.width - 1).lanes())))


def alike(*operands: Any) -> list[Value]:
    """The operands as values of one type and width. A mask that meets a number counts as 0 or 1."""
    values = [x for x in operands if isinstance(x, Value)]
    dtypes = {x.dtype for x in values} - {MASK}
    if len(dtypes) > 1:
        raise TypeError(f"operands have different types: {[x.dtype for x in values]}")
    dtype, width = dtypes.pop() if dtypes else MASK, max(x.width for x in values)
    if dtype is MASK and not all(isinstance(x, Value) or x in (0, 1) for x in operands):
        raise TypeError("a comparison has no type to compute in; use select(comparison, a, b)")
    return [x.cast(dtype).spread(width) if isinstance(x, Value) else constant(x, dtype, width) for x in operands]


def select(mask: Truth, a: Any, b: Any) -> Any:
    """`a` in the lanes where `mask` holds, and `b` in the others."""
    if not isinstance(mask, Value):
        return a if mask else b
    if hasattr(a, "where"):
        return a.where(mask, b)
    if isinstance(b, int | float | Value):
        return constant(a, getattr(b, "dtype", INDEX)).where(mask, b)
    return b.where(~mask, a)


def all_of(conditions: Iterable[Truth]) -> Truth:
    conditions = [c for c in conditions if c is not True]
    return not any(c is False for c in conditions) and (not conditions or functools.reduce(operator.and_, conditions))


def within(position: Index, size: Index) -> Truth:
    """`0 <= position < size`, in one comparison. `size` must not be negative."""
    if isinstance(position, int) and isinstance(size, int):
        return 0 <= position < size
    a, b = alike(position, size)
    return Value(builder().icmp_unsigned("<", a.ir, b.ir), MASK, a.width)


def _is_float(x: Any) -> bool:
    return isinstance(x, Value) and x.dtype.is_float


def _extreme(beats: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if isinstance(a, int | float):
        a, b = b, a
    winner = select(beats(b, a), b, a)  # keeps a NaN in `a`, and is one instruction on x86
    return select(b != b, b, winner) if _is_float(b) else winner


@shortcut
def maximum(a: Any, b: Any) -> Any:
    """The greater, or NaN if either is."""
    return _extreme(operator.gt, a, b)


@shortcut
def minimum(a: Any, b: Any) -> Any:
    """The lesser, or NaN if either is."""
    return _extreme(operator.lt, a, b)


def _math(name: str, *operands: Any) -> Value:
    values = alike(*operands)
    return values[0].like(current_target().math(name, *(x.ir for x in values)))


def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once."""
    return _math("fma", a, b, c) if any(map(_is_float, (a, b, c))) else a * b + c


def sqrt(x: Value) -> Value:
    return _math("sqrt", x)


def rint(x: Any) -> Any:
    """The nearest whole number; ties go to the even one."""
    return _math("rint", x) if _is_float(x) else x
