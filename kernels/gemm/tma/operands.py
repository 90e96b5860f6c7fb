"""How TMA sees a product's two factors and its output, if it can address them.

The left-hand factor is the one along which the destination is contiguous: for a channels-last result, the weights.
The other can then have any multiple of 16 indices in a tile, which lets the tiles fill whole waves.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.problem import CHANNEL, COLUMN, GROUP, IC, IMAGE, OC, POSITION, TAP, Gemm
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES
from gpudnn.kernels.gemm.tensor_core.setup import source_axis, weights_axis
from gpudnn.kernels.gemm.tma.loader import SLAB, BoxLoader, Edge, Planes
from gpudnn.kernels.gemm.tma.matrix import Lines
from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.layout.sweep import ceil_div, power_of_two_above

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window

_FEWEST_LINES = 8  # of a box, which the swizzle asks for
_MOST_HALO = 32


def _in_planes(tensor: Operand, axis: int, count: int, length: int) -> Operand | None:
    """An axis as two, the planes and the positions in them, if its digits allow that."""
    (extent, stride, _), *outer = tensor.axes[axis]
    outer = [digit for digit in outer if digit.extent > 1]
    if extent != length and (outer or not isinstance(stride, int)):
        return None
    planes = tuple(outer) or (Digit(count, length * stride),)
    axes = (*tensor.axes[:axis], planes, (Digit(length, stride),), *tensor.axes[axis + 1 :])
    return replace(tensor, shape=(*tensor.shape[:axis], count, length, *tensor.shape[axis + 1 :]), axes=axes)


class Product(NamedTuple):
    """`forward` is the convolution whose im2col matrix it sums over, if it is the gradient of that one's weights."""

    gemm: Gemm
    forward: Gemm | None
    planes: int  # into which the left-hand index falls: a gradient's taps, or a channels-first result's images. Or 0
    has_halo: bool = False  # see `stages.py`

    @staticmethod
    def of(gemm: Gemm, forward: Gemm | None) -> Product:
        if forward:
            return Product(gemm, forward, forward.taps * (forward.taps > 1))
        return Product(gemm, None, gemm.output.dst.shape[1] * (gemm.stores_along_rows and gemm.has_fixed_channels))

    @property
    def is_swapped(self) -> bool:
        """Whether the weights are on the left."""
        return not self.gemm.stores_along_rows

    @property
    def step_bytes(self) -> int:
        """Few channels get short lines, since TMA is slow to fill the rest with zeros."""
        return min(max(power_of_two_above(self.gemm.src.dtype.nbytes(self.gemm.channels)), 32), LINE_BYTES)

    @property
    def span(self) -> int:
        """The elements of a step."""
        return self.step_bytes // self.gemm.src.dtype.nbytes(1)

    @property
    def steps(self) -> int:
        return self.gemm.taps // self.shifts * ceil_div(self.gemm.channels, self.span)

    @property
    def shifts(self) -> int:
        """The taps that share one copy of the source."""
        return self.gemm.windows[-1].kernel if self.has_halo else 1

    @property
    def halo(self) -> int:
        """The further pixels that those taps reach."""
        return self.gemm.windows[-1].extent - 1 if self.has_halo else 0

    @property
    def pitch(self) -> int:
        """Of the rows of outputs, with a halo. A store cannot skip the gaps, so no box may straddle two rows."""
        return ceil_div(self.gemm.windows[-1].outputs + self.halo, _FEWEST_LINES) * _FEWEST_LINES

    def with_halo(self) -> Product | None:
        windows = self.gemm.windows
        if self.is_swapped and windows and windows[-1].stride == 1 < windows[-1].extent <= _MOST_HALO + 1:
            return self._replace(has_halo=True)
        return None

    @property
    def length(self) -> int:
        """Of a plane."""
        return self.gemm.rows // self.planes

    @property
    def shape(self) -> tuple[int, int]:
        """The left-hand and the right-hand indices, gaps included."""
        rows = self.planes * ceil_div(self.length, SLAB) * SLAB if self.planes else self.gemm.rows
        if self.has_halo:
            rows = rows // self.gemm.windows[-1].outputs * self.pitch
        return (self.gemm.columns, rows) if self.is_swapped else (rows, self.gemm.columns)

    @property
    def gaps(self) -> tuple[float, float]:
        """The factors by which gaps lengthen them."""
        rows = ceil_div(self.length, SLAB) * SLAB / self.length if self.planes else 1
        return rows, self.shape[1] / self.gemm.rows if self.has_halo else 1

    def left_planes(self) -> Planes:
        return Planes.of(self.planes, self.length, SLAB) if self.planes else Planes()

    def right_planes(self) -> Planes:
        if not self.has_halo:
            return Planes()
        width = self.gemm.windows[-1].outputs
        return Planes.of(self.gemm.rows // width, width, self.pitch)

    def loaders(self, rows: int, columns: int, device: Device) -> tuple[BoxLoader, ...] | None:
        """Left and right, for a tile of this size."""
        if self.planes and self.is_swapped:
            return None
        source = self._source_loader(columns if self.is_swapped else rows, device)
        weights = self._weights_loader(rows if self.is_swapped else columns, device)
        return source and weights and ((weights, source) if self.is_swapped else (source, weights))

    def _source_loader(self, size: int, device: Device) -> BoxLoader | None:
        conv = self.forward or self.gemm
        src, windows, has_contiguous_rows = conv.src, conv.windows, source_axis(conv, device) == IMAGE
        if not has_contiguous_rows:
            src = src.arranged(GROUP, (), *range(CHANNEL, src.rank))
        elif not self.planes:
            src = src.arranged(GROUP, (), IMAGE, CHANNEL)
        elif images := _in_planes(src, IMAGE, self.planes, self.length):
            src = images.arranged(GROUP, IMAGE, IMAGE + 1, CHANNEL)
        else:
            return None
        if self.has_halo:
            *outer, last = windows
            windows = (*outer, Window(last.size, 1, before=last.before, after=self.pitch - last.before - last.size))
        is_transposed = has_contiguous_rows or self.forward is not None
        return self._loader(Lines(src, windows), self.left_planes(), size + self.halo, is_transposed)

    def _weights_loader(self, size: int, device: Device) -> BoxLoader | None:
        is_transposed = weights_axis(self.gemm, device) == OC
        weights = self.gemm.flat_weights().arranged(GROUP, TAP, *((OC, IC) if is_transposed else (IC, OC)))
        loader = self._loader(Lines(weights), Planes(), size, is_transposed)
        return loader._replace(shifts=argument(self.shifts)) if loader and self.has_halo else loader

    def _loader(self, lines: Lines, outer: Planes, size: int, is_transposed: bool) -> BoxLoader | None:
        gemm, span, box, edge = self.gemm, self.span, SLAB if is_transposed or outer.pitch else size, None
        if not (matrix := lines.matrix(box, span) if is_transposed else lines.matrix(span, box)):
            return None
        # An edge leaves stale lines, in which a NaN would set the recheck of a transposed convolution off.
        if not (matrix.im2col or is_transposed or outer.pitch or gemm.phase):
            whole_tiles, rest = divmod(lines.operand.shape[-1] - 1, size)
            last: Any = lines.matrix(span, rest + 1)
            edge = Edge(last.map, argument(whole_tiles * size), argument((rest + 1) * self.step_bytes))
        taps = Planes.of(gemm.taps // self.shifts, gemm.channels, span) if gemm.taps > 1 else Planes()
        return BoxLoader(matrix, taps, outer, size, box, span, self.step_bytes, is_transposed, edge=edge)

    def result_lines(self, tensor: Operand, splits: int) -> Lines | None:
        """Of one of the output's tensors. With splits, that is the partial sums, and each split has its own planes."""
        gemm = self.gemm
        if gemm.column_step:
            if not tensor.is_plain(COLUMN):
                return None
            tensor = tensor.split(COLUMN, gemm.groups).arranged(COLUMN, 1, POSITION, COLUMN + 1)
        if splits == 1:
            tensor = tensor.arranged(GROUP, (), (1, POSITION), COLUMN)
        elif self.is_swapped:
            tensor = tensor.arranged(GROUP, 1, COLUMN).split(1, splits)
        if not (self.planes or self.has_halo):
            return Lines(tensor.arranged(GROUP, 1, *((COLUMN, POSITION) if self.is_swapped else (POSITION, COLUMN))))
        length = gemm.windows[-1].outputs if self.has_halo else self.length
        found, axes = _in_planes(tensor, POSITION, gemm.rows // length, length), (POSITION + 1, COLUMN + 1)
        planes = (1, POSITION) if splits > 1 else POSITION
        return Lines(found.arranged(GROUP, planes, *axes[:: -1 if self.is_swapped else 1])) if found else None
