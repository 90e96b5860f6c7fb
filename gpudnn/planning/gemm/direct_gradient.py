"""When a CPU finds the gradient of the weights with vectors across pixels."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import channels_first
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.gemm import direct_gradient
from gpudnn.kernels.gemm.direct_gradient import Tile
from gpudnn.kernels.gemm.problem import GROUP, IC, OC
from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import MOST_INTERLEAVED
from gpudnn.kernels.plan import Plan
from gpudnn.planning.elementwise import staged, with_padding
from gpudnn.planning.gemm.direct import copy_cost
from gpudnn.planning.reduce.reduction import plan_sum
from gpudnn.planning.selection import Implementation

_MOST_POINTERS = 10  # each output and each tap of a tile takes a general register


def _objection(problem: WeightsGradient, device: Device) -> str | None:
    if device.is_gpu:
        return "it is for CPUs"
    if min(problem.src.shape[-1], problem.diff_dst.shape[-1]) < 2:
        return "its vectors run along the rows, and these have one pixel"
    stride = problem.windows[-1].stride
    return f"it would gather its vectors at a stride of {stride}" if stride > MOST_INTERLEAVED else None


def _row_cost(problem: WeightsGradient, tile: Tile) -> float:
    """Of one vector of pixels in one group, counted as in `direct`."""
    (outputs, *taps), stride = problem.output.dst.shape[OC:], problem.windows[-1].stride
    loads = tile.outputs + 2 * stride * tile.taps
    step = max(tile.outputs * tile.taps, loads, 8) + loads / 4 + 1.5 * (stride - 1) * tile.taps
    return float(ceil_div(outputs, tile.outputs) * ceil_div(prod(taps), tile.taps) * step)


def _choose_tile(problem: WeightsGradient, device: Device) -> Tile:
    width = device.lanes(problem.dtype)
    tiles = (
        Tile(width, outputs, taps)
        for outputs in range(1, _MOST_POINTERS)
        for taps in range(1, min(_MOST_POINTERS - outputs, (device.registers - 2) // outputs - 1) + 1)
    )
    return min(tiles, key=lambda tile: _row_cost(problem, tile))


def _is_ready(x: Operand, dtype: DataType) -> bool:
    return x.dtype is dtype and x.stride(x.rank - 1) == 1


def _others_win(problem: WeightsGradient, device: Device) -> str | None:
    (groups, outputs, inputs, *kernel), tile = problem.output.dst.shape, _choose_tile(problem, device)
    pixels, row, width = problem.depth, problem.diff_dst.shape[-1], tile.width
    tensors, vectors = (problem.src, problem.diff_dst), ceil_div(outputs, width)
    own = groups * pixels // row * (ceil_div(row, width) + 0.5) * _row_cost(problem, tile) * 1.15
    own += sum(copy_cost(x, width, x.order()[0] == 1) for x in tensors if not _is_ready(x, problem.dtype))
    own += groups * outputs * inputs * prod(kernel) * 16
    if outputs == inputs == 1:
        other = ceil_div(groups, width) * pixels * prod(kernel) * 2.5
    else:  # the register tile, whose lone vector loads for every product
        other = groups * pixels * (inputs * prod(kernel) + 12) * (vectors + 0.7 / vectors)
    other += sum(copy_cost(x, width, True) for x in tensors if x.order()[0] > 1 < x.shape[1])
    return "its channels fill vectors better than its rows do" if own > other else None


def _plan(plan: Plan, problem: WeightsGradient) -> None:
    tile, dtype, output = plan.best([_choose_tile(problem, plan.device)]), problem.dtype, problem.output
    src, diff_dst = (
        x if _is_ready(x, dtype) else staged(plan, x, Desc(x.shape, dtype)) for x in (problem.src, problem.diff_dst)
    )
    windows = problem.windows
    if any(window.reads_padding for window in windows):
        src, windows = with_padding(plan, src, windows, dtype, channels_first(src.rank))
    problem = replace(problem, src=src, diff_dst=diff_dst, windows=windows)
    parts = plan.temporary(Desc(direct_gradient.parts_shape(problem, tile), dtype, "dabc"))
    plan.add(direct_gradient.launch(problem, tile, parts, plan.device))
    output = output.arranged(GROUP, OC, range(IC, output.dst.rank))
    plan_sum(plan, parts.sliced(1, 0, output.dst.shape[1]).sliced(2, 0, output.dst.shape[2]), output, dtype)


DIRECT_GRADIENT = Implementation("direct", _plan, _objection, _others_win)
