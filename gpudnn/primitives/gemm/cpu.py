"""When and how a CPU runs the register-tile kernel."""

from __future__ import annotations

from dataclasses import replace

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import s8, s32, u8
from gpudnn.kernels.convolution import register_tile
from gpudnn.kernels.convolution.cpu_tuning import choose_tile
from gpudnn.kernels.convolution.patches import has_plain_windows
from gpudnn.kernels.convolution.problem import CHANNEL, COLUMN, GROUP, IC, IMAGE, OC, POSITION, SPATIAL, Gemm
from gpudnn.kernels.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.primitives.gemm.staging import SourceFormat, Tuned, degenerate, pack_weights

_FEW_ROWS = 48  # for which packing the weights costs more than it saves


def _objection(gemm: Gemm, device: Device) -> str | None:
    return "it is for CPUs" if device.is_gpu else degenerate(gemm)


def _source_format(gemm: Gemm, device: Device) -> SourceFormat:
    """Bytes multiply four to a word, if one zero point of their own type serves them all. The rest is widened."""
    stored, zero_point = s8 if gemm.src.dtype.lowest else u8, gemm.zero_point
    if isinstance(zero_point, Operand):
        fits = zero_point.dtype is stored and not zero_point.stride(0) and not zero_point.stride(1)
    else:
        fits = stored.lowest <= (zero_point or 0) <= stored.highest
    return SourceFormat(stored, 4) if gemm.dtype is s32 and fits else SourceFormat(gemm.dtype)


def _wants_copy(gemm: Gemm, device: Device) -> str | None:
    src, (dtype, pack) = gemm.src, _source_format(gemm, device)
    if src.dtype is not dtype or (pack == 1 and gemm.zero_point is not None):
        return f"it multiplies {dtype} values, and the source's {src.dtype} would have to be converted for every tap"
    if gemm.channels > 1 and src.stride(CHANNEL) != 1:
        return "the source's channels are not neighbours in memory"
    block = src.block(CHANNEL)
    if (block or gemm.channels) % pack or not (block or src.is_plain(CHANNEL)):
        return f"the source's channels do not come in runs of {pack}"
    return None if has_plain_windows(gemm) else "the source has a blocked spatial axis"


def _plan(plan: Plan, gemm: Gemm) -> None:
    pack, weights = 4 if gemm.src.dtype.bits == 8 else 1, gemm.weights
    tile = choose_tile(gemm, plan.device, pack, gemm.src.block(CHANNEL))
    is_fit = pack == 1 and weights.dtype is gemm.dtype and weights.stride(OC) == 1 and weights.is_plain(OC) and weights.is_plain(IC)
    if not is_fit or weights.name in plan.free or (gemm.rows > _FEW_ROWS and not gemm.is_swapped):
        gemm = pack_weights(plan, gemm, gemm.dtype if pack == 1 else u8 if weights.dtype is u8 else s8, tile.columns, pack)
    plan.add(register_tile.launch(gemm, tile, plan.device))


def weights_on_the_left(gemm: Gemm, device: Device) -> Gemm | None:
    """A channels-first 1x1 convolution is, for each image, the weights times the image: no copy of either is needed."""
    src = gemm.src.arranged(IMAGE, range(SPATIAL, gemm.src.rank), CHANNEL)
    weights, positions = gemm.weights.arranged((), IC, OC), src.shape[1]
    is_plain = gemm.groups == 1 and gemm.zero_point is None and src.dtype is weights.dtype is gemm.dtype
    if device.is_gpu or not (is_plain and gemm.stores_along_rows and src.is_plain(1) and src.stride(1) == weights.stride(1) == 1):
        return None
    if positions < 6 * device.vector_bytes or not all(map(weights.is_plain, range(3))) or not src.is_plain(2):
        return None  # too much of the last tile would be empty
    left = weights.broadcast((src.shape[0], *weights.shape[1:]))
    output = gemm.output.arranged(1, COLUMN, (), POSITION)
    return Gemm(left, src, (), output, gemm.dtype, has_fixed_channels=False, is_swapped=True)


REGISTER_TILE = Tuned("register_tile", _plan, _objection, _wants_copy, _source_format)
