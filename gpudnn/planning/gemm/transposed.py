"""Transposed convolution, which is also the gradient of a convolution's source. No inserted zero is ever multiplied.

Outputs that are a stride apart meet the same taps, so each such phase is a dense forward convolution. A GPU takes them
all in one launch where it can. With a long stride there are too many of them. Then one GEMM computes every source
position's whole window, taps and all.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import bf16, f16, f32
from gpudnn.descriptors.window import Window, phases
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Conv, StridePhase, TransposedConv
from gpudnn.kernels.gemm.transposed import few_channels, gather, overlap_add
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.gemm import all_phases, convolution
from gpudnn.planning.gemm.accumulators import exactly
from gpudnn.planning.gemm.convolution import group_axis
from gpudnn.planning.gemm.joined_groups import block_diagonal, joined_count
from gpudnn.planning.gemm.matrix_units import no_tensor_cores
from gpudnn.planning.selection import Implementation, named

_FEW_PHASES = 16  # that are worth a launch each, which saves a pass through scratch memory
_MOST_PHASES = 1024
_PHASE_PRODUCTS = 1 << 21  # that the general kernel does in the time that planning a phase takes
_FEW_WINDOW_ELEMENTS = 1 << 24  # of scratch memory
_MOST_TERMS, _FARTHEST = 320, 1 << 29
_FEWEST_JOINED = 4  # channels of a group
_HALVES = {f16}, {bf16}
_POINTWISE = named(convolution.IMPLEMENTATIONS, "matmul")


def _prepared(plan: Plan, problem: tuple[Conv, int]) -> TransposedConv:
    """From the tensors as the caller gave them, the windows of the convolution that it transposes, and the groups."""
    conv, groups = problem
    weights = group_axis(plan, conv.weights, conv.src.rank, groups)
    taps = range(TAP, weights.rank)
    weights = elementwise.unblocked(plan, weights, *taps).arranged(GROUP, IC, OC, *taps)
    return TransposedConv(conv.src, weights, conv.windows, conv.output, conv.dtype, conv.is_fast)


def _phase_count(problem: TransposedConv) -> int:
    return prod(min(window.stride, window.size) for window in problem.windows)


def _can_be_sliced(output: Output) -> bool:
    return output.dst.dtype.bits > 4 and all(x.is_plain(axis) for x in output.tensors for axis in range(2, x.rank))


# A forward convolution for each phase.


def _phases(problem: TransposedConv) -> Iterator[Conv | Output]:
    """A convolution for each phase that taps reach, and just the output of those that none does."""

    def along(axis: int, part: Conv, firsts: tuple[int, ...]) -> Iterator[Conv | Output]:
        if axis == len(problem.windows):
            may_spoil = problem.weights.dtype.is_float and any(window.reads_padding for window in part.windows)
            yield replace(part, phase=StridePhase(problem, firsts, part.output.dst.shape[2:])) if may_spoil else part
            return
        step = problem.windows[axis].stride
        for first, count, window, taps in phases(problem.windows[axis]):
            output = part.output.map(lambda x: x.sliced(axis + 2, first, count, step)) if step > 1 else part.output  # noqa: B023
            if window and taps:
                more = replace(
                    part, output=output, windows=(*part.windows, window), tap_ranges=(*part.tap_ranges, taps)
                )
                yield from along(axis + 1, more, (*firsts, first))
            else:
                yield output

    return along(0, Conv(problem.src, problem.weights, (), problem.output, problem.dtype, None, problem.is_fast), ())


def _by_phases(implementation: Implementation[Conv]) -> Implementation[TransposedConv]:
    def plan_phases(plan: Plan, problem: TransposedConv) -> None:
        for phase in _phases(problem):
            if isinstance(phase, Conv):
                implementation.plan(plan, phase)
            else:
                elementwise.apply(plan, phase.of_zero())

    def convolutions(problem: TransposedConv) -> Iterator[Conv]:
        return (phase for phase in _phases(problem) if isinstance(phase, Conv))

    def objection(problem: TransposedConv, device: Device) -> str | None:
        if _phase_count(problem) > _MOST_PHASES:
            return f"the strides make more than {_MOST_PHASES} phases"
        if not _can_be_sliced(problem.output):
            return "the result has 4-bit values, or a blocked spatial axis"
        return next(filter(None, (implementation.objection(conv, device) for conv in convolutions(problem))), None)

    def drawback(problem: TransposedConv, device: Device) -> str | None:
        if (count := _phase_count(problem)) > 4 * _FEW_PHASES and problem.products < count * _PHASE_PRODUCTS:
            return f"each of its {count} phases has too little work for a launch"
        reasons = [implementation.drawback(conv, device) for conv in convolutions(problem)]
        return reasons[0] if reasons and all(reasons) else None

    return Implementation(implementation.name, plan_phases, objection, drawback)


# The one phase of small groups, joined for the tensor cores.


def _cannot_join(problem: TransposedConv, device: Device) -> str | None:
    if reason := no_tensor_cores(device):
        return reason
    if not problem.src.size or problem.dtype is not f32 or {problem.src.dtype, problem.weights.dtype} not in _HALVES:
        return "it is for a source and weights that are both f16 or both bf16, with sums in f32"
    if any(window.stride > 1 for window in problem.windows) or not _can_be_sliced(problem.output):
        return "it takes no stride, and no result with 4-bit values or a blocked spatial axis"
    if joined_count(problem.weights) == 1 or not isinstance(next(_phases(problem)), Conv):
        return "there are no small groups to join"
    return None


def _joining_loses(problem: TransposedConv, device: Device) -> str | None:
    if min(problem.weights.shape[OC:TAP]) < _FEWEST_JOINED or problem.products < _PHASE_PRODUCTS * device.units // 4:
        return "its groups or its work are too small to pay for the zeros between the blocks"
    return None


def _plan_joined(plan: Plan, problem: TransposedConv) -> None:
    (conv,) = _phases(replace(problem, weights=block_diagonal(plan, problem.weights)))
    assert isinstance(conv, Conv)
    conv = replace(conv, phase=StridePhase(problem, (0,) * len(conv.windows), conv.output.dst.shape[2:]))
    convolution.plan_rechecked(plan, conv)


# One GEMM whose columns are the taps and the output channels.


def _whole_windows(problem: TransposedConv, windows: Output) -> Conv:
    """The 1x1 convolution into `windows`, which is (batch, group, channel, *the source's positions, *taps)."""
    axes, has_channels_last = len(problem.windows), windows.dst.stride(2) == 1

    def columns(channel: int, first_tap: int) -> tuple[int, ...]:
        taps = range(first_tap, first_tap + axes)
        return (*taps, channel) if has_channels_last else (channel, *taps)

    weights = problem.weights.arranged(GROUP, columns(OC, TAP), IC, *[()] * axes)
    output = windows.arranged(0, (1, *columns(2, 3 + axes)), *range(3, 3 + axes))
    pointwise = tuple(Window(window.outputs, 1) for window in problem.windows)
    return Conv(problem.src, weights, pointwise, output, problem.dtype, None, problem.is_fast)


def _windows_in_place(problem: TransposedConv) -> Output | None:
    """The result as those windows, if they tile it exactly and their channels make whole vectors."""
    (groups, outputs), output, axes = problem.weights.shape[:IC], problem.output, len(problem.windows)
    tiles = all(
        w.extent == w.kernel == w.stride and w.before == w.after == w.size % w.stride == 0 for w in problem.windows
    )
    has_vectors = output.dst.stride(1) == 1 and outputs % 16 == 0 and all(x.is_plain(1) for x in output.tensors)
    if not (tiles and has_vectors and _can_be_sliced(output)):
        return None

    def as_windows(x: Operand) -> Operand:
        for axis, window in reversed(list(enumerate(problem.windows, 2))):
            x = x.split(axis, window.outputs)
        return x.split(1, groups).arranged(0, 1, 2, *range(3, 3 + 2 * axes, 2), *range(4, 4 + 2 * axes, 2))

    return output.map(as_windows)


def _new_windows(plan: Plan, problem: TransposedConv) -> Operand:
    """In scratch memory. The channels or the taps are neighbours, whichever way the result runs."""
    (groups, outputs, _, *kernel), (batch, _, *sizes) = problem.weights.shape, problem.src.shape
    positions, taps = range(3, 3 + len(sizes)), range(3 + len(sizes), 3 + 2 * len(sizes))
    columns = (*taps, 2) if problem.output.dst.stride(1) == 1 else (2, *taps)
    layout = Layout((0, *positions, 1, *columns))
    return plan.temporary(Desc((batch, groups, outputs, *sizes, *kernel), problem.dtype, layout))


def _plan_overlap_add(plan: Plan, problem: TransposedConv) -> None:
    if in_place := _windows_in_place(problem):
        _POINTWISE.plan(plan, _whole_windows(problem, in_place))
        return
    windows = _new_windows(plan, problem)
    _POINTWISE.plan(plan, _whole_windows(problem, Output(windows)))
    plan.add(overlap_add.launch(windows.arranged(0, (1, 2), *range(3, windows.rank)), problem, plan.device))


def _window_elements(problem: TransposedConv) -> int:
    return problem.products // problem.weights.shape[IC]


def _no_gemm(problem: TransposedConv, device: Device) -> str | None:
    if not problem.src.size:
        return "the source is empty"
    stored = problem.src.size + problem.weights.size + problem.output.dst.size
    if _window_elements(problem) > max(8 * stored, _FEW_WINDOW_ELEMENTS):
        return "its windows overlap so much that they would take too much scratch memory"
    return _POINTWISE.objection(_whole_windows(problem, Output(_new_windows(Plan(device), problem))), device)


def _few_phases(problem: TransposedConv, device: Device) -> str | None:
    count = _phase_count(problem)
    if count == 1 or (count <= _FEW_PHASES and _can_be_sliced(problem.output) and not _windows_in_place(problem)):
        return f"a launch for each phase of the stride ({count}) needs no scratch memory"
    return None


# No GEMM, where the groups are too small for one.


def _cannot_unroll(problem: TransposedConv, device: Device) -> str | None:
    if not device.is_gpu:
        return "it is for GPUs"
    if not problem.src.size or problem.output.dst.dtype.bits == 4:
        return "the source is empty, or the result has 4-bit values"
    if any(window.before + window.extent > _FARTHEST for window in problem.windows):
        return "its taps lie too far apart for offsets of 32 bits"
    terms = few_channels.unrolled_terms(problem, device)
    return f"it unrolls at most {_MOST_TERMS} terms, and would have {terms}" if terms > _MOST_TERMS else None


def _forward_wins(problem: TransposedConv, device: Device) -> str | None:
    outputs, inputs = problem.weights.shape[OC:TAP]
    if _phase_count(problem) == 1 and (inputs in (1, outputs) or problem.weights.shape[GROUP] == 1):
        return "there is only one phase, which a forward kernel takes well"
    return (
        f"groups that take {inputs} channels to {outputs} are enough for a product" if inputs * outputs > 16 else None
    )


def _plan_few_channels(plan: Plan, problem: TransposedConv) -> None:
    weights, vectors = problem.weights, few_channels.vectors_of(problem, plan.device)
    if vectors.axis == 1 < vectors.width and (weights.name in plan.constants or problem.products > _PHASE_PRODUCTS):
        layout = Layout((*range(TAP, weights.rank), IC, GROUP, OC))
        weights = elementwise.packed(plan, weights, Desc(weights.shape, weights.dtype, layout))
    plan.add(few_channels.launch(replace(problem, weights=weights), plan.device))


OF_OP: tuple[Implementation[tuple[Conv, int]], ...] = tuple(
    exactly(implementation).after(_prepared)
    for implementation in (
        Implementation("overlap_add", _plan_overlap_add, _no_gemm, _few_phases),
        Implementation("few_channels", _plan_few_channels, _cannot_unroll, _forward_wins),
        Implementation("joined_groups", _plan_joined, _cannot_join, _joining_loses),
        *map(_by_phases, convolution.SPECIALISTS),
        all_phases.IMPLEMENTATION,
        *map(_by_phases, convolution.PRODUCTS[:-1]),
        Implementation("general", lambda plan, problem: plan.add(gather.launch(problem, plan.device))),
    )
)
