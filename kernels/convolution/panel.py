"""A panel is one part of the weights as the register tile reads them: for each step, a word for every column.

Packed weights are panels already. Others are copied into one just before it is used, while it fits the L2 cache,
which spares a pass over all of them and the memory for it.
"""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.convolution.problem import IC, OC
from gpudnn.kernels.convolution.product import Product
from gpudnn.kernels.elementwise.transpose import transposed
from gpudnn.kernels.language import Index, Lanes, Pointer, Span, minimum, private_memory
from gpudnn.kernels.view import View


class Slice(NamedTuple):
    """The weights of one segment: where they start as (group, column, channel, tap), and where their copy goes."""

    at: tuple[Index, ...]
    steps: Index
    copy: Pointer


class Packed(NamedTuple):
    weights: View
    product: Product
    columns: Index  # of the problem
    pitch: int  # columns of the tile
    width: int
    steps: int  # the most in a part

    def new_memory(self) -> Pointer:
        return private_memory(self.product.word, 0)

    def strips(self) -> Span:
        return Span(0, 0)

    def chunks(self, piece: Slice) -> Span:
        return Span(0, 0)

    def fill(self, piece: Slice, strip: Index, step: Index) -> None:
        pass

    def stored(self, piece: Slice) -> Pointer:
        return self.weights.data + self.weights.offset(piece.at)

    def words(self, piece: Slice) -> Pointer:
        return self.stored(piece).view(self.product.word)


class Copied(Packed):
    """From weights whose columns are neighbours."""

    def new_memory(self) -> Pointer:
        return private_memory(self.product.word, (self.steps + self.width) * self.pitch)

    def strips(self) -> Span:
        return Span(0, 1)

    def chunks(self, piece: Slice) -> Span:
        return Span(0, piece.steps)

    def fill(self, piece: Slice, strip: Index, step: Index) -> None:
        line = self.stored(piece) + self.weights.along(IC, step)
        for column in range(0, self.pitch, self.width):
            lanes = Lanes(self.width, self.columns - piece.at[OC] - column)
            piece.copy.store(step * self.pitch + column, self.product.words(line + column, lanes))

    def words(self, piece: Slice) -> Pointer:
        return piece.copy


class Transposed(Copied):
    """From weights whose channels are neighbours. Columns past the end repeat the last."""

    def strips(self) -> Span:
        return Span(0, self.pitch, self.width)

    def chunks(self, piece: Slice) -> Span:
        return Span(0, piece.steps, self.width)

    def fill(self, piece: Slice, strip: Index, step: Index) -> None:
        first, lanes = self.stored(piece) + step * self.product.pack, Lanes(self.width, piece.steps - step)
        columns = (minimum(strip + i, self.columns - piece.at[OC] - 1) for i in range(self.width))
        rows = [self.product.words(first + self.weights.along(OC, column), lanes) for column in columns]
        for line, words in enumerate(transposed(rows)):
            piece.copy.store((step + line) * self.pitch + strip, words)
