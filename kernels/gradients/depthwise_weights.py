"""The gradient of depthwise weights: a lane keeps a sum for every tap while it walks a stretch of the images."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.gradients.problem import WeightsGradient
from gpudnn.kernels.language import Index, Launch, Span, Value, argument, constant, divisor, fma, minimum, select
from gpudnn.kernels.operand import Operand
from gpudnn.kernels.scalar.convert import convert
from gpudnn.kernels.sliding import Slide, Sliding, choose_runs, pixel_axes
from gpudnn.kernels.sweep import Sweep, ceil_div, power_of_two_above, schedule, unravel, widest
from gpudnn.kernels.view import Place, Vectors, View

from gpudnn.descriptors.device import Device

MOST_TAPS = 49
_RUN = 4
_LONGEST_STRETCH = 128  # patches; short enough for plain sums to stay accurate, and for a CPU's cache


class DepthwiseWeights(NamedTuple):
    sweep: Sweep  # over (stretch, channel)
    sliding: Sliding
    diff_dst: View
    parts: View  # (stretch, channel, tap)
    patch_counts: tuple[Any, ...]
    total: Index
    each: Index

    def start(self) -> list[Value]:
        return [constant(0, self.sliding.dtype, self.sweep.width)] * int(self.sliding.tap_count)

    def stretch(self, own: Place) -> Span:
        return Span(own.at[0] * self.each, minimum((own.at[0] + 1) * self.each, self.total))

    def locate(self, own: Place, patch: Index) -> Place:
        image, *patches = unravel(patch, [0, *self.patch_counts])
        return own._replace(
            at=(image, own.at[1], *(i * run for i, run in zip(patches, self.sliding.runs, strict=True)))
        )

    def _add(self, sums: list[Value], place: Place, is_interior: bool) -> list[Value]:
        sums, outputs = list(sums), list(self.sliding.outputs(place))
        diffs = [convert(self.diff_dst.load(output), self.sliding.dtype) for output, _ in outputs]
        for output, number, tap in self.sliding.taps(place, is_interior):
            sums[number] = select(outputs[output][1], fma(tap.value, diffs[output], sums[number]), sums[number])
        return sums

    def add_interior(self, sums: list[Value], place: Place) -> list[Value]:
        return self._add(sums, place, True) if self.sliding.tests_interior else sums

    def add_border(self, sums: list[Value], place: Place) -> list[Value]:
        return self._add(sums, place, False)

    def store(self, own: Place, sums: list[Value]) -> None:
        for tap, total in enumerate(sums):
            self.parts.store(own._replace(at=(*own.at, tap)), total)


def depthwise_weights(p: DepthwiseWeights) -> None:
    for row in p.sweep.rows():
        for column in p.sweep.columns():
            own, sums = p.sweep.locate(row, column), p.start()
            for patch in p.stretch(own):
                place = p.locate(own, patch)
                sums = p.add_interior(sums, place) if p.sliding.is_interior(place) else p.add_border(sums, place)
            p.store(own, sums)


def _layout(problem: WeightsGradient, device: Device) -> tuple[Vectors, tuple[int, ...], list[int]]:
    src, taps = problem.src, prod(window.kernel for window in problem.windows)
    limit = 16 if not device.is_gpu else 4 if taps <= 9 else 2 if taps <= 25 else 1
    vectors = widest(device, 1, [src, problem.diff_dst], min(limit, power_of_two_above(src.shape[1])))
    runs = choose_runs(problem.windows, device, 1, _RUN)
    return vectors, runs, [ceil_div(window.outputs, run) for window, run in zip(problem.windows, runs, strict=True)]


def stretches(problem: WeightsGradient, device: Device) -> int:
    """Enough to fill the device, with none empty."""
    vectors, _, counts = _layout(problem, device)
    patches, lanes = problem.src.shape[0] * prod(counts), device.units * (512 if device.is_gpu else 8)
    each = min(max(patches * ceil_div(problem.src.shape[1], vectors.width) // lanes, 4), _LONGEST_STRETCH)
    return ceil_div(patches, each)


def launch(problem: WeightsGradient, parts: Operand, device: Device) -> Launch:
    vectors, runs, counts = _layout(problem, device)
    slides, total = tuple(map(Slide.of, problem.windows)), problem.src.shape[0] * prod(counts)
    sliding = Sliding(
        vectors.view(problem.src, pixel_axes(problem.src)), slides, runs, problem.dtype, 0, not device.is_gpu
    )
    each = ceil_div(total, parts.shape[0])
    plan = schedule(parts.arranged(0, 1), vectors, work=each * _RUN * parts.shape[2], order=(1, 0), is_size_fixed=True)
    divisors = tuple(divisor(count, device.is_gpu) for count in counts)
    views = vectors.view(problem.diff_dst), vectors.target(parts)
    return plan.launch(
        depthwise_weights, DepthwiseWeights(plan.sweep, sliding, *views, divisors, argument(total), argument(each))
    )
