"""What the kernels share that read a source at other positions than they write: pad, take and resize."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.language import Index, Lanes, Value, argument, index, minimum, select, vector, when
from gpudnn.kernels.language.target import builder
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Schedule, merged_axes, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors, View

from gpudnn.descriptors.device import Device

_FEW_CHANNELS = 12  # up to which a CPU's vector covers several pixels
_BYTES_IN_FLIGHT = 32  # that a GPU's work-item should load before it stores, to hide the latency of memory


def gather(view: View, place: Place, positions: Value) -> Value:
    """The elements at `positions` along the place's axis. Each must exist, even that of a lane that does not."""
    single = view._replace(access="scattered")
    places = (place.at_position(place.axis, index(position)) for position in positions.lanes())
    return vector([single.load(each._replace(lanes=Lanes())) for each in places])


def permute(window: Sequence[Value], picks: Value) -> Value:
    """The lanes `picks` of vectors laid end to end. LLVM makes one instruction of each vector's extractions."""
    width, lanes = picks.width, (picks & picks.width - 1).lanes()
    picked = [vector([Value(builder().extract_element(x.ir, lane.ir), x.dtype) for lane in lanes]) for x in window]
    result = picked[0]
    for number, later in enumerate(picked[1:], 1):
        result = select(picks >= number * width, later, result)
    return result


class Repeats(NamedTuple):
    """A work-item takes `count` places along `axis`, and loads for all of them before it stores any."""

    axis: int = 0
    count: int = 1  # type: ignore[assignment]
    size: Index = 0

    def store(self, epilogue: Epilogue, place: Place, compute: Callable[[Place], Value]) -> None:
        first = place.at[self.axis]
        later = [place.at_position(self.axis, minimum(first + k, self.size - 1)) for k in range(1, self.count)]
        stores = [partial(epilogue.store, each, compute(each), epilogue.load(each)) for each in (place, *later)]
        for k, store in enumerate(stores):
            when(k == 0 or first + k < self.size, store)


class Walk(NamedTuple):
    """How a gathering kernel goes over its destination."""

    vectors: Vectors
    grid: Schedule
    repeats: Repeats


def walk(dst: Operand, src: Operand, moved: Collection[int], device: Device, loads: int = 1) -> Walk:
    """The source's positions differ from the destination's along the `moved` axes. An element takes some `loads`."""
    axis, *others = dst.order()
    widest_vector = min(16, power_of_two_above(dst.shape[axis]))
    if device.is_gpu and axis in moved:  # work-items load element by element, so neighbours should read neighbours
        widest_vector = min(widest_vector, max(32 // src.dtype.bits, 1))
    streams = [dst] if axis in moved else [dst, src]
    vectors = widest(device, axis, streams, widest_vector)._replace(may_bypass_cache=True)
    count = min(_BYTES_IN_FLIGHT // src.dtype.nbytes(vectors.width), 4, 32 // loads) if device.is_gpu else 1
    roomy = sorted((a for a in others if dst.shape[a] >= 4 * count and dst.is_plain(a)), key=lambda a: a in moved)
    repeats = Repeats(roomy[0], count, argument(dst.shape[roomy[0]])) if roomy and count > 1 else Repeats(axis)
    steps = {repeats.axis: count} if repeats.count > 1 else {}
    return Walk(vectors, schedule(dst, vectors, steps=steps, work=1 + loads), repeats)


def arrangement(
    operands: Sequence[Operand], moved: Sequence[int], device: Device, channels: int | None = None
) -> list[list[int]]:
    """Groups of axes that are as good as one: first a group for each `moved` axis, and then those of the others.

    A moved axis takes in the axes that vary faster if they hold at most so many `channels`, as a pixel's colours do.
    """
    groups = [[axis] for axis in moved] + merged_axes(operands, moved)
    dst = operands[0].arranged(*groups)
    fastest, second, *_ = *dst.order(), 0
    channels = (0 if device.is_gpu else _FEW_CHANNELS) if channels is None else channels
    if second < len(moved) <= fastest and dst.shape[fastest] <= channels:
        joined = groups[second] + groups[fastest]
        if all(x.arranged(joined).is_plain(0) for x in operands):
            groups[second], groups[fastest] = joined, []
    return [group for group in groups if group] or [[]]
