"""A GPU's stream whose inputs are shifted views of the same memory, as the slices of a stencil are.

A work-item takes a few rows of one column. It loads each element once, however many of its rows and views have it,
which leaves registers for enough rows to keep the memory busy.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from gpudnn.kernels.elementwise.stream import Stream, merged, stream
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Launch, Value, argument, minimum, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors

from gpudnn.descriptors.device import Device

_FARTHEST = 8  # shift along an axis
_LEAST_ELEMENTS = 1 << 20  # below which a GPU is short of work-items rather than of loads in flight
_MOST_WORDS = 44  # that a work-item loads
_MOST_STEPS = 400  # for all of its rows
Shift = tuple[int, ...]
Addresses = Mapping[str, tuple[Hashable, int]]  # for each tensor, the memory that it lies in and its address there


class Tap(NamedTuple):
    """One of the expression's tensors: an input of the epilogue, at a shifted index."""

    source: int
    shift: Shift

    def moved(self, axis: int, by: int) -> Tap:
        return self._replace(shift=(*self.shift[:axis], self.shift[axis] + by, *self.shift[axis + 1 :]))


class Stencil(NamedTuple):
    axis: int  # of the rows
    count: int  # type: ignore[assignment]
    size: Index
    taps: tuple[Tap, ...]

    def store(self, epilogue: Epilogue, first: Place) -> None:
        """The last work-items move back so as to have whole sets of rows, and store only their own."""
        top = first.at_position(self.axis, minimum(first.at[self.axis], self.size - self.count))
        centres = [view.data + view.offset(top.at) for view in epilogue.inputs]

        @cache
        def load(tap: Tap) -> Value:
            view, shift = epilogue.inputs[tap.source], tap.shift
            row = sum(view.along(axis, by) for axis, by in enumerate(shift) if axis != first.axis)
            return (centres[tap.source] + row).load(view.along(first.axis, shift[first.axis]))

        rows = [[load(tap.moved(self.axis, row)) for tap in self.taps] for row in range(self.count)]
        for row, inputs in enumerate(rows):
            place = top.moved(self.axis, row)
            when(place.at[self.axis] >= first.at[self.axis], partial(epilogue.store, place, None, inputs))


def _shift(operand: Operand, source: Operand, addresses: Addresses) -> Shift | None:
    """From an index of `source` to the one at which it has the operand's element."""
    (memory, address), (its_memory, its_address) = addresses[operand.name], addresses[source.name]
    if (memory, operand.axes, operand.dtype) != (its_memory, source.axes, source.dtype):
        return None
    rest, shift = (address - its_address) * 8 // source.dtype.bits, [0] * source.rank
    for axis in (axis for axis in reversed(source.order()) if source.stride(axis)):
        shift[axis] = round(rest / source.stride(axis))
        rest -= shift[axis] * source.stride(axis)
    return tuple(shift) if not rest and max(map(abs, shift)) <= _FARTHEST else None


def launch(output: Output, addresses: Addresses, device: Device) -> Launch | None:
    """None unless it is faster than a plain stream."""
    output = merged(output)
    along, *others = output.dst.order()
    are_plain = all(x.is_plain(axis) and x.dtype.bits > 4 for x in output.tensors for axis in range(x.rank))
    if not (device.is_gpu and others and are_plain and output.dst.size >= _LEAST_ELEMENTS):
        return None
    sources, taps, across = list[Operand](), list[Tap](), others[0]
    for operand in output.inputs:
        shifts = (_shift(operand, source, addresses) for source in sources)
        taps.append(next((Tap(n, x) for n, x in enumerate(shifts) if x), Tap(len(sources), (0,) * operand.rank)))
        sources += [operand] if taps[-1].source == len(sources) else []

    def fits(count: int) -> bool:
        loads = {tap.moved(across, row) for tap in taps for row in range(count)}
        words = sum(-(-sources[tap.source].dtype.bits // 32) for tap in loads)
        return words <= _MOST_WORDS and count * len(output.steps) <= _MOST_STEPS

    count = next((count for count in (8, 6, 4, 3) if fits(count)), 2)
    is_vectorized = all(widest(device, along, output.tensors).access(x) in ("vector", "splat") for x in output.tensors)
    if len(sources) == len(taps) or output.dst.shape[across] < 4 * count or is_vectorized:
        return None
    grid = schedule(output.dst, vectors := Vectors(device, along), steps={across: count})
    repeats = Stencil(across, count, argument(output.dst.shape[across]), tuple(taps))
    return grid.launch(stream, Stream(grid.sweep, replace(output, inputs=tuple(sources)).epilogue(vectors), repeats))
