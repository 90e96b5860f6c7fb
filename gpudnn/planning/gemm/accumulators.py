"""Keeps sums of integer products exact, whatever their width.

They get the fastest accumulator that holds every possible sum. Where none does, each factor is cut into limbs of fewer
bits. The usual kernels then multiply every pair of limbs, and a last pass adds the results up as wide integers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from math import prod
from typing import Any, NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Known
from gpudnn.descriptors.types import DataType, f32, f64, s32, s64, s128, s256, u64
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import Factor, sum_bound
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.selection import Implementation

_LIMB_BITS = 30  # at most, so that a limb less that of a zero point fits an s32


class Part(NamedTuple):
    """A sum of products that a kernel can take."""

    factors: tuple[Factor, ...]
    dtype: DataType  # of its accumulators
    output: Output


def _limit(dtype: DataType) -> int:
    """Up to which it holds every integer."""
    return 2 << dtype.mantissa if dtype.is_float else dtype.highest


def _accumulator(factors: Sequence[Factor], bound: int, device: Device) -> DataType | None:
    """Bytes have instructions of their own, which add into s32. Otherwise floats multiply faster than integers."""
    are_bytes = all(factor.operand.dtype.bits <= 8 for factor in factors)
    options = [f32] * (not are_bytes) + [s32] + [f64] * device.has_f64 + [s64]
    return next((dtype for dtype in options if bound <= _limit(dtype)), None)


def _width(factor: Factor) -> int:
    """The bits of the factor's stored values, and of its zero point's."""
    operand, zero_point = factor
    more = zero_point.dtype.bits if isinstance(zero_point, Operand) else (zero_point or 0).bit_length()
    return max(operand.dtype.bits, more)


def _limb_counts(factors: Sequence[Factor], depth: int, limit: int) -> tuple[int, ...] | None:
    """As few combinations of limbs as keep the sums within `limit`. A factor of one limb stays as it is."""

    def largest(factor: Factor, count: int) -> int:
        return factor.largest if count == 1 else 1 << ceil_div(_width(factor), count) + (factor.zero_point is not None)

    options = ([n for n in (1, 2, 3, 4, 8, 16) if n == 1 or _width(x) <= n * _LIMB_BITS] for x in factors)
    fitting = (counts for counts in product(*options) if depth * prod(map(largest, factors, counts)) <= limit)
    return min(fitting, key=prod, default=None)


def _limb(plan: Plan, factor: Factor, shift: int, mask: int) -> Factor:
    """A copy of `factor >> shift & mask`, with that of its zero point taken off."""
    operand, zero_point = factor

    def bits(builder: Builder, x: Operand | int) -> int:
        if isinstance(x, int):
            return builder.scalar(Known(x >> shift & mask, s32))
        via = u64 if x.dtype is u64 else s64
        shifted = builder.apply("right_shift", via, builder.tensor(x), builder.scalar(Known(shift, via)))
        kept = builder.scalar(Known(mask if via is s64 else mask & u64.highest, via))
        return builder.apply("bitwise_and", via, shifted, kept)

    def centred(builder: Builder) -> int:
        if zero_point is None:
            return bits(builder, operand)
        return builder.apply("sub", s32, bits(builder, operand), bits(builder, zero_point))

    copy = plan.temporary(Desc(operand.shape, s32, operand.layout))
    elementwise.apply(plan, Output(copy).starting_from(centred))
    return Factor(copy)


def _limbs(plan: Plan, factor: Factor, count: int) -> list[tuple[int, Factor]]:
    """Each with its shift. The topmost keeps the sign."""
    if count == 1:
        return [(0, factor)]
    bits = ceil_div(_width(factor), count)
    shifts = range(0, _width(factor), bits)
    masks = [(1 << bits) - 1] * (len(shifts) - 1) + [-1]
    return [(shift, _limb(plan, factor, shift, mask)) for shift, mask in zip(shifts, masks, strict=True)]


def exact_parts(plan: Plan, whole: Part, depth: int) -> Iterator[Part]:
    """The parts for the caller to plan, one by one. The plan then adds them up, if there are several."""
    factors, device = whole.factors, plan.device
    bound = sum_bound(factors, depth)
    if bound is None:
        yield whole
        return
    if single := _accumulator(factors, bound, device):
        yield whole._replace(dtype=single)
        return
    options = ((dtype, _limb_counts(factors, depth, _limit(dtype))) for dtype in [f64] * device.has_f64 + [s64])
    dtype, counts = next((dtype, counts) for dtype, counts in options if counts)
    dst, terms = whole.output.dst, []
    for limbs in product(*map(partial(_limbs, plan), factors, counts)):
        sums = plan.temporary(Desc(dst.shape, dtype, dst.layout))
        terms.append((sums, sum(shift for shift, _ in limbs)))
        yield Part(tuple(limb for _, limb in limbs), dtype, Output(sums))

    def total(builder: Builder) -> int:
        wide = s128 if bound <= s128.highest else s256
        integers = ((builder.apply("convert", s64, builder.tensor(sums)), shift) for sums, shift in terms)
        shifted = (builder.apply("mul", wide, x, builder.constant(1 << shift, wide)) for x, shift in integers)
        return reduce(partial(builder.apply, "add", wide), shifted)

    elementwise.apply(plan, whole.output.starting_from(total))


def exactly(implementation: Implementation[Any]) -> Implementation[Any]:
    """The same, with an accumulator that suits the problem. That has `factors`, `with_factors` and a `depth`."""

    def parts(plan: Plan, problem: Any) -> Iterator[Any]:
        is_fast = problem.is_fast and any(factor.operand.dtype.is_float for factor in problem.factors)
        for factors, dtype, output in exact_parts(
            plan, Part(problem.factors, problem.dtype, problem.output), problem.depth
        ):
            kept = problem if factors == problem.factors else problem.with_factors(*factors)
            yield replace(kept, dtype=dtype, output=output, is_fast=is_fast)

    def plan_parts(plan: Plan, problem: Any) -> None:
        for part in parts(plan, problem):
            implementation.plan(plan, part)

    return replace(implementation.after(lambda plan, problem: next(parts(plan, problem))), plan=plan_parts)
