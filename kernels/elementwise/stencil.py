"""A stream whose inputs are shifted views of the same memory, as the slices of a stencil are.

They share one pointer and one set of strides, and their shifts are compiled in.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from gpudnn.kernels.elementwise.gather import Unrolled
from gpudnn.kernels.elementwise.stream import Stream, merged, stream
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Launch, Value, argument, minimum, when
from gpudnn.kernels.language.records import rebuild
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors, View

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


class Shifted(NamedTuple):
    """A CPU goes along the rows as in any stream. Of the views of one row, it prefetches only the last."""

    repeats: Unrolled
    taps: tuple[Tap, ...]

    def store(self, epilogue: Epilogue, first: Place) -> None:
        def view_of(tap: Tap) -> View:
            view = epilogue.inputs[tap.source]
            row = (x for x in self.taps if (x.source, x.shift[:-1]) == (tap.source, tap.shift[:-1]))
            data = view.data + sum(map(view.along, range(len(tap.shift)), tap.shift))
            return view._replace(data=data, is_reread=view.is_reread or tap != max(row))

        self.repeats.store(epilogue._replace(inputs=tuple(map(view_of, self.taps))), first)


class Column(NamedTuple):
    """A GPU's work-item takes a few rows, and loads each element once. So it has registers for enough of them."""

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


def _taps(output: Output, addresses: Addresses) -> tuple[list[int], tuple[Tap, ...]]:
    """The positions of the inputs that remain, and a tap for each of them all."""
    kept, taps = list[int](), list[Tap]()
    for position, operand in enumerate(output.inputs):
        shifts = (_shift(operand, output.inputs[n], addresses) for n in kept)
        taps.append(next((Tap(n, x) for n, x in enumerate(shifts) if x), Tap(len(kept), (0,) * operand.rank)))
        kept += [position] if taps[-1].source == len(kept) else []
    return kept, tuple(taps)


def _in_columns(output: Output, kept: list[int], taps: tuple[Tap, ...], device: Device) -> Launch | None:
    (along, across, *_), sources = output.dst.order(), tuple(output.inputs[n] for n in kept)

    def fits(count: int) -> bool:
        loads = {tap.moved(across, row) for tap in taps for row in range(count)}
        words = sum(-(-sources[tap.source].dtype.bits // 32) for tap in loads)
        return words <= _MOST_WORDS and count * len(output.steps) <= _MOST_STEPS

    count = next((count for count in (8, 6, 4, 3) if fits(count)), 2)
    is_vectorized = all(widest(device, along, output.tensors).access(x) in ("vector", "splat") for x in output.tensors)
    if output.dst.shape[across] < 4 * count or is_vectorized:
        return None
    grid = schedule(output.dst, vectors := Vectors(device, along), steps={across: count})
    repeats = Column(across, count, argument(output.dst.shape[across]), taps)
    return grid.launch(stream, Stream(grid.sweep, replace(output, inputs=sources).epilogue(vectors), repeats))


def launch(plain: Launch, output: Output, addresses: Addresses, device: Device) -> Launch | None:
    """In place of the `plain` launch for `output`, if that has anything to gain."""
    output = merged(output)
    are_plain = all(x.is_plain(axis) and x.dtype.bits > 4 for x in output.tensors for axis in range(x.rank))
    if plain.kernel.body is not stream or not are_plain:
        return None
    kept, taps = _taps(output, addresses)
    if len(kept) == len(taps):
        return None
    if device.is_gpu:
        is_large = output.dst.rank > 1 and output.dst.size >= _LEAST_ELEMENTS
        return _in_columns(output, kept, taps, device) if is_large else None
    sweep, epilogue, repeats = rebuild(plain.kernel.structure, iter(plain.arguments))
    epilogue = epilogue._replace(inputs=tuple(epilogue.inputs[n] for n in kept))
    return Launch.of(stream, Stream(sweep, epilogue, Shifted(repeats, taps)), plain.groups)
