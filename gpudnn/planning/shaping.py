"""The implementations of concat, pad, take and resize."""

from __future__ import annotations

from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.resampling import Resampling
from gpudnn.kernels.elementwise import concat, interleave, pad, resize, take
from gpudnn.kernels.elementwise.interleave import Concatenation
from gpudnn.kernels.elementwise.resize import Resizing
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.selection import Implementation

# That one pass of a resize unrolls. A GPU loads each tap of each element, so there a bicubic is two passes.
_MOST_CPU_TAPS, _MOST_GPU_TAPS = 16, 8


def _plan_concat(plan: Plan, problem: Concatenation) -> None:
    """Each part is copied into a slice. A blocked axis cannot be sliced, so the parts first meet in scratch."""
    parts, axis, dtype, output = problem
    is_direct = all(x.is_plain(axis) for x in output.tensors)
    whole = output if is_direct else Output(plan.temporary(Desc(output.dst.shape, dtype, output.dst.layout)))
    start = 0
    for part in parts:
        count = part.shape[axis]
        elementwise.apply(plan, whole.map(lambda x, at=(start, count): x.sliced(axis, *at)).reading(part))  # type: ignore[misc]
        start += count
    if not is_direct:
        elementwise.apply(plan, output.reading(whole.dst))


def _plan_pad(plan: Plan, problem: pad.Padding) -> None:
    src, output = problem.src, problem.output
    if not src.size:
        elementwise.apply(plan, output.starting_from(lambda b: b.apply("convert", src.dtype, b.scalar(problem.fill))))
    elif src.shape == output.dst.shape and not any(problem.before):
        elementwise.apply(plan, output.reading(src))
    else:
        plan.add(pad.launch_padding(problem, plan.device))


def _passes(problem: Resizing, most_taps: int) -> list[dict[int, Resampling]]:
    """The axes of each pass. Along the fastest axis a pass costs the most, so it gets the smallest tensor."""
    order = [axis for axis in reversed(problem.src.order()) if axis in problem.axes]
    shrinking = [axis for axis in order if problem.axes[axis].step > 1]
    passes: list[dict[int, Resampling]] = []
    for axis in (*shrinking, *(axis for axis in reversed(order) if axis not in shrinking)):
        change = problem.axes[axis]
        if not passes or change.is_antialiased or prod(x.taps for x in passes[-1].values()) * change.taps > most_taps:
            passes.append({})
        passes[-1][axis] = change
    return [dict(sorted(axes.items())) for axes in passes]


def _plan_resize(plan: Plan, problem: Resizing) -> None:
    src, passes = problem.src, _passes(problem, _MOST_GPU_TAPS if plan.device.is_gpu else _MOST_CPU_TAPS)
    if not passes:
        elementwise.apply(plan, problem.output.reading(src))
    for axes in passes:
        shape = tuple(axes[axis].outputs if axis in axes else size for axis, size in enumerate(src.shape))
        output = (
            problem.output if axes is passes[-1] else Output(plan.temporary(Desc(shape, problem.dtype, src.layout)))
        )
        resize.add_pass(plan, Resizing(src, axes, problem.dtype, output))
        src = output.dst


CONCAT = (
    Implementation("interleave", lambda plan, x: plan.add(interleave.launch(x, plan.device)), interleave.objection),
    Implementation(
        "gather", lambda plan, x: plan.add(concat.launch(x, plan.device)), concat.objection, concat.drawback
    ),
    Implementation("general", _plan_concat),
)
PAD = (Implementation("general", _plan_pad),)
TAKE: tuple[Implementation[take.Taking]] = (
    Implementation("general", lambda plan, problem: plan.add(take.launch(problem, plan.device))),
)
RESIZE = (Implementation("general", _plan_resize),)
