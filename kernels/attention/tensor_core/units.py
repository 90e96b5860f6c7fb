"""The GEMM's tensor-core units, with attention's two products. The second takes its left operand from registers.

A unit's own columns are those of v.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import cycle

from gpudnn.kernels.attention.tensor_core.loader import LINE, SLICE, Stage
from gpudnn.kernels.gemm.tensor_core import instructions as ptx
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES, SLAB_BYTES
from gpudnn.kernels.gemm.tensor_core.units import MmaSync, Wgmma
from gpudnn.kernels.language import Value, constant, work_item_id

Words = Sequence[Sequence[Value]]  # of weights: four for each slice of a block's keys, and as many again for each term


def _depth_slices(stage: Stage) -> Iterator[tuple[int, int]]:
    """Each one's panel, and its quarter of a line."""
    return (divmod(number, LINE // SLICE) for number in range(stage.slices))


def _key_slices(words: Words, v: Stage) -> Iterator[tuple[Sequence[Value], int]]:
    return zip(words, cycle(range(v.lines // SLICE)))


class WarpProducts(MmaSync):
    def products(self, q: Stage, k: Stage) -> list[Value]:
        sums = [constant(0, self.dtype)] * (k.lines // 2)
        for panel, quarter in _depth_slices(k):
            a = self._blocks(0, q.panel(panel), work_item_id() // 32 * 16, quarter)
            for key in range(0, k.lines, 16):
                self._add(sums, key, a, self._blocks(1, k.panel(panel), key, quarter))
        return sums

    def weigh(self, sums: Sequence[Value], words: Words, v: Stage) -> list[Value]:
        sums, transposing = list(sums), self._replace(transposes=(False, True))
        for a, number in _key_slices(words, v):
            for column in range(0, self.columns, 16):
                self._add(sums, column, a, transposing._blocks(1, v.panel(column // LINE), column % LINE, number))
        return sums

    def awaited(self, sums: list[Value]) -> list[Value]:
        return sums

    awaited_before_last = awaited


class GroupProducts(Wgmma):
    """Its products run in the background, until they are `awaited`."""

    def products(self, q: Stage, k: Stage) -> list[Value]:
        sums, own = [constant(0, self.dtype)] * (k.lines // 2), q.at(q.address + self.first_slab * SLAB_BYTES)
        ptx.begin_multiplies()
        for panel, quarter in _depth_slices(k):
            a, b = (stage.panel(panel) + quarter * 2 * SLICE for stage in (own, k))
            sums = ptx.group_multiply(sums, a, b, self.types, (False, False), overwrites=panel == quarter == 0)
        ptx.commit_multiplies()
        return sums

    def weigh(self, sums: Sequence[Value], words: Words, v: Stage) -> list[Value]:
        sums, words = ptx.pinned(sums), list(map(ptx.pinned, words))
        ptx.begin_multiplies()
        for a, number in _key_slices(words, v):
            b = v.address + number * SLICE * LINE_BYTES
            sums = ptx.group_multiply(sums, a, b, self.types, (False, True), v.panel_bytes)
        ptx.commit_multiplies()
        return sums

    def awaited(self, sums: list[Value]) -> list[Value]:
        return self.finish([sums])[0]

    def awaited_before_last(self, sums: list[Value]) -> list[Value]:
        """The product that was started after this one may go on."""
        ptx.await_multiplies(1)
        return ptx.pinned(sums)
