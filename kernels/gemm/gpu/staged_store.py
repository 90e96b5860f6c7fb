"""`StagedStore`: takes a tile through work-group memory, so that neighbouring work-items store neighbouring elements.

That pays where the result has no aligned vectors. A multiply unit gives each work-item a run of elements, and storing
those one by one would write a few bytes of many cache lines with every instruction.
"""

from __future__ import annotations

from collections.abc import Callable
from math import gcd
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.parts import Accumulators, Early, MultiplyUnit
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Corner
from gpudnn.kernels.gemm.problem import COLUMN, POSITION, AllPhases, Gemm
from gpudnn.kernels.gemm.transposed.recheck import rechecked
from gpudnn.kernels.language import Index, Pointer, Span, barrier, each, work_item_id

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

_BATCH = 8  # elements that a work-item has under way together
_LONGEST_RUN = 512


class StagedStore(NamedTuple):
    """The tile lies in lines, which run the way that the result does. A run is what is contiguous in the result."""

    elements: TileStore  # one by one
    dtype: DataType
    memory: Callable[[DataType, int], Pointer]  # for so many elements. It may be that of the stages
    length: int  # of a line
    lines: int
    woven: int  # lines whose elements take turns in a run, as the phases of a channels-first transposed convolution do
    work_items: int

    @staticmethod
    def of(
        gemm: Gemm,
        tile: tuple[int, int],
        splits: int,
        work_items: int,
        memory: Callable[[DataType, int], Pointer],
        device: Device,
    ) -> StagedStore:
        length, lines = tile if gemm.stores_along_rows else tile[::-1]
        is_woven = isinstance(gemm.phase, AllPhases) and gemm.stores_along_rows
        stride = gemm.phase.whole.windows[-1].stride if gemm.phase and is_woven else 1
        woven = gcd(stride, lines * 32 // work_items, _LONGEST_RUN // (length & -length))
        elements = TileStore.of(gemm, tile[1], splits, 1, device)
        return StagedStore(elements, gemm.dtype, memory, length, lines, woven, work_items)

    @property
    def _pitch(self) -> int:
        return self.length + 8  # spreads the lines that a sub-group writes together over the banks

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.lines * self._pitch)

    def load_early(self, unit: MultiplyUnit, corner: Corner) -> Early:
        return ()

    def _along_lines(self, first: Index, second: Index) -> tuple[Index, Index]:
        """From a row and a column to a line and a position in it, or back."""
        return (second, first) if self.elements.axis == POSITION else (first, second)

    def finish(self, unit: MultiplyUnit, sums: Accumulators, corner: Corner, early: Early = ()) -> None:
        sums, tile = unit.finish(sums), self.memory(self.dtype, self.lines * self._pitch)
        barrier()
        for number in range(unit.vectors):
            line, position = self._along_lines(*unit.position(number))
            tile.store(line * self._pitch + position, unit.vector(sums, number))
        barrier()

        # A team of work-items takes a run. Each keeps to its own positions, whose offsets it so works out only once.
        run, runs = self.length * self.woven, self.lines // self.woven
        team = gcd(run, 32)
        teams, (own_run, member) = self.work_items // team, divmod(work_item_id(), team)
        together = gcd(max(_BATCH * team // run, 1), runs // teams)

        def store_runs(first: Index) -> None:
            spots = [
                ((first + more * teams + own_run) * self.woven + member % self.woven, (at + member) // self.woven)
                for more in range(together)
                for at in range(0, run, team)
            ]
            places = [self.elements.place(corner, *self._along_lines(*spot)) for spot in spots]
            values = [tile.load(line * self._pitch + position) for line, position in spots]
            self.elements.store_batch(places, rechecked(self.elements.recheck, [x for x, _ in places], values))

        each(Span(0, runs, together * teams), store_runs)


def is_scattered(gemm: Gemm, width: int, device: Device) -> bool:
    """Whether vectors of the result would be stored element by element."""
    store = TileStore.of(gemm, 1, 1, width, device)
    dst = gemm.by_rows().dst
    is_contiguous = dst.stride(POSITION) == 1 or dst.stride(COLUMN) == 1 or isinstance(gemm.phase, AllPhases)
    return is_contiguous and store.epilogue.dst.access != "vector"
