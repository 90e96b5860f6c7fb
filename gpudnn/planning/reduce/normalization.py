"""The implementations of softmax and the norms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gpudnn.descriptors.device import Device
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import merged_axes
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce import rules
from gpudnn.kernels.reduce.normalize import (
    STASH_BYTES,
    Normalize,
    normalize_by_teams,
    normalize_in_passes,
    normalize_in_registers,
)
from gpudnn.kernels.reduce.problem import Normalization
from gpudnn.planning.reduce import cpu, gpu
from gpudnn.planning.reduce.lines import Lines, Route
from gpudnn.planning.reduce.staged import plan_staged, with_weight_and_bias
from gpudnn.planning.selection import Implementation

_CACHED_BYTES = 4 << 20  # of a line, that a CPU may hope to read again from some cache
_MOST_HELD_OF_A_GROUP, _LONGEST_FOR_A_TEAM = 4096, 1 << 19  # elements, on a GPU


def _not_lines(problem: Normalization) -> str | None:
    if problem.given:
        return "the mean and the variance are given, so there is nothing to reduce"
    tensors = [problem.src, *with_weight_and_bias(problem).tensors]
    return "its groups would cut through blocks" if problem.groups and not all(x.is_plain(1) for x in tensors) else None


def _as_lines(problem: Normalization, device: Device) -> tuple[Operand, Output, Lines]:
    """With the axes (*others, run, position). A GPU has one run, since it divides cheaply."""
    has_groups = problem.groups > 0
    problem = problem.by_groups() if has_groups else problem
    src, output = problem.src, with_weight_and_bias(problem)
    tensors, order = [src, *output.tensors], src.order()
    others = [axis for axis in order if axis not in problem.axes]
    *runs, line = merged_axes(tensors, others)
    run = [axis for group in runs for axis in group]
    has_any_batch = has_groups and device.is_gpu  # so a batch of one needs no kernel of its own
    groups = [
        *([[0], [1]] if has_any_batch else merged_axes(tensors, problem.axes)),
        *([[], run + line] if device.is_gpu else [run, line]),
    ]
    lines = Lines.of([src], groups, order, device, problem.rule.dtype, problem.rule.cost + len(output.steps))
    swept = tuple(axis for axis in lines.order if axis != len(groups) - 2)
    return src.arranged(*groups), output.arranged(*groups), replace(lines, order=swept, lengths_vary=has_groups)


def _launch(
    plan: Plan, problem: Normalization, route: Route, body: Callable[[Normalize], None], has_stash: bool
) -> None:
    src, output, _ = _as_lines(problem, plan.device)
    runs, dtype = src.shape[-2], problem.rule.dtype
    record = Normalize(
        route.schedule.sweep,
        route.walk,
        1 if runs == 1 else argument(runs),
        replace(problem.rule, is_long=route.is_long or runs > 1),
        route.elements.view(src),
        output.epilogue(route.elements._replace(may_bypass_cache=True)),
        argument(float(problem.count), dtype),
        argument(problem.eps, dtype),
        has_stash,
        src.arranged((src.rank - 2, src.rank - 1)).is_plain(0) or runs == 1,
    )
    plan.add(route.schedule.launch(body, record))


def _holding_route(problem: Normalization, device: Device) -> Route | None:
    src, _, lines = _as_lines(problem, device)
    return (gpu if device.is_gpu else cpu).holding_route(lines) if src.shape[-2] == 1 else None


def _too_long_to_hold(problem: Normalization, device: Device) -> str | None:
    if reason := _not_lines(problem):
        return reason
    return None if _holding_route(problem, device) else f"lines of {problem.count} elements do not fit in registers"


def _holding_loses(problem: Normalization, device: Device) -> str | None:
    lines = _as_lines(problem, device)[2]
    if device.is_gpu and problem.groups and problem.count > _MOST_HELD_OF_A_GROUP:
        return "a loop serves images of every size with one kernel"
    (src,), first = lines.tensors, lines.tensors[0].axes[-1][0]
    if device.is_gpu and gpu.is_small(lines):
        return None
    if lines.is_along and not src.is_plain(lines.last) and src.dtype.nbytes(first.extent) < 128:
        return f"its lines are in runs of only {first.extent} neighbours"
    return None


def _plan_registers(plan: Plan, problem: Normalization) -> None:
    route = _holding_route(problem, plan.device)
    assert route
    _launch(plan, problem, route, normalize_in_registers, has_stash=False)


def _stashed_vectors(lines: Lines) -> int:
    """How many vectors of lines fit in the stash."""
    return STASH_BYTES // lines.dtype.nbytes(lines.steps * lines.vectors.width) if lines.shape[-2] == 1 else 0


def _not_for_passes(problem: Normalization, device: Device) -> str | None:
    if device.is_gpu and problem.count > _LONGEST_FOR_A_TEAM:
        return f"one work-group would not add {problem.count} elements accurately"
    return _not_lines(problem)


def _passes_lose(problem: Normalization, device: Device) -> str | None:
    lines = _as_lines(problem, device)[2]
    if device.is_gpu:
        return gpu.passes_lose(lines)
    if cpu.are_too_few(lines):
        return f"{lines.places} lines are too few for {device.units} threads"
    shortest = 2 if lines.tensors[0].arranged((-2, -1)).is_plain(0) else 8  # vectors, of runs that follow on or not
    if lines.shape[-2] > 1 and not (lines.is_along and lines.steps >= shortest):
        return f"its lines are in runs of only {lines.shape[-1]} neighbours"
    if lines.is_along and problem.src.dtype.nbytes(problem.count) > _CACHED_BYTES:
        return f"lines of {problem.count} elements would leave the cache between its passes"
    if not lines.is_along and _stashed_vectors(lines) < min(lines.columns, 2):
        return f"lines of {problem.count} elements that lie far apart would leave the cache between its passes"
    return None


def _plan_passes(plan: Plan, problem: Normalization) -> None:
    """The stash saves a second exponential, or a second reading of elements that lie far apart."""
    lines = _as_lines(problem, plan.device)[2]
    if plan.device.is_gpu:
        return _launch(plan, problem, gpu.passes_route(lines), normalize_by_teams, has_stash=False)
    stashed = _stashed_vectors(lines)
    has_stash = stashed > 0 and (isinstance(problem.rule, rules.Softmax) or not lines.is_along)
    return _launch(plan, problem, cpu.passes_route(lines, stashed), normalize_in_passes, has_stash)


IMPLEMENTATIONS: tuple[Implementation[Normalization], ...] = (
    Implementation("registers", _plan_registers, _too_long_to_hold, _holding_loses),
    Implementation("passes", _plan_passes, _not_for_passes, _passes_lose),
    Implementation("general", plan_staged),
)
