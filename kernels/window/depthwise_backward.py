"""The gradient of depthwise weights: a work-item keeps a sum for every tap while it walks a stretch of the images."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NamedTuple, cast

from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.language import Index, Launch, Span, Value, argument, constant, divisor, fma, minimum, select
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div, power_of_two_above, schedule, unravel, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.blocking import Blocking, small_groups
from gpudnn.kernels.window.sliding import Sliding

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window

_MOST_TAPS = 49  # of one launch
_LONGEST_STRETCH = 128  # blocks; short enough for plain sums to stay accurate, and for a CPU's cache


class DepthwiseWeights(NamedTuple):
    sweep: Sweep  # over (stretch, channel)
    sliding: Sliding
    diff_dst: View
    parts: View  # (stretch, channel, tap)
    block_counts: tuple[Any, ...]
    total: Index
    each: Index

    def start(self) -> list[Value]:
        return [constant(0, self.sliding.dtype, self.sweep.width)] * prod(
            cast(int, s.kernel) for s in self.sliding.slides
        )

    def stretch(self, own: Place) -> Span:
        return Span(own.at[0] * self.each, minimum((own.at[0] + 1) * self.each, self.total))

    def locate(self, own: Place, block: Index) -> Place:
        image, *blocks = unravel(block, [0, *self.block_counts])
        return own._replace(at=(image, own.at[1], *(i * run for i, run in zip(blocks, self.sliding.runs, strict=True))))

    def _add(self, sums: list[Value], place: Place, is_interior: bool) -> list[Value]:
        sums, outputs = list(sums), list(self.sliding.outputs(place))
        diffs = [convert(self.diff_dst.load(output), self.sliding.dtype) for output, _ in outputs]
        for output, number, tap in self.sliding.taps(place, is_interior):
            sums[number] = select(outputs[output][1], fma(tap.value, diffs[output], sums[number]), sums[number])
        return sums

    def add(self, sums: list[Value], place: Place) -> list[Value]:
        return self.sliding.by_region(place, partial(self._add, sums, place))

    def store(self, own: Place, sums: list[Value]) -> None:
        for tap, total in enumerate(sums):
            self.parts.store(own._replace(at=(*own.at, tap)), total)


def depthwise_weights(p: DepthwiseWeights) -> None:
    for own in p.sweep.places():
        sums = p.start()
        for block in p.stretch(own):
            sums = p.add(sums, p.locate(own, block))
        p.store(own, sums)


def _part_of(window: Window, first: int, count: int) -> Window:
    before, skipped = window.before - first * window.dilation, window.kernel - first - count
    return replace(window, kernel=count, before=before, after=window.after - skipped * window.dilation)


def pieces(windows: tuple[Window, ...]) -> list[tuple[Window, ...]]:
    """Windows with the same outputs, each of a few neighbouring taps, which together are all the taps in order."""
    if prod(window.kernel for window in windows) <= _MOST_TAPS:
        return [windows]
    window, inner = windows[0], windows[1:]
    most = max(_MOST_TAPS // prod(x.kernel for x in inner), 1)
    each = ceil_div(window.kernel, ceil_div(window.kernel, most))
    parts = [_part_of(window, first, min(each, window.kernel - first)) for first in range(0, window.kernel, each)]
    return [(part, *rest) for part in parts for rest in pieces(inner)]


def candidate_blockings(problem: WeightsGradient, device: Device) -> list[Blocking]:
    """The most promising first. A work-item holds a vector for every tap, so large windows get narrow ones."""
    src, windows = problem.src, problem.windows
    taps = prod(window.kernel for window in windows)
    limit = 4 if taps <= 9 else 2 if taps <= 25 else 1
    options = [((2, 4), -(-limit // 2)), ((4,), limit), ((2, 4), limit), ((2,), limit), ((2,), 2 * limit)]
    blockings = []
    for runs, most in options if device.is_gpu else [((4,), 16)]:
        width = widest(device, 1, [src, problem.diff_dst], min(most, power_of_two_above(src.shape[1]))).width
        blockings.append(Blocking(1, width, ((1, 1, *runs))[-len(windows) :]))
    return list(dict.fromkeys(blockings))


def _block_counts(problem: WeightsGradient, blocking: Blocking) -> list[int]:
    return [ceil_div(window.outputs, run) for window, run in zip(problem.windows, blocking.runs, strict=True)]


def stretches(problem: WeightsGradient, blocking: Blocking, device: Device) -> int:
    """Enough to fill the device, with none empty."""
    blocks = problem.src.shape[0] * prod(_block_counts(problem, blocking))
    work_items = device.units * (512 if device.is_gpu else 8)
    each = min(max(ceil_div(blocks * ceil_div(problem.src.shape[1], blocking.width), work_items), 4), _LONGEST_STRETCH)
    return ceil_div(blocks, each)


def launch(problem: WeightsGradient, blocking: Blocking, parts: Operand, device: Device) -> Launch:
    vectors, counts = blocking.vectors(small_groups(device)), _block_counts(problem, blocking)
    total = problem.src.shape[0] * prod(counts)
    each = ceil_div(total, parts.shape[0])
    work = each * prod(blocking.runs) * parts.shape[2]
    grid = schedule(parts.arranged(0, 1), vectors, work=work, order=(1, 0), is_size_fixed=True)
    record = DepthwiseWeights(
        grid.sweep,
        blocking.sliding(problem.src, problem.windows, device, problem.dtype),
        vectors.view(problem.diff_dst),
        vectors.target(parts),
        tuple(divisor(count, device.is_gpu) for count in counts),
        argument(total),
        argument(each),
    )
    return grid.launch(depthwise_weights, record)
