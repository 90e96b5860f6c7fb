"""Picks positions along one axis by a tensor of indices; and finds indices that are out of range."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.elementwise.gather import Repeats, arrangement, gather, walk
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Launch, Pointer, Value, argument, buffer, constant, index, minimum, select, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, merged_axes, schedule, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.branches import any_lane
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import s64, u32, u64


class Taking(NamedTuple):
    """`indices` has one axis, whose size the destination has along `axis`."""

    src: Operand
    indices: Operand
    axis: int
    output: Output


def _position(stored: Value, size: Value) -> Value:
    """A negative index counts from the end. The result is unsigned, so one comparison tells if it is in range."""
    signed = convert(stored, s64)
    return select(signed < 0, signed + size.view(s64), signed).view(u64)


class Take(NamedTuple):
    """Along axis 0."""

    sweep: Sweep
    repeats: Repeats
    src: View
    indices: View
    size: Value
    epilogue: Epilogue

    def _value(self, place: Place) -> Value:
        """An index that is out of range reads the last element, never a stray address."""
        listed = Place(place.at[:1], 0, place.lanes) if place.axis == 0 else Place(place.at[:1])
        position = minimum(_position(self.indices.load(listed), self.size), self.size - 1)
        return (
            gather(self.src, place, position)
            if place.axis == 0
            else self.src.load(place.at_position(0, index(position)))
        )

    def copy(self, place: Place) -> None:
        self.repeats.store(self.epilogue, place, self._value)


def take(p: Take) -> None:
    for place in p.sweep.places():
        p.copy(place)


def launch(problem: Taking, device: Device) -> Launch:
    src, indices, axis, output = problem
    groups = arrangement([*output.tensors, src], [axis], device, channels=0)
    src, output = src.arranged(*groups), output.arranged(*groups)
    vectors, grid, repeats = walk(output.dst, src, [0], device)
    listed = (vectors if vectors.axis == 0 else vectors._replace(axis=0, width=1)).view(indices)
    record = Take(grid.sweep, repeats, vectors.view(src), listed, argument(src.shape[0], u64), output.epilogue(vectors))
    return grid.launch(take, record)


class FindStrays(NamedTuple):
    sweep: Sweep
    indices: View
    size: Value
    flag: Pointer

    def inspect(self, place: Place) -> None:
        is_stray = (_position(self.indices.load(place), self.size) >= self.size) & place.lanes.mask()
        when(any_lane(is_stray), lambda: self.flag.store(0, constant(1, u32)))


def find_strays(p: FindStrays) -> None:
    for place in p.sweep.places():
        p.inspect(place)


def launch_check(indices: Operand, size: int, flag: str, device: Device) -> Launch:
    """Sets the u32 called `flag` if an index lies outside an axis of this size."""
    indices = indices.arranged(*merged_axes([indices]))
    vectors = widest(device, indices.order()[0], [indices])
    grid = schedule(indices, vectors)
    record = FindStrays(grid.sweep, vectors.view(indices), argument(size, u64), buffer(flag, u32, 1, is_written=True))
    return grid.launch(find_strays, record)
