"""The implementations of max, min and average pooling."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Known
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.epilogue.source import Source
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce.problem import Reduction
from gpudnn.kernels.window import pooling
from gpudnn.kernels.window.filters import MOST_PLAIN_TERMS, Filter, Operation, Stage, extreme, fill_type
from gpudnn.kernels.window.pooling import Pooling
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, shows_in_place
from gpudnn.planning.elementwise import with_padding
from gpudnn.planning.reduce.reduction import plan_reduction
from gpudnn.planning.selection import Implementation
from gpudnn.planning.window.filters import plan_filter


def _is_global(window: Window) -> bool:
    return window.kernel == window.extent == window.size and window.before == window.after == 0 and window.outputs == 1


def not_global(problem: Pooling, device: Device) -> str | None:
    return None if all(map(_is_global, problem.windows)) else "the window is not the whole image"


def _plan_global(plan: Plan, problem: Pooling) -> None:
    axes, reducer = tuple(range(FIRST_SPATIAL, problem.src.rank)), problem.reducer(plan.device)
    plan_reduction(
        plan, Reduction(Source.of(problem.src), axes, reducer, problem.output, problem.taps, problem.indices)
    )


def _too_many_taps(problem: Pooling, device: Device) -> str | None:
    passes = pooling.passes(problem, pooling.candidate_blockings(problem, device)[0])
    return passes.objection() if passes else None


def _plan_unrolled(plan: Plan, problem: Pooling) -> None:
    plan.add(pooling.launch(problem, plan.best(pooling.candidate_blockings(problem, plan.device)), plan.device))


def _with_padding(plan: Plan, problem: Pooling, is_unrolled: bool = False) -> Pooling:
    """Padding that shows the image is copied out, unless the kernel can read it in place."""
    src, windows, mode = problem.src, problem.windows, problem.padding_mode
    if mode != "zeros" and any(window.reads_padding for window in windows):
        if is_unrolled and shows_in_place(src, src.order()[0], windows, mode, plan.device):
            return problem
        src, windows = with_padding(plan, src, windows, src.dtype, src.layout, mode)
    return replace(problem, src=src, windows=windows, padding_mode="zeros")


def _not_a_filter(problem: Pooling, device: Device) -> str | None:
    if problem.indices:
        return "it finds no indices"
    for window in problem.windows:
        if window.stride > 1 or window.extent > window.kernel or window.after < 0 or not window.size:
            return "it takes no stride, dilation or cropping, and no empty image"
        if window.kernel + window.before + window.after > 8 * window.size + 64:
            return f"a window of {window.kernel} and its padding dwarf an axis of {window.size}"
        if window.kernel > MOST_PLAIN_TERMS and problem.counts_padding is not None:
            return f"a plain sum of {window.kernel} terms is not accurate"
    return None


def _few_taps(problem: Pooling, device: Device) -> str | None:
    most = 25 if device.is_gpu else 9
    if problem.taps <= most and problem.padding_mode == "zeros":
        return f"a window of {problem.taps} taps is faster unrolled"
    fastest = problem.src.order()[0]
    is_narrow = fastest >= FIRST_SPATIAL and problem.src.shape[fastest] < 16
    if is_narrow and not device.is_gpu and problem.taps <= 256:
        return f"rows of {problem.src.shape[fastest]} elements leave its vectors mostly empty"
    if prod(window.outputs for window in problem.windows) < sum(window.kernel for window in problem.windows):
        return "there are too few windows to share work"
    return None


def averaging(plan: Plan, problem: Pooling, dtype: DataType, scale: int = 1) -> Output:
    """The epilogue of a sum, which gives `scale` times the mean.

    Where padding does not count, the divisor is the product of a table for each axis.
    """
    tables, taps = [], 1
    for axis, window in enumerate(problem.windows, FIRST_SPATIAL):
        if problem.counts_padding or problem.padding_mode != "zeros" or not window.reads_padding:
            taps *= window.kernel
        else:
            table = plan.temporary(Desc((window.outputs,), dtype))
            plan.add(pooling.launch_tap_counts(window, table, plan.device))
            tables.append(table.arranged(0, *[()] * (problem.src.rank - 1 - axis)))

    def mean(builder: Builder) -> int:
        divisor = builder.scalar(Known(taps / scale, dtype))
        for table in tables:
            divisor = builder.apply("mul", dtype, divisor, builder.tensor(table))
        return builder.apply("div", dtype, builder.computed(), divisor)

    return problem.output.starting_from(mean)


def _plan_separable(plan: Plan, problem: Pooling) -> None:
    stages = [Stage(axis, window, problem.padding_mode) for axis, window in enumerate(problem.windows, FIRST_SPATIAL)]
    stages = [stage for stage in stages if not stage.window.is_pointwise] or stages[-1:]
    operation: Operation = "sum" if problem.counts_padding is not None else "max" if problem.is_max else "min"
    dtype = problem.reducer(plan.device).dtype
    output = averaging(plan, problem, dtype) if operation == "sum" else problem.output
    fill = Known(extreme(operation, dtype), fill_type(dtype))
    plan_filter(plan, Filter(problem.src, tuple(stages), operation, dtype, dtype, fill, output, commutes=True))


def _plan_general(plan: Plan, problem: Pooling) -> None:
    plan.add(pooling.launch(problem, None, plan.device))


IMPLEMENTATIONS: tuple[Implementation[Pooling], ...] = (
    Implementation("global", _plan_global, not_global),
    Implementation("separable", _plan_separable, _not_a_filter, _few_taps),
    Implementation("vector", _plan_unrolled, _too_many_taps).after(partial(_with_padding, is_unrolled=True)),
    Implementation("general", _plan_general).after(_with_padding),
)
