"""Picks positions along one axis by a tensor of indices."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from gpudnn.kernels.elementwise.gather import Repeats, Unrolled, arrangement, gather, permute, walk
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Value,
    argument,
    index,
    minimum,
    select,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div
from gpudnn.kernels.layout.view import BYTES_AHEAD, Place, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import s32, s64, u64

_HELD_VECTORS = (1, 2, 4)
_SPARSEST = 4  # source elements for each that is taken, up to which prefetching all of them pays


class Taking(NamedTuple):
    """`indices` has one axis, whose size the destination has along `axis`."""

    src: Operand
    indices: Operand
    axis: int
    output: Output


def position_of(stored: Value, size: Value) -> Value:
    """A negative index counts from the end. The result is unsigned, so one comparison tells if it is in range."""
    signed = convert(stored, s64)
    return select(signed < 0, signed + size.view(s64), signed).view(u64)


class RowAhead(NamedTuple):
    """A CPU cannot guess where the next row lies, and so prefetches this many rows and bytes further on."""

    rows: Index
    nbytes: Index
    last: Index  # of the indices


class LineAhead(NamedTuple):
    """Where it picks single elements, it prefetches the next line along `axis` in order: some `vectors` at a time."""

    axis: int
    vectors: int


class Take(NamedTuple):
    """Along axis 0."""

    sweep: Sweep
    repeats: Repeats | Unrolled
    src: View
    indices: View
    size: Value
    ahead: RowAhead | LineAhead | None
    epilogue: Epilogue
    held: int  # the vectors that hold a short axis whole, which a CPU permutes in its registers; else 0

    def _positions(self, listed: Place) -> Value:
        """An index that is out of range reads the last element, never a stray address."""
        return minimum(position_of(self.indices.load(listed), self.size), self.size - 1)

    def _row(self, place: Place, number: Index) -> Place:
        return place.at_position(0, index(self._positions(Place((number,)))))

    def _value(self, place: Place) -> Value:
        if isinstance(self.ahead, LineAhead):
            (axis, vectors), width = self.ahead, place.lanes.width
            for k in range(vectors):
                self.src.prefetch(place.moved(axis, 1).at_position(0, place.at[0] * vectors + k * width), level=2)
        if place.axis == 0:
            positions, width = self._positions(place._replace(at=place.at[:1])), place.lanes.width
            if not self.held:
                return gather(self.src, place, positions)
            starts, size = range(0, self.held * width, width), index(self.size)
            line = [self.src.load(place.at_position(0, at)._replace(lanes=Lanes(width, size - at))) for at in starts]
            return permute(line, positions.cast(s32))
        if isinstance(self.ahead, RowAhead):
            rows, nbytes, last = self.ahead
            self.src.prefetch(self._row(place, minimum(place.at[0] + rows, last)), nbytes)
        return self.src.load(self._row(place, place.at[0]))

    def copy(self, place: Place) -> None:
        self.repeats.store(self.epilogue, place, self._value)


def take(p: Take) -> None:
    for place in p.sweep.places():
        p.copy(place)


def launch(problem: Taking, device: Device) -> Launch:
    src, indices, axis, output = problem
    groups = arrangement([*output.tensors, src], [axis])
    src, output = src.arranged(*groups), output.arranged(*groups)
    vectors, grid, repeats = walk(output.dst, src, [0], device)
    listed = (vectors if vectors.axis == 0 else vectors._replace(axis=0, width=1)).view(indices)
    size, ahead = argument(src.shape[0], u64), None if device.is_gpu else _ahead(output.dst, src)
    is_line = not device.is_gpu and vectors.axis == 0 and vectors.width >= 8 and vectors.access(src) == "vector"
    counts = (
        count for count in _HELD_VECTORS if is_line and src.dtype.bits > 4 and src.shape[0] <= count * vectors.width
    )
    record = Take(
        grid.sweep, repeats, vectors.view(src), listed, size, ahead, output.epilogue(vectors), next(counts, 0)
    )
    return grid.launch(take, record)


def _ahead(dst: Operand, src: Operand) -> RowAhead | LineAhead | None:
    order = dst.order()
    if order[0] == 0:
        vectors = ceil_div(src.shape[0], dst.shape[0])
        return LineAhead(order[1], vectors) if dst.size > dst.shape[0] and vectors <= _SPARSEST else None
    row = src.dtype.nbytes(prod(dst.shape[axis] for axis in order[: order.index(0)]))
    rows = ceil_div(BYTES_AHEAD, max(row, 64)) if row <= 8 * BYTES_AHEAD else 0
    return RowAhead(argument(rows), argument(0 if rows else BYTES_AHEAD), argument(dst.shape[0] - 1))
