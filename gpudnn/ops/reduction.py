"""Reductions over any axes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from math import prod
from numbers import Real
from typing import Any, NamedTuple, SupportsIndex

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType, boolean, f32, s32, s64, u64
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.epilogue.source import Source
from gpudnn.kernels.reduce import reducers, statistics
from gpudnn.kernels.reduce.problem import Joint, Reduction, comparing_type, fractional_type
from gpudnn.ops.arithmetic import Term, integer_bound
from gpudnn.ops.chain import Chain, Fused
from gpudnn.ops.op import Op

Axes = int | Sequence[int]
_OF_FLOATS = {
    "sum": reducers.Sum,
    "mean": reducers.Mean,
    "prod": reducers.Product,
    "var": statistics.Variance,
    "l1": reducers.L1Norm,
    "l2": reducers.L2Norm,
    "logsumexp": statistics.LogSumExp,
}
_EXTREMES = ("max", "min", "argmax", "argmin")
REDUCTIONS = (*_OF_FLOATS, *_EXTREMES, "any", "all")


def checked_axes(axis: Any, shape: Shape) -> tuple[int, ...]:
    """An integer or a tuple of them, as distinct axes in ascending order."""
    try:
        given = tuple(map(operator.index, axis if isinstance(axis, tuple) else [axis]))
    except TypeError:
        raise TypeError(f"axis must be an integer or a tuple of integers, got {axis!r}") from None
    for entry in given:
        if not -len(shape) <= entry < len(shape):
            raise ValueError(f"axis {entry} is out of range for src {shape}")
    axes = sorted({entry % len(shape) for entry in given})
    if len(axes) < len(given):
        raise ValueError(f"axis {given} names an axis of src {shape} twice")
    return tuple(axes)


def checked_axis(axis: Any, shape: Shape) -> int:
    if not isinstance(axis, SupportsIndex):
        raise TypeError(f"axis must be an integer, got {axis!r}")
    return checked_axes(axis, shape)[0]


def checked_amount(name: str, number: Any) -> float:
    if not isinstance(number, Real):
        raise TypeError(f"{name} must be a number, got {number!r}")
    if not 0 <= float(number) < float("inf"):
        raise ValueError(f"{name} must be finite and not negative, got {number}")
    return float(number)


class Reducing(NamedTuple):
    """One of the reductions that a graph has joined."""

    op: str
    correction: float
    reducer: reducers.Reducer
    divisor: float


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Op):
    name, operands = "reduce", ("src", "post")

    op: str
    src: Desc | None
    axis: Axes | None = None
    _: KW_ONLY
    keepdims: bool = False
    correction: float = 1
    post: Sequence[PostOp] = ()
    # For a graph: an expression to reduce in place of `src`, and whether integer sums and products wrap, as NumPy's do.
    prologue: Fused | None = None
    wraps: bool = False

    def infer(self, chain: Chain) -> Reduction:
        if self.op not in REDUCTIONS:
            raise ValueError(f"op must be one of {', '.join(REDUCTIONS)}; got {self.op!r}")
        source = self._source(chain)
        every_axis = range(len(source.shape))
        axes = tuple(every_axis) if self.axis is None else checked_axes(self.axis, source.shape)
        count = prod(source.shape[axis] for axis in axes)
        if not count and self.op in _EXTREMES:
            raise ValueError(f"{self.op} needs an element, but src {source.shape} has none along axes {axes}")
        correction = checked_amount("correction", self.correction) if self.op == "var" else 0

        kept = [axis for axis in every_axis if self.keepdims or axis not in axes]
        shape = tuple(1 if axis in axes else source.shape[axis] for axis in kept)
        order = chain.tensors["src"].layout.order if self.prologue is None else every_axis
        layout = Layout(tuple(kept.index(axis) for axis in order if axis in kept))
        exact = self._exact(chain, source.dtype, count)
        x = exact[1] if exact else chain.computed(source.dtype if source.dtype.is_float else f32, source.dtype)
        output = chain.finish(chain.post(x, self.post, shape), shape, layout)
        reducer = exact[0] if exact else _OF_FLOATS[self.op](fractional_type(source.dtype, output, self.has_f64))
        output = output.arranged(*([kept.index(axis)] if axis in kept else [] for axis in every_axis))
        return Reduction(source, axes, reducer, output, max(count - correction, 0))

    @property
    def reducing(self) -> Reducing:
        return Reducing(self.op, self.correction, self.problem.reducer, self.problem.divisor)

    def _source(self, chain: Chain) -> Source:
        if self.prologue is None:
            return Source.of(chain.tensor("src", self.src))
        desc = self.prologue.dsts[0].desc
        return Source.computing(chain.with_operands("prologue", self.prologue.built), desc.shape, desc.dtype)

    def _exact(self, chain: Chain, dtype: DataType, count: int) -> tuple[reducers.Reducer, Term] | None:
        """The reducer and its result, unless they are fractional."""
        is_max = self.op in ("max", "argmax", "any")
        if self.op in ("any", "all"):
            return reducers.Extreme(boolean, is_max), chain.computed(boolean)
        if self.op in ("max", "min"):
            return reducers.Extreme(comparing_type(dtype), is_max), chain.computed(dtype, dtype)
        if self.op in ("argmax", "argmin"):
            reducer = reducers.ArgExtreme(comparing_type(dtype), is_max, reducers.position_type(count))
            return reducer, chain.computed(s64, s64)
        if dtype.is_float or self.op not in ("sum", "prod", "l1"):
            return None
        stored = u64 if dtype is u64 or (self.wraps and dtype.kind == "unsigned") else s64
        if self.op == "prod" and not self.wraps:
            if (chain.requested_type or stored).is_float:  # which holds far more than an exact product is kept for
                return None
            return reducers.WideProduct(stored), chain.computed(stored, stored, bound=2 * reducers.WideProduct.BOUND)
        bound = 2**64 if self.op == "prod" else max(count, 1) * (integer_bound(dtype) or 1)
        if bound > s64.highest and not self.wraps:
            return reducers.WideSum(stored, self.op == "l1"), chain.computed(stored, stored, bound=bound)
        reducer = _OF_FLOATS[self.op](s32 if bound <= s32.highest else stored)
        return reducer, chain.computed(stored, stored, bound=bound if bound <= s64.highest else None)


@dataclass(frozen=True, eq=False, repr=False)
class JointReduction(Op):
    """What a graph makes of reductions over the same axes and the work around them. `Joint` describes its `fused`."""

    name, operands = "joint_reduction", ()

    axes: tuple[int, ...]
    reductions: tuple[Reducing, ...]

    def infer(self, chain: Chain) -> Joint:
        assert self.fused is not None
        expression, inputs, scalars = chain.with_operands("fused", self.fused.built)
        dsts = tuple(chain.placed(f"dst{i or ''}", dst) for i, dst in enumerate(self.fused.dsts))
        chain.output, chain.inferred_type = Output(dsts[0], expression, inputs, scalars, dsts[1:]), dsts[0].dtype
        _, _, kinds, divisors = zip(*self.reductions, strict=True)
        return Joint(expression, inputs, scalars, dsts, self.axes, kinds, divisors)
