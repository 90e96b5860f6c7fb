"""`View`: a tensor as a kernel sees it. Every load and store of a logical index goes through here."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Truth,
    Value,
    all_of,
    argument,
    buffer,
    constant,
    current_target,
    divisor,
    either,
    index,
    maximum,
    minimum,
    prefetch,
    select,
    shuffle,
    vector,
    when,
)
from gpudnn.kernels.layout.operand import Axis, Operand

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, s8, u8

# How the lanes of a vector lie in memory: side by side, all on one element, evenly spaced, or anyhow.
Access = Literal["vector", "splat", "strided", "scattered"]
_UNCACHED_BYTES = 12 << 20  # a result this large, beside its inputs, would not stay in a CPU's cache anyway
BYTES_AHEAD = 2048  # that a stream prefetches: a processor's own prefetcher stops at the end of every page
SECTOR_BYTES = 32  # the least that a GPU's cache fetches
MOST_INTERLEAVED = 4  # the longest stride at which a CPU picks elements from whole vectors, rather than one by one
Digits = tuple[tuple[Any, Any], ...]


class Place(NamedTuple):
    """Which elements a vector holds: the one `at` an index, and its successors along `axis`."""

    at: tuple[Index, ...]
    axis: int = 0
    lanes: Lanes = Lanes()

    def moved(self, axis: int, by: Index) -> Place:
        return self.at_position(axis, self.at[axis] + by)

    def at_position(self, axis: int, position: Index) -> Place:
        return self._replace(at=(*self.at[:axis], position, *self.at[axis + 1 :]))


class Vectors(NamedTuple):
    """What a plan knows of a kernel's vectors: their axis and width, and a number that divides their first index."""

    device: Device
    axis: int = 0
    width: int = 1
    multiple: int | None = None  # by default, the width
    may_bypass_cache: bool = False
    aligned_in: Operand | None = None  # if they start wherever this tensor's memory is aligned, at any index

    def access(self, operand: Operand) -> Access:
        if self.width == 1:
            return "scattered"
        (extent, stride, _), width = operand.axes[self.axis][0], self.width
        starts_evenly = (self.multiple or width) % width == 0 and not self.aligned_in
        if not (operand.is_plain(self.axis) or (starts_evenly and extent % width == 0)):
            return "scattered"
        if self.aligned_in and _offsets(operand) == _offsets(self.aligned_in) and operand.dtype.bits > 4:
            return "vector"
        if stride == 1:
            must_align = self.device.is_gpu or operand.dtype.bits == 4
            unit = 2 if operand.dtype.bits == 4 else min(width, 128 // operand.dtype.bits)
            is_aligned = starts_evenly and operand.alignment(self.axis) % unit == 0
            return "vector" if is_aligned or not must_align else "strided"
        return "splat" if stride == 0 else "strided" if isinstance(stride, int) else "scattered"

    def view(self, operand: Operand, constant_axes: Collection[int] = (), is_written: bool = False) -> View:
        """Blocks, the smallest strides, and all of `constant_axes` are compiled in. The rest are arguments."""
        axes = tuple(_digits(digits, axis in constant_axes, self.device) for axis, digits in enumerate(operand.axes))
        access, stored = self.access(operand), u8 if operand.dtype.bits == 4 else operand.dtype
        if access == "strided" and not self.device.is_gpu and 1 < operand.stride(self.axis) <= MOST_INTERLEAVED:
            (extent, _), *outer = axes[self.axis]
            axes = (*axes[: self.axis], ((extent, operand.stride(self.axis)), *outer), *axes[self.axis + 1 :])
        if (repeats := self._repeats(operand)) > 1:
            axes = (*axes[: self.axis], ((repeats, 0), (0, 1)), *axes[self.axis + 1 :])
        alignment = min(16, stored.nbytes(self.width if access == "vector" else 1)) if self.device.is_gpu else 1
        data = buffer(operand.name, stored, operand.reach, alignment, is_written)
        start = 0 if operand.start is None else argument(operand.start)
        is_reread = operand.is_broadcast and not self.device.is_gpu
        first = operand.axes[self.axis][0] if self.width > 1 and access == "scattered" else None
        is_stepped = bool(first and first.stride == 0 and first.extent >= self.width and self.device.is_gpu)
        return View(
            data, operand.dtype, start, axes, access, repeats=repeats, is_reread=is_reread, is_stepped=is_stepped
        )

    def _repeats(self, operand: Operand) -> int:
        if self.width == 1 or self.device.is_gpu or operand.dtype.bits == 4 or (self.multiple or 0) % self.width:
            return 1
        (count, stride, _), *outer = operand.axes[self.axis]
        return count if stride == 0 and [digit.stride for digit in outer] == [1] and self.width % count == 0 else 1

    def target(self, operand: Operand, constant_axes: Collection[int] = ()) -> View:
        """A view to store through."""
        view = self.view(operand, constant_axes, is_written=True)
        if operand.dtype.bits == 4:
            return view if view.access == "vector" else view._replace(parity=argument(EachParity()))
        size = operand.size if operand.start is None else operand.reach  # other launches write the rest of a slice
        is_huge = operand.dtype.nbytes(size) >= _UNCACHED_BYTES and not self.device.is_gpu
        is_wide = view.access == "vector" and self.width * operand.dtype.bits >= 256
        # Only aligned vectors can bypass the cache, and a line that takes both kinds of store is several times slower.
        is_aligned = is_wide and operand.alignment(self.axis) % self.width == 0
        return view._replace(bypasses_cache=self.may_bypass_cache and is_huge and is_aligned)


def _offsets(operand: Operand) -> Any:
    """All that decides where its elements lie."""
    return (
        operand.start or 0,
        operand.skew,
        [x for x, size in zip(operand.axes, operand.shape, strict=True) if size > 1],
    )


class EachParity(int):
    """An argument that asks for two launches, one with 0 and one with 1."""


def _digits(axis: Axis, is_constant: bool, device: Device) -> Digits:
    def spelt(number: int, is_fixed: bool) -> Index:
        return number if is_fixed or is_constant else argument(number)

    return tuple(
        (
            0 if position == len(axis) - 1 else extent if is_block or is_constant else divisor(extent, device.is_gpu),
            spelt(stride, is_block or stride in (0, 1))
            if isinstance(stride, int)
            else _digits(stride, is_constant, device),
        )
        for position, (extent, stride, is_block) in enumerate(axis)
    )


def _offset(position: Index, digits: Digits) -> Index:
    total: Index = 0
    for number, (extent, stride) in enumerate(digits, 1):
        position, digit = divmod(position, extent) if number < len(digits) else (0, position)
        total += _offset(digit, stride) if isinstance(stride, tuple) else digit * stride
    return total


class View(NamedTuple):
    data: Pointer
    dtype: DataType
    start: Index
    axes: tuple[Digits, ...]
    access: Access
    # Where two work-items could write the halves of one byte, each launch writes only the even or the odd elements.
    parity: Index | None = None
    bypasses_cache: bool = False
    repeats: int = 1  # neighbouring lanes that hold one element, where the elements are neighbours too
    is_reread: bool = False  # whether it is broadcast, and so comes from the cache
    is_stepped: bool = False  # whether scattered lanes all lie on one element, or on that and then on another

    def offset(self, at: Sequence[Index]) -> Index:
        return sum(map(_offset, at, self.axes), self.start)

    def along(self, axis: int, position: Index) -> Index:
        """The part of an offset that one axis contributes."""
        return _offset(position, self.axes[axis])

    def load(self, place: Place, step: Index = 1) -> Value:
        """The stored values at `place`, whose lanes are `step` elements apart. Missing lanes hold anything."""
        lanes, offset = place.lanes, self.offset(place.at)
        if self.access == "splat":
            return Lanes(1, lanes.stop).gather(lambda _: self._element(offset), self.dtype).spread(lanes.width)
        if self.repeats > 1 and isinstance(step, int) and step == 1:
            stop = None if lanes.stop is None else maximum(lanes.stop + self.repeats - 1, 0) // self.repeats
            distinct = self.data.load(offset, Lanes(lanes.width // self.repeats, stop))
            return shuffle([distinct], (lane // self.repeats for lane in range(lanes.width)))
        if self.is_stepped and lanes.start is lanes.only_if is None and isinstance(step, int) and step == 1:
            return self._load_steps(place)
        is_interleaved = self.access == "strided" and not current_target().device.is_gpu
        gap = step if self.access == "vector" else step * self.axes[place.axis][0][1] if is_interleaved else None
        if self.dtype.bits > 4 and isinstance(gap, int) and 0 < gap <= MOST_INTERLEAVED:
            if gap > 1 and lanes.stop is not None and len(self.axes[place.axis]) > 1:
                # The axis goes on elsewhere in memory, so the gap after the last lane may lie outside the tensor.
                lanes = lanes._replace(stop=minimum(lanes.stop, lanes.width))
            return _load_every(self.data + offset, lanes, gap)

        def load(lane: int) -> Value:
            return self._element(self._lane_offset(place, offset, lane * step))

        every_lane = partial(Lanes(lanes.width).gather, load, self.dtype)
        return either(lanes.is_whole(), every_lane, partial(lanes.gather, load, self.dtype))

    def _load_steps(self, place: Place) -> Value:
        (width, stop, *_), extent = place.lanes, self.axes[place.axis][0][0]
        ends = place, place.moved(place.axis, width - 1 if stop is None else minimum(stop, width) - 1)
        zero, exists = partial(constant, 0, self.dtype), stop is None or stop > 0
        first, last = (either(exists, partial(self._element, self.offset(end.at)), zero) for end in ends)
        left = getattr(extent, "value", extent) - divmod(place.at[place.axis], extent)[1]
        return vector([first, *(select(lane < left, first, last) for lane in range(1, width))])

    def prefetch(self, place: Place, bytes_ahead: Index = 0, level: int = 1) -> None:
        if self.access == "vector" and self.dtype.bits > 4 and not self.bypasses_cache:
            prefetch((self.data + self.offset(place.at)).view(u8) + bytes_ahead, level)

    def store(self, place: Place, value: Value) -> None:
        lanes, offset = place.lanes, self.offset(place.at)
        if self.access == "vector":
            if self.dtype.bits == 4:
                return _store_nibbles(self.data, offset, value, lanes)
            return self.data.store(offset, value, lanes, self.bypasses_cache)

        def store(lane: int) -> None:
            at = self._lane_offset(place, offset, lane)
            if self.parity is None:
                self.data.store(at, value[lane])
            else:
                is_high = index(at) & 1 == 1
                when(
                    index(at) & 1 == self.parity,
                    lambda: _store_byte(self.data, at, [value[lane]] * 2, ~is_high, is_high),
                )

        either(lanes.is_whole(), partial(Lanes(lanes.width).each, store), partial(lanes.each, store))

    def _lane_offset(self, place: Place, first: Index, distance: Index) -> Index:
        if self.access == "scattered":
            return self.offset(place.moved(place.axis, distance).at)
        return first + distance * self.axes[place.axis][0][1]

    def _element(self, offset: Index) -> Value:
        if self.dtype.bits > 4:
            return self.data.load(offset)
        byte = self.data.load(offset >> 1)
        topmost = select(index(offset) & 1 == 1, byte, byte << 4)
        return (topmost.view(s8 if self.dtype.kind == "signed" else u8) >> 4).view(self.dtype)


def _load_every(first: Pointer, lanes: Lanes, step: int) -> Value:
    """Every `step`th element, picked from whole vectors."""
    width = lanes.width
    if step == 1:
        return first.load(0, lanes)
    start = None if lanes.start is None else lanes.start * step
    stop = ((width if lanes.stop is None else lanes.stop) - 1) * step + 1
    parts = [
        first.load(skipped, lanes._replace(stop=stop - skipped, start=None if start is None else start - skipped))
        for skipped in range(0, step * width, width)
    ]
    return shuffle(parts, range(0, step * width, step))


def _store_nibbles(data: Pointer, offset: Index, value: Value, lanes: Lanes) -> None:
    for low in range(0, lanes.width, 2):
        has_low, has_high = lanes.has(low), lanes.has(low + 1)
        store = partial(_store_byte, data, offset + low, [value[low], value[low + 1]], has_low, has_high)
        when(has_low | has_high if isinstance(has_low, Value) else has_low or has_high, store)


def _store_byte(data: Pointer, offset: Index, nibbles: Sequence[Value], has_low: Truth, has_high: Truth) -> None:
    """Write one or both halves of the byte that holds element `offset`."""
    old = either(all_of([has_low, has_high]), partial(constant, 0, u8), partial(data.load, offset >> 1))
    low, high = select(has_low, nibbles[0].view(u8), old), select(has_high, nibbles[1].view(u8) << 4, old)
    data.store(offset >> 1, low & 0x0F | high & 0xF0)
