"""What a tuned GEMM kernel asks of its operands, and the copy of a source that does not meet it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Block, Layout
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.gemm.problem import CHANNEL, GROUP, IC, IMAGE, OC, POSITION, SPATIAL, TAP, Gemm
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning.elementwise import packed, staged
from gpudnn.planning.selection import Implementation

Question = Callable[[Gemm, Device], str | None]
FEW_PRODUCTS = 4096  # that the general kernel does in the time that packing weights takes
_SHORT_SUM = 4  # terms. On a GPU, the general kernel waits for memory at each


class SourceFormat(NamedTuple):
    dtype: DataType
    multiple: int = 1  # that each group's channels are padded to


def tiny(gemm: Gemm, device: Device) -> str | None:
    if device.is_gpu and gemm.depth > _SHORT_SUM:
        return None
    products = gemm.groups * gemm.rows * gemm.columns * gemm.depth
    return f"{products} multiplications are too few to pay for its set-up" if products <= FEW_PRODUCTS else None


def simplified(gemm: Gemm, device: Device) -> Gemm:
    """Without pointwise windows. On a GPU a matmul's rows count as positions, so that it can store along them."""
    is_matmul = device.is_gpu and gemm.output.dst.shape[POSITION] == 1 and not gemm.has_fixed_channels
    return (replace(gemm, output=gemm.by_rows()) if is_matmul else gemm).flattened()


def in_place_and_staged(
    kernel: Implementation[Gemm], wants_copy: Question, source_format: Callable[[Gemm, Device], SourceFormat]
) -> tuple[Implementation[Gemm], Implementation[Gemm]]:
    """A tuned kernel on the source as it lies, which it declines if it `wants_copy`, and on a copy in its format."""

    def plan_in_place(plan: Plan, gemm: Gemm) -> None:
        kernel.plan(plan, simplified(gemm, plan.device))

    def plan_staged(plan: Plan, gemm: Gemm) -> None:
        plan_in_place(plan, stage_source(plan, gemm, *source_format(gemm, plan.device)))

    def objection(gemm: Gemm, device: Device) -> str | None:
        return kernel.objection(gemm, device) or wants_copy(gemm, device)

    def needless(gemm: Gemm, device: Device) -> str | None:
        return tiny(gemm, device) or (None if wants_copy(gemm, device) else "the source is fit as it is")

    return (
        Implementation(kernel.name, plan_in_place, objection, tiny),
        Implementation(kernel.name, plan_staged, kernel.objection, needless),
    )


def degenerate(gemm: Gemm) -> str | None:
    return None if gemm.src.size else "the source is empty"


def stage_source(plan: Plan, gemm: Gemm, dtype: DataType, multiple: int) -> Gemm:
    """The problem on a channels-last copy of its source. One in `gemm.dtype` has the zero point taken off."""
    src, zero_point, minus = gemm.src, gemm.zero_point, None
    if dtype is gemm.dtype:
        zero_point, minus = None, gemm.factors[0].zero_point
    # Each group is contiguous where a CPU's thread takes one at a time, or where a pixel of one is under a sector.
    pixels, is_apart = range(IMAGE, src.rank), not plan.device.is_gpu or (gemm.groups > 1 and gemm.channels <= multiple)
    order = (GROUP, *pixels, CHANNEL) if is_apart else (*pixels, GROUP, CHANNEL)
    blocks = (Block(multiple, CHANNEL),) if src.shape[CHANNEL] % multiple else ()
    desc = Desc(src.shape, dtype, Layout(order, blocks))
    copy = staged(plan, src, desc, minus)
    plain = Operand.of(copy.name, Desc(desc.padded_shape, dtype, Layout(order)))
    if gemm.windows and src.shape[IMAGE] == 1:  # give a lone image a batch's stride, to share its kernel
        image = (Digit(1, plain.shape[SPATIAL] * plain.stride(SPATIAL)),)
        plain = replace(plain, axes=(*plain.axes[:IMAGE], image, *plain.axes[SPATIAL:]))
    return replace(gemm, src=replace(plain, shape=src.shape), zero_point=zero_point)


def panels(shape: Shape, dtype: DataType, columns: int, pack: int) -> Desc:
    """Weights in blocks of `columns`, each in the order of the reduction, `pack` channels to a word."""
    blocks = tuple(block for block in (Block(columns, OC), Block(pack, IC)) if block.size > 1)
    return Desc(shape, dtype, Layout((GROUP, OC, *range(TAP, len(shape)), IC), blocks))


def pack_weights(plan: Plan, gemm: Gemm, dtype: DataType, columns: int, pack: int = 1) -> Gemm:
    return replace(gemm, weights=packed(plan, gemm.weights, panels(gemm.weights.shape, dtype, columns, pack)))
