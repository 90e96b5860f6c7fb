"""The multiply unit that every GPU has: each work-item adds outer products to a few small squares of the tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators
from gpudnn.kernels.gemm.gpu.tiling import Stage
from gpudnn.kernels.language import Index, Pointer, Truth, Value, constant, fma, vector, work_item_id


class FmaUnit(NamedTuple):
    """Pairs are for the tile's rows and for its columns."""

    stages: tuple[Stage, Stage]
    side: int  # of a square, and the width of the vectors
    squares: tuple[int, int]  # of each work-item
    stores_along_rows: bool
    is_async: bool = False

    @property
    def vectors(self) -> int:
        return self.squares[0] * self.squares[1] * self.side

    def _start(self, axis: int, square: Index) -> Index:
        """Neighbouring work-items take neighbouring squares, in the direction in which the output is stored."""
        across = [stage.size // (self.side * count) for stage, count in zip(self.stages, self.squares, strict=True)]
        own = divmod(work_item_id(), across[0])[::-1] if self.stores_along_rows else divmod(work_item_id(), across[1])
        return (own[axis] + square * across[axis]) * self.side

    def start(self) -> FmaUnit:
        return self

    def zeros(self) -> Accumulators:
        return [[constant(0, self.stages[0].dtype)] * (self.side * self.squares[1])] * (self.side * self.squares[0])

    def acquire(self) -> None:
        pass

    def multiply(
        self, sums: Accumulators, left: Pointer, right: Pointer, meanwhile: Callable[[], None]
    ) -> Accumulators:
        meanwhile()
        starts = [[self._start(axis, square) for square in range(self.squares[axis])] for axis in (0, 1)]
        sides = list(zip((left, right), self.stages, starts, strict=True))
        for line in range(self.stages[0].lines):
            a, b = (
                [x for first in firsts for x in (memory + first).load(line * stage.pitch, self.side).lanes()]
                for memory, stage, firsts in sides
            )
            sums = [[fma(x, w, total) for w, total in zip(b, row, strict=True)] for x, row in zip(a, sums, strict=True)]
        return sums

    def finish(self, sums: Accumulators) -> Accumulators:
        return sums

    def _locate(self, number: Index) -> tuple[Any, ...]:
        """A vector's square, by row and column, and its line in that square."""
        square, line = divmod(number, self.side)
        return *divmod(square, self.squares[1]), line

    def position(self, number: Index) -> tuple[Index, Index]:
        i, j, line = self._locate(number)
        row, column = self._start(0, i), self._start(1, j)
        return (row, column + line) if self.stores_along_rows else (row + line, column)

    def vector(self, sums: Accumulators, number: int) -> Value:
        (i, j, line), side = self._locate(number), self.side
        square = [row[j * side : (j + 1) * side] for row in sums[i * side : (i + 1) * side]]
        return vector([row[line] for row in square] if self.stores_along_rows else square[line])

    def any(self, condition: Truth) -> Truth:
        return condition
