"""`Source`: what a reduction reads. It is an expression of several tensors, which is computed as it is loaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.evaluation import evaluate, scalar_argument
from gpudnn.kernels.language import Truth, Value, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.expression import COPY, Built, Expression
from gpudnn.descriptors.numbers import Scalar
from gpudnn.descriptors.types import DataType


class Prologue(NamedTuple):
    """A `Source` in a kernel."""

    inputs: tuple[View, ...]
    expression: Expression
    scalars: tuple[Any, ...]
    dtype: DataType | None
    dsts: tuple[View, ...]

    def terms(self, places: Sequence[Place], may_store: Sequence[Truth]) -> list[list[Value]]:
        """Those of each place. All loads come before the first store, so that they are in flight together."""
        found, count = [], len(self.dsts)

        def store(place: Place, values: Sequence[Value]) -> None:
            for dst, value in zip(self.dsts, values, strict=False):
                dst.store(place, convert(value, dst.dtype).spread(place.lanes.width))

        loaded = [[view.load(place) for view in self.inputs] for place in places]
        for place, tensors, is_stored in zip(places, loaded, may_store, strict=True):
            values = evaluate(self.expression, tensors, self.scalars)
            when(bool(count) and is_stored, partial(store, place, values))
            found.append([convert(x, self.dtype) if self.dtype else x for x in values[count:]])
        return found


@dataclass(frozen=True)
class Source:
    """It has at least one tensor, and all are broadcast to its shape.

    The expression's results are a value for each of `dsts`, which is stored on the way, and a term for each reducer.
    """

    tensors: tuple[Operand, ...]
    dtype: Any  # of the terms; None if the expression gives them their types
    expression: Expression = COPY
    scalars: tuple[Scalar, ...] = ()
    dsts: tuple[Operand, ...] = ()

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
        return replace(self, tensors=tuple(map(reshape, self.tensors)), dsts=tuple(map(reshape, self.dsts)))

    def arranged(self, *groups: int | Sequence[int]) -> Source:
        return self.map(lambda operand: operand.arranged(*groups))

    def prologue(self, vectors: Vectors) -> Prologue:
        inputs, scalars = map(vectors.view, self.tensors), map(scalar_argument, self.scalars)
        dsts = map(vectors._replace(may_bypass_cache=True).target, self.dsts)
        return Prologue(tuple(inputs), self.expression, tuple(scalars), self.dtype, tuple(dsts))
