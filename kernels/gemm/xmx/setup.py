"""Puts the XMX kernel together for a problem. With no such GPU to time it on, it has one tile."""

from __future__ import annotations

from gpudnn.kernels.gemm.gpu.sizes import Sizes
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import make_tiling
from gpudnn.kernels.gemm.im2col import Im2col
from gpudnn.kernels.gemm.problem import CHANNEL, IC, Gemm
from gpudnn.kernels.gemm.xmx.instructions import FRAGMENT, STEP_WORDS
from gpudnn.kernels.gemm.xmx.pipeline import Direct, xmx
from gpudnn.kernels.gemm.xmx.units import SQUARE, XmxUnit
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

_SUB_GROUPS = 4  # of a work-group. They share its weights in the L1 cache
_SHORTEST_SPLIT = 32  # steps


def step_length(dtype: DataType) -> int:
    return STEP_WORDS * 32 // dtype.bits


def pitch(gemm: Gemm) -> int:
    """The channels of a tap, rounded up to whole steps."""
    return ceil_div(gemm.channels, step_length(gemm.src.dtype)) * step_length(gemm.src.dtype)


def choose_splits(gemm: Gemm, device: Device) -> int:
    """For split-K: the fewest that keep the sums accurate and, if the reduction allows, give each unit work."""
    steps = gemm.taps * pitch(gemm) // step_length(gemm.src.dtype)
    tiles = gemm.groups * ceil_div(gemm.rows, _SUB_GROUPS * SQUARE) * ceil_div(gemm.columns, SQUARE)
    wanted, counts = (
        min(ceil_div(2 * device.units, tiles), steps // _SHORTEST_SPLIT),
        Sizes.of(gemm).split_counts(steps),
    )
    return next((count for count in counts if count >= wanted), counts[-1])


def launch(gemm: Gemm, zero_point: Operand | int | None, splits: int, device: Device) -> Launch:
    """The source must have aligned runs of whole steps, and the weights be packed in blocks of a square by a step."""
    length, sub_group = step_length(gemm.src.dtype), device.sub_group_sizes[0]
    tiling, groups = make_tiling(gemm, (_SUB_GROUPS * SQUARE, SQUARE, length), splits, pitch(gemm))
    width = 1 if gemm.stores_along_rows else FRAGMENT  # neighbouring work-items have neighbouring rows
    record = Direct(
        tiling,
        Im2col.of(gemm, Vectors(device, CHANNEL, length)),
        ZeroPoint.of(zero_point, Vectors(device), gemm.dtype),
        Vectors(device, IC, length).view(gemm.flat_weights(), (IC,)),
        XmxUnit(gemm.dtype, (gemm.src.dtype, gemm.weights.dtype), sub_group, width),
        TileStore.of(gemm, SQUARE, splits, width, device),
    )
    return Launch.of(xmx, record, groups, _SUB_GROUPS * sub_group, sub_group=sub_group)
