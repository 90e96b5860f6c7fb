"""`Output`: an epilogue as a plan sees it, free to be reshaped like an `Operand`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.evaluation import scalar_argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Vectors, View

from gpudnn.descriptors.expression import COMPUTED, COPY, Builder, Built, Expression, Node
from gpudnn.descriptors.numbers import Known, Scalar
from gpudnn.descriptors.types import f32


@dataclass(frozen=True)
class Output:
    """A destination and the expression that leads to it. Every tensor in it has the destination's shape."""

    dst: Operand
    expression: Expression = COMPUTED
    inputs: tuple[Operand, ...] = ()
    scalars: tuple[Scalar | Known, ...] = ()
    more_dsts: tuple[Operand, ...] = ()  # for the expression's results after the first

    @staticmethod
    def of(built: Built, dst: Operand, *more_dsts: Operand) -> Output:
        inputs = tuple(operand.broadcast(dst.shape) for operand in built.tensors)
        return Output(dst, built.expression, inputs, built.scalars, more_dsts)

    @staticmethod
    def copying(source: Operand, dst: Operand) -> Output:
        return Output.of(Built(COPY, (source,)), dst)

    @property
    def tensors(self) -> tuple[Operand, ...]:
        return self.dst, *self.inputs, *self.more_dsts

    @property
    def steps(self) -> tuple[Node, ...]:
        return self.expression.steps

    def map(self, reshape: Callable[[Operand], Operand]) -> Output:
        inputs, more_dsts = (tuple(map(reshape, operands)) for operands in (self.inputs, self.more_dsts))
        return replace(self, dst=reshape(self.dst), inputs=inputs, more_dsts=more_dsts)

    def arranged(self, *groups: int | Sequence[int]) -> Output:
        return self.map(lambda operand: operand.arranged(*groups))

    def starting_from(self, start: Callable[[Builder], int]) -> Output:
        """The same, with the node that `start` builds in place of the kernel's result. That node may use the result."""
        builder = Builder()
        results = builder.include(Built(self.expression, self.inputs, self.scalars), start(builder))
        return Output.of(builder.finish(*results), self.dst, *self.more_dsts)

    def reading(self, source: Operand) -> Output:
        return self.starting_from(lambda builder: builder.tensor(source))

    def of_zero(self) -> Output:
        """For a sum of no terms."""
        return self.starting_from(lambda builder: builder.constant(0.0, f32))

    def epilogue(self, vectors: Vectors, constant_axes: Collection[int] = ()) -> Epilogue:
        def target(dst: Operand) -> View:
            is_final = dst.name.startswith("dst") and all(operand.name != dst.name for operand in self.inputs)
            return vectors._replace(may_bypass_cache=vectors.may_bypass_cache and is_final).target(dst, constant_axes)

        inputs = tuple(vectors.view(operand, constant_axes) for operand in self.inputs)
        scalars = tuple(map(scalar_argument, self.scalars))
        return Epilogue(target(self.dst), inputs, self.expression, scalars, tuple(map(target, self.more_dsts)))
