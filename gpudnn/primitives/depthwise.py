"""When the depthwise kernel takes a convolution, and in which layout."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Layout, channels_last
from gpudnn.kernels.chain import Output
from gpudnn.kernels.convolution import depthwise
from gpudnn.kernels.convolution.problem import GROUP, IC, OC, TAP, Conv
from gpudnn.kernels.plan import Plan
from gpudnn.primitives.elementwise import apply, packed, staged
from gpudnn.primitives.selection import Implementation


def _not_depthwise(conv: Conv, device: Device) -> str | None:
    outputs, inputs, kernel = conv.weights.shape[OC], conv.weights.shape[IC], [window.kernel for window in conv.windows]
    patch = depthwise.candidate_patches(conv, device)[0]
    if outputs != inputs or (inputs > 1 and (patch.axis != 1 or patch.width % inputs or conv.groups == 1)):
        return f"its groups must map a vector's channels onto themselves, and these take {inputs} to {outputs}"
    if prod(kernel) * inputs > depthwise.MOST_PRODUCTS:
        return f"it unrolls at most {depthwise.MOST_PRODUCTS} products, and an output takes {prod(kernel) * inputs}"
    return None


def _plan_depthwise(plan: Plan, conv: Conv) -> None:
    weights, patch = conv.weights, plan.best(depthwise.candidate_patches(conv, plan.device))
    if patch.axis == 1:
        dtype = weights.dtype if plan.device.is_gpu else conv.dtype
        weights = packed(plan, weights, Desc(weights.shape, dtype, Layout((*range(TAP, weights.rank), IC, GROUP, OC))))
    plan.add(depthwise.launch(replace(conv, weights=weights), patch, plan.device))


def _turned(plan: Plan, conv: Conv) -> Conv:
    """From a channels-last copy of the source into channels-last sums."""
    layout = channels_last(conv.src.rank)
    src = staged(plan, conv.src, Desc(conv.src.shape, conv.src.dtype, layout))
    return replace(conv, src=src, output=Output(plan.temporary(Desc(conv.output.dst.shape, conv.dtype, layout))))


def _not_depthwise_when_turned(conv: Conv, device: Device) -> str | None:
    if device.is_gpu or conv.src.dtype.bits == 4 or not conv.src.size:
        return "it is for CPUs, and for a source of whole bytes"
    return _not_depthwise(_turned(Plan(device), conv), device)


def _turning_loses(conv: Conv, device: Device) -> str | None:
    if conv.src.order()[0] < 2 or conv.groups < 8 or not 1 < conv.weights.shape[IC] <= device.vector_bytes // 8:
        return "two reorders pay only for many channels-first groups that would each leave half a vector empty"
    return "its sums would take more memory than the result" if conv.output.dst.dtype.bits < conv.dtype.bits else None


def _plan_turned(plan: Plan, conv: Conv) -> None:
    turned = _turned(plan, conv)
    _plan_depthwise(plan, turned)
    apply(plan, conv.output.reading(turned.output.dst))


IMPLEMENTATIONS: tuple[Implementation[Conv], ...] = (
    Implementation("depthwise_via_reorder", _plan_turned, _not_depthwise_when_turned, _turning_loses),
    Implementation("depthwise", _plan_depthwise, _not_depthwise),
)
