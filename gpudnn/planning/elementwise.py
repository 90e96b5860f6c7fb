"""The implementations that binary, eltwise and reorder share, and the copies that other primitives make with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.numbers import Known
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType, e8m0, s32
from gpudnn.descriptors.window import Window
from gpudnn.kernels.elementwise import pad, short_rows, stream, transpose, zero_pad
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning.selection import Implementation, choose

_FEW_WEIGHTS = 1 << 14  # for which one slow kernel beats a fast copy and more kernels to clear its padding


def _nothing_crosswise(output: Output, device: Device) -> str | None:
    return None if transpose.crosswise_input(output) else "no input runs along another axis than the destination"


def _sliver(output: Output, device: Device) -> str | None:
    _, *runs = transpose.crosswise_input(output)  # type: ignore[misc]
    read, write = output.dst.arranged(*runs).shape
    if read <= 4 or write <= (4 if device.is_gpu else 1) or read * write < 64:
        return f"a tile would be mostly empty, with runs of {read} and {write} elements"
    return None


def _gaps(output: Output, device: Device) -> str | None:
    dst = output.dst
    if dst.size > 1 and dst.stride(dst.order()[0]) != 1:
        return "no two elements of the destination are neighbours"
    return None


def _broadcasts(output: Output, device: Device) -> str | None:
    if stream.merged(output).dst.rank > 1:
        return "the tensors do not all run through memory in one way, as a broadcast or a padded block does not"
    return _gaps(output, device)


def _plan_stream(plan: Plan, output: Output) -> None:
    output = stream.merged(output)
    plan.add((short_rows if short_rows.suits(output, plan.device) else stream).launch(output, plan.device))


def _plan_transpose(plan: Plan, output: Output) -> None:
    plan.add(transpose.launch(output, plan.device))


IMPLEMENTATIONS: tuple[Implementation[Output], ...] = (
    Implementation("vector", _plan_stream, _broadcasts),
    Implementation("transpose", _plan_transpose, _nothing_crosswise, _sliver),
    Implementation("broadcast", _plan_stream, _gaps),
    Implementation("general", lambda plan, output: plan.add(stream.launch(output, plan.device, widest_vector=1))),
)


def apply(plan: Plan, output: Output) -> None:
    if output.dst.size:
        choose(IMPLEMENTATIONS, output, plan.device).implementation.plan(plan, output)


def _copying(source: Operand, copy: Operand, minus: Operand | int | None) -> Output:
    def difference(builder: Builder) -> int:
        return builder.apply("sub", copy.dtype, builder.tensor(source), integer_node(builder, minus))

    return Output.copying(source, copy) if minus is None else Output(copy).starting_from(difference)


def integer_node(builder: Builder, value: Any) -> int:
    """A tensor, or an integer of 32 bits that the plan passes to the kernel."""
    return builder.tensor(value) if isinstance(value, Operand) else builder.scalar(Known(value, s32))


def staged(plan: Plan, source: Operand, desc: Desc, minus: Operand | int | None = None) -> Operand:
    """A copy in scratch memory, with `minus` taken off."""
    if minus is None and (source, desc) in plan.copies:
        return plan.copies[source, desc]
    runs_alike = source.order()[0] == Operand.of("", desc).order()[0] and desc.dtype.bits > 4
    if plan.device.is_gpu and desc.padded_shape != desc.shape and runs_alike and minus is None:
        copy = padded(plan, source, desc, [0] * desc.rank)  # one launch for the two below
    else:
        copy = plan.temporary(desc)
        apply(plan, _copying(source, copy, minus))
        plan.add(*zero_pad.launches(copy.name, desc, plan.device))
    if minus is None:
        plan.copies[source, desc] = copy
    return copy


def padded(
    plan: Plan,
    source: Operand,
    desc: Desc,
    starts: Sequence[int | Window],
    mode: str = "zeros",
    fill: Operand | int = 0,
) -> Operand:
    """A copy in scratch memory, in which the source lies as `pad.launch` says."""
    copy = plan.temporary(desc)
    if desc.size:
        plan.add(pad.launch(source, replace(copy, shape=desc.padded_shape), starts, plan.device, mode, fill))
    return copy


def with_padding(
    plan: Plan, src: Operand, windows: Sequence[Window], dtype: DataType, layout: Layout, mode: str = "zeros"
) -> tuple[Operand, tuple[Window, ...]]:
    """A copy of (batch, channel, *spatial) that holds all that the windows read, and the windows over that copy."""
    inside = tuple(map(pad.over_copy, windows))
    desc = Desc((*src.shape[:2], *(window.size for window in inside)), dtype, layout)
    is_whole = all(x == window.on_padded() for x, window in zip(inside, windows, strict=True))
    if plan.device.is_gpu or not (is_whole and src.size and desc.size) or src.dtype is e8m0:  # which has no zero
        return padded(plan, src, desc, (0, 0, *windows), mode), inside
    copy, before = plan.temporary(desc), (0, 0, *(window.before for window in windows))
    plan.add(pad.launch_padding(pad.Padding(src, before, mode, Known(0, s32), Output(copy)), plan.device))
    return copy, inside


def _has_ragged_words(desc: Desc) -> bool:
    """Whether it packs an axis into 32-bit words that the axis does not fill, which no kernel copies fast."""
    word = desc.layout.blocks[-1]
    return word.size * desc.dtype.bits == 32 and desc.shape[word.axis] % word.size != 0


def packed(plan: Plan, weights: Operand, desc: Desc) -> Operand:
    """The weights in the type and layout of `desc`: as they are, as the caller will supply them, or else as a copy."""
    wanted = Operand.of(weights.name, desc)
    if weights.name in plan.free:
        plan.chosen[weights.name] = desc
        return wanted
    axes = zip(weights.shape, weights.axes, wanted.axes, strict=True)
    if (
        weights.dtype is desc.dtype
        and weights.start is None
        and all(a == b or size == len(a) == len(b) == 1 for size, a, b in axes)
    ):
        return wanted
    if desc.padded_shape != desc.shape and (desc.size <= _FEW_WEIGHTS or _has_ragged_words(desc)):
        return padded(plan, weights, desc, [0] * desc.rank)
    return staged(plan, weights, desc)


def unblocked(plan: Plan, operand: Operand, *axes: int) -> Operand:
    """The operand, or a dense copy if any of `axes` is not plain."""
    if all(map(operand.is_plain, axes)):
        return operand
    return staged(plan, operand, Desc(operand.shape, operand.dtype, operand.layout))
