"""Reductions and normalizations, as their implementations take them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod
from typing import Any

from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.epilogue.source import Source
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.reduce.reducers import Reducer
from gpudnn.kernels.reduce.rules import Rule

from gpudnn.descriptors.expression import Expression
from gpudnn.descriptors.types import DataType, boolean, f32, f64, u8


def fractional_type(source: DataType, output: Output, has_f64: bool) -> DataType:
    """What to compute fractions in, so as to lose no digit that the source has or that the result keeps."""
    if f64 in (source, output.dst.dtype):
        return f64
    return f64 if has_f64 and not source.is_float and source.bits > 24 else f32


def comparing_type(dtype: DataType) -> DataType:
    """What to compare values of a type in."""
    return f32 if dtype.is_float and dtype is not f64 else u8 if dtype is boolean else dtype


@dataclass(frozen=True)
class Reduction:
    """The output and the indices have the source's axes, with size 1 along those that are reduced."""

    source: Source
    axes: tuple[int, ...]  # ascending
    reducer: Reducer
    output: Output
    divisor: Any = 1  # a number; or one for each of several reducers
    indices: Operand | None = None  # for the position of the result, beside its value

    @property
    def count(self) -> int:
        """Of the elements that make one result."""
        return prod(self.source.shape[axis] for axis in self.axes)


@dataclass(frozen=True)
class Joint:
    """Reductions over the same axes, and elementwise work on their elements and their results.

    The expression's results are a value for each of `dsts`, and then the term of each reducer. Its computed leaves are
    the reducers' results, and a term uses only those of earlier passes. The inputs have the whole shape. A destination
    has it too, or else size 1 along `axes`.
    """

    expression: Expression
    inputs: tuple[Operand, ...]
    scalars: tuple[Any, ...]
    dsts: tuple[Operand, ...]
    axes: tuple[int, ...]
    reducers: tuple[Reducer, ...]
    divisors: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.inputs[0].shape

    @property
    def terms(self) -> range:
        """Their positions among the expression's results."""
        return range(len(self.dsts), len(self.expression.results))

    @property
    def passes(self) -> list[list[int]]:
        """The reducers, in groups that can go down a line together."""
        found: list[list[int]] = []
        levels: list[int] = []
        for number, term in enumerate(self.terms):
            levels.append(max((levels[n] + 1 for n in self.expression.only(term).computed), default=0))
            found += [[]] if levels[-1] == len(found) else []
            found[levels[-1]].append(number)
        return found

    def roots(self, is_per_line: bool) -> dict[int, Operand]:
        """The destinations with a value for each line, or the others, by the position of that value."""
        return {n: dst for n, dst in enumerate(self.dsts) if (dst.shape != self.shape) == is_per_line}

    def per_line(self, operand: Operand) -> Operand:
        """Of one that is broadcast along the lines."""
        return operand.arranged(*([] if axis in self.axes else [axis] for axis in range(operand.rank)))


@dataclass(frozen=True)
class Normalization:
    """Every tensor has the source's shape. The output's computed value is the rule's, times weight plus bias."""

    src: Operand
    axes: tuple[int, ...]
    rule: Rule
    output: Output
    eps: float = 0
    weight: Operand | None = None
    bias: Operand | None = None
    given: tuple[Operand, ...] = ()  # a mean and a variance, to use in place of the source's own
    groups: int = 0  # of channels, each with statistics of its own; 0 for none

    @property
    def count(self) -> int:
        """Of the elements in a line."""
        return prod(self.src.shape[axis] for axis in self.axes) // max(self.groups, 1)

    def by_groups(self) -> Normalization:
        """With the channels, which must be plain, as two axes: the groups, and the channels of each."""

        def split(operand: Operand) -> Operand:
            return operand.split(1, self.groups)

        weight, bias = (x and split(x) for x in (self.weight, self.bias))
        axes = tuple(range(2, self.src.rank + 1))
        return Normalization(split(self.src), axes, self.rule, self.output.map(split), self.eps, weight, bias)
