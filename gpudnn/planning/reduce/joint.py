"""The implementations of reductions that a graph has joined with one another, and with elementwise work."""

from __future__ import annotations

from collections.abc import Sequence

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import Builder, Built
from gpudnn.kernels.epilogue.evaluation import scalar_argument
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.epilogue.source import Source
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import merged_axes
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce.problem import Joint, Reduction
from gpudnn.kernels.reduce.rows import Pass, Rows, Stores, reduce_rows
from gpudnn.kernels.reduce.several import Several
from gpudnn.planning.reduce import cpu, gpu
from gpudnn.planning.reduce.lines import MOST_BUNDLES, Groups, Lines, Route
from gpudnn.planning.reduce.reduction import numbering, plan_reduction, positions_record
from gpudnn.planning.selection import Implementation

_MOST_UNROLLED = 64  # steps of an expression that is repeated for each element that a work-item holds
_CACHED_BYTES = 1 << 20  # of a line, that a CPU reads again from its own cache
_STRIDED_STEPS = 32  # elements of a line that lie far apart, which a CPU still prefetches
_LEAST_RUN = 8  # neighbours in memory that a CPU needs to store vectors


def _needs_passes(problem: Joint, device: Device) -> str | None:
    uses_results = any(problem.expression.only(root).computed for root in problem.roots(is_per_line=False))
    return "it uses the results of its reductions along the lines" if uses_results or len(problem.passes) > 1 else None


def _plan_one_pass(plan: Plan, problem: Joint) -> None:
    def built(*roots: int) -> Built:
        builder = Builder()
        nodes = builder.include(Built(problem.expression.only(*roots), problem.inputs, problem.scalars))
        return builder.finish(*nodes)

    stored = problem.roots(is_per_line=False)
    loads, results = built(*stored, *problem.terms), built(*problem.roots(is_per_line=True))
    source = Source(loads.tensors, None, loads.expression, loads.scalars, tuple(stored.values()))
    results = results._replace(tensors=tuple(map(problem.per_line, results.tensors)))
    output = Output.of(results, *problem.roots(is_per_line=True).values())
    plan_reduction(plan, Reduction(source, problem.axes, Several.of(problem.reducers), output, problem.divisors))


def _as_lines(problem: Joint, device: Device) -> tuple[Groups, Lines]:
    inputs = sorted(problem.inputs, key=lambda x: x.is_broadcast)
    order, reducer = inputs[0].order(), Several.of(problem.reducers)
    tensors = [*inputs, *(x.broadcast(problem.shape) for x in problem.dsts), numbering(problem.shape, problem.axes)]
    line = [axis for axis in reversed(order) if axis in problem.axes]
    groups = [*merged_axes(tensors[: None if reducer.needs_positions else -1], problem.axes), line]
    cost = reducer.cost + 2 * len(inputs) + 2 * len(problem.expression.steps)
    return groups, Lines.of(inputs, groups, order, device, reducer.dtype, cost)


def _route(problem: Joint, lines: Lines) -> Route:
    route = (gpu.holding_route if lines.device.is_gpu else cpu.holding_route)(lines)
    if route and len(problem.expression.steps) <= _MOST_UNROLLED:
        return route
    return gpu.reducing_route(lines, Several.of(problem.reducers)) if lines.device.is_gpu else cpu.rows_route(lines)


def _plan_rows(plan: Plan, problem: Joint) -> None:
    groups, lines = _as_lines(problem, plan.device)
    route = _route(problem, lines)
    if route.segments > 1:
        route = lines.route(route.walk.bundle, route.walk.team)

    def each_pass(numbers: Sequence[int]) -> Pass:
        reducer = Several.of([problem.reducers[n] for n in numbers]).for_length(route.is_long)
        divisors = reducer.divisor_argument([problem.divisors[n] for n in numbers])
        return Pass(problem.expression.only(*(problem.terms[n] for n in numbers)), reducer, divisors, tuple(numbers))

    def stores(dsts: dict[int, Operand], vectors: Vectors) -> Stores | None:
        targets = tuple(vectors.target(x.arranged(*groups)) for x in dsts.values())
        return Stores(problem.expression.only(*dsts), targets) if dsts else None

    inputs, results = [x.arranged(*groups) for x in problem.inputs], stores(problem.roots(True), route.results)
    numbered = numbering(problem.shape, problem.axes).arranged(*groups)
    needs_positions = any(reducer.needs_positions for reducer in problem.reducers)
    record = Rows(
        route.schedule.sweep,
        route.walk,
        tuple(map(route.elements.view, inputs)),
        tuple(not x.is_broadcast for x in inputs),
        tuple(map(scalar_argument, problem.scalars)),
        positions_record(numbered, route.elements, lines.shape[-1]) if needs_positions else None,
        tuple(map(each_pass, problem.passes)),
        stores(problem.roots(False), route.elements._replace(may_bypass_cache=True)),
        results,
        tuple(route.results.view(x) if results and n in results.values.tensors else None for n, x in enumerate(inputs)),
    )
    plan.add(route.schedule.launch(reduce_rows, record))


def _rows_lose(problem: Joint, device: Device) -> bool:
    groups, lines = _as_lines(problem, device)
    tensors = [*lines.tensors, *(x.arranged(*groups) for x in problem.roots(is_per_line=False).values())]
    if Several.of(problem.reducers).needs_positions:
        tensors.append(numbering(problem.shape, problem.axes).arranged(*groups))
    if not lines.streams or not all(x.is_plain(lines.last) for x in tensors):
        return True
    if device.is_gpu:
        return _route(problem, lines).segments > 1
    is_long = sum(x.dtype.nbytes(x.shape[-1]) for x in lines.streams) > _CACHED_BYTES
    is_long |= Several.of(problem.reducers).drifts and lines.steps > MOST_BUNDLES * _route(problem, lines).walk.bundle
    return is_long or cpu.are_too_few(lines) or (not lines.is_along and lines.steps > _STRIDED_STEPS)


def is_worthwhile(problem: Joint, device: Device) -> bool:
    """Whether it is faster than its parts, one after another. Only then does a graph make it."""
    stored = list(problem.roots(is_per_line=False).values())
    streams = [x for x in problem.inputs if not x.is_broadcast]
    if len({x.order()[0] for x in streams + stored}) > 1 or (stored and not streams):
        return False
    runs = [x.shape[axis] if x.stride(axis) == 1 else 1 for x in stored for axis in x.order()[:1]]
    if not device.is_gpu and min(runs, default=_LEAST_RUN) < _LEAST_RUN:
        return False
    return not _rows_lose(problem, device) if _needs_passes(problem, device) else bool(problem.roots(True))


IMPLEMENTATIONS: tuple[Implementation[Joint], ...] = (
    Implementation("one_pass", _plan_one_pass, _needs_passes),
    Implementation("rows", _plan_rows),
)
