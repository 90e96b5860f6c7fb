"""A matrix times a few vectors, on any GPU. Reading the matrix is all that takes time, so nothing is staged.

A team of work-items shares each sum, and merges its parts within the work-group. So there is no second launch.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from operator import add
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import CHANNEL, COLUMN, GROUP, IC, IMAGE, OC, POSITION, Gemm
from gpudnn.kernels.language import Index, Lanes, Launch, Span, Value, all_of, argument, constant, either, fma, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, Team, ceil_div, power_of_two_above, schedule
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.reduce.merging import merge_lanes, merge_team

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

MOST_VECTORS = 4
_OUTER, _DEPTH = 1, 2  # the axes of both factors after GROUP
_LOADS = 8  # of the matrix, that a work-item has under way together. Beside several vectors it has half as many
_BUSY = 1024  # work-items for each multiprocessor, whose loads then fill the memory system
_RUN_BYTES = 128  # that neighbouring work-items read together. Half of that makes more work-groups, and costs a fifth


class MatrixVector(NamedTuple):
    sweep: Sweep
    team: Team
    matrix: View
    vectors: View
    vector_count: int
    depth: Index
    depth_width: int  # of the loads, if the matrix is contiguous along the depth. Otherwise it is 1
    dtype: DataType
    epilogue: Epilogue
    axis: int  # of the output, that is the matrix's outer one
    column_step: Index
    loads: int

    def zeros(self) -> list[Value]:
        return [constant(0, self.dtype, self.sweep.width * self.depth_width)] * self.vector_count

    def steps(self) -> Span:
        return Span(self.team.member() * self.depth_width, self.depth, self.loads * self.team.size * self.depth_width)

    def _load(self, view: View, place: Place) -> Value:
        zeros = partial(constant, 0, view.dtype, place.lanes.width)
        loaded: Value = either(place.at[_DEPTH] < self.depth, partial(view.load, place), zeros)
        return loaded

    def add(self, sums: list[Value], place: Place, first: Index) -> list[Value]:
        loaded = []
        for number in range(self.loads):
            at = *place.at[:_DEPTH], first + number * self.team.size * self.depth_width
            along_depth = Place(at, _DEPTH, Lanes(self.depth_width))
            factors = [self._load(self.vectors, along_depth.at_position(_OUTER, i)) for i in range(self.vector_count)]
            loaded.append(
                (self._load(self.matrix, along_depth if self.depth_width > 1 else place._replace(at=at)), factors)
            )
        for x, factors in loaded:
            pairs = zip(factors, sums, strict=True)
            sums = [fma(convert(x, self.dtype), convert(factor, self.dtype), total) for factor, total in pairs]
        return sums

    def store(self, place: Place, sums: list[Value]) -> None:
        def merge(a: list[Value], b: list[Value]) -> list[Value]:
            return list(map(add, a, b))

        sums = merge_team(self.team, merge_lanes(sums, merge) if self.depth_width > 1 else sums, merge)
        group, outer, _ = place.at
        for number, total in enumerate(sums):
            row, column = (outer, number) if self.axis == POSITION else (number, outer)
            result = Place((group, 0, row, group * self.column_step + column), self.axis, place.lanes)
            is_own = all_of([self.sweep.is_live(), self.team.member() == number % self.team.size])
            when(is_own, partial(self.epilogue.store, result, total))


def matrix_vector(p: MatrixVector) -> None:
    for place in p.sweep.places():
        sums = p.zeros()
        for first in p.steps():
            sums = p.add(sums, place, first)
        p.store(place, sums)


class Shape(NamedTuple):
    """How a product with no window and few rows or few columns is shared out."""

    matrix: Operand
    vectors: Operand
    axis: int
    loads: Vectors  # of the matrix
    team: Team

    @staticmethod
    def of(gemm: Gemm, device: Device) -> Shape:
        sides = gemm.src.arranged(GROUP, IMAGE, CHANNEL), gemm.flat_weights().arranged(GROUP, OC, IC)
        (matrix, vectors), axis = (sides, POSITION) if gemm.columns <= gemm.rows else (sides[::-1], COLUMN)
        along = _OUTER if matrix.order()[0] == _OUTER else _DEPTH
        widths = (width for width in (8, 4, 2) if width * matrix.dtype.bits <= 128 and matrix.shape[along] % width == 0)
        options = (Vectors(device, along, width) for width in widths)
        loads = next((x for x in options if x.access(matrix) == "vector"), Vectors(device, along))
        places, steps = (matrix.shape[x] // (loads.width if x == along else 1) for x in (_OUTER, _DEPTH))
        run = _RUN_BYTES // matrix.dtype.nbytes(loads.width)
        if along == _OUTER and 4 * gemm.groups * places < 3 * run * device.units:
            run //= 2
        busy = _BUSY * device.units // vectors.shape[_OUTER]  # each further vector makes a team's merge dearer
        wanted = max(ceil_div(busy, gemm.groups * places), run if along == _DEPTH else 1)
        largest = min(512, device.largest_group) // (min(run, power_of_two_above(places)) if along == _OUTER else 1)
        size = min(power_of_two_above(min(wanted, ceil_div(steps, 2))), largest)
        count = max(128 // size, min(512, device.largest_group) // largest)
        return Shape(matrix, vectors, axis, loads, Team(size, count, along == _OUTER))

    @property
    def longest_sum(self) -> int:
        """The vectors that one work-item adds up."""
        return ceil_div(
            self.matrix.shape[_DEPTH], self.team.size * (self.loads.width if self.loads.axis == _DEPTH else 1)
        )


def launch(gemm: Gemm, device: Device) -> Launch:
    matrix, vectors, axis, loads, team = Shape.of(gemm, device)
    outer_width, depth_width = (loads.width if loads.axis == x else 1 for x in (_OUTER, _DEPTH))
    like = replace(matrix.arranged((), (), ()), shape=(*matrix.shape[:_DEPTH], 1))
    grid = schedule(like, Vectors(device, _OUTER, outer_width), team=team, order=(_OUTER, GROUP))
    record = MatrixVector(
        grid.sweep,
        grid.sweep.share,  # type: ignore[arg-type]
        loads.view(matrix),
        Vectors(device, _DEPTH, depth_width).view(vectors),
        vectors.shape[_OUTER],
        argument(matrix.shape[_DEPTH]),
        depth_width,
        gemm.dtype,
        gemm.epilogue(gemm.vectors(device, axis, outer_width)),
        axis,
        gemm.column_step,
        _LOADS // min(vectors.shape[_OUTER], 2),
    )
    # Left to itself, ptxas aims at 32 registers, and has only two of the loads under way.
    return grid.launch(matrix_vector, record, max(_BUSY // min(vectors.shape[_OUTER], 2) // grid.work_items, 1))
