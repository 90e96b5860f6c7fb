"""When and how a CPU runs the register-tile kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, bf16, f16, f32
from gpudnn.descriptors.window import Window
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm import partial_sums
from gpudnn.kernels.gemm.cpu import setup
from gpudnn.kernels.gemm.cpu.panel import PackedPanel, panel_kind
from gpudnn.kernels.gemm.cpu.tuning import choose_tile, following_taps
from gpudnn.kernels.gemm.cpu.units import choose_unit
from gpudnn.kernels.gemm.im2col import has_plain_windows
from gpudnn.kernels.gemm.problem import CHANNEL, COLUMN, GROUP, IC, IMAGE, OC, POSITION, SPATIAL, TAP, Gemm
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div, cpu_groups
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.staging import SourceFormat, degenerate, in_place_and_staged, pack_weights
from gpudnn.planning.selection import Implementation

_PACKING_ROWS = 15  # whose products take as long as transposing the weights does, with 16 lanes

_MOST_WIDENINGS = 15  # of each value, which cost as much as one copy in memory


def objection(gemm: Gemm, device: Device) -> str | None:
    return "it is for CPUs" if device.is_gpu else degenerate(gemm)


def _source_format(gemm: Gemm, device: Device) -> SourceFormat:
    unit = choose_unit(gemm, device)
    return SourceFormat(unit.src_type, unit.pack)


def _wants_copy(gemm: Gemm, device: Device) -> str | None:
    dtype, pack = _source_format(gemm, device)
    return misfit(gemm, gemm.src.dtype if _widens_tiles(gemm, dtype, device) else dtype, pack)


def _widens_tiles(gemm: Gemm, dtype: DataType, device: Device) -> bool:
    """Converting the source for each tap and block of columns beats a copy in memory, if there are few of those."""
    if gemm.src.dtype not in (bf16, f16) or dtype is not f32 or gemm.src.block(CHANNEL) or gemm.zero_point is not None:
        return False
    tile = choose_tile(gemm, choose_unit(gemm, device), device)
    return gemm.channels >= tile.width and gemm.taps * ceil_div(gemm.columns, tile.columns) <= _MOST_WIDENINGS


def misfit(gemm: Gemm, dtype: DataType, pack: int) -> str | None:
    """Why a kernel that reads runs of `pack` values of `dtype` cannot take the source as it lies."""
    src = gemm.src
    if src.dtype is not dtype or (dtype is gemm.dtype and gemm.zero_point is not None):
        return f"it multiplies {dtype} values, and the source's {src.dtype} would have to be converted for every tap"
    if gemm.channels > 1 and src.stride(CHANNEL) != 1:
        return "the source's channels are not neighbours in memory"
    block = src.block(CHANNEL)
    if (block or gemm.channels) % pack or not (block or src.is_plain(CHANNEL)):
        return f"the source's channels do not come in runs of {pack}"
    return None if has_plain_windows(gemm) else "the source has a blocked spatial axis"


def is_packed_once(plan: Plan, weights: Operand) -> bool:
    return weights.name in plan.free or weights.name in plan.constants


def _transposed(gemm: Gemm, device: Device) -> Gemm | None:
    """The product of the transposes, if a matmul has so few rows that it is cheaper to pack those than its weights."""
    if gemm.has_fixed_channels or gemm.windows or gemm.weights.dtype is not gemm.src.dtype or not gemm.dtype.is_float:
        return None
    src, weights = gemm.flat_weights().arranged(GROUP, IC, OC), gemm.src.arranged(GROUP, IMAGE, CHANNEL)
    swapped = replace(gemm, src=src, weights=weights, output=gemm.by_rows().arranged(GROUP, (), COLUMN, POSITION))
    width = device.lanes(gemm.dtype)
    lanes = max(ceil_div(gemm.rows, width), 1.25) * width
    gains = lanes <= gemm.rows + _PACKING_ROWS * width / 16 and gemm.columns >= 8 * lanes and gemm.depth >= 256
    return swapped if gains and not _wants_copy(swapped, device) else None


def _plan(plan: Plan, gemm: Gemm) -> None:
    if not is_packed_once(plan, gemm.weights):
        gemm = _transposed(gemm, plan.device) or gemm
    unit = choose_unit(gemm, plan.device)
    tile, kind = choose_tile(gemm, unit, plan.device), None
    if not is_packed_once(plan, gemm.weights):
        tile = following_taps(gemm, tile)
        kind = panel_kind(gemm, tile)
    if kind is None:
        gemm = pack_weights(plan, gemm, unit.weights_type, tile.columns, unit.pack)
    plan.add(setup.launch(gemm, unit, tile, kind or PackedPanel, plan.device))


def plan_split(plan: Plan, gemm: Gemm, plan_whole: Callable[[Plan, Gemm], None] = _plan) -> None:
    """Split-K, for a long reduction into few outputs. Its parts become groups, so that every thread has work."""
    jobs = gemm.groups * ceil_div(gemm.rows, 96) * ceil_div(gemm.columns, 64)
    wanted = cpu_groups(plan.device, gemm.rows * gemm.columns * gemm.depth // 64) // (2 * jobs)
    axes = (SPATIAL, TAP) if gemm.windows else (CHANNEL, IC)
    extents = [x.axes[axis][-1].extent for x, axis in zip((gemm.src, gemm.weights), axes, strict=True)]
    splits = max(count for count in range(1, max(wanted, 1) + 1) if not any(extent % count for extent in extents))
    if splits == 1:
        plan_whole(plan, gemm)
        return
    src, weights = (x.split(axis, splits) for x, axis in zip((gemm.src, gemm.weights), axes, strict=True))
    src, weights = (
        x.arranged((GROUP, axis), *(a for a in range(1, x.rank) if a != axis))
        for x, axis in zip((src, weights), axes, strict=True)
    )
    parts = plan.temporary(Desc((gemm.groups, splits, gemm.rows, gemm.columns), gemm.dtype))
    windows = tuple(Window(w.size // splits, w.size // splits) for w in gemm.windows)
    plan_whole(
        plan, replace(gemm, src=src, weights=weights, windows=windows, output=Output(parts.arranged((0, 1), (), 2, 3)))
    )
    plan.add(partial_sums.launch(parts, gemm, plan.device))


def weights_on_the_left(gemm: Gemm, device: Device) -> Gemm | None:
    """A channels-first 1x1 convolution is, for each image and group, the weights times the image, with no copies."""
    images, groups, output = gemm.src.shape[IMAGE], gemm.groups, gemm.output
    src = gemm.src.arranged((IMAGE, GROUP), range(SPATIAL, gemm.src.rank), CHANNEL)
    weights = gemm.flat_weights().arranged((), GROUP, IC, OC)
    if device.is_gpu or gemm.zero_point is not None or not (src.dtype is weights.dtype is gemm.dtype):
        return None
    axes = [(src, 1), (src, 2), (weights, 2), (weights, 3), *((x, COLUMN) for x in output.tensors if groups > 1)]
    if not all(x.is_plain(axis) for x, axis in axes) or not (src.stride(1) == weights.stride(2) == 1):
        return None
    if not gemm.stores_along_rows or src.shape[1] < 6 * device.vector_bytes:
        return None  # too much of the last tile would be empty
    left = weights.broadcast((images, *weights.shape[1:])).arranged((0, 1), 2, 3)
    if groups > 1:
        output = output.map(lambda x: x.split(COLUMN, groups).arranged(GROUP, (1, COLUMN), POSITION, COLUMN + 1))
    return Gemm(left, src, (), output.arranged(1, COLUMN, (), POSITION), gemm.dtype, has_fixed_channels=False)


IMPLEMENTATIONS = in_place_and_staged(Implementation("register_tile", _plan, objection), _wants_copy, _source_format)
