"""What the kernels share that read a source at other positions than they write: pad, take and resize."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.language import Index, Lanes, Truth, Value, argument, index, minimum, select, shortcut, vector, when
from gpudnn.kernels.language.target import builder
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Schedule, ceil_div, merged_axes, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import BYTES_AHEAD, Place, Vectors, View

from gpudnn.descriptors.device import Device

FEW_CHANNELS = 12  # up to which a CPU's vector covers several pixels
_MOST_LOADS = 32  # for all the repeats of a place
_BYTES_IN_FLIGHT = 32  # that a GPU's work-item should load before it stores, to hide the latency of memory


def gather(view: View, place: Place, positions: Value) -> Value:
    """The elements at `positions` along the place's axis. Each must exist, even that of a lane that does not."""
    single = view._replace(access="scattered")
    places = (place.at_position(place.axis, index(position)) for position in positions.lanes())
    return vector([single.load(each._replace(lanes=Lanes())) for each in places])


def streamed(view: View, place: Place) -> Value:
    """A load from a source that is read in order. AMD's prefetchers ignore the masked loads of short rows."""
    view.prefetch(place, BYTES_AHEAD)
    return view.load(place)


@shortcut
def permute_lanes(x: Value, picks: Value) -> Value:
    """The lanes `picks` of a vector, modulo its width."""
    lanes = (picks & x.width - 1).lanes()
    return vector([Value(builder().extract_element(x.ir, lane.ir), x.dtype) for lane in lanes])


def permute(window: Sequence[Value], picks: Value) -> Value:
    """The lanes `picks` of vectors laid end to end."""
    result = permute_lanes(window[0], picks)
    for number, later in enumerate(window[1:], 1):
        result = select(picks >= number * picks.width, permute_lanes(later, picks), result)
    return result


class Repeats(NamedTuple):
    """`count` places along `axis` are loaded before any is stored. So they share their addressing, and overlap."""

    axis: int = 0
    count: int = 1  # type: ignore[assignment]
    size: Index = 0

    def _nth(self, place: Place, k: int) -> tuple[Place, Truth]:
        """A place that can be loaded, and whether to store it."""
        if k == 0 or self.axis == place.axis:
            width, stop, *_ = place.lanes
            return place.moved(self.axis, k * width)._replace(
                lanes=Lanes(width, stop if stop is None else stop - k * width)
            ), True
        position = place.at[self.axis] + k
        return place.at_position(self.axis, minimum(position, self.size - 1)), position < self.size

    def store(self, epilogue: Epilogue, first: Place, compute: Callable[[Place], Value]) -> None:
        stores = []
        for place, exists in (self._nth(first, k) for k in range(self.count)):
            epilogue.prefetch(place)
            stores.append((exists, partial(epilogue.store, place, compute(place), epilogue.load(place))))
        for exists, store in stores:
            when(exists, store)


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
    most, repeats = min(4, _MOST_LOADS // loads), Repeats()
    if device.is_gpu:
        count = min(_BYTES_IN_FLIGHT // src.dtype.nbytes(vectors.width), most)
        roomy = sorted((a for a in others if dst.shape[a] >= 4 * count and dst.is_plain(a)), key=lambda a: a in moved)
        repeats = Repeats(roomy[0], count, argument(dst.shape[roomy[0]])) if roomy and count > 1 else repeats
    elif axis not in moved and dst.is_plain(axis):
        length = ceil_div(dst.shape[axis], vectors.width)
        repeats = Repeats(axis, max((count for count in range(1, most + 1) if length % count == 0), default=1))
    steps = {repeats.axis: repeats.count * (vectors.width if repeats.axis == axis else 1)}
    return Walk(vectors, schedule(dst, vectors, steps=steps, work=(1 + loads) * repeats.count), repeats)


def arrangement(operands: Sequence[Operand], moved: Sequence[int], channels: int = 0) -> list[list[int]]:
    """Groups of axes that are as good as one: first a group for each `moved` axis, and then those of the others.

    A moved axis takes in the axes that vary faster if they hold at most so many `channels`, as a pixel's colours do.
    """
    groups = [[axis] for axis in moved] + merged_axes(operands, moved)
    dst = operands[0].arranged(*groups)
    fastest, second, *_ = *dst.order(), 0
    if second < len(moved) <= fastest and dst.shape[fastest] <= channels:
        joined = groups[second] + groups[fastest]
        if all(x.arranged(joined).is_plain(0) for x in operands):
            groups[second], groups[fastest] = joined, []
    return [group for group in groups if group] or [[]]
