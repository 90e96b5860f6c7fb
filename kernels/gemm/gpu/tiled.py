"""The portable GPU convolution: an implicit GEMM through double-buffered work-group memory.

A work-group owns a tile of the output, and each lane a few small squares of it. While one slice of the reduction is
multiplied, the next is on its way from global memory.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Corner, Tiling, make_tiling
from gpudnn.kernels.gemm.gpu.tuning import Block
from gpudnn.kernels.gemm.patches import Patches, Spot, ZeroPoint
from gpudnn.kernels.gemm.problem import CHANNEL, IC, OC, POSITION, Gemm
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Pointer,
    Truth,
    Value,
    all_of,
    barrier,
    constant,
    either,
    fma,
    lane_id,
    minimum,
    shared_memory,
    vector,
)
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, e8m0

Sums = list[list[Value]]
Fetched = list[list[Value]]


class Stage(NamedTuple):
    """One operand's slice in shared memory, `depth` lines of `size`, and which vectors of it each lane brings in."""

    size: int
    depth: int
    lanes: int
    width: int
    runs_along_depth: bool  # how the vectors, and neighbouring lanes, run

    @property
    def pitch(self) -> int:
        return self.size + 4  # keeps lines aligned, yet spreads a transposing store over the banks

    def spots(self) -> list[tuple[Index, Index]]:
        """The position in a line, and the line, of each vector of this lane."""
        per_line = (self.depth if self.runs_along_depth else self.size) // self.width
        spots: list[tuple[Index, Index]] = []
        for first in range(0, self.size * self.depth // self.width, self.lanes):
            slow = lane_id() // per_line + first // per_line
            fast = (lane_id() % per_line + first % per_line) * self.width
            spots.append((slow, fast) if self.runs_along_depth else (fast, slow))
        return spots

    def write(self, memory: Pointer, values: list[Value]) -> None:
        for (position, line), value in zip(self.spots(), values, strict=True):
            for lane, part in enumerate(value.lanes() if self.runs_along_depth else [value]):
                memory.store((line + lane) * self.pitch + position, part)


def _guarded(condition: Truth, dtype: DataType, width: int, load: Callable[[], Value]) -> Value:
    return either(condition, load, partial(constant, 0, dtype, width))


class Tiled(NamedTuple):
    patches: Patches
    zero_point: ZeroPoint
    weights: View
    stages: tuple[Stage, Stage]
    tiling: Tiling
    square: int  # the side of a lane's squares, and the width of its vectors
    squares: tuple[int, int]

    @property
    def stores_along_rows(self) -> bool:
        return self.tiling.axis == POSITION

    @property
    def dtype(self) -> DataType:
        return self.zero_point.dtype

    def memory(self) -> list[Pointer]:
        return [shared_memory(self.dtype, 2 * stage.depth * stage.pitch) for stage in self.stages]

    def origins(self, corner: Corner) -> list[Spot]:
        """Rows past the end repeat the last, and are never stored."""
        rows = (minimum(corner.row + row, self.patches.rows - 1) for row, _ in self.stages[0].spots())
        return [self.patches.origin(corner.group, row) for row in rows]

    def _fetch_source(self, corner: Corner, origin: Spot, step: Index, line: Index) -> Value:
        patches, width = self.patches, self.stages[0].width
        tap, channel, exists = self.tiling.depth.locate(step * self.tiling.tile[2], line, self.tiling.tile[2])
        shift, place = patches.shift(tap, channel), Place((corner.group, channel), CHANNEL, Lanes(width))
        is_inside, data = all_of([exists, patches.is_inside(origin, shift)]), patches.src.data
        stored = _guarded(is_inside, data.dtype, width, partial(data.load, origin.offset + shift.offset, width))
        if self.zero_point.stored is None and data.dtype is not e8m0:
            return stored
        return _guarded(is_inside, self.dtype, width, partial(self.zero_point.centred, stored, place))

    def _fetch_weights(self, corner: Corner, step: Index, position: Index, line: Index) -> Value:
        stage, column = self.stages[1], corner.column + position
        tap, channel, exists = self.tiling.depth.locate(step * self.tiling.tile[2], line, self.tiling.tile[2])
        place = Place((corner.group, column, channel, tap), IC if stage.runs_along_depth else OC, Lanes(stage.width))
        exists = all_of([exists, self.tiling.has_column(column)])
        return _guarded(exists, self.weights.dtype, stage.width, partial(self.weights.load, place))

    def fetch(self, corner: Corner, origins: list[Spot], step: Index) -> Fetched:
        """Values stay as they are stored until `stash`, so that nothing waits for them meanwhile."""
        lines = (line for _, line in self.stages[0].spots())
        src = [self._fetch_source(corner, origin, step, line) for origin, line in zip(origins, lines, strict=True)]
        return [src, [self._fetch_weights(corner, step, *spot) for spot in self.stages[1].spots()]]

    def _halves(self, memory: list[Pointer], step: Index) -> list[Pointer]:
        return [
            first + (step & 1) * (stage.depth * stage.pitch) for first, stage in zip(memory, self.stages, strict=True)
        ]

    def stash(self, memory: list[Pointer], fetched: Fetched, step: Index) -> None:
        for stage, half, values in zip(self.stages, self._halves(memory, step), fetched, strict=True):
            stage.write(half, [convert(value, self.dtype) for value in values])

    def _starts(self) -> list[list[Index]]:
        """Where this lane's squares start, among the tile's rows and among its columns."""
        down, across = (
            stage.size // (self.square * count) for stage, count in zip(self.stages, self.squares, strict=True)
        )
        own = divmod(lane_id(), down)[::-1] if self.stores_along_rows else divmod(lane_id(), across)
        return [
            [(mine + i * lanes) * self.square for i in range(count)]
            for mine, lanes, count in zip(own, (down, across), self.squares, strict=True)
        ]

    def zeros(self) -> Sums:
        return [[constant(0, self.dtype)] * (self.square * self.squares[1])] * (self.square * self.squares[0])

    def multiply(self, sums: Sums, memory: list[Pointer], step: Index) -> Sums:
        sides = list(zip(self._halves(memory, step), self.stages, self._starts(), strict=True))
        for line in range(self.stages[0].depth):
            a, b = (
                [x for start in starts for x in (half + start).load(line * stage.pitch, self.square).lanes()]
                for half, stage, starts in sides
            )
            sums = [[fma(x, w, total) for w, total in zip(b, row, strict=True)] for x, row in zip(a, sums, strict=True)]
        return sums

    def finish(self, sums: Sums, corner: Corner) -> None:
        (row_starts, column_starts), side, tiling = self._starts(), self.square, self.tiling
        for i, row in enumerate(row_starts):
            for j, column in enumerate(column_starts):
                square: Any = [line[j * side : (j + 1) * side] for line in sums[i * side : (i + 1) * side]]
                if self.stores_along_rows:
                    square = zip(*square, strict=True)
                    places = [tiling.place(corner, row, column + k) for k in range(side)]
                else:
                    places = [tiling.place(corner, row + k, column) for k in range(side)]
                tiling.store(places, [vector(line) for line in square])


def tiled(p: Tiled) -> None:
    corner, memory = p.tiling.corner(), p.memory()
    origins, sums = p.origins(corner), p.zeros()
    p.stash(memory, p.fetch(corner, origins, corner.first_step), corner.first_step)
    for step in range(corner.first_step, corner.stop_step):
        barrier()
        ahead = p.fetch(corner, origins, minimum(step + 1, corner.stop_step - 1))
        sums = p.multiply(sums, memory, step)
        p.stash(memory, ahead, step + 1)
    p.finish(sums, corner)


def launch(gemm: Gemm, block: Block, device: Device) -> Launch:
    """The source's spatial axes must be plain. With splits, `gemm.output` takes partial sums."""
    square, weights = min(4, 128 // gemm.dtype.bits), gemm.flat_weights()
    squares = block.lane_rows // square, block.lane_columns // square

    def staged(size: int, operand: Any, axis: int, along_depth: bool, length: int) -> tuple[Stage, Vectors]:
        vectors = Vectors(device, axis, min(square, size * block.depth // block.lanes))
        if length % vectors.width or vectors.access(operand) != "vector":
            vectors = Vectors(device, axis)
        return Stage(size, block.depth, block.lanes, vectors.width, along_depth), vectors

    src_stage, src_vectors = staged(block.rows, gemm.src, CHANNEL, gemm.src.stride(CHANNEL) == 1, gemm.channels)
    if weights.stride(OC) == 1:
        weights_stage, weights_vectors = staged(block.columns, weights, OC, False, weights.block(OC) or gemm.columns)
    else:
        weights_stage, weights_vectors = staged(block.columns, weights, IC, True, gemm.channels)
    tiling, groups = make_tiling(gemm, block[:3], block.splits, square, device)
    record = Tiled(
        Patches.of(gemm, src_vectors),
        ZeroPoint.of(gemm.zero_point, src_vectors, gemm.dtype),
        weights_vectors.view(weights, (IC,) if weights.block(OC) else ()),
        (src_stage, weights_stage),
        tiling,
        square,
        squares,
    )
    return Launch.of(tiled, record, groups, block.lanes, max(2, 384 // block.lanes))
