"""Unfused attention, in blocks of queries: a product, a softmax and another product for each, in one scratch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import inf

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Known
from gpudnn.descriptors.types import DataType, boolean, f32
from gpudnn.kernels.attention.problem import Attending
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce import rules
from gpudnn.kernels.reduce.problem import Normalization
from gpudnn.planning import elementwise, gemm
from gpudnn.planning.reduce import normalization
from gpudnn.planning.selection import choose

# Once the heads are split into those of k and v, and the queries' heads that share each.
_BATCH, _HEAD, _SHARER, _ROW, _COLUMN = range(5)
_SCORES_PER_THREAD, _SCORES_ON_GPU = 1 << 18, 1 << 25  # in a block
_LEAST_ROWS = 256  # of a block, which packs its keys and values anew
Block = Sequence[tuple[int, int]]  # the first index and the count, along each axis up to _ROW


def _blocks(shape: Sequence[int], most_rows: int) -> Iterator[Block]:
    """The inner axes stay whole as long as they fit."""
    sides = []
    for size in reversed(shape):
        step = min(size, max(most_rows, 1))
        sides.append([(first, min(step, size - first)) for first in range(0, size, step)])
        most_rows //= size
    return product(*reversed(sides))


def _cut(operand: Operand, block: Block) -> Operand:
    for axis, (first, count) in enumerate(block):
        operand = operand if count == operand.shape[axis] else operand.sliced(axis, first, count)
    return operand


def _causal_mask(plan: Plan, queries: int, keys: int) -> Operand:
    """It is constant along each diagonal, so a vector holds it."""
    vector = plan.temporary(Desc((queries - 1 + keys,), boolean))
    for first, count, value in ((0, queries, 1.0), (queries, keys - 1, 0.0)):
        part = Output(vector.sliced(0, first, count))
        elementwise.apply(plan, part.starting_from(lambda b, x=value: b.scalar(Known(x, f32))))  # type: ignore[misc]
    return replace(vector, shape=(queries, keys), axes=((Digit(queries, -1),), (Digit(keys, 1),)), start=queries - 1)


def _multiply(plan: Plan, left: Operand, right: Operand, output: Output, dtype: DataType, depth_axis: int) -> None:
    groups, rows = (_BATCH, _HEAD), (_SHARER, _ROW)
    src, weights = left.arranged(groups, _COLUMN, rows), right.arranged(groups, _ROW + _COLUMN - depth_axis, depth_axis)
    problem = Gemm(src, weights, (), output.arranged(groups, rows, (), _COLUMN), dtype, has_fixed_channels=False)
    choose(gemm.OF_OP, problem, plan.device).implementation.plan(plan, problem)


def _plan_block(plan: Plan, problem: Attending, masks: Sequence[Operand]) -> None:
    q, k, v, _, _, scale, dtype, output = problem
    scores, weights = (plan.temporary(Desc((*q.shape[:_COLUMN], k.shape[_ROW]), dtype)) for _ in range(2))

    def masked(b: Builder) -> int:
        x = b.apply("mul", dtype, b.computed(), b.scalar(Known(scale, dtype)))
        for mask in masks:
            if mask.dtype is boolean:
                x = b.apply("where", dtype, b.tensor(mask), x, b.constant(-inf, dtype))
            else:
                x = b.apply("add", dtype, x, b.tensor(mask))
        return x

    def zero_where_masked(b: Builder) -> int:
        """The softmax of a row that is all masked is NaN."""
        is_masked = b.apply("eq", dtype, b.tensor(scores), b.constant(-inf, dtype))
        return b.apply("where", dtype, is_masked, b.constant(0.0, dtype), b.computed())

    _multiply(plan, q, k, Output(scores).starting_from(masked), dtype, _COLUMN)
    stored = Output(weights).starting_from(zero_where_masked) if problem.mask else Output(weights)
    softmax = Normalization(scores, (_COLUMN,), rules.Softmax(dtype), stored)
    choose(normalization.IMPLEMENTATIONS, softmax, plan.device).implementation.plan(plan, softmax)
    _multiply(plan, weights, v, output, dtype, _ROW)


def plan_blocks(plan: Plan, problem: Attending) -> None:
    (_, heads, keys, _), output = problem.k.shape, problem.output
    shape = (*problem.q.shape[:3], keys)
    given = [problem.mask] if problem.mask else []
    given += [_causal_mask(plan, *shape[2:])] if problem.is_causal else []
    masks = [x.broadcast(shape).split(1, heads) for x in given]
    q, k, v = (x.split(1, heads) for x in (problem.q, problem.k, problem.v))
    output, lasting = output.map(lambda x: x.split(1, heads)), dict(plan.scratch)
    most_scores = _SCORES_ON_GPU if plan.device.is_gpu else _SCORES_PER_THREAD * plan.device.units
    for block in _blocks(q.shape[:_COLUMN], max(most_scores // keys, _LEAST_ROWS)):
        seen = (0, min(keys, sum(block[_ROW])) if problem.is_causal else keys)
        own_k, own_v = (_cut(x, (*block[:_SHARER], (0, 1), seen)) for x in (k, v))
        own = problem._replace(q=_cut(q, block), k=own_k, v=own_v, output=output.map(partial(_cut, block=block)))
        part = Plan(plan.device, pick=plan.pick)
        part.scratch |= lasting  # so every block gives its own scratch memory the same names
        _plan_block(part, own, [_cut(x, (*block, seen)) for x in masks])
        plan.launches += part.launches
        plan.scratch |= {name: max(size, plan.scratch.get(name, 0)) for name, size in part.scratch.items()}
