"""The multiply unit of NVIDIA's f64 tensor cores.

A warp's part of the tile is made of blocks of 16 by 16. The instruction does not mind in which order it is given the
rows or the columns. So a thread takes them in neighbouring pairs, which makes its loads and its results vectors: of
each block it holds 2 rows by 4 columns.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators
from gpudnn.kernels.gemm.tensor_core.instructions import any_in_warp, shared_array
from gpudnn.kernels.gemm.tensor_core_f64.instructions import SLICE, await_sums, warp_multiply
from gpudnn.kernels.gemm.tensor_core_f64.loader import WordStage
from gpudnn.kernels.language import Index, Truth, Value, constant, vector, work_item_id
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.types import DataType, f64

BLOCK = 16


class DoubleMma(NamedTuple):
    """Pairs are for the tile's rows and for its columns."""

    dtype: DataType  # that the sums are rounded to
    stages: tuple[WordStage, ...]
    blocks: tuple[int, int]  # of each warp
    stores_along_rows: bool
    is_async: bool = False

    @property
    def width(self) -> int:
        return 2 if self.stores_along_rows else 4

    @property
    def vectors(self) -> int:
        return self.blocks[0] * self.blocks[1] * 8 // self.width

    def start(self) -> DoubleMma:
        return self

    def zeros(self) -> Accumulators:
        """For each block, its even columns and then its odd ones. Then the slice that waits to be multiplied."""
        counts = [4] * (2 * self.blocks[0] * self.blocks[1]) + [2 * count for count in self.blocks]
        return [[constant(0, f64)] * count for count in counts]

    def acquire(self) -> None:
        pass

    def _start(self, axis: int, block: Index) -> Index:
        warp = divmod(work_item_id() // 32, self.stages[1].size // (BLOCK * self.blocks[1]))[axis]
        return (warp * self.blocks[axis] + block) * BLOCK

    def _fragments(self, axis: int, memory: Index, depth: int) -> list[Value]:
        """Of a slice, this thread's two outer indices in each block."""
        stage, (group, member) = self.stages[axis], divmod(work_item_id() % 32, 4)
        own, values = (self._start(axis, 0) + 2 * group, member), []
        for outer in range(0, self.blocks[axis] * BLOCK, BLOCK):
            pair = [shared_array(stage.dtype, stage.address(memory, own, (outer + i, depth))) for i in (0, 1)]
            values += [x.load() for x in pair] if stage.runs_along_depth else pair[0].load(0, 2).lanes()
        return [convert(value, f64) for value in values]

    def multiply(self, sums: Accumulators, left: Index, right: Index, meanwhile: Callable[[], None]) -> Accumulators:
        """Each slice is multiplied while the next is loaded. So the last of a step waits, and hides the barrier."""
        for depth in range(0, self.stages[0].depth, SLICE):
            following = [self._fragments(axis, memory, depth) for axis, memory in enumerate((left, right))]
            sums = [*self.finish(sums), *following]
            if depth == 0:
                meanwhile()
        await_sums([block[0] for block in sums[:-2]])
        return sums

    def finish(self, sums: Accumulators) -> Accumulators:
        *blocks, lefts, rights = sums
        factors = product(range(0, len(lefts), 2), rights)
        return [warp_multiply(block, lefts[i : i + 2], b) for block, (i, b) in zip(blocks, factors, strict=True)]

    def _locate(self, number: Index) -> tuple[Any, ...]:
        """A vector's block, and which of the thread's rows or columns of it."""
        return divmod(number, 8 // self.width)

    def position(self, number: Index) -> tuple[Index, Index]:
        (block, line), (group, member) = self._locate(number), divmod(work_item_id() % 32, 4)
        down, across = divmod(block, self.blocks[1])
        row, column = self._start(0, down) + 2 * group, self._start(1, across) + 4 * member
        return (row, column + line) if self.stores_along_rows else (row + line, column)

    def vector(self, sums: Accumulators, number: int) -> Value:
        block, line = self._locate(number)
        places = product(range(2), [line]) if self.stores_along_rows else product([line], range(4))
        return convert(vector([sums[2 * block + j % 2][2 * i + j // 2] for i, j in places]), self.dtype)

    def any(self, condition: Truth) -> Truth:
        return any_in_warp(condition)
