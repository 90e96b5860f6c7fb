"""The implementations of image filters: which stages share a kernel, and the tiles of a CPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.types import boolean
from gpudnn.descriptors.window import Window
from gpudnn.kernels.elementwise import pad
from gpudnn.kernels.epilogue.evaluation import scalar_argument
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Launch, argument, buffer
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div, cpu_groups
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.window import filter_direct
from gpudnn.kernels.window.filter_tiles import LINE, RADIX_BITS, Tiles, Tiling, filter_in_tiles
from gpudnn.kernels.window.filters import Arithmetic, Edge, Filter, Stage, Taps, slowest_first
from gpudnn.planning.elementwise import apply, staged
from gpudnn.planning.selection import Implementation, choose

_WIDEST_PIXEL = 16  # elements. Past that, the faster axes fill vectors on their own
_SHORTEST_LINE = 4
_MOST_ROWS = 64
_FEW_TAPS = 4  # that are cheaper to combine anew for each window than to share
_MANY_TAPS, _LEAST_COPIED = 16, 1 << 18  # from which on, with as many elements, a GPU pads the source beforehand
_STRIP_BYTES, _TILE_BYTES = 4 << 10, 256 << 10
_MOST_HELD = 1 << 22  # elements under a window and its padding, for which a tile is worth its scratch memory


def _faster_axes(src: Operand, axis: int) -> list[int]:
    order = slowest_first(src)
    return order[order.index(axis) + 1 :]


def _is_horizontal(src: Operand, stage: Stage) -> bool:
    return prod(src.shape[axis] for axis in _faster_axes(src, stage.axis)) <= _WIDEST_PIXEL


def _only_tap(problem: Filter, builder: Builder) -> int:
    """The result of a window that has no axes."""
    x = builder.tensor(problem.src)
    if problem.weights:
        step = "mul" if problem.operation == "dot" else "add"
        x = builder.apply(step, problem.dtype, x, builder.tensor(problem.weights.arranged()))
    is_truncated = not problem.stored.is_float and problem.stored is not boolean
    return builder.apply("truncate" if is_truncated else "convert", problem.stored, x)


def _in_passes(plan: Plan, problem: Filter, most: int, plan_pass: Callable[[Plan, Filter], None]) -> None:
    """A pass takes at most `most` stages: one down the columns, and then one along the rows."""
    src, stages = problem.src, list(problem.stages)
    if not stages:
        return apply(plan, problem.output.starting_from(partial(_only_tap, problem)))
    if problem.commutes and problem.taps is None:
        stages.sort(key=lambda stage: slowest_first(src).index(stage.axis))
    while problem.taps is None and len(stages) > 1:
        first, second = stages[:2]
        is_pair = most > 1 and second.axis in _faster_axes(src, first.axis) and _is_horizontal(src, second)
        if is_pair and len(stages) == 2:
            break
        taken = stages[: 2 if is_pair and len(stages) != 3 else 1]
        sizes = {stage.axis: stage.window.outputs for stage in taken}
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(src.shape))
        between = plan.temporary(Desc(shape, problem.stored, src.layout))
        plan_pass(plan, replace(problem, src=src, stages=tuple(taken), output=Output(between)))
        src, stages = between, stages[len(taken) :]
    return plan_pass(plan, replace(problem, src=src, stages=tuple(stages)))


def _on_padded_copy(plan: Plan, problem: Filter) -> Filter:
    """A sub-group with one work-item at a border maps every tap, so a long list of taps is faster over a copy."""
    src, windows = problem.src, {stage.axis: stage.window for stage in problem.stages}
    shape = tuple(windows[axis].on_padded().size if axis in windows else size for axis, size in enumerate(src.shape))
    modes, is_long = {stage.mode for stage in problem.stages}, problem.taps and problem.taps.shape[0] >= _MANY_TAPS
    if not (plan.device.is_gpu and is_long and len(modes) == 1 and _LEAST_COPIED <= prod(shape) <= 2 * src.size):
        return problem
    copy = plan.temporary(Desc(shape, problem.dtype, src.layout))
    before = tuple(windows[axis].before if axis in windows else 0 for axis in range(src.rank))
    padding = pad.Padding(src, before, modes.pop(), problem.fill, Output(copy))
    plan.add(pad.launch_padding(padding, plan.device, problem.dtype))
    return replace(problem, src=copy, stages=tuple(x._replace(window=x.window.on_padded()) for x in problem.stages))


def _plan_direct(plan: Plan, problem: Filter) -> None:
    plan.add(filter_direct.launch(_on_padded_copy(plan, problem), plan.device))


def _plan_tiles(plan: Plan, problem: Filter) -> None:
    src, order = problem.src, slowest_first(problem.src)
    stages = sorted(problem.stages, key=lambda stage: order.index(stage.axis))
    has_horizontal = bool(problem.taps) or len(stages) > 1 or _is_horizontal(src, stages[0])
    slower, along = (stages[:-1], stages[-1]) if has_horizontal else (stages, None)
    line = [along.axis] if along else []
    line += _faster_axes(src, stages[-1].axis)
    if prod(src.shape[axis] for axis in line) < _SHORTEST_LINE or len(stages) > 3:
        return _in_passes(plan, problem, 1, _plan_direct)
    if not (src.arranged(line).is_plain(0) and src.arranged(line).stride(0) == 1):
        src = staged(plan, src, Desc(src.shape, src.dtype, src.layout))
    others = [axis for axis in order if axis not in line and all(axis != stage.axis for stage in slower)]
    filtered = [[stage.axis] for stage in slower]
    groups = [others, *[[]] * (2 - len(slower)), *filtered, line] if slower else [[], [], others, line]
    arranged = replace(problem, src=src.arranged(*groups), output=problem.output.arranged(*groups))
    sizes = arranged.src.shape[1:]
    given = [*[None] * (2 - len(slower)), *slower, along]
    edges = [stage or Stage(0, Window(size, 1)) for stage, size in zip(given, sizes, strict=True)]
    is_separable = problem.taps is None
    vertical = Arithmetic.of(problem, slower[0]) if slower and is_separable else None
    horizontal = Arithmetic.of(problem, along) if along else None
    return plan.add(_tiles_launch(plan, arranged, edges, vertical, horizontal, Taps.of(problem, stages)))


def _vectors(problem: Filter, device: Device) -> tuple[int, int]:
    """Their width, and how many are computed together. A row holds at least that many."""
    width = device.lanes(problem.dtype)
    width = min(width, 16) if device.largest_group else width  # SPIR-V has none wider
    options = [(width, 4), (width, 2), (min(width, 16), 1), (min(width, _SHORTEST_LINE), 1)]
    if problem.src.shape[LINE] >= 32 * width and (problem.weights or problem.taps or problem.dtype.nbytes(width) < 64):
        return width, 8  # which hide the latency of a long chain, and the cost of a loop
    return next((width, count) for width, count in options if width * count <= problem.src.shape[LINE])


def _tiles_launch(
    plan: Plan,
    problem: Filter,
    stages: Sequence[Stage],
    vertical: Arithmetic | None,
    horizontal: Arithmetic | None,
    taps: Taps | None,
) -> Launch:
    device, src, dtype, (planes, down, along) = plan.device, problem.src, problem.dtype, (x.window for x in stages)
    width, count = _vectors(problem, device)
    block, pixel, length = width * count, src.shape[LINE] // along.size, problem.output.dst.shape[LINE]

    run = (4 if device.registers >= 32 else 3) if vertical and (vertical.weights or down.kernel <= _FEW_TAPS) else 0
    rows = run or min(down.kernel if vertical else max(4 * down.kernel - 4, 4), _MOST_ROWS, down.outputs)
    held_rows = rows if vertical else rows + down.kernel - 1
    has_levels = not (taps or problem.weights) and along.kernel > _FEW_TAPS
    levels = (along.kernel.bit_length() - 2) // RADIX_BITS if has_levels else 0

    # A strip holds all that its padding mirrors, and its halo is a small part of it.
    halo = (along.kernel + along.before + along.after) * pixel
    strip = min(_STRIP_BYTES, _TILE_BYTES // (held_rows * planes.kernel)) // dtype.nbytes(1)
    strip = ceil_div(max(strip, 2 * halo), block) * block
    strips, lead = max(length // strip, 1), ceil_div(along.before * pixel, block) * block
    longest = length - (strips - 1) * strip
    cache_line = 64 // dtype.nbytes(1)
    pitch = (ceil_div(lead + longest + along.kernel * pixel + 3 * block, cache_line) | 1) * cache_line
    area = (held_rows * planes.kernel + levels) * pitch

    bands = ceil_div(down.outputs, rows)
    total = src.shape[0] * strips * planes.outputs * bands
    work = problem.output.dst.size // width * (problem.taps.shape[0] if problem.taps else 4)
    each = ceil_div(total, min(cpu_groups(device, work), 4 * device.units))
    groups, wraps = ceil_div(total, each), int(stages[-1].mode == "circular" and strips > 1)
    scratch = plan.temporary(Desc((groups * area,), dtype))
    tiling = total, each, bands, strips, rows, held_rows, strip, pixel, lead, pitch, area, levels, wraps
    vectors = Vectors(device, LINE, width)
    record = Tiles(
        vectors._replace(multiple=1).view(src),
        buffer(scratch.name, dtype, scratch.reach, is_written=True),
        Tiling(*map(argument, tiling))._replace(levels=argument(levels) if has_levels else 0),
        Edge.of(stages[0]),
        Edge.of(stages[1]),
        Edge.of(stages[2]),
        vertical,
        horizontal,
        taps,
        width,
        count,
        width * min(count, 2) if run else block,
        run,
        scalar_argument(problem.fill),
        problem.output.epilogue(vectors._replace(may_bypass_cache=True)),
    )
    return Launch.of(filter_in_tiles, record, groups)


def _no_tiles(problem: Filter, device: Device) -> str | None:
    if device.is_gpu:
        return "it is for a CPU"
    if problem.src.dtype.bits < 8 or any(map(problem.src.block, range(problem.src.rank))):
        return "the source is blocked, or packs two values in a byte"
    spans = [stage.window.kernel + stage.window.before + stage.window.after for stage in problem.stages]
    if (held := prod(spans) if problem.taps else max(spans, default=0)) > _MOST_HELD:
        return f"the window and its padding span {held} elements"
    return None


IMPLEMENTATIONS: tuple[Implementation[Filter], ...] = (
    Implementation("tiles", lambda plan, problem: _in_passes(plan, problem, 2, _plan_tiles), _no_tiles),
    Implementation("general", lambda plan, problem: _in_passes(plan, problem, 1, _plan_direct)),
)


def plan_filter(plan: Plan, problem: Filter) -> None:
    choose(IMPLEMENTATIONS, problem, plan.device).implementation.plan(plan, problem)
