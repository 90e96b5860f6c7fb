"""Softmax and the norms for any lines: a reduction, a small launch for the coefficients, and an elementwise pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Known
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce import rules
from gpudnn.kernels.reduce.problem import Normalization
from gpudnn.planning import elementwise
from gpudnn.planning.reduce.reduction import plan_states

_FEW_ELEMENTS = 1 << 21  # for each of which a GPU takes a root and divides in less time than another launch takes


class _Formulas(NamedTuple):
    """Adds steps of one type to an expression. An operand is a node or a tensor."""

    builder: Builder
    dtype: DataType

    def __call__(self, op: str, *operands: int | Operand) -> int:
        nodes = (self.builder.tensor(x) if isinstance(x, Operand) else x for x in operands)
        return self.builder.apply(op, self.dtype, *nodes)

    def number(self, number: float) -> int:
        return self.builder.scalar(Known(float(number), self.dtype))

    def affine(self, x: int, scale: int | Operand | None, shift: int | Operand | None) -> int:
        if scale is not None and shift is not None:
            return self("linear", x, scale, shift)
        return self("mul", x, scale) if scale is not None else x if shift is None else self("add", x, shift)


def with_weight_and_bias(problem: Normalization) -> Output:
    """The output, from the value that the rule gives."""
    dtype, weight, bias = problem.rule.dtype, problem.weight, problem.bias
    return problem.output.starting_from(lambda b: _Formulas(b, dtype).affine(b.computed(), weight, bias))


def _statistics(plan: Plan, problem: Normalization) -> Sequence[Operand]:
    return problem.given or plan_states(plan, problem.src, problem.axes, problem.rule.one_pass)


def _coefficients(f: _Formulas, problem: Normalization, statistics: Sequence[Operand]) -> dict[str, int]:
    """Those of the rule, from the state of its one-pass reducer: any of a centre, a scale and a shift."""

    def inverse_root(variance: int | Operand) -> int:
        return f("div", f.number(1), f("sqrt", f("add", variance, f.number(problem.eps))))

    if problem.given:
        return {"centre": f("convert", statistics[0]), "scale": inverse_root(statistics[1])}
    if isinstance(problem.rule, rules.LogSoftmax):
        centre, total = f("convert", statistics[0]), statistics[1]
        if isinstance(problem.rule, rules.Softmax):
            return {"centre": centre, "scale": f("div", f.number(1), total)}
        return {"centre": centre, "shift": f("negative", f("log", total))}
    scale = inverse_root(f("div", statistics[-1], f.number(problem.count)))
    if isinstance(problem.rule, rules.RootMeanSquare):
        return {"scale": scale}
    return {
        "centre": f("convert", statistics[1]),
        "scale": scale,
        "shift": f("mul", f("negative", statistics[2]), scale),
    }


def _plan_coefficients(
    plan: Plan, problem: Normalization, is_folded: bool, channels: Sequence[int]
) -> dict[str, Operand]:
    """In scratch memory. They take in the weight and the bias if `is_folded`, and span `channels`."""
    src, f = problem.src, _Formulas(Builder(), problem.rule.dtype)
    statistics = [x.broadcast(src.shape) for x in _statistics(plan, problem)]
    weight, bias = (problem.weight, problem.bias) if is_folded else (None, None)
    read = [*statistics, *filter(None, [weight, bias])]
    spans = [any(x.stride(axis) for x in read) or axis in channels for axis in range(src.rank)]
    groups = [[axis] if is_spanned else [] for axis, is_spanned in enumerate(spans)]
    statistics = [x.arranged(*groups) for x in statistics]
    weight, bias = (x and x.arranged(*groups) for x in (weight, bias))

    found = _coefficients(f, problem, statistics)
    if weight:
        found["scale"] = f("mul", found["scale"], weight)
    if "shift" in found:
        found["shift"] = f.affine(found["shift"], weight, bias)
    elif bias:
        found["shift"] = f("convert", bias)
    tensors = {name: plan.temporary(Desc(statistics[0].shape, f.dtype, src.layout)) for name in found}
    elementwise.apply(plan, Output.of(f.builder.finish(*found.values()), *tensors.values()))
    return tensors


def _on_plain_channels(plan: Plan, problem: Normalization) -> Normalization:
    """All that the coefficients of groups need."""
    src = elementwise.unblocked(plan, problem.src, 1)
    weight, bias = (
        x and elementwise.unblocked(plan, x.arranged((), 1, *[()] * (x.rank - 2)), 1).broadcast(x.shape)
        for x in (problem.weight, problem.bias)
    )
    return replace(problem, src=src, output=Output(src), weight=weight, bias=bias).by_groups()


def _normalized(f: _Formulas, problem: Normalization, coefficients: Mapping[str, int | Operand]) -> int:
    centre = coefficients.get("centre")
    term = f("convert", problem.src) if centre is None else f("sub", problem.src, centre)
    term = f("exp", term) if isinstance(problem.rule, rules.Softmax) else term
    return f.affine(term, coefficients.get("scale"), coefficients.get("shift"))


def _plan_unprepared(plan: Plan, problem: Normalization) -> None:
    """Each element works out its own coefficients."""
    statistics = [x.broadcast(problem.src.shape) for x in _statistics(plan, problem)]

    def normalized(builder: Builder) -> int:
        f = _Formulas(builder, problem.rule.dtype)
        return _normalized(f, problem, _coefficients(f, problem, statistics))

    elementwise.apply(plan, with_weight_and_bias(problem).starting_from(normalized))


def plan_staged(plan: Plan, problem: Normalization) -> None:
    if plan.device.is_gpu and not problem.groups and problem.src.size <= _FEW_ELEMENTS:
        return _plan_unprepared(plan, problem)
    split = _on_plain_channels(plan, problem) if problem.groups else problem
    affine = list(filter(None, [split.weight, split.bias]))
    spanned = prod(split.src.shape[axis] for axis in split.axes if any(x.stride(axis) for x in affine))
    is_folded = bool(problem.groups or problem.given) or 4 * spanned <= split.count
    found = _plan_coefficients(plan, split, is_folded, (1, 2) if problem.groups else ())
    if problem.groups:
        found = {name: x.arranged(0, (1, 2), *range(3, x.rank)) for name, x in found.items()}
    output, dtype = problem.output if is_folded else with_weight_and_bias(problem), problem.rule.dtype
    return elementwise.apply(plan, output.starting_from(lambda b: _normalized(_Formulas(b, dtype), problem, found)))
