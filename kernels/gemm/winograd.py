"""Winograd's F(4x4, 3x3): a 4x4 patch of outputs takes 36 multiplications for each pair of channels, in place of 144.

The source and the weights are each transformed into 36 matrices. Those are multiplied by the usual kernel, and the
products are transformed back. The matrices come from interpolation at 0, ±1, ±2 and infinity (Lavin and Gray, 2015).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import Conv
from gpudnn.kernels.gemm.transposed.recheck import Recheck, rechecked
from gpudnn.kernels.language import Index, Launch, Pointer, Value, argument, fma, minimum, private_memory
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div, schedule, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.blocking import Blocking
from gpudnn.kernels.window.sliding import Sliding

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import f32
from gpudnn.descriptors.window import Window

PATCH, SIDE = 4, 6
POINTS = SIDE * SIDE
_FROM_SOURCE = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FROM_WEIGHTS = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_TO_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))
_BYTES_AHEAD = 512


def _times(matrix: Sequence[Sequence[float]], column: Sequence[Value]) -> list[Value]:
    results = []
    for row in matrix:
        (factor, x), *rest = sorted(
            ((f, x) for f, x in zip(row, column, strict=True) if f), key=lambda term: term[0] != 1
        )
        total = x * factor
        for factor, x in rest:
            total = total + x if factor == 1 else total - x if factor == -1 else fma(x, factor, total)
        results.append(total)
    return results


def _transformed(matrix: Sequence[Sequence[float]], square: Sequence[Value]) -> list[Value]:
    """`matrix @ square @ matrix.T`, for squares in C order."""
    side = len(matrix[0])
    rows = [_times(matrix, square[first : first + side]) for first in range(0, len(square), side)]
    columns = [_times(matrix, column) for column in zip(*rows, strict=True)]
    return [x for row in zip(*columns, strict=True) for x in row]


def _at_point(place: Place, point: int) -> Place:
    """The transformed tensors have the axes of a place, and then one for the points."""
    return place._replace(at=(*place.at, point))


def _store_points(points: View, place: Place, values: Sequence[Value]) -> None:
    for point, value in enumerate(values):
        points.prefetch(_at_point(place, point), _BYTES_AHEAD)
        points.store(_at_point(place, point), value)


class Source(NamedTuple):
    sweep: Sweep  # over (image, channel, *patches)
    sliding: Sliding
    points: View

    def _load(self, place: Place, is_interior: bool) -> list[Value]:
        return [tap.value for _, _, tap in self.sliding.taps(place, is_interior)]

    def load_interior(self, place: Place) -> list[Value]:
        return self._load(place, True)

    def load_border(self, place: Place) -> list[Value]:
        return self._load(place, False)

    def store(self, place: Place, square: list[Value]) -> None:
        _store_points(self.points, place, _transformed(_FROM_SOURCE, square))


def winograd_source(p: Source) -> None:
    for place in p.sweep.places():
        p.store(place, p.load_interior(place) if p.sliding.is_interior(place) else p.load_border(place))


class Weights(NamedTuple):
    sweep: Sweep  # over (output channel, input channel)
    weights: View
    points: View

    def transform(self, place: Place) -> None:
        square = [convert(self.weights.load(_at_point(place, tap)), f32) for tap in range(9)]
        _store_points(self.points, place, _transformed(_FROM_WEIGHTS, square))


def winograd_weights(p: Weights) -> None:
    for place in p.sweep.places():
        p.transform(place)


class Products(NamedTuple):
    sweep: Sweep  # over (image, channel, *patches)
    points: View
    sizes: tuple[Index, Index]
    epilogue: Epilogue
    recheck: Recheck | None

    def new_patch(self) -> Pointer:
        return private_memory(f32, PATCH * PATCH * self.sweep.width)

    def transform(self, patch: Pointer, place: Place) -> tuple[Index, ...]:
        """Returns how many of the patch's rows and columns exist."""
        for point in range(POINTS):
            self.points.prefetch(_at_point(place, point), _BYTES_AHEAD)
        square = [self.points.load(_at_point(place, point)) for point in range(POINTS)]
        for position, value in enumerate(_transformed(_TO_OUTPUT, square)):
            patch.store(position * value.width, value)
        return tuple(minimum(size - PATCH * first, PATCH) for size, first in zip(self.sizes, place.at[2:], strict=True))

    def store(self, patch: Pointer, place: Place, down: Index, across: Index) -> None:
        image, channel, row, column = place.at
        output = place._replace(at=(image, channel, PATCH * row + down, PATCH * column + across))
        for view in (self.epilogue.dst, *self.epilogue.inputs):
            view.prefetch(output.moved(3, PATCH))
        total = patch.load((PATCH * down + across) * self.sweep.width, self.sweep.width)
        self.epilogue.store(output, *rechecked(self.recheck, [output], [total]))


def winograd_output(p: Products) -> None:
    patch = p.new_patch()
    for place in p.sweep.places():
        height, width = p.transform(patch, place)
        for down in range(height):
            for across in range(width):
                p.store(patch, place, down, across)


def patch_counts(windows: Sequence[Window]) -> list[int]:
    return [ceil_div(window.outputs, PATCH) for window in windows]


def _along_channels(points: Operand, axis: int, device: Device) -> tuple[Any, Any]:
    like = points.arranged(*range(points.rank - 1))
    vectors = widest(device, axis, [like])
    return vectors, schedule(like, vectors, work=4 * POINTS, is_size_fixed=True)


def launch_source(src: Operand, windows: Sequence[Window], points: Operand, device: Device) -> Launch:
    vectors, grid = _along_channels(points, 1, device)
    squares = [replace(window, kernel=SIDE, stride=PATCH) for window in windows]
    sliding = Blocking(1, vectors.width, (1, 1)).sliding(src, squares, device, f32)
    return grid.launch(winograd_source, Source(grid.sweep, sliding, vectors.target(points)))


def launch_weights(weights: Operand, points: Operand, device: Device) -> Launch:
    vectors, grid = _along_channels(points, 0, device)
    return grid.launch(winograd_weights, Weights(grid.sweep, vectors.view(weights, [2]), vectors.target(points)))


def launch_output(points: Operand, conv: Conv, device: Device) -> Launch:
    vectors, grid = _along_channels(points, 1, device)
    (height, width), epilogue = map(argument, conv.output.dst.shape[2:]), conv.output.epilogue(vectors)
    record = Products(grid.sweep, vectors.view(points), (height, width), epilogue, Recheck.of(conv, device))
    return grid.launch(winograd_output, record)
