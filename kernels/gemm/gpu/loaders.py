"""The portable loaders. Each work-item loads a few vectors of a step, and writes them converted into a `Stage`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Corner, Depth, Stage, has_index
from gpudnn.kernels.gemm.im2col import Im2col, Spot
from gpudnn.kernels.gemm.problem import CHANNEL
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Truth,
    Value,
    all_of,
    constant,
    either,
    minimum,
    shared_memory,
    work_item_id,
)
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.types import DataType, e8m0


class Source(NamedTuple):
    """The left operand: the rows of the implicit im2col matrix."""

    matrix: Im2col
    zero_point: ZeroPoint

    def anchor(self, corner: Corner, position: Index) -> Spot:
        """Rows past the end repeat the last, and are never stored."""
        return self.matrix.origin(corner.group, minimum(corner.row + position, self.matrix.rows - 1))

    def load(self, corner: Corner, origin: Spot, at: tuple[Index, Index, Truth], width: int) -> Value:
        (tap, channel, exists), data = at, self.matrix.src.data
        shift, place = self.matrix.shift(tap, channel), Place((corner.group, channel), CHANNEL, Lanes(width))
        is_inside = all_of([exists, self.matrix.is_inside(origin, shift)])
        stored = _guarded(is_inside, data.dtype, width, partial(data.load, origin.offset + shift.offset, width))
        if self.zero_point.stored is None and data.dtype is not e8m0:  # whose zero bits do not mean 0
            return stored
        return _guarded(is_inside, self.zero_point.dtype, width, partial(self.zero_point.centred, stored, place))


class Weights(NamedTuple):
    """The right operand."""

    view: View
    axis: int  # IC or OC, along which its vectors run
    columns: Index
    tile_columns: int

    def anchor(self, corner: Corner, position: Index) -> Index:
        return corner.column + position

    def load(self, corner: Corner, column: Index, at: tuple[Index, Index, Truth], width: int) -> Value:
        tap, channel, exists = at
        place = Place((corner.group, column, channel, tap), self.axis, Lanes(width))
        exists = all_of([exists, has_index(column, self.columns, self.tile_columns)])
        return _guarded(exists, self.view.dtype, width, partial(self.view.load, place))


def _guarded(condition: Truth, dtype: DataType, width: int, load: Callable[[], Value]) -> Value:
    return either(condition, load, partial(constant, 0, dtype, width))


class RegisterLoader(NamedTuple):
    operand: Source | Weights
    depth: Depth
    layout: Stage
    work_items: int
    width: int
    runs_along_depth: bool  # how the vectors, and neighbouring work-items, run
    anchors: tuple[Any, ...] = ()  # for each of this work-item's vectors, the part of its address that no step changes

    def _spots(self) -> list[tuple[Index, Index]]:
        """The position in a line, and the line, of each of this work-item's vectors."""
        size, lines = self.layout.size, self.layout.lines
        per_line = (lines if self.runs_along_depth else size) // self.width
        spots: list[tuple[Index, Index]] = []
        for first in range(0, size * lines // self.width, self.work_items):
            slow = work_item_id() // per_line + first // per_line
            fast = (work_item_id() % per_line + first % per_line) * self.width
            spots.append((slow, fast) if self.runs_along_depth else (fast, slow))
        return spots

    def start(self, corner: Corner) -> RegisterLoader:
        return self._replace(anchors=tuple(self.operand.anchor(corner, position) for position, _ in self._spots()))

    def new_stages(self) -> Pointer:
        return shared_memory(self.layout.dtype, 2 * self.layout.elements)

    def stage(self, stages: Pointer, step: Index) -> Pointer:
        return stages + (step & 1) * self.layout.elements

    def fetch(self, corner: Corner, step: Index) -> list[Value]:
        """Values stay as they are stored until `stash`, so that nothing waits for them meanwhile."""
        lines = self.layout.lines
        return [
            self.operand.load(corner, anchor, self.depth.locate(step * lines, line, lines), self.width)
            for anchor, (_, line) in zip(self.anchors, self._spots(), strict=True)
        ]

    def stash(self, stage: Pointer, fetched: list[Value]) -> None:
        values = [convert(value, self.layout.dtype) for value in fetched]
        for (position, line), value in zip(self._spots(), values, strict=True):
            for lane, part in enumerate(value.lanes() if self.runs_along_depth else [value]):
                stage.store((line + lane) * self.layout.pitch + position, part)
