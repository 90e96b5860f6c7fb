"""Gathers one output of a transposed convolution from just the source elements that reach it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import IC, OC, TransposedConv
from gpudnn.kernels.language import (
    Index,
    Launch,
    Span,
    Value,
    argument,
    constant,
    fma,
    index,
    loop,
    maximum,
    minimum,
    select,
)
from gpudnn.kernels.layout.sweep import Sweep, ceil_div, schedule
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.total import Total
from gpudnn.kernels.window.sliding import Slide

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, s64

Indices = tuple[Index, ...]
_RUN = 16  # channels that are added up plainly, between two steps of the compensated sum


def _sources(slide: Any, position: Index, count: int) -> Span:
    """The windows that have a tap at this position, or at one of the next `count - 1` if there is no dilation."""
    stride, dilation, shifted = slide.stride, slide.dilation, index(position + slide.before)
    first = ceil_div(maximum(shifted - (slide.kernel - 1) * dilation, 0), stride)
    stop = minimum((shifted + (count - 1)) // stride + 1, slide.outputs)
    if dilation == 1 or slide.kernel == 1:
        return Span(first, stop)
    shared = gcd(stride, dilation)  # window * stride must equal shifted, modulo the dilation
    step = dilation // shared
    residue = index((shifted // shared % step).cast(s64) * pow(stride // shared, -1, step) % step)
    return Span(first + (residue + step - first % step) % step, select(shifted % shared == 0, stop, 0), step)


def over_taps(
    slides: Sequence[Slide],
    at: Indices,
    counts: Sequence[int],
    state: Any,
    step: Callable[[Any, Indices, Indices], Any],
) -> Any:
    """`state = step(state, source position, tap)` for all that reach `at`, or a vector of `counts` from there."""

    def along(axis: int, state: Any, sources: Indices, taps: Indices) -> Any:
        if axis == len(slides):
            return step(state, sources, taps)

        def trip(state: Any, source: Index) -> Any:
            tap = (at[axis] - slides[axis].position(source)) // slides[axis].dilation
            return along(axis + 1, state, (*sources, source), (*taps, tap))

        return loop(_sources(slides[axis], at[axis], counts[axis]), state, trip)

    return along(0, state, (), ())


class Gather(NamedTuple):
    src: View
    weights: View
    slides: tuple[Slide, ...]
    inputs: Index  # channels of a group
    outputs: Index
    dtype: DataType

    @staticmethod
    def of(problem: TransposedConv, device: Device) -> Gather:
        src, weights = map(Vectors(device).view, (problem.src, problem.weights))
        inputs, outputs = (argument(problem.weights.shape[axis]) for axis in (IC, OC))
        return Gather(src, weights, tuple(map(Slide.of, problem.windows)), inputs, outputs, problem.dtype)

    def total(self, at: Indices) -> Value:
        """The sum at (image, channel, *spatial). Once it is NaN, no more terms are read."""
        image, (group, output) = at[0], divmod(at[1], self.outputs)

        def add_tap(total: Total, sources: Indices, taps: Indices) -> Total:
            def add_product(part: Value, channel: Index) -> Any:
                x = self.src.load(Place((image, group * self.inputs + channel, *sources)))
                w = self.weights.load(Place((group, output, channel, *taps)))
                return fma(convert(x, self.dtype), convert(w, self.dtype), part)

            def add_run(total: Total, first: Index) -> Total:
                stop = select(total.value == total.value, minimum(first + _RUN, self.inputs), 0)
                return total.plus(loop(Span(first, stop), constant(0, self.dtype), add_product))

            return loop(Span(0, self.inputs, _RUN), total, add_run)

        total: Total = over_taps(self.slides, at[2:], [1] * len(self.slides), Total.zero(self.dtype), add_tap)
        return total.value


class GeneralTransposed(NamedTuple):
    sweep: Sweep
    gather: Gather
    epilogue: Epilogue


def general_transposed(p: GeneralTransposed) -> None:
    for place in p.sweep.places():
        p.epilogue.store(place, p.gather.total(place.at))


def launch(problem: TransposedConv, device: Device) -> Launch:
    """A work-item for each output: slow, but it takes every problem."""
    scalars = Vectors(device)
    grid = schedule(problem.output.dst, scalars, work=16 + 4 * problem.products // problem.output.dst.size)
    record = GeneralTransposed(grid.sweep, Gather.of(problem, device), problem.output.epilogue(scalars))
    return grid.launch(general_transposed, record)
