"""`BoxLoader`: TMA copies one step of an operand into a stage, in the layout that `wgmma` reads."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.tma.matrix import Matrix
from gpudnn.kernels.language import Index, Truth, Value, argument, divisor, minimum, select
from gpudnn.kernels.language.divisor import Divisor
from gpudnn.kernels.layout.sweep import ceil_div

SLAB = 64  # rows of one `wgmma`, and the outer indices in a line of a transposed stage


class Planes(NamedTuple):
    """An index that runs over planes and within each, with gaps so that no box straddles two.

    The planes are a window's taps, with channels in them, or the images of a channels-first tensor.
    """

    length: Index = 0
    pitch: Divisor | None = None  # None if there is only one
    last: Index = 0

    @staticmethod
    def of(count: int, length: int, box: int) -> Planes:
        return Planes(argument(length), divisor(ceil_div(length, box) * box, True), argument(count - 1))

    def locate(self, position: Index) -> tuple[Index, Index]:
        """The plane, and the position in it. Whatever lies past the end falls in the gap after the last."""
        if self.pitch is None:
            return 0, position
        plane = minimum(divmod(position, self.pitch)[0], self.last)
        return plane, position - plane * self.pitch.value

    def without_gaps(self, position: Index) -> Index:
        """A position in a gap counts as the last one before it."""
        plane, within = self.locate(position)
        return position if self.pitch is None else plane * self.length + minimum(within, self.length - 1)


class Edge(NamedTuple):
    """A smaller box for the last tile, since TMA fills a line with zeros several times slower than it copies one.

    The rest of the stage keeps what it held, which only reaches results that are dropped.
    """

    map: Value
    origin: Index
    nbytes: Index


class BoxLoader(NamedTuple):
    """The operand's outer index runs along the tile. A transposed one is contiguous that way."""

    matrix: Matrix
    summed: Planes
    outer: Planes
    size: int  # of the tile
    box: int  # outer indices that one copy takes
    span: int  # of a step, in elements
    step_bytes: int
    is_transposed: bool
    shifts: Index = 1  # of weights: the taps in each plane of `summed`, where the source comes with a halo
    edge: Edge | None = None

    @property
    def maps(self) -> list[Value]:
        return [self.matrix.map, *([self.edge.map] if self.edge else [])]

    def copied_bytes(self, origin: Index) -> Index:
        return select(origin == self.edge.origin, self.edge.nbytes, self.nbytes) if self.edge else self.nbytes

    @property
    def nbytes(self) -> int:
        return self.size * self.step_bytes

    def ends_tap(self, step: Index) -> Truth:
        return self.summed.locate(step * self.span)[1] + self.span >= self.summed.length

    def fetch(self, stage: Index, barrier: Index, group: Index, origin: Index, step: Index, shift: Index = 0) -> None:
        tap, channel = self.summed.locate(step * self.span)
        tap, matrix = tap * self.shifts + shift, self.matrix
        if self.edge:
            matrix = matrix._replace(map=select(origin == self.edge.origin, self.edge.map, matrix.map))
        for first in range(0, self.size, self.box):
            if self.is_transposed:
                (plane, element), line = self.outer.locate(origin + first), channel
            else:
                plane, element, line = 0, channel, self.outer.without_gaps(origin + first)
            matrix.load(stage + first * self.step_bytes, barrier, element, line, (group, plane + tap))
