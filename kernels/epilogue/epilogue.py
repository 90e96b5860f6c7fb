"""The one way that every kernel ends: post-ops, one conversion, one store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from gpudnn.kernels.language import Value
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.wide import Wide

from gpudnn.descriptors.types import DataType


class Input(NamedTuple):
    """An operand that is a tensor: the epilogue's input of this number."""

    number: int


class Scaled(NamedTuple):
    """An operand that is the product of two others."""

    value: Any
    scale: Any


class Step(NamedTuple):
    """`function(x, *operands)` in the arithmetic of `dtype`, or of `Wide` if that is None."""

    function: Callable[..., Any]
    dtype: DataType | None
    operands: tuple[Any, ...]

    def apply(self, x: Any, inputs: Sequence[Value]) -> Any:
        return self.function(*(self._computable(operand, inputs) for operand in (x, *self.operands)))

    def _computable(self, operand: Any, inputs: Sequence[Value]) -> Any:
        if isinstance(operand, Scaled):
            return self._computable(operand.value, inputs) * self._computable(operand.scale, inputs)
        if isinstance(operand, Input):
            operand = inputs[operand.number]
        if not isinstance(operand, Value | Wide):
            return operand
        return Wide.of(operand) if self.dtype is None else convert(operand, self.dtype)


class Epilogue(NamedTuple):
    dst: View
    inputs: tuple[View, ...]
    first: Any  # the operand that the chain starts from; None where the kernel computes that value
    steps: tuple[Step, ...]

    def load(self, place: Place, known: Sequence[Value | None] = ()) -> list[Value]:
        """The tensor operands, but for those `known` already.

        `dst` may alias them, so no compiler moves a load past a store: a kernel that wants many in flight asks first.
        """
        return [view.load(place) if value is None else value for view, value in zip_longest(self.inputs, known)]

    def apply(self, x: Any, inputs: Sequence[Value]) -> Value:
        if self.first is not None:
            x = inputs[self.first.number] if isinstance(self.first, Input) else self.first
        for step in self.steps:
            x = step.apply(x, inputs)
        return convert(x, self.dst.dtype)

    def store(self, place: Place, x: Value | None = None, inputs: Sequence[Value] | None = None) -> None:
        self.dst.store(place, self.apply(x, self.load(place) if inputs is None else inputs))
