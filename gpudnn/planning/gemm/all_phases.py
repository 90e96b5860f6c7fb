"""A transposed convolution as one forward convolution, which has an output channel for each channel of each phase.

Output `stride * cell + phase` meets the taps `phase`, `phase + stride`, ... and these read the source at `cell`,
`cell - 1`, ... whatever the phase. So all phases share one im2col matrix, and the source is read only once. A kernel
that is no multiple of the stride is rounded up with zeros.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window
from gpudnn.kernels.elementwise import pad
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, AllPhases, Conv, TransposedConv
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm import convolution
from gpudnn.planning.gemm.matrix_units import has_matrix_units
from gpudnn.planning.selection import Implementation

_LAUNCH_PRODUCTS = 1 << 20  # that a multiprocessor's f32 units do in the time of a launch
_STORE_PRODUCTS = 200  # and in the time that a phase of its own takes to store an element between those of others
_COPY_PRODUCTS = 100  # and in the time that rounding the kernel up takes for each weight
_MATRIX_SPEED = 6  # of matrix units, over those
_TMA_SPEED = 1.5  # of the pipeline that can store one phase but not a cell, over that of the other
_FEWEST_COLUMNS = 32  # that a phase of its own would pay for, however few it had


def _taps(window: Window) -> int:
    """Of each phase."""
    return -(-window.kernel // window.stride)


def _columns(phases: AllPhases, channel: int, strides: range) -> tuple[int, ...]:
    """The axes that make the columns, slowest first."""
    return (*strides, channel) if phases.has_channels_last else (channel, *strides)


def _windows(phases: AllPhases) -> tuple[Window, ...]:
    """Over the source, with an output for each cell."""

    def over_source(window: Window, lead: int, cells: int) -> Window:
        reach = (_taps(window) - 1) * window.dilation
        before = reach - (window.before + lead) // window.stride
        return Window(
            window.outputs, _taps(window), 1, window.dilation, before, cells + reach - before - window.outputs
        )

    return tuple(map(over_source, phases.whole.windows, phases.leads, phases.counts))


def _output(phases: AllPhases) -> Output:
    """As (batch, column, *cells)."""
    windows, groups = phases.whole.windows, phases.whole.weights.shape[GROUP]
    cells, strides = (range(first, 3 + 2 * len(windows), 2) for first in (3, 4))
    axes = list(zip(range(2, 2 + len(windows)), windows, phases.firsts, phases.counts, strict=True))

    def as_cells(x: Operand) -> Operand:
        for axis, window, first, count in axes[::-1]:
            start = x.start
            x = x.sliced(axis, first, count * window.stride)
            x = (x if x.stride(axis) else replace(x, start=start)).split(axis, count)  # a broadcast overhangs nothing
        return x.split(1, groups).arranged(0, (1, *_columns(phases, 2, strides)), *cells)

    return phases.whole.output.map(as_cells)


def _by_phase(weights: Operand, phases: AllPhases) -> Operand:
    """Weights whose kernel is a multiple of the stride, as (group, column, channel, *the taps of a phase)."""
    windows = phases.whole.windows
    for axis, window in reversed(list(enumerate(windows, TAP))):
        weights = weights.split(axis, _taps(window))
    taps, strides = (range(first, weights.rank, 2) for first in (TAP, TAP + 1))
    weights = weights.arranged(GROUP, _columns(phases, OC, strides), IC, *taps)
    for axis, window in enumerate(windows, TAP):
        if _taps(window) > 1:
            weights = weights.sliced(axis, _taps(window) - 1, _taps(window), -1)
    return weights


def _rounded_up(plan: Plan, phases: AllPhases) -> Operand:
    """A copy of the weights as `_by_phase` gives them, in aligned runs of channels."""
    weights, windows = phases.whole.weights, phases.whole.windows
    (groups, outputs, inputs, *_), run, axes = weights.shape, 128 // weights.dtype.bits, len(windows)
    taps, strides = tuple(map(_taps, windows)), [window.stride for window in windows]
    columns = (*strides, outputs) if phases.has_channels_last else (outputs, *strides)
    copy = target = plan.temporary(Desc((groups, *columns, *taps, ceil_div(inputs, run) * run), weights.dtype))
    tap_axes = range(2 + axes, 2 + 2 * axes)
    for axis, count in zip(tap_axes, taps, strict=True):
        target = target.sliced(axis, count - 1, count, -1)
    output_axis, first_stride = (1 + axes, 1) if phases.has_channels_last else (1, 2)
    kernel = zip(tap_axes, range(first_stride, first_stride + axes), strict=True)
    plan.add(
        pad.launch(
            weights, target.arranged(0, output_axis, copy.rank - 1, *kernel), (0, 0, 0, *phases.leads), plan.device
        )
    )
    whole = copy.arranged(0, range(1, 2 + axes), copy.rank - 1, *tap_axes)
    return replace(whole, shape=(*whole.shape[:IC], inputs, *taps))


def _forward(plan: Plan, problem: TransposedConv) -> Conv:
    phases = AllPhases(problem)
    is_whole = all(window.kernel % window.stride == 0 for window in problem.windows)
    weights = _by_phase(problem.weights, phases) if is_whole else _rounded_up(plan, phases)
    return Conv(
        problem.src, weights, _windows(phases), _output(phases), problem.dtype, None, problem.is_fast, phase=phases
    )


def _objection(problem: TransposedConv, device: Device) -> str | None:
    if not device.is_gpu:
        return "it is for GPUs"
    if not problem.src.size:
        return "the source is empty"
    if any(window.stride > 1 and window.dilation > 1 for window in problem.windows):
        return "an axis has both a stride and a dilation"
    if any(window.stride > 2 * max(window.kernel, 8) for window in problem.windows):
        return "the stride is so much longer than the kernel that nearly all weights would be zeros"
    axes, output = range(1 + (problem.weights.shape[GROUP] == 1), problem.src.rank), problem.output
    if min(output.dst.dtype.bits, problem.weights.dtype.bits) < 8:
        return "the result or the weights have 4-bit values"
    if not all(x.is_plain(axis) for x in output.tensors for axis in axes):
        return "the result has a blocked axis that it would have to split"
    return None


def _drawback(problem: TransposedConv, device: Device) -> str | None:
    phases, (groups, outputs, inputs, *kernel) = AllPhases(problem), problem.weights.shape
    count = prod(window.stride for window in problem.windows)
    if count == 1:
        return "there is only one phase"
    together = prod(phases.counts) * prod(map(_taps, problem.windows)) * max(count * outputs, _FEWEST_COLUMNS)
    apart = prod(problem.src.shape[2:]) * prod(kernel) * max(outputs, _FEWEST_COLUMNS)
    is_narrow = max(problem.src.dtype.bits, problem.weights.dtype.bits) <= 16
    if is_narrow and phases.has_channels_last and "sm_90a" in device.features:
        apart = int(apart / _TMA_SPEED)
    wasted = (together - apart) * problem.src.shape[0] * groups * inputs
    strided_stores = 0 if phases.has_channels_last else problem.output.dst.size
    saved = count * _LAUNCH_PRODUCTS * device.units + strided_stores * _STORE_PRODUCTS
    rounded = groups * count * outputs * inputs * prod(map(_taps, problem.windows))
    saved -= rounded * _COPY_PRODUCTS * (rounded > problem.weights.size)
    if wasted > saved * (_MATRIX_SPEED if is_narrow and has_matrix_units(device) else 1):
        return f"at this size, a launch for each of the {count} phases is faster"
    return None


def _plan(plan: Plan, problem: TransposedConv) -> None:
    convolution.plan_rechecked(plan, _forward(plan, problem))


IMPLEMENTATION = Implementation("all_phases", _plan, _objection, _drawback)
