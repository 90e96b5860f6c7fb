"""A work-item for each output, and all geometry as arguments: slow, but it takes every problem."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.im2col import Im2col, Spot
from gpudnn.kernels.gemm.problem import COLUMN, Gemm
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Index, Launch, argument, either
from gpudnn.kernels.layout.sweep import Sweep, schedule
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.total import Total

from gpudnn.descriptors.device import Device


class General(NamedTuple):
    sweep: Sweep
    matrix: Im2col
    zero_point: ZeroPoint
    weights: View
    taps: Index
    epilogue: Epilogue
    column_step: Index

    def start(self) -> Total:
        return Total.zero(self.zero_point.dtype)

    def add(self, total: Total, place: Place, tap: Index, channel: Index) -> Total:
        (group, _, row, column), matrix, dtype = place.at, self.matrix, self.zero_point.dtype
        (image, firsts), distances = matrix.locate(row), matrix.distances(tap)
        positions = [first + by for first, by in zip(firsts, distances, strict=True)]
        is_inside = matrix.is_inside(Spot(0, tuple(firsts)), Spot(0, tuple(distances)))
        source = Place((group, channel, image, *positions))
        x = either(
            is_inside, lambda: self.zero_point.centred(matrix.src.load(source), source), lambda: self.start().value
        )
        return total.plus(x * convert(self.weights.load(Place((group, column, channel, tap))), dtype))

    def store(self, place: Place, total: Total) -> None:
        self.epilogue.store(place.moved(COLUMN, place.at[0] * self.column_step), total.value)


def general(p: General) -> None:
    for place in p.sweep.places():
        total = p.start()
        for tap in range(p.taps):
            for channel in range(p.matrix.channels):
                total = p.add(total, place, tap, channel)
        p.store(place, total)


def launch(gemm: Gemm, device: Device) -> Launch:
    output, scalars = gemm.by_rows(), Vectors(device)
    like = replace(output.dst, shape=(gemm.groups, 1, gemm.rows, gemm.columns))
    grid = schedule(like, scalars, work=4 * gemm.depth + 1, order=(2, 3, 0) if gemm.stores_along_rows else (3, 2, 0))
    matrix, zero_point = (
        Im2col.of(gemm, scalars, is_constant=False),
        ZeroPoint.of(gemm.zero_point, scalars, gemm.dtype),
    )
    weights, epilogue = scalars.view(gemm.flat_weights()), output.epilogue(scalars)
    taps, step = argument(gemm.taps), argument(gemm.column_step)
    return grid.launch(general, General(grid.sweep, matrix, zero_point, weights, taps, epilogue, step))
