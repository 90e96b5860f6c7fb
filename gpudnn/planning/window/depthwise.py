"""When the depthwise kernel takes a convolution, and in which layout."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Block, Layout, channels_last
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Conv
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.window import depthwise, depthwise_tiles
from gpudnn.kernels.window.depthwise_tiles import Tile
from gpudnn.planning.elementwise import apply, packed, staged
from gpudnn.planning.selection import Implementation

_MOST_COPIED_BYTES = 192 << 10
_LONGEST_ROW = 16  # taps, whose weights stay in registers
_FEWEST_TAPS = 20  # for each pixel that is copied


def _not_depthwise(conv: Conv, device: Device) -> str | None:
    outputs, inputs = conv.weights.shape[OC], conv.weights.shape[IC]
    blocking = depthwise.candidate_blockings(conv, device)[0]
    if inputs > 1 and (outputs != inputs or blocking.axis != 1 or blocking.width % inputs or conv.groups == 1):
        return f"its groups must map a vector's channels onto themselves, and these take {inputs} to {outputs}"
    passes = depthwise.passes(conv, blocking)
    return passes.objection() if passes else None


def _product_wins(conv: Conv, device: Device) -> str | None:
    outputs, inputs = conv.weights.shape[OC], conv.weights.shape[IC]
    shares_vectors = conv.output.dst.order()[0] == 1 and conv.groups > 1 and outputs in (8, 16)
    if inputs == 1 and outputs > (16 if shares_vectors and not device.is_gpu else 4):
        return f"each channel feeds {outputs} outputs, which is enough for a matrix product"
    if inputs > 8 and not depthwise.is_unrolled(conv):
        return f"groups of {inputs} channels are enough for a matrix product"
    return None


def suits(conv: Conv, device: Device) -> bool:
    return not (_not_depthwise(conv, device) or _product_wins(conv, device))


def _with_packed_weights(plan: Plan, conv: Conv, width: int) -> Conv:
    """For vectors of channels. A CPU keeps the taps of each vector together, where the cache can hold them all."""
    weights, is_gpu = conv.weights, plan.device.is_gpu
    taps = range(TAP, weights.rank)
    layout = Layout((*taps, IC, GROUP, OC))
    if not is_gpu and weights.shape[OC] == 1 < width:
        layout = Layout((GROUP, OC, *taps, IC), (Block(width, GROUP),))
    desc = Desc(weights.shape, weights.dtype if is_gpu else conv.dtype, layout)
    return replace(conv, weights=packed(plan, weights, desc))


def _choose_tile(conv: Conv, device: Device) -> Tile:
    """Rows of 7, 14, 28 and 56 are common enough for a run of their own."""
    window, width = conv.windows[-1], depthwise.candidate_blockings(conv, device)[0].width
    run = min((8, 7), key=lambda run: ceil_div(ceil_div(window.outputs, window.dilation), run) * run)
    return Tile(width, run, [(16 * run,), (2 * run, 2 * run), (5, 9, 2 * run)][len(conv.windows) - 1])


def _paying_tile(conv: Conv, device: Device) -> Tile | None:
    """For a large or dilated window over channels-last groups of one input, if its copy pays and fits."""
    if device.is_gpu or conv.weights.shape[IC] > 1 or conv.phase or not conv.src.size or conv.src.order()[0] != 1:
        return None
    tile, row = _choose_tile(conv, device), conv.windows[-1]
    has_taps = conv.depth >= _FEWEST_TAPS * prod(window.stride for window in conv.windows) or row.dilation > 1
    fits = conv.dtype.nbytes(prod(tile.extents(conv.windows)) * tile.width) <= _MOST_COPIED_BYTES
    fills_runs, is_dense = row.outputs >= 5 * row.dilation, not any(x.stride > 1 < x.dilation for x in conv.windows)
    return tile if has_taps and fits and fills_runs and is_dense and row.kernel <= _LONGEST_ROW else None


def _plan_depthwise(plan: Plan, conv: Conv) -> None:
    if tile := _paying_tile(conv, plan.device):
        tile = plan.best([tile])
        return plan.add(depthwise_tiles.launch(_with_packed_weights(plan, conv, tile.width), tile, plan.device))
    blocking = plan.best(depthwise.candidate_blockings(conv, plan.device))
    conv = _with_packed_weights(plan, conv, blocking.width) if blocking.axis == 1 else conv
    return plan.add(depthwise.launch(conv, blocking, plan.device))


def _turned(plan: Plan, conv: Conv) -> Conv:
    """From a channels-last copy of the source into channels-last sums."""
    layout = channels_last(conv.src.rank)
    src = staged(plan, conv.src, Desc(conv.src.shape, conv.src.dtype, layout))
    return replace(conv, src=src, output=Output(plan.temporary(Desc(conv.output.dst.shape, conv.dtype, layout))))


def _not_depthwise_when_turned(conv: Conv, device: Device) -> str | None:
    if conv.src.dtype.bits == 4 or not conv.src.size:
        return "it is for a source of whole bytes"
    return _not_depthwise(_turned(Plan(device), conv), device)


def _turning_loses(conv: Conv, device: Device) -> str | None:
    largest = 4 if device.is_gpu else device.vector_bytes // 8
    has_short_rows = not device.is_gpu and conv.output.dst.shape[-1] < min(largest, conv.groups // 4)
    if has_short_rows and conv.src.order()[0] >= 2 and conv.weights.shape[OC] == conv.weights.shape[IC] == 1:
        return None
    if conv.src.order()[0] < 2 or conv.groups < 8 or not 1 < conv.weights.shape[IC] <= largest:
        return "two reorders pay only for many channels-first groups that would each leave half a vector empty"
    is_wider = conv.output.dst.dtype.bits < conv.dtype.bits and not device.is_gpu
    return "its sums would take more memory than the result" if is_wider else None


def suits_turned(conv: Conv, device: Device) -> bool:
    return not (_turning_loses(conv, device) or _not_depthwise_when_turned(conv, device))


def _plan_turned(plan: Plan, conv: Conv) -> None:
    turned = _turned(plan, conv)
    _plan_depthwise(plan, turned)
    apply(plan, conv.output.reading(turned.output.dst))


IMPLEMENTATIONS: tuple[Implementation[Conv], ...] = (
    Implementation("depthwise_via_reorder", _plan_turned, _not_depthwise_when_turned, _turning_loses),
    Implementation("depthwise", _plan_depthwise, _not_depthwise, _product_wins),
)
