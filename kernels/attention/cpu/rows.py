"""`Rows`: q, k or v as the kernels for CPUs read them, in vectors along the depth."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.attention.problem import DEPTH
from gpudnn.kernels.gemm.problem import COLUMN
from gpudnn.kernels.language import Index, Lanes, Value, select
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.types import DataType

_CACHE_LINE_BITS = 512


class Rows(NamedTuple):
    view: View
    depth: int
    width: int
    dtype: DataType  # that it loads as

    @property
    def starts(self) -> range:
        return range(0, self.depth, self.width)

    def padded(self, multiple: int = 1) -> int:
        """The depth in whole vectors, and as a multiple of a power of two."""
        return int(ceil_div(self.depth, unit := max(self.width, multiple)) * unit)

    def _lanes(self, first: Index) -> Lanes:
        return Lanes(self.width, self.depth - first if self.depth % self.width else None)

    def load(self, group: Index, row: Index, first: Index) -> Value:
        """Lanes past the depth hold zero."""
        lanes = self._lanes(first)
        value = convert(self.view.load(Place((group, row, first), DEPTH, lanes)), self.dtype)
        return select(lanes.is_whole() is True or lanes.mask(), value, 0)

    def prefetch(self, group: Index, row: Index, first: int, level: int = 1) -> None:
        if first * self.view.dtype.bits % _CACHE_LINE_BITS == 0:
            self.view.prefetch(Place((group, row, first)), level=level)

    def in_result(self, group: Index, row: Index, first: Index) -> Place:
        """Where a vector of v's weighted sums goes."""
        return Place((group, 0, row, first), COLUMN, self._lanes(first))
