"""When NVIDIA's tensor cores take a problem, and how its operands are made fit for them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Block, Layout
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window
from gpudnn.kernels.elementwise import pad
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.gpu.sizes import Model, Sizes
from gpudnn.kernels.gemm.im2col import has_plain_windows
from gpudnn.kernels.gemm.problem import CHANNEL, GROUP, IC, IMAGE, OC, TAP, Conv, Gemm, used_taps
from gpudnn.kernels.gemm.tensor_core import setup
from gpudnn.kernels.gemm.tensor_core.registers import Room, room
from gpudnn.kernels.gemm.tensor_core.setup import Operands
from gpudnn.kernels.gemm.tma import setup as tma
from gpudnn.kernels.gemm.tma import tuning as tma_tuning
from gpudnn.kernels.gemm.tma.operands import Product
from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.layout.sweep import ceil_div, power_of_two_above
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.gemm.gpu import add_split, choose_tile
from gpudnn.planning.gemm.matrix_units import matrix_types, no_tensor_cores, without_zero_point
from gpudnn.planning.gemm.staging import SourceFormat, degenerate, in_place_and_staged, stage_source
from gpudnn.planning.selection import Implementation


def _objection(gemm: Gemm, device: Device) -> str | None:
    if reason := no_tensor_cores(device):
        return reason
    if matrix_types(gemm, device) is None:
        return f"tensor cores cannot multiply {gemm.src.dtype} by {gemm.weights.dtype} exactly, or with this zero point"
    return degenerate(gemm)


def _source_format(gemm: Gemm, device: Device) -> SourceFormat:
    dtype = matrix_types(gemm, device)[0]  # type: ignore[index]
    return SourceFormat(dtype, 128 // dtype.bits)


def _is_stem(gemm: Gemm, device: Device) -> bool:
    """Whether a pixel's channels fill less than a 16-byte chunk, so that a window's row is copied as one run."""
    has_row = bool(gemm.windows) and gemm.windows[-1].kernel > 1 and gemm.windows[-1].dilation == 1
    return has_row and gemm.groups == 1 and gemm.channels < _source_format(gemm, device).multiple


def _pads_itself(gemm: Gemm, device: Device) -> bool:
    return _is_stem(gemm, device) or (
        gemm.zero_point is not None and any(window.reads_padding for window in gemm.windows)
    )


def _reads_planes(gemm: Gemm, device: Device) -> bool:
    """Whether it is a channels-first 1x1 convolution, whose 16-bit source needs no transposing."""
    flat, is_16_bit = gemm.flattened(), _source_format(gemm, device).dtype.bits == 16
    is_channels_first = gemm.channels > 1 and flat.src.order()[0] == IMAGE
    return gemm.has_fixed_channels and not flat.windows and is_16_bit and is_channels_first


def _aligned_planes(plan: Plan, gemm: Gemm) -> Gemm:
    """A copy in which all images make one plane, so that the kernel for aligned planes serves the others too."""
    dtype, chunk = _source_format(gemm, plan.device)
    if gemm.src.dtype is dtype and setup.source_axis(gemm, plan.device) is not None:
        return gemm
    rows = (gemm.rows // chunk + 1) * chunk  # always some padding, so that one kernel copies every size
    whole = plan.temporary(Desc((1, *gemm.src.shape[:IMAGE], rows), dtype))
    copy = whole.arranged(1 if gemm.groups > 1 else (), 2, (0, 3))
    plan.add(pad.launch(gemm.src, copy, (0, 0, 0), plan.device))
    return replace(gemm, src=replace(copy, shape=gemm.src.shape))


def _wants_copy(gemm: Gemm, device: Device) -> str | None:
    if _pads_itself(gemm, device) or _reads_planes(gemm, device):
        return None
    dtype, multiple = _source_format(gemm, device)
    if (
        gemm.src.dtype is not dtype
        or not has_plain_windows(gemm)
        or setup.source_axis(gemm.flattened(), device) is None
    ):
        return f"it copies aligned runs of {multiple} {dtype} channels, which the source does not have"
    return None


def _padded_source(plan: Plan, gemm: Gemm, channels: int, row_multiple: int = 1) -> Gemm:
    """A channels-last copy that holds its own padding, so that padding can be the zero point."""
    src, windows = gemm.src, tuple(map(pad.over_copy, gemm.windows))
    sizes = [window.size for window in windows]
    sizes[-1] = ceil_div(sizes[-1], row_multiple) * row_multiple
    shape, layout = (gemm.groups, channels, src.shape[IMAGE], *sizes), Layout((*range(IMAGE, src.rank), GROUP, CHANNEL))
    fill = gemm.zero_point.arranged(()) if isinstance(gemm.zero_point, Operand) else gemm.zero_point or 0
    desc = Desc(shape, _source_format(gemm, plan.device).dtype, layout)
    copy = elementwise.padded(plan, src, desc, (0, 0, 0, *gemm.windows), fill=fill)
    return replace(gemm, src=replace(copy, shape=(gemm.groups, gemm.channels, *shape[IMAGE:])), windows=windows)


def _stem_source(plan: Plan, gemm: Gemm) -> tuple[Gemm, int]:
    """Each row of the window becomes one run of channels, which starts on a chunk. Returns the padded channels too."""
    chunk, last = _source_format(gemm, plan.device).multiple, pad.over_copy(gemm.windows[-1])
    channels = max(power_of_two_above(gemm.channels), chunk // min(last.stride & -last.stride, chunk))
    gemm = _padded_source(plan, gemm, channels, chunk // channels)
    src = gemm.src.sliced(gemm.src.rank - 1, 0, last.outputs, last.stride)
    run = last.kernel * channels
    src = replace(src, shape=(1, run, *src.shape[IMAGE:]), axes=(src.axes[GROUP], (Digit(run, 1),), *src.axes[IMAGE:]))
    return replace(gemm, src=src, windows=(*gemm.windows[:-1], Window(last.outputs, 1))), channels


def _packed(plan: Plan, weights: Operand, dtype: DataType, *blocks: Block) -> tuple[Operand, Operand]:
    """Channels-last weights: as their descriptor has them, and with their padding counted in."""
    order = (GROUP, OC, *range(TAP, weights.rank), IC)
    desc = Desc(
        weights.shape, dtype, Layout(order, tuple(block for block in blocks if weights.shape[block.axis] % block.size))
    )
    if len(desc.blocks) < len(blocks) and desc.blocks and desc.blocks[0].axis != IC:
        desc = Desc(weights.shape, dtype, Layout(order, blocks))
    packed = elementwise.packed(plan, weights, desc)
    return packed, Operand.of(packed.name, Desc(desc.padded_shape, dtype, Layout(order)))


class _Pipelines(NamedTuple):
    """The cost models of those that can take a problem, as one."""

    copying: Model
    tma: tma_tuning.CostModel | None
    room: Room

    def __call__(self, sizes: Sizes, device: Device) -> dict[Any, float]:
        copying, by_tma = self.copying(sizes, device), self.tma(sizes, device) if self.tma else {}
        copying = {tile: cycles for tile, cycles in copying.items() if tile.accumulators <= self.room.copying}
        by_tma = {tile: cycles for tile, cycles in by_tma.items() if tile.accumulators <= self.room.tma}
        if by_tma and sizes.is_channels_first and sizes.row_elements:  # only splits share kernels with ragged planes
            copying = {tile: cycles for tile, cycles in copying.items() if tile.splits > 1}
        return {**copying, **by_tma}


def _add_launches(plan: Plan, operands: Operands) -> None:
    device, product = plan.device, Product.of(*operands)
    model = _Pipelines(operands.cost_model(device), tma.cost_model(product, device), room(operands.gemm))
    tile = choose_tile(plan, model, Sizes.of(*operands), device, model._replace(tma=model.tma and model.tma.typical()))

    def launch(part: Gemm) -> Launch:
        if model.tma and isinstance(tile, tma_tuning.TmaTile):
            return tma.launch(product._replace(gemm=part), tile, model.tma.rings(tile, device), device)
        return setup.launch(operands._replace(gemm=part), tile, device)

    add_split(plan, operands.gemm, tile.splits, launch)


def _plan(plan: Plan, gemm: Gemm) -> None:
    dtype, weights = matrix_types(gemm, plan.device)[1], gemm.weights  # type: ignore[index]
    chunk, last = 128 // dtype.bits, weights.rank - 1
    if _reads_planes(gemm, plan.device):
        gemm = _aligned_planes(plan, gemm)
    if _is_stem(gemm, plan.device):
        weights = used_taps(weights, gemm.tap_ranges)
        gemm, channels = _stem_source(plan, gemm)
        _, whole = _packed(plan, weights, dtype, Block(chunk // channels, last), Block(channels, IC))
        runs = whole.arranged(GROUP, OC, (last, IC), *range(TAP, last), ())
        gemm = replace(
            gemm,
            weights=replace(runs, shape=(*runs.shape[:IC], gemm.src.shape[CHANNEL], *runs.shape[TAP:])),
            tap_ranges=(),
        )
    else:
        if _pads_itself(gemm, plan.device):
            gemm = _padded_source(plan, gemm, ceil_div(gemm.channels, chunk) * chunk)
        if weights.name in plan.free or weights.dtype is not dtype or setup.weights_axis(gemm, plan.device) is None:
            gemm = replace(
                gemm, weights=replace(_packed(plan, weights, dtype, Block(chunk, IC))[1], shape=weights.shape)
            )
    _add_launches(plan, Operands(gemm if gemm.zero_point is None else without_zero_point(plan, gemm)))


IMPLEMENTATIONS = in_place_and_staged(Implementation("tensor_core", _plan, _objection), _wants_copy, _source_format)


def gradient_objection(gemm: Gemm, device: Device) -> str | None:
    reason = _objection(gemm, device)
    return reason or ("only 16-bit operands can be read transposed" if gemm.multiplies_bytes else None)


def plan_gradient(plan: Plan, problem: WeightsGradient) -> None:
    """The forward pass's im2col matrix, transposed, times `diff_dst`."""
    device, target, product = plan.device, problem.output, problem.as_gemm()
    dtype, chunk = _source_format(product, device)
    weights = replace(target.dst, dtype=dtype)
    forward = Conv(problem.src, weights, problem.windows, Output(problem.diff_dst), problem.dtype).as_gemm()
    forward, shape, channels = forward.subsampled() or forward, target.dst.shape, None
    if _is_stem(forward, device):
        forward, channels = _stem_source(plan, forward)
        forward = replace(
            forward, weights=replace(weights, shape=(*shape[:IC], forward.src.shape[CHANNEL], *shape[TAP:]))
        )
    elif forward.src.dtype is not dtype or setup.source_axis(forward.flattened(), device) != CHANNEL:
        forward = stage_source(plan, forward, dtype, chunk)
    if product.weights.dtype is not dtype or setup.weights_axis(product, device) is None:
        diff = problem.diff_dst.split(1, problem.groups)
        order = (*problem.positions, 1, 2)
        desc = Desc(diff.shape, dtype, Layout(order, (Block(chunk, 2),) * bool(shape[OC] % chunk)))
        product = replace(product, weights=elementwise.staged(plan, diff, desc).arranged(1, 2, problem.positions, ()))

    # The product has a row for every padded channel. Where there are any, it goes to scratch memory first.
    pitch, rows = setup.pitch(forward), forward.taps * setup.pitch(forward)
    product = replace(product, src=replace(product.src, dtype=dtype, shape=(*product.src.shape[:IMAGE], rows)))
    if pitch == shape[IC]:
        _add_launches(plan, Operands(product, forward.flattened()))
        return
    sums = plan.temporary(Desc((*shape[:IC], *(window.kernel for window in forward.windows), pitch), problem.dtype))
    output = Output(sums.arranged(GROUP, (), range(2, sums.rank), OC))
    _add_launches(plan, Operands(replace(product, output=output), forward.flattened()))
    if channels:
        sums = sums.arranged(*range(sums.rank - 2), sums.rank - 1).split(sums.rank - 2, pitch // channels)
    elementwise.apply(
        plan, target.reading(replace(sums.arranged(GROUP, OC, sums.rank - 1, *range(2, sums.rank - 1)), shape=shape))
    )
