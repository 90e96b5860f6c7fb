"""The gradient of max pooling on a CPU: a thread owns whole planes, and adds each gradient where its index points."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpudnn.kernels.language import Index, Lanes, Launch, Span, Truth, all_of, argument, constant, index, when, within
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, schedule, unravel, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.sliding import Slide

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, s64
from gpudnn.descriptors.window import Window


class Scatter(NamedTuple):
    """Tensors are (plane, position, channel). A plane has one channel, unless the channels are last."""

    sweep: Sweep
    diff_dst: View
    indices: View
    sums: View
    flat_sums: View  # (plane, element)
    windows: Index
    inputs: Index
    channels: Index
    width: int
    dtype: DataType  # of an addition
    slides: tuple[Slide, ...]
    sizes: tuple[Index, ...]  # of the source. An index counts what negative padding crops, and a slide's size does not

    def vectors(self) -> Span:
        return Span(0, self.inputs * self.channels, self.width)

    def clear(self, plane: Place, element: Index) -> None:
        place = Place((plane.at[0], element), 1, Lanes(self.width, self.inputs * self.channels - element))
        self.flat_sums.store(place, convert(constant(0, self.dtype, self.width), self.sums.dtype))

    def _is_tap(self, window: Index, position: Index) -> Truth:
        outputs, spots = unravel(window, [slide.outputs for slide in self.slides]), unravel(position, self.sizes)
        conditions = []
        for slide, output, spot in zip(self.slides, outputs, spots, strict=True):
            by, extent = index(spot - slide.position(output)), (slide.kernel - 1) * slide.dilation + 1
            conditions += [spot < slide.size, within(by, extent), by % slide.dilation == 0]
        return all_of(conditions)

    def add(self, plane: Place, window: Index, channel: Index) -> None:
        """An index outside its window adds nothing."""
        source = Place((plane.at[0], window, channel))
        target = source.at_position(1, position := index(convert(self.indices.load(source), s64)))

        def add() -> None:
            total, gradient = (convert(x, self.dtype) for x in (self.sums.load(target), self.diff_dst.load(source)))
            self.sums.store(target, convert(total + gradient, self.sums.dtype))

        when(within(position, self.inputs), lambda: when(self._is_tap(window, position), add))


def scatter_planes(p: Scatter) -> None:
    for plane in p.sweep.places():
        for element in p.vectors():
            p.clear(plane, element)
        for window in range(p.windows):
            for channel in range(p.channels):
                p.add(plane, window, channel)


def as_planes(x: Operand, like: Operand) -> Operand:
    spatial = range(2, x.rank)
    return x.arranged(0, spatial, 1) if like.order()[0] == 1 else x.arranged((0, 1), spatial, ())


def launch(
    diff_dst: Operand, indices: Operand, sums: Operand, geometry: Sequence[Window], dtype: DataType, device: Device
) -> Launch:
    diff_dst, indices, sums = (as_planes(x, sums) for x in (diff_dst, indices, sums))
    (_, inputs, channels), windows, flat = sums.shape, diff_dst.shape[1], sums.arranged(0, (1, 2))
    scalars, vectors = Vectors(device), widest(device, 1, [flat])
    grid = schedule(sums, scalars, work=channels * (4 * windows + inputs // vectors.width), order=(0,))
    views = scalars.view(diff_dst), scalars.view(indices), scalars.target(sums), vectors.target(flat)
    counts = argument(windows), argument(inputs), 1 if channels == 1 else argument(channels)
    slides, sizes = tuple(map(Slide.of, geometry)), tuple(argument(window.size) for window in geometry)
    return grid.launch(scatter_planes, Scatter(grid.sweep, *views, *counts, vectors.width, dtype, slides, sizes))
