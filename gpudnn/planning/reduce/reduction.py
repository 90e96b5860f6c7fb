"""A reduction, in as many stages as it needs.

Each stage reduces one run of axes that merge in memory, and perhaps only segments of it. What is left, it leaves as
states in scratch memory for the next stage. So there are no atomics, and the order of every sum is fixed.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType, s64
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.epilogue.source import Source
from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.layout.sweep import merged_axes
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce.problem import Reduction
from gpudnn.kernels.reduce.reducers import Reducer, Sum
from gpudnn.kernels.reduce.reduction import Elements, Positions, Results, Stage, States, reduce_lines
from gpudnn.planning.elementwise import staged
from gpudnn.planning.reduce import cpu, gpu
from gpudnn.planning.reduce.lines import Groups, Lines
from gpudnn.planning.selection import Implementation

_FEW_ELEMENTS = 1 << 18  # which a GPU gathers in less time than another launch takes
_REUSES = 8  # of each element, which pay for a copy
_LONG_LINE = 256  # neighbours in memory, beside which merging the lanes of a vector costs little


def numbering(shape: tuple[int, ...], axes: Sequence[int]) -> Operand:
    """A tensor with no memory, whose offsets number the elements of each result."""
    strides = [prod(shape[a] for a in axes if a > axis) if axis in axes else 0 for axis in range(len(shape))]
    return Operand("positions", s64, shape, tuple((digit,) for digit in map(Digit, shape, strides)), 0)


def positions_record(numbered: Operand, vectors: Vectors, total: int) -> Positions:
    return Positions(vectors.view(numbered)._replace(data=None), argument(total))  # type: ignore[arg-type]


class _Elements(NamedTuple):
    """What the first stage reads."""

    source: Source
    positions: Operand | None
    total: int  # of the elements that make a result

    @staticmethod
    def of(source: Source, axes: Sequence[int], reducer: Reducer) -> _Elements:
        positions = numbering(source.shape, axes) if reducer.needs_positions else None
        return _Elements(source, positions, prod(source.shape[axis] for axis in axes))

    @property
    def tensors(self) -> tuple[Operand, ...]:
        return self.source.tensors + self.source.dsts

    @property
    def steps(self) -> int:
        return len(self.source.expression.steps)

    def record(self, groups: Groups, vectors: Vectors) -> Elements:
        numbered = self.positions and self.positions.arranged(*groups)
        positions = positions_record(numbered, vectors, self.total) if numbered else None
        return Elements(self.source.arranged(*groups).prologue(vectors), positions)


class _States(NamedTuple):
    """What later stages read."""

    tensors: tuple[Operand, ...]
    positions: None = None
    steps: int = 0

    def record(self, groups: Groups, vectors: Vectors) -> States:
        return States(tuple(vectors.view(x.arranged(*groups)) for x in self.tensors))


def _memory_order(tensors: Sequence[Operand], axes: Sequence[int], dst: Operand) -> list[int]:
    """From fastest to slowest. Where every tensor is broadcast, the result has the say."""
    whole = [x for x in tensors if not x.is_broadcast]
    if whole:
        return whole[0].order()
    return sorted(axes, key=tensors[0].order().index) + [axis for axis in dst.order() if axis not in axes]


def _line(tensors: Sequence[Operand], axes: Sequence[int], order: Sequence[int], device: Device) -> list[int]:
    """The axes that a stage reduces: those that are neighbours in memory, unless they are few; or else the longest."""
    shape = tensors[0].shape
    if 0 in shape:
        return [shape.index(0)]
    runs = merged_axes(tensors, [axis for axis in order if axis not in axes], order)
    if device.is_gpu and len(runs) > 1 and prod(shape) <= _FEW_ELEMENTS:
        return list(axes)
    lengths = [prod(shape[axis] for axis in run) for run in runs]
    if lengths[-1] >= _LONG_LINE and order[0] in runs[-1]:
        return runs[-1]
    return max(zip(lengths, range(len(runs)), runs, strict=True))[2]


def _results(problem: Reduction, groups: Groups, vectors: Vectors) -> Results:
    divisor = problem.reducer.divisor_argument(problem.divisor)
    indices = vectors.target(problem.indices.arranged(*groups)) if problem.indices else None
    return Results(problem.output.arranged(*groups).epilogue(vectors), divisor, indices)


def _add_stage(
    plan: Plan, read: _Elements | _States, axes: Sequence[int], reducer: Reducer, problem: Reduction | None
) -> _States | None:
    """It writes the `problem`'s results if it can, and otherwise returns its states."""
    shape, alike = read.tensors[0].shape, [*read.tensors, *filter(None, [read.positions])]
    order = _memory_order(read.tensors, axes, problem.output.dst if problem else read.tensors[0])
    line = _line(alike, axes, order, plan.device)
    if 0 not in shape and any(shape[axis] > 1 for axis in axes if axis not in line):
        problem = None
    if problem:
        alike += [*problem.output.tensors, *filter(None, [problem.indices])]
    groups = [*merged_axes(alike, axes if problem else line, order), line]
    cost = reducer.cost + 2 * len(read.tensors) + 4 * read.steps
    lines = Lines.of(read.tensors, groups, order, plan.device, reducer.dtype, cost)
    route = (gpu if plan.device.is_gpu else cpu).reducing_route(lines, reducer)

    writes: Results | States
    if problem and route.segments == 1:
        states, writes = None, _results(problem, groups, route.results)
    else:
        left = [1 if axis in line else size for axis, size in enumerate(shape)]
        for axis in line[-1:]:
            left[axis] = route.segments
        layout = Layout(tuple(reversed(order)))
        states = _States(tuple(plan.temporary(Desc(left, dtype, layout)) for _, dtype in reducer.fields))
        writes = States(tuple(route.results.target(x.arranged(*groups)) for x in states.tensors))
    reducer = reducer.for_length(route.is_long)
    record = Stage(route.schedule.sweep, route.walk, reducer, read.record(groups, route.elements), writes)
    plan.add(route.schedule.launch(reduce_lines, record))
    return states


def _along_results(plan: Plan, problem: Reduction) -> Source:
    """The source, with its tensors laid out along the result's fastest axis, if all are read many times over.

    That is the case of pairwise distances. Vectors then need no gathering, and their lanes no merging.
    """
    source, dst = problem.source, problem.output.dst
    if not dst.rank or dst.shape[axis := dst.order()[0]] < _REUSES:
        return source
    own = {x: x.arranged(*([a] if x.stride(a) else [] for a in range(x.rank))) for x in source.tensors}
    if any(x.size * _REUSES > prod(source.shape) for x in own.values()) or not problem.count:
        return source

    def laid_out(x: Operand) -> Operand:
        if x.stride(axis) in (0, 1):
            return x
        layout = Layout((*(a for a in x.layout.order if a != axis), axis))
        return staged(plan, own[x], Desc(own[x].shape, x.dtype, layout)).broadcast(source.shape)

    return source.map(laid_out)


def plan_reduction(plan: Plan, problem: Reduction) -> None:
    read: _Elements | _States | None = _Elements.of(_along_results(plan, problem), problem.axes, problem.reducer)
    while read:
        read = _add_stage(plan, read, problem.axes, problem.reducer, problem)


def plan_states(plan: Plan, src: Operand, axes: Sequence[int], reducer: Reducer) -> tuple[Operand, ...]:
    """The fields of the reducer's last state, in scratch memory. They have size 1 along `axes`."""
    states = _add_stage(plan, _Elements.of(Source.of(src), axes, reducer), axes, reducer, None)
    while states and any(states.tensors[0].shape[axis] > 1 for axis in axes):
        states = _add_stage(plan, states, axes, reducer, None)
    assert states
    return states.tensors


def plan_sum(plan: Plan, src: Operand, output: Output, dtype: DataType) -> None:
    """The sums over all the axes that follow the output's, in the arithmetic of `dtype`."""
    kept, axes = range(output.dst.rank), tuple(range(output.dst.rank, src.rank))
    plan_reduction(plan, Reduction(Source.of(src), axes, Sum(dtype), output.arranged(*kept, *[()] * len(axes))))


IMPLEMENTATIONS: tuple[Implementation[Reduction], ...] = (Implementation("general", plan_reduction),)
