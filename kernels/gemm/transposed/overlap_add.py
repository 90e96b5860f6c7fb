"""Adds up the windows of a transposed convolution where they overlap, once a GEMM has computed each of them whole."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import TransposedConv
from gpudnn.kernels.gemm.transposed.gather import Indices, over_taps
from gpudnn.kernels.language import Lanes, Launch, Value
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.total import Total
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Slide

from gpudnn.descriptors.device import Device

_FEW_TERMS = 64  # which need no compensated sum


class OverlapAdd(NamedTuple):
    sweep: Sweep
    windows: View
    slides: tuple[Slide, ...]
    is_long: bool
    epilogue: Epilogue

    def total(self, place: Place) -> Value:
        """A vector along a spatial axis takes from each window the lanes that lie in it."""
        width, along = place.lanes.width, place.axis - FIRST_SPATIAL

        def add(total: Total, sources: Indices, taps: Indices) -> Total:
            part = place._replace(at=(*place.at[:FIRST_SPATIAL], *sources, *taps))
            if along >= 0:
                lanes = Lanes(width, self.slides[along].kernel - taps[along], -taps[along])
                part = Place(part.at, place.axis + len(taps), lanes)
            return total.plus(self.windows.load(part))

        counts = [width if axis == along else 1 for axis in range(len(self.slides))]
        zero = Total.zero(self.windows.dtype, width, self.is_long)
        total: Total = over_taps(self.slides, place.at[FIRST_SPATIAL:], counts, zero, add)
        return total.value


def overlap_add(p: OverlapAdd) -> None:
    for place in p.sweep.places():
        p.epilogue.store(place, p.total(place))


def launch(windows: Operand, problem: TransposedConv, device: Device) -> Launch:
    """`windows` is (batch, channel, *the source's positions, *taps)."""
    output, axis = problem.output, problem.output.dst.order()[0]
    vectors = reading = widest(device, axis, output.tensors)
    if axis >= FIRST_SPATIAL:
        if device.is_gpu or problem.windows[axis - FIRST_SPATIAL].dilation > 1:
            vectors = Vectors(device, axis)
        reading = Vectors(device, axis + len(problem.windows), vectors.width, multiple=1)
    terms = prod(ceil_div(window.kernel, window.stride) for window in problem.windows)
    grid, slides = schedule(output.dst, vectors, work=4 + 2 * terms), tuple(map(Slide.of, problem.windows))
    record = OverlapAdd(grid.sweep, reading.view(windows), slides, terms > _FEW_TERMS, output.epilogue(vectors))
    return grid.launch(overlap_add, record)
