"""`TileUnit`: multiplies a block of two by two tiles. The other four registers hold a step of each factor."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from gpudnn.kernels.gemm.amx.instructions import SIDE, load_tile, multiply_tiles, store_tile, zero_tile
from gpudnn.kernels.gemm.cpu.units import Accumulators, MultiplyUnit
from gpudnn.kernels.language import Index, Pointer, Span, Truth, Value, constant, each, loop

from gpudnn.descriptors.types import MASK

BLOCK = 2 * SIDE  # rows and columns
_LEFT, _RIGHT = 4, 6  # the first register of each factor
_VECTOR_ROWS = 8  # of a block, that vector registers take at a time


class TileUnit(NamedTuple):
    """`vectors` is the vector unit for the same types. It is wrong on the same values, and knows what to do then."""

    vectors: MultiplyUnit
    pitch: int  # of the rows of the source's copy, in words

    def clear(self) -> None:
        for tile in range(4):
            zero_tile(tile)

    def halves(self, source: Pointer) -> list[tuple[Pointer, Index]]:
        """The two tiles of a block whose rows are all `pitch` apart."""
        return [(source + row * self.pitch, self.pitch) for row in (0, SIDE)]

    def multiply(self, source: Sequence[tuple[Pointer, Index]], weights: Pointer) -> None:
        """Tile registers are not renamed, so each load comes just before its first use, and long after its last.

        `source` has a start and a pitch for each of its two tiles.
        """
        for i, j in product(range(2), repeat=2):
            if j == 0:
                load_tile(_LEFT + i, *source[i], False)
            if i == 0:
                load_tile(_RIGHT + j, weights + j * SIDE, BLOCK, True)
            multiply_tiles(2 * i + j, _LEFT + i, _RIGHT + j, (self.vectors.src_type, self.vectors.weights_type))

    def save(self, block: Pointer) -> None:
        for i, j in product(range(2), repeat=2):
            store_tile(2 * i + j, block + (i * BLOCK + j) * SIDE, BLOCK)

    def weights_need_exact(self, weights: Pointer) -> Truth:
        """Those of one step."""
        quarter = SIDE * BLOCK // 4
        return self.vectors.needs_exact([weights + i * quarter for i in range(4)], quarter)

    def source_needs_exact(self, source: Pointer, words: Index) -> Truth:
        def check(found: Value, first: Index) -> Value:
            return found | self.vectors.needs_exact(self._rows(source, first), words)

        return self.vectors.exact() is not None and loop(Span(0, BLOCK, _VECTOR_ROWS), constant(0, MASK), check)

    def is_doubtful(self, block: Pointer) -> Truth:
        rows = range(0, BLOCK * BLOCK, BLOCK)
        return self.vectors.is_doubtful([[block.load(row + j, SIDE) for j in (0, SIDE)] for row in rows])

    def _rows(self, source: Pointer, first: Index) -> list[Pointer]:
        return [source + (first + i) * self.pitch for i in range(_VECTOR_ROWS)]

    def multiply_exactly(self, source: Pointer, weights: Pointer, words: Index, block: Pointer) -> None:
        """A whole part, with no tiles."""
        unit = self.vectors.exact()
        if unit is None:
            return

        def some_rows(first: Index) -> None:
            def step(sums: Accumulators, word: Index) -> Accumulators:
                return unit.multiply(sums, self._rows(source, first), word, weights + word * BLOCK, 2)

            for i, row in enumerate(loop(Span(0, words), unit.zeros(_VECTOR_ROWS, 2, SIDE), step)):
                for j, total in enumerate(row):
                    block.store((first + i) * BLOCK + j * SIDE, total)

        each(Span(0, BLOCK, _VECTOR_ROWS), some_rows)
