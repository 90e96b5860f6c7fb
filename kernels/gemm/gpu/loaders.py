"""The portable loaders. Each work-item loads a few vectors of a step, and writes them converted into a `Stage`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Corner, Depth, Tiling, has_index
from gpudnn.kernels.gemm.im2col import Im2col, Spot
from gpudnn.kernels.gemm.problem import CHANNEL, IC, IMAGE, OC, Gemm
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Truth,
    Value,
    all_of,
    constant,
    either,
    minimum,
    work_item_id,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, e8m0

At = tuple[Index, Index, Truth]  # a tap, a channel, and whether the reduction reaches that far


class Source(NamedTuple):
    """The left operand: the rows of the implicit im2col matrix."""

    matrix: Im2col
    zero_point: ZeroPoint
    row_width: int  # of its vectors, if they run along the rows

    @property
    def view(self) -> View:
        return self.matrix.src

    def anchor(self, corner: Corner, position: Index) -> Spot:
        """Rows past the end repeat the last, and are never stored."""
        return self.matrix.origin(corner.group, minimum(corner.row + position, self.matrix.rows - self.row_width))

    def locate(self, corner: Corner, origin: Spot, at: At) -> tuple[Index, Truth]:
        """A vector's offset, and whether it exists."""
        shift = self.matrix.shift(*at[:2])
        return origin.offset + shift.offset, all_of([at[2], self.matrix.is_inside(origin, shift)])

    def load(self, corner: Corner, origin: Spot, at: At, width: int) -> Value:
        (offset, exists), data = self.locate(corner, origin, at), self.view.data
        stored = _guarded(exists, data.dtype, width, partial(data.load, offset, width))
        if self.zero_point.stored is None and data.dtype is not e8m0:  # whose zero bits do not mean 0
            return stored
        place = Place((corner.group, at[1]), CHANNEL, Lanes(width))
        return _guarded(exists, self.zero_point.dtype, width, partial(self.zero_point.centred, stored, place))


class Weights(NamedTuple):
    """The right operand."""

    view: View
    axis: int  # IC or OC, along which its vectors run
    columns: Index
    tile_columns: int

    def anchor(self, corner: Corner, position: Index) -> Index:
        return corner.column + position

    def _place(self, corner: Corner, column: Index, at: At, width: int = 1) -> tuple[Place, Truth]:
        tap, channel, exists = at
        place = Place((corner.group, column, channel, tap), self.axis, Lanes(width))
        return place, all_of([exists, has_index(column, self.columns, self.tile_columns)])

    def locate(self, corner: Corner, column: Index, at: At) -> tuple[Index, Truth]:
        place, exists = self._place(corner, column, at)
        return self.view.offset(place.at), exists

    def load(self, corner: Corner, column: Index, at: At, width: int) -> Value:
        place, exists = self._place(corner, column, at, width)
        return _guarded(exists, self.view.dtype, width, partial(self.view.load, place))


def _guarded(condition: Truth, dtype: DataType, width: int, load: Callable[[], Value]) -> Value:
    return either(condition, load, partial(constant, 0, dtype, width))


class Share(NamedTuple):
    """The vectors that one work-item brings in of each step of an operand."""

    operand: Source | Weights
    depth: Depth
    size: int  # of the tile, along the operand's outer axis
    lines: int  # the depth of a step
    work_items: int
    width: int
    runs_along_depth: bool  # how the vectors, and neighbouring work-items, run
    anchors: tuple[Any, ...] = ()  # for each vector, the part of its address that no step changes

    @property
    def vectors(self) -> int:
        return self.size * self.lines // (self.width * self.work_items)

    def _spot(self, number: Index) -> tuple[Index, Index]:
        """The outer index and the depth of one of the step's vectors."""
        slow, fast = divmod(number, (self.lines if self.runs_along_depth else self.size) // self.width)
        return (slow, fast * self.width) if self.runs_along_depth else (fast * self.width, slow)

    def first(self) -> tuple[Index, Index]:
        """Where this work-item's first vector is. The remainder tells the compiler which bits are clear."""
        return self._spot(work_item_id() % self.work_items)

    def distances(self) -> list[tuple[Index, Index]]:
        """From there to each of its vectors."""
        return [self._spot(number * self.work_items) for number in range(self.vectors)]

    def spots(self) -> list[tuple[Index, Index]]:
        outer, depth = self.first()
        return [(outer + down, depth + along) for down, along in self.distances()]

    def start(self, corner: Corner) -> Share:
        return self._replace(anchors=tuple(self.operand.anchor(corner, position) for position, _ in self.spots()))

    def of_step(self, step: Index) -> list[tuple[Any, At]]:
        """Each vector's anchor, and where it is in the reduction."""
        places = (self.depth.locate(step * self.lines, line, self.lines) for _, line in self.spots())
        return list(zip(self.anchors, places, strict=True))


def shares(gemm: Gemm, tiling: Tiling, work_items: int, widest: int, device: Device) -> tuple[Share, Share]:
    """Of the source and the weights, each along its contiguous axis. The source's spatial axes must be plain."""
    (rows, columns, lines), src, flat = tiling.tile, gemm.src, gemm.flat_weights()

    def vectors(size: int, operand: Operand, axis: int, length: int) -> Vectors:
        most = min(widest, 128 // operand.dtype.bits, size * lines // work_items)
        options = (Vectors(device, axis, width) for width in {most, max(most // 2, 1)} if length % width == 0)
        fitting = (x for x in options if x.access(operand) == "vector")
        return max(fitting, key=lambda x: x.width, default=Vectors(device, axis))

    of_src, row_width = vectors(rows, src, CHANNEL, gemm.channels), 1
    if src.stride(CHANNEL) != 1 and not gemm.windows and gemm.zero_point is None:
        of_src = vectors(rows, src, IMAGE, gemm.rows)
        row_width = of_src.width
    source = Source(Im2col.of(gemm, of_src), ZeroPoint.of(gemm.zero_point, of_src, gemm.dtype), row_width)
    axis, length = (OC, flat.block(OC) or gemm.columns) if flat.stride(OC) == 1 else (IC, gemm.channels)
    of_weights = vectors(columns, flat, axis, length)
    weights = Weights(of_weights.view(flat, (IC,) if flat.block(OC) else ()), axis, gemm.size(gemm.columns), columns)
    return (
        Share(source, tiling.depth, rows, lines, work_items, of_src.width, src.stride(CHANNEL) == 1),
        Share(weights, tiling.depth, columns, lines, work_items, of_weights.width, axis == IC),
    )


class RegisterLoader(NamedTuple):
    share: Share
    layout: Any  # a `Stage`, or another layout with the same methods

    def start(self, corner: Corner) -> RegisterLoader:
        return self._replace(share=self.share.start(corner))

    def new_stages(self) -> Any:
        return self.layout.new_stages()

    def stage(self, stages: Any, step: Index) -> Any:
        return self.layout.stage(stages, step)

    def fetch(self, corner: Corner, step: Index) -> list[Value]:
        """Values stay as they are stored until `stash`, so that nothing waits for them meanwhile."""
        share = self.share
        return [share.operand.load(corner, anchor, at, share.width) for anchor, at in share.of_step(step)]

    def stash(self, stage: Any, fetched: list[Value]) -> None:
        values = [convert(value, self.layout.dtype) for value in fetched]
        for spot, value in zip(self.share.spots(), values, strict=True):
            self.layout.write(stage, *spot, value, self.share.runs_along_depth)
