"""When a CPU takes Winograd's shortcut, and the launches that make it up."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Block, Layout
from gpudnn.descriptors.types import f32
from gpudnn.kernels.elementwise import zero_pad
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm import winograd
from gpudnn.kernels.gemm.cpu import setup
from gpudnn.kernels.gemm.cpu.panel import PackedPanel
from gpudnn.kernels.gemm.cpu.tuning import choose_tile
from gpudnn.kernels.gemm.cpu.units import choose_unit
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Conv, Gemm
from gpudnn.kernels.gemm.winograd import POINTS
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning.elementwise import apply, staged
from gpudnn.planning.gemm.staging import pack_weights
from gpudnn.planning.selection import Implementation

# What the transforms cost, in multiplications: for each pair of channels, and for each channel of a patch.
# Constant weights are transformed only once, but four times as many still have to be read.
_WEIGHTS_COST, _CONSTANT_WEIGHTS_COST, _PATCH_COST = 48 * POINTS, 14 * POINTS, 24 * POINTS
_REORDER_COST = 40  # for each element of a result that is not channels-last


def _objection(conv: Conv, device: Device) -> str | None:
    if not conv.is_fast:
        return "it is less exact, so it needs math='fast'"
    if device.is_gpu or conv.dtype is not f32 or conv.zero_point is not None or not conv.src.size:
        return "it is for CPUs, and for sums in f32"
    if (
        conv.groups > 1
        or [(window.kernel, window.stride, window.dilation) for window in conv.windows] != [(3, 1, 1)] * 2
    ):
        return "it needs a dense 3x3 window with stride 1, and one group"
    return None


def _drawback(conv: Conv, device: Device) -> str | None:
    (outputs, inputs), dst = conv.weights.shape[OC:TAP], conv.output.dst
    patches = dst.shape[0] * prod(winograd.patch_counts(conv.windows))
    weights_cost = _CONSTANT_WEIGHTS_COST if conv.has_constant_weights else _WEIGHTS_COST
    cost = outputs * inputs * (POINTS * patches + weights_cost) + _PATCH_COST * patches * (outputs + inputs)
    cost += _REORDER_COST * dst.size * (dst.stride(1) != 1)
    return "its transforms would cost more than it saves" if cost > 9 * inputs * dst.size else None


def _points(plan: Plan, like: Operand, patches: list[int]) -> Operand:
    """(image, channel, *patches, point). Points lie an odd number of lines apart, to spread over the cache."""
    dense = Desc((*like.shape[:2], *patches), f32, "nhwc")
    return plan.temporary(Desc((*dense.shape, POINTS), f32, strides=(*dense.strides, (-(-dense.size // 16) | 1) * 16)))


def _plan(plan: Plan, conv: Conv) -> None:
    src, device, patches = conv.src, plan.device, winograd.patch_counts(conv.windows)
    if src.stride(1) != 1:
        src = staged(plan, src, Desc(src.shape, src.dtype, "nhwc"))
    sources, products = (_points(plan, x, patches) for x in (src, conv.output.dst))
    rows = (0, 2, 3)
    gemm = Gemm(sources.arranged(4, 1, rows), conv.weights, (), Output(products.arranged(4, (), rows, 1)), f32)
    unit = choose_unit(gemm, device)
    tile = choose_tile(gemm, unit, device)

    packed = replace(pack_weights(plan, gemm, f32, tile.columns), tap_ranges=conv.tap_ranges).flat_weights()
    desc = Desc((POINTS, *packed.shape[OC:TAP]), f32, Layout((GROUP, OC, IC), (Block(tile.columns, OC),)))
    weights = plan.temporary(desc)
    plan.add(winograd.launch_weights(packed.arranged(OC, IC, TAP), weights.arranged(OC, IC, GROUP), device))
    plan.add(*zero_pad.launches(weights.name, desc, device))
    plan.add(winograd.launch_source(src, conv.windows, sources, device))
    plan.add(setup.launch(replace(gemm, weights=weights), unit, tile, PackedPanel, device))
    dst = conv.output.dst
    if dst.stride(1) == 1:
        return plan.add(winograd.launch_output(products, conv, device))
    sums = plan.temporary(Desc(dst.shape, f32, "nhwc"))
    plan.add(winograd.launch_output(products, replace(conv, output=Output(sums)), device))
    return apply(plan, conv.output.reading(sums))


WINOGRAD = Implementation("winograd", _plan, _objection, _drawback)
