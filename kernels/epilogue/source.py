"""`Source`: what a reduction reads. It is an expression of several tensors, which is computed as it is loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.evaluation import evaluate, scalar_argument
from gpudnn.kernels.language import Value
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.expression import COPY, Built, Expression
from gpudnn.descriptors.numbers import Scalar
from gpudnn.descriptors.types import DataType


class Prologue(NamedTuple):
    """A `Source` in a kernel. It loads as a `View` of `dtype` does."""

    inputs: tuple[View, ...]
    expression: Expression
    scalars: tuple[Any, ...]
    dtype: DataType

    def load(self, place: Place) -> Value:
        (result,) = evaluate(self.expression, [view.load(place) for view in self.inputs], self.scalars)
        return convert(result, self.dtype).spread(place.lanes.width)


@dataclass(frozen=True)
class Source:
    """It has at least one tensor, and all are broadcast to its shape."""

    tensors: tuple[Operand, ...]
    dtype: DataType
    expression: Expression = COPY
    scalars: tuple[Scalar, ...] = ()

    @staticmethod
    def of(operand: Operand) -> Source:
        return Source((operand,), operand.dtype)

    @staticmethod
    def computing(built: Built, shape: Shape, dtype: DataType) -> Source:
        tensors = tuple(operand.broadcast(shape) for operand in built.tensors)
        return Source(tensors, dtype, built.expression, built.scalars)

    @property
    def shape(self) -> Shape:
        return self.tensors[0].shape

    def map(self, reshape: Callable[[Operand], Operand]) -> Source:
        return replace(self, tensors=tuple(map(reshape, self.tensors)))

    def arranged(self, *groups: int | Sequence[int]) -> Source:
        return self.map(lambda operand: operand.arranged(*groups))

    def prologue(self, vectors: Vectors) -> Prologue:
        inputs, scalars = map(vectors.view, self.tensors), map(scalar_argument, self.scalars)
        return Prologue(tuple(inputs), self.expression, tuple(scalars), self.dtype)
