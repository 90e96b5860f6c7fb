"""What the kernels share that read a source at other positions than they write: pad, take and resize."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Span,
    Truth,
    Value,
    argument,
    each,
    either,
    index,
    minimum,
    permute_lanes,
    select,
    vector,
    when,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Schedule, ceil_div, merged_axes, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import BYTES_AHEAD, Place, Vectors, View

from gpudnn.descriptors.device import Device

FEW_CHANNELS = 12  # up to which a CPU's vector covers several pixels
_MOST_LOADS = 32  # for all the repeats of a place
_BYTES_IN_FLIGHT = 32  # that a GPU's work-item should load before it stores, to hide the latency of memory
_LEAST_REPEATED = 1 << 19  # vectors, below which a GPU is short of work-items rather than of loads in flight
_SHORTEST_PART = 32  # vectors


def gather(view: View, place: Place, positions: Value) -> Value:
    """The elements at `positions` along the place's axis. Each must exist, even that of a lane that does not."""
    single = view._replace(access="scattered")
    places = (place.at_position(place.axis, index(position)) for position in positions.lanes())
    return vector([single.load(place._replace(lanes=Lanes())) for place in places])


def streamed(view: View, place: Place) -> Value:
    """A load from a source that is read in order. AMD's prefetchers ignore the masked loads of short rows."""
    view.prefetch(place, BYTES_AHEAD)
    return view.load(place)


def permute(window: Sequence[Value], picks: Value) -> Value:
    """The lanes `picks` of vectors laid end to end."""
    result = permute_lanes(window[0], picks)
    for number, later in enumerate(window[1:], 1):
        result = select(picks >= number * picks.width, permute_lanes(later, picks), result)
    return result


Compute = Callable[[Place], Value | None]


def _store_all(epilogue: Epilogue, places: Sequence[tuple[Place, Truth]], compute: Compute) -> None:
    """All are loaded before any is stored. So they share their addressing, and overlap."""
    stores = [
        (exists, partial(epilogue.store, place, compute(place), epilogue.load(place))) for place, exists in places
    ]
    for exists, store in stores:
        when(exists, store)


class Repeats(NamedTuple):
    """A GPU's work-item takes `count` places along an axis, to keep enough bytes in flight."""

    axis: int = 0
    count: int = 1  # type: ignore[assignment]
    size: Index = 0  # of that axis
    spacing: Index = 1

    def store(self, epilogue: Epilogue, first: Place, compute: Compute = lambda place: None) -> None:
        last = self.size - (first.lanes.width if first.axis == self.axis else 1)
        positions = [first.at[self.axis] + k * self.spacing for k in range(1, self.count)]
        later = [(first.at_position(self.axis, minimum(x, last)), x <= last) for x in positions]
        _store_all(epilogue, [(first, True), *later], compute)


class Unrolled(NamedTuple):
    """A CPU takes `count` vectors in a row, with one test for the end of the row and one prefetch for each line."""

    count: int = 1  # type: ignore[assignment]
    joined: int = 1  # vectors of a narrow type that together fill a register, and may be taken as one

    @staticmethod
    def of(tensors: Sequence[Operand], vectors: Vectors, most: int) -> Unrolled:
        """The first tensor is the destination. A short row gets a count that divides it."""
        axis, nbytes = vectors.axis, max(x.dtype.nbytes(vectors.width) for x in tensors)
        whole = tensors[0].shape[axis] // vectors.width if tensors[0].is_plain(axis) else 0
        most = 8 if most > 1 and nbytes < 64 else most
        counts = [
            count for count in (2, 4, 8) if count <= min(most, whole) and (whole % count == 0 or whole > 3 * count)
        ]
        count = max(counts, default=1)
        may_join = all(x.is_plain(axis) and x.stride(axis) in (0, 1) and x.dtype.bits > 4 for x in tensors)
        return Unrolled(count, min(max(64 // nbytes, 1), count) if may_join else 1)

    def _joins(self, epilogue: Epilogue, axis: int) -> bool:
        """LLVM computes integers in their own width, where it can. Floats would take several registers anyway."""
        views = epilogue.dst, *epilogue.inputs, *epilogue.more_dsts
        are_plain = all(len(x.axes[axis]) == 1 and x.access in ("vector", "splat") and x.dtype.bits > 4 for x in views)
        return are_plain and not any(step.dtype is None or step.dtype.is_float for step in epilogue.steps)

    def store(self, epilogue: Epilogue, first: Place, compute: Compute = lambda place: None) -> None:
        width, stop = cast(tuple[int, Any], first.lanes[:2])

        def vector_at(distance: Index, lanes: Lanes) -> tuple[Place, Truth]:
            return first.moved(first.axis, distance)._replace(lanes=lanes), True

        def unrolled() -> None:
            wide = width * (self.joined if self._joins(epilogue, first.axis) else 1)
            _store_all(epilogue, [vector_at(at, Lanes(wide)) for at in range(0, self.count * width, wide)], compute)

        def one(distance: Index) -> None:
            _store_all(epilogue, [vector_at(distance, Lanes(width, stop - distance))], compute)

        epilogue.prefetch(first, self.count * width)
        if self.count == 1:
            return _store_all(epilogue, [(first, True)], compute)
        either(stop is None or stop >= self.count * width, unrolled, lambda: each(Span(0, stop, width), one))


class Walk(NamedTuple):
    """How a gathering kernel goes over its destination."""

    vectors: Vectors
    grid: Schedule
    repeats: Repeats | Unrolled


def doubled(device: Device) -> Device:
    """AVX2 takes two registers at a time, which hides the latency of a long chain and fills one with narrow types."""
    return replace(device, vector_bytes=64) if device.vector_bytes == 32 and not device.is_gpu else device


def walk(dst: Operand, src: Operand, moved: Collection[int], device: Device, loads: int = 1) -> Walk:
    """The source's positions differ from the destination's along the `moved` axes. An element takes some `loads`."""
    axis = dst.order()[0]
    device = doubled(device) if axis not in moved and dst.shape[axis] > 8 else device
    widest_vector = min(16, power_of_two_above(dst.shape[axis]))
    if device.is_gpu and axis in moved:  # work-items load element by element, so neighbours should read neighbours
        is_stretched = 2 * dst.shape[axis] >= 3 * src.shape[axis]  # so that a vector's lanes share their elements
        widest_vector = min(widest_vector, max(32 // src.dtype.bits, 4 if is_stretched else 1))
    streams = [dst] if axis in moved else [dst, src]
    vectors = widest(device, axis, streams, widest_vector)._replace(may_bypass_cache=True)
    return repeated_walk(dst, vectors, [src], moved, loads)


def repeated_walk(
    dst: Operand, vectors: Vectors, sources: Sequence[Operand], moved: Collection[int], loads: int = 1
) -> Walk:
    """With these vectors."""
    axis, most = dst.order()[0], min(4, _MOST_LOADS // loads)
    if vectors.device.is_gpu:
        nbytes = max(x.dtype.nbytes(vectors.width) for x in sources)
        return gpu_walk(dst, vectors, min(_BYTES_IN_FLIGHT // nbytes, most), moved)
    run = Unrolled() if axis in moved else Unrolled.of([dst, *sources], vectors, most)
    grid = schedule(dst, vectors, steps={axis: run.count * vectors.width}, work=(1 + loads) * run.count)
    return Walk(vectors, grid, run)


def gpu_walk(dst: Operand, vectors: Vectors, count: int, moved: Collection[int] = ()) -> Walk:
    """Up to `count` places at once. Neighbouring rows share addresses and a stencil's loads; a lone one is cut up."""
    (axis, *others), width = dst.order(), vectors.width
    if count > 1 and dst.size >= _LEAST_REPEATED * width:
        if roomy := [a for a in others if dst.shape[a] >= 4 * count and dst.is_plain(a)]:
            across = min(roomy, key=lambda a: a in moved)
            repeats = Repeats(across, count, argument(dst.shape[across]))
            return Walk(vectors, schedule(dst, vectors, steps={across: count}), repeats)
        part = ceil_div(dst.shape[axis], count * width) * width
        if dst.is_plain(axis) and part >= _SHORTEST_PART * width and dst.shape[axis] % width == 0:
            repeats = Repeats(axis, count, argument(dst.shape[axis]), argument(part))
            return Walk(vectors, schedule(dst.sliced(axis, 0, part), vectors), repeats)
    return Walk(vectors, schedule(dst, vectors), Repeats())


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
