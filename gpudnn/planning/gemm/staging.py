"""What a tuned GEMM kernel asks of its operands, and the copy of a source that does not meet it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Block, Layout
from gpudnn.descriptors.types import DataType, s8, s32, s64, u8
from gpudnn.kernels.epilogue.output import Link
from gpudnn.kernels.gemm.problem import CHANNEL, GROUP, IC, IMAGE, OC, SPATIAL, TAP, Gemm
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.math.ops import OPS
from gpudnn.kernels.plan import Plan
from gpudnn.planning.elementwise import packed, staged


class SourceFormat(NamedTuple):
    dtype: DataType
    multiple: int = 1  # that each group's channels are padded to


class Tuned(NamedTuple):
    name: str
    plan: Callable[[Plan, Gemm], None]
    objection: Callable[[Gemm, Device], str | None]  # that no copy would overcome
    wants_copy: Callable[[Gemm, Device], str | None]
    source_format: Callable[[Gemm, Device], SourceFormat]


def degenerate(gemm: Gemm) -> str | None:
    if not gemm.src.size:
        return "the source is empty"
    return f"sums of {gemm.depth} products could overflow 32 bits" if gemm.dtype is s64 else None


def byte_type(dtype: DataType) -> DataType:
    """The type of byte that holds a small integer type. Unsigned nibbles fit either, and signed weights are faster."""
    return u8 if dtype is u8 else s8


def multiplies_bytes(gemm: Gemm) -> bool:
    """Whether the operands are small integers, and one zero point that fits a byte serves the whole source."""
    stored, zero_point = byte_type(gemm.src.dtype), gemm.zero_point
    if isinstance(zero_point, Operand):
        is_single = all(size == 1 or not zero_point.stride(axis) for axis, size in enumerate(zero_point.shape))
        return gemm.dtype is s32 and zero_point.dtype is stored and is_single
    return gemm.dtype is s32 and stored.lowest <= (zero_point or 0) <= stored.highest


def stage_source(plan: Plan, gemm: Gemm, dtype: DataType, multiple: int) -> Gemm:
    """The problem on a channels-last copy of its source. A copy in the sums' type has the zero point taken off."""
    src, zero_point, links = gemm.src, gemm.zero_point, []
    if zero_point is not None and dtype is gemm.dtype:
        spread = zero_point.arranged(0, 1, *[()] * (src.rank - 2)) if isinstance(zero_point, Operand) else zero_point
        zero_point, links = None, [Link(OPS["sub"], (spread,), False)]
    pixels = range(IMAGE, src.rank)  # a CPU thread works through one group at a time, so that stays together
    order = (*pixels, GROUP, CHANNEL) if plan.device.is_gpu else (GROUP, *pixels, CHANNEL)
    blocks = (Block(multiple, CHANNEL),) if src.shape[CHANNEL] % multiple else ()
    desc = Desc(src.shape, dtype, Layout(order, blocks))
    copy = staged(plan, src, desc, *links)
    plain = Operand.of(copy.name, Desc(desc.padded_shape, dtype, Layout(order)))
    if gemm.windows and src.shape[IMAGE] == 1:  # any stride is right, and this one needs no kernel of its own
        image = (Digit(1, plain.shape[SPATIAL] * plain.stride(SPATIAL)),)
        plain = replace(plain, axes=(*plain.axes[:IMAGE], image, *plain.axes[SPATIAL:]))
    return replace(gemm, src=replace(plain, shape=src.shape), zero_point=zero_point)


def pack_weights(plan: Plan, gemm: Gemm, dtype: DataType, columns: int, pack: int = 1) -> Gemm:
    """The problem on weights in blocks of `columns`, each in the order of the reduction, `pack` channels to a word."""
    order = (GROUP, OC, *range(TAP, gemm.weights.rank), IC)
    blocks = tuple(block for block in (Block(columns, OC), Block(pack, IC)) if block.size > 1)
    return replace(gemm, weights=packed(plan, gemm.weights, Desc(gemm.weights.shape, dtype, Layout(order, blocks))))
