"""The one way that every kernel ends: an expression, one conversion, one store."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.evaluation import evaluate
from gpudnn.kernels.language import Value
from gpudnn.kernels.layout.view import BYTES_AHEAD, Place, View
from gpudnn.kernels.math.convert import convert, is_narrow_float

from gpudnn.descriptors.expression import Expression, Node


class Epilogue(NamedTuple):
    dst: View
    inputs: tuple[View, ...]
    expression: Expression
    scalars: tuple[Any, ...]
    more_dsts: tuple[View, ...] = ()  # for the expression's results after the first

    @property
    def steps(self) -> tuple[Node, ...]:
        return self.expression.steps

    def prefetch(self, place: Place, elements: int = 1) -> None:
        """The cache lines that lie a little ahead of so many elements."""
        for view in (self.dst, *(x for x in self.inputs if not x.is_reread)):
            for line in range(0, view.dtype.nbytes(elements), 64):
                view.prefetch(place, BYTES_AHEAD + line)

    def load(self, place: Place, known: Sequence[Value | None] = ()) -> list[Value]:
        """The tensor operands, but for those `known` already.

        `dst` may alias them, so no compiler moves a load past a store: a kernel that wants many in flight asks first.
        """
        return [view.load(place) if value is None else value for view, value in zip_longest(self.inputs, known)]

    def results(self, computed: Any, inputs: Sequence[Value]) -> list[Value]:
        """What goes into each destination. `computed` is the kernel's own result, in its accumulators' type."""
        is_narrowed = is_narrow_float(self.dst.dtype) and not self.more_dsts
        results = evaluate(self.expression, inputs, self.scalars, computed, is_narrowed)
        return [convert(x, view.dtype) for x, view in zip(results, (self.dst, *self.more_dsts), strict=True)]

    def store(self, place: Place, computed: Any = None, inputs: Sequence[Value] | None = None) -> None:
        results = self.results(computed, self.load(place) if inputs is None else inputs)
        for view, result in zip((self.dst, *self.more_dsts), results, strict=True):
            view.store(place, result)
