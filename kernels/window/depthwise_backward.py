"""The gradient of depthwise weights: a lane keeps a sum for every tap while it walks a stretch of the images."""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.language import Index, Launch, Span, Value, argument, constant, divisor, fma, minimum, select
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div, power_of_two_above, schedule, unravel, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.patch import Patch, small_groups
from gpudnn.kernels.window.sliding import Sliding

from gpudnn.descriptors.device import Device

MOST_TAPS = 49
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
    for own in p.sweep.places():
        sums = p.start()
        for patch in p.stretch(own):
            place = p.locate(own, patch)
            sums = p.add_interior(sums, place) if p.sliding.is_interior(place) else p.add_border(sums, place)
        p.store(own, sums)


def candidate_patches(problem: WeightsGradient, device: Device) -> list[Patch]:
    """The most promising first. A lane holds a vector for every tap, so large windows get narrow ones."""
    src, windows = problem.src, problem.windows
    taps = prod(window.kernel for window in windows)
    limit = 4 if taps <= 9 else 2 if taps <= 25 else 1
    options = [((2, 4), -(-limit // 2)), ((4,), limit), ((2, 4), limit), ((2,), limit), ((2,), 2 * limit)]
    patches = []
    for runs, most in options if device.is_gpu else [((4,), 16)]:
        width = widest(device, 1, [src, problem.diff_dst], min(most, power_of_two_above(src.shape[1]))).width
        patches.append(Patch(1, width, ((1, 1, *runs))[-len(windows) :]))
    return list(dict.fromkeys(patches))


def _patch_counts(problem: WeightsGradient, patch: Patch) -> list[int]:
    return [ceil_div(window.outputs, run) for window, run in zip(problem.windows, patch.runs, strict=True)]


def stretches(problem: WeightsGradient, patch: Patch, device: Device) -> int:
    """Enough to fill the device, with none empty."""
    patches = problem.src.shape[0] * prod(_patch_counts(problem, patch))
    lanes = device.units * (512 if device.is_gpu else 8)
    each = min(max(ceil_div(patches * ceil_div(problem.src.shape[1], patch.width), lanes), 4), _LONGEST_STRETCH)
    return ceil_div(patches, each)


def launch(problem: WeightsGradient, patch: Patch, parts: Operand, device: Device) -> Launch:
    vectors, counts = patch.vectors(small_groups(device)), _patch_counts(problem, patch)
    total = problem.src.shape[0] * prod(counts)
    each = ceil_div(total, parts.shape[0])
    work = each * prod(patch.runs) * parts.shape[2]
    plan = schedule(parts.arranged(0, 1), vectors, work=work, order=(1, 0), is_size_fixed=True)
    record = DepthwiseWeights(
        plan.sweep,
        patch.sliding(problem.src, problem.windows, device, problem.dtype),
        vectors.view(problem.diff_dst),
        vectors.target(parts),
        tuple(divisor(count, device.is_gpu) for count in counts),
        argument(total),
        argument(each),
    )
    return plan.launch(depthwise_weights, record)
