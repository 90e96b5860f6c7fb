"""Plans an epilogue: infers the result's type, and the arithmetic that keeps each step exact."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue, Input, Scaled, Step
from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.math.ops import ScalarOp

from gpudnn.descriptors.attributes import Number
from gpudnn.descriptors.types import DataType, boolean, f32, f64, promote, s32, s64, u64


class Link(NamedTuple):
    """An op and its operands, each a number, an `Operand`, or two of those as `Scaled`."""

    op: ScalarOp
    operands: tuple[Any, ...] = ()
    is_typed: bool = True  # False where the operands take no part in promotion, as for a bias or a scale


class Computed(NamedTuple):
    """Stands for the value that a kernel hands to its epilogue. `dtype` is the type that it would be stored in."""

    dtype: DataType
    bound: int | None = None  # on its size, if it is an integer and the type's own range is too pessimistic


@dataclass(frozen=True)
class Output:
    """A destination and the chain that leads to it. Every tensor in it has the destination's shape."""

    dst: Operand
    inputs: tuple[Operand, ...] = ()
    first: Any = None
    steps: tuple[Step, ...] = ()

    @property
    def tensors(self) -> tuple[Operand, ...]:
        return self.dst, *self.inputs

    def map(self, reshape: Callable[[Operand], Operand]) -> Output:
        return replace(self, dst=reshape(self.dst), inputs=tuple(map(reshape, self.inputs)))

    def arranged(self, *groups: int | Sequence[int]) -> Output:
        return self.map(lambda operand: operand.arranged(*groups))

    def reading(self, source: Operand) -> Output:
        """The same chain, starting from a tensor in place of a computed value."""
        return replace(self, inputs=(*self.inputs, source), first=Input(len(self.inputs)))

    def epilogue(self, vectors: Vectors, constant_axes: Collection[int] = ()) -> Epilogue:
        inputs = tuple(vectors.view(operand, constant_axes) for operand in self.inputs)
        is_final = self.dst.name == "dst" and all(operand.name != "dst" for operand in self.inputs)
        dst = vectors._replace(may_bypass_cache=vectors.may_bypass_cache and is_final).target(self.dst, constant_axes)
        return Epilogue(dst, inputs, self.first, self.steps)


def _parts(operands: Sequence[Any]) -> Iterator[Any]:
    for operand in operands:
        yield from operand if isinstance(operand, Scaled) else [operand]


def _is_float(operand: Any) -> bool:
    return isinstance(operand, float) if isinstance(operand, Number) else operand.dtype.is_float


def _bound(operand: Any) -> int:
    if isinstance(operand, Scaled):
        return _bound(operand.value) * _bound(operand.scale)
    if isinstance(operand, int):
        if not s64.lowest <= operand <= u64.highest:
            raise ValueError(f"{operand} does not fit in 64 bits, so it cannot meet an integer array; pass a float")
        return max(abs(operand), 2**15)  # every small number gets the same kernel
    return getattr(operand, "bound", None) or max(operand.dtype.highest, -operand.dtype.lowest)


@dataclass(frozen=True)
class Chain:
    """A first value and what is done to it."""

    first: Computed | Operand | Number
    links: tuple[Link, ...] = ()
    has_f64: bool = True

    def _types(self) -> Iterator[DataType]:
        """The type that each step would be stored in, were it not a comparison."""
        operands = [self.first, *_parts([x for link in self.links for x in link.operands])]
        may_be_f64 = self.has_f64 or any(getattr(x, "dtype", None) is f64 for x in operands)
        dtype = next((x.dtype for x in operands if not isinstance(x, Number)), f32)
        for position, (op, given, is_typed) in enumerate(self.links):
            parts = [*_parts(given)] if position else [self.first, *_parts(given)]
            for part in parts:
                if is_typed and not isinstance(part, Number):
                    dtype = promote(dtype, part.dtype)
            if not dtype.is_float and (op.bound is None or any(map(_is_float, parts))):
                dtype = f32
            elif dtype is boolean and not op.is_predicate and any(type(x) is int for x in parts):
                dtype = s64
            if dtype is f64 and not may_be_f64:
                dtype = f32
            yield dtype

    @property
    def dtype(self) -> DataType:
        """The result's type, where the caller names none."""
        if self.links and self.links[-1].op.is_predicate:
            return boolean
        return [getattr(self.first, "dtype", f32), *self._types()][-1]

    def output(self, dst: Operand) -> Output:
        inputs: list[Operand] = []

        def lowered(operand: Any, op: ScalarOp | None, dtype: DataType | None) -> Any:
            if isinstance(operand, Scaled):
                return Scaled(*(lowered(part, None, dtype) for part in operand))
            if isinstance(operand, Operand):
                inputs.append(operand.broadcast(dst.shape))
                return Input(len(inputs) - 1)
            if op and operand in op.constants:
                return int(operand)
            return argument(_fitted(operand, dtype), dtype or (s64 if operand < 0 else u64))

        arithmetic = list(self._arithmetic())
        first = None if isinstance(self.first, Computed) else lowered(self.first, None, next(iter(arithmetic), None))
        steps = tuple(
            Step(op.function, dtype, tuple(lowered(operand, op, dtype) for operand in operands))
            for (op, operands, _), dtype in zip(self.links, arithmetic, strict=True)
        )
        return Output(dst, tuple(inputs), first, steps)

    def _arithmetic(self) -> Iterator[DataType | None]:
        """What each step computes in. Integers stay exact until the first float operand or fractional op."""
        types = list(self._types())
        # u64 with s64 promotes to f64, but needs no float to be computed.
        floats = [t for t in types if t.is_float] + [getattr(self.first, "dtype", f32)]
        floating = f64 if f64 in floats else f32
        bound = None if _is_float(self.first) else 0
        for position, (op, operands, _) in enumerate(self.links):
            if bound is None or op.bound is None or any(map(_is_float, _parts(operands))):
                bound = None
                yield floating
                continue
            bounds = [bound if position else _bound(self.first), *map(_bound, operands)]
            bound = op.bound(*bounds)
            yield next((t for t in (s32, s64) if max(bound, *bounds) <= t.highest), None)
            bound = 1 if op.is_predicate else min(bound, u64.highest)


def _fitted(number: Number, dtype: DataType | None) -> Number:
    """The number as a launch can pack it: one too large for its float type becomes infinite."""
    if dtype is None or not dtype.is_float:
        return int(number)
    largest = 2**128 - 2**103 if dtype is f32 else 2**1024 - 2**970
    if abs(number) >= largest:
        return math.inf if number > 0 else -math.inf
    return float(number)
