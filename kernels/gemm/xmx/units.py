"""`XmxUnit`: each sub-group multiplies a square of the tile, with the weights on the left.

So a work-item supplies whole steps of its own rows, from any address, and ends with runs of columns of those rows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators
from gpudnn.kernels.gemm.xmx.instructions import FRAGMENT, STEP_WORDS, block_read, multiply_fragments
from gpudnn.kernels.language import Index, Pointer, Truth, Value, constant, work_item_id

from gpudnn.descriptors.types import DataType, u16, u32

SQUARE = 32  # rows and columns


class XmxUnit(NamedTuple):
    dtype: DataType
    types: tuple[DataType, DataType]  # of the source and the weights
    sub_group: int
    width: int  # of the output's vectors: a fragment, or 1 where its columns are not neighbours
    rows: int = SQUARE  # of a sub-group
    columns: int = SQUARE
    is_async: bool = False

    @property
    def own_rows(self) -> int:
        return self.rows // self.sub_group

    @property
    def vectors(self) -> int:
        return self.own_rows * self.columns // self.width

    def row(self, own: Index) -> Index:
        """Within the tile."""
        sub_group, number = divmod(work_item_id(), self.sub_group)
        return sub_group * self.rows + own * self.sub_group + number

    def start(self) -> XmxUnit:
        return self

    def zeros(self) -> Accumulators:
        return [[constant(0, self.dtype, FRAGMENT)] * (self.columns // FRAGMENT)] * self.own_rows

    def fragment(self, weights: Pointer) -> Value:
        """This work-item's share of a step of eight columns, which lie one after another."""
        return block_read(weights.view(u32 if self.sub_group == STEP_WORDS else u16))

    def acquire(self) -> None:
        pass

    def multiply(
        self, sums: Accumulators, left: list[Value], right: list[Value], meanwhile: Callable[[], None] = lambda: None
    ) -> Accumulators:
        meanwhile()
        return [
            [multiply_fragments(w, x, total, self.types[::-1]) for w, total in zip(right, row, strict=True)]
            for x, row in zip(left, sums, strict=True)
        ]

    def finish(self, sums: Accumulators) -> Accumulators:
        return sums

    def position(self, number: Index) -> tuple[Index, Index]:
        own, column = divmod(number * self.width, self.columns)
        return self.row(own), column

    def vector(self, sums: Accumulators, number: int) -> Value:
        own, column = divmod(number * self.width, self.columns)
        fragment = sums[own][column // FRAGMENT]
        return fragment if self.width > 1 else fragment[column % FRAGMENT]

    def any(self, condition: Truth) -> Truth:
        return condition
