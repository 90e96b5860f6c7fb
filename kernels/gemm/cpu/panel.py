"""The loaders of the weights.

A panel is one part of the weights as the register tile reads them: for each step, a word for every column.

Packed weights are panels already. Others are copied into one just before it is used, while it fits the L2 cache,
which spares a pass over all of them and the memory for it.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from gpudnn.kernels.elementwise.transpose import transposed
from gpudnn.kernels.gemm.cpu.tuning import Tile
from gpudnn.kernels.gemm.cpu.units import PART_STEPS, MultiplyUnit
from gpudnn.kernels.gemm.problem import IC, OC, TAP, Gemm
from gpudnn.kernels.language import Index, Lanes, Pointer, Span, Value, minimum, prefetch, private_memory, select
from gpudnn.kernels.layout.view import View

_LONGEST_CACHED_SUM, _ROWS_AHEAD = 2048, 32


class Slice(NamedTuple):
    """The weights of one segment: where they start as (group, column, channel, tap), and where their copy goes."""

    at: tuple[Index, ...]
    steps: Index
    copy: Pointer


class PackedPanel(NamedTuple):
    weights: View
    unit: MultiplyUnit
    columns: Index  # of the problem
    channels: Index
    tile: Tile

    def new_memory(self) -> Pointer:
        return private_memory(self.unit.word, 0)

    def strips(self) -> Span:
        return Span(0, 0)

    def chunks(self, piece: Slice) -> Span:
        return Span(0, 0)

    def fill(self, piece: Slice, strip: Index, step: Index) -> None:
        pass

    def stored(self, piece: Slice) -> Pointer:
        return self.weights.data + self.weights.offset(piece.at)

    def words(self, piece: Slice) -> Pointer:
        return self.stored(piece).view(self.unit.word)


class CopiedPanel(PackedPanel):
    """From weights whose columns are neighbours."""

    def new_memory(self) -> Pointer:
        return private_memory(self.unit.word, (PART_STEPS + self.tile.width) * self.tile.columns)

    def strips(self) -> Span:
        return Span(0, 1)

    def chunks(self, piece: Slice) -> Span:
        return Span(0, piece.steps)

    def fill(self, piece: Slice, strip: Index, step: Index) -> None:
        pack, (width, columns) = self.unit.pack, (self.tile.width, self.tile.columns)
        lines = [self.stored(piece) + self.weights.along(IC, step * pack + i) for i in range(pack)]
        exist = [i == 0 or piece.at[IC] + step * pack + i < self.channels for i in range(pack)]
        for column in range(0, columns, width):
            left = self.columns - piece.at[OC] - column
            loaded = [line.load(column, Lanes(width, select(x, left, 0))) for line, x in zip(lines, exist, strict=True)]
            piece.copy.store(step * columns + column, self.unit.joined(loaded))
        # A processor follows no stride this long. The next block is near, unless the sum is so long that it is evicted.
        ahead = select(self.channels <= _LONGEST_CACHED_SUM, columns, self.weights.along(IC, _ROWS_AHEAD * pack))
        for line, column in product(lines, range(0, columns, 512 // self.weights.dtype.bits)):
            prefetch(line + ahead + column, 2)

    def words(self, piece: Slice) -> Pointer:
        return piece.copy


class TransposedPanel(CopiedPanel):
    """From weights whose channels are neighbours. Columns past the end repeat the last."""

    def strips(self) -> Span:
        return Span(0, self.tile.columns, self.tile.width)

    def chunks(self, piece: Slice) -> Span:
        return Span(0, piece.steps, self.tile.width)

    def fill(self, piece: Slice, strip: Index, step: Index) -> None:
        for line, words in enumerate(self._square(piece, strip, step, piece.steps)):
            piece.copy.store((step + line) * self.tile.columns + strip, words)

    def _square(self, piece: Slice, strip: Index, step: Index, steps: Index) -> list[Value]:
        """For each of the next few words of a column, that word of every column in the strip."""
        first, lanes = self.stored(piece) + step * self.unit.pack, Lanes(self.tile.width, steps - step)
        columns = (minimum(strip + i, self.columns - piece.at[OC] - 1) for i in range(self.tile.width))
        return transposed([self.unit.words(first + self.weights.along(OC, column), lanes) for column in columns])


class InterleavedPanel(TransposedPanel):
    """From weights whose taps are neighbours, as in OIHW. A part's first segment copies all of its taps."""

    def chunks(self, piece: Slice) -> Span:
        return Span(0, select(piece.at[TAP] == 0, piece.steps * self.tile.taps_together, 0), self.tile.width)

    def fill(self, piece: Slice, strip: Index, step: Index) -> None:
        steps = piece.steps * self.tile.taps_together
        for line, words in enumerate(self._square(piece, strip, step, steps)):
            channel, tap = divmod(step + line, self.tile.taps_together)
            position = select(
                step + line < steps, tap * self.tile.run + channel, PART_STEPS
            )  # or else a line that nothing reads
            piece.copy.store(position * self.tile.columns + strip, words)


def panel_kind(gemm: Gemm, tile: Tile) -> type[PackedPanel] | None:
    """How panels come from these weights. None if they must be packed first."""
    weights = gemm.flat_weights()
    if weights.dtype.bits == 4 or not (weights.is_plain(OC) and weights.is_plain(IC)):
        return None
    if weights.stride(OC) == 1:
        return CopiedPanel
    if tile.taps_together > 1:
        return InterleavedPanel
    has_words = tile.pack == 1 or (gemm.channels % tile.pack == 0 and weights.dtype.bits * tile.pack == 32)
    return (
        TransposedPanel
        if weights.stride(IC) == 1 and has_words and gemm.channels >= tile.width * tile.pack // 2
        else None
    )
