"""Groups of one input channel, and small groups that map onto themselves: a vector holds several groups."""

from __future__ import annotations

import operator
from functools import partial
from math import prod
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Conv, used_taps
from gpudnn.kernels.gemm.transposed.recheck import Recheck, rechecked
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Index, Lanes, Launch, Value, constant, fma, select, shuffle, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.passes import Passes, patch_for_passes
from gpudnn.kernels.window.patch import Patch, choose_patch
from gpudnn.kernels.window.sliding import Sliding

from gpudnn.descriptors.device import Device

_MOST_PRODUCTS = 81  # for each output, that are unrolled


class Depthwise(NamedTuple):
    sweep: Sweep
    sliding: Sliding
    zero_point: ZeroPoint
    weights: View  # (batch, channel, *spatial, channel within the group, tap), so that a place of the output indexes it
    group_size: int
    epilogue: Epilogue
    passes: Passes
    recheck: Recheck | None
    number: Index = 0  # of the pass

    def piece(self, number: Index) -> Depthwise:
        return self._replace(sliding=self.passes.sliding(self.sliding, number), number=number)

    def start(self) -> list[Value]:
        return [constant(0, self.sliding.dtype, self.sweep.width)] * len(self.sliding.patch)

    def _convolve(self, place: Place, is_interior: bool) -> list[Value]:
        sums, size, weights = self.start(), self.group_size, {}
        zero_point = self.zero_point.load(place)
        channels = place if place.axis == 1 else place._replace(lanes=Lanes(place.lanes.width))
        for output, number, tap in self.sliding.taps(place, is_interior):
            x = tap.value if self.zero_point.stored is None else select(tap.is_inside, tap.value - zero_point, 0)
            for member in range(size):
                if (member, number) not in weights:
                    at = *place.at, member, self.passes.tap(self.number, number)
                    weights[member, number] = convert(self.weights.load(channels._replace(at=at)), self.sliding.dtype)
                spread = x if size == 1 else shuffle([x], (lane - lane % size + member for lane in range(x.width)))
                sums[output] = fma(spread, weights[member, number], sums[output])
        return sums

    def convolve_interior(self, place: Place) -> list[Value]:
        return self._convolve(place, True) if self.sliding.tests_interior else self.start()

    def convolve_border(self, place: Place) -> list[Value]:
        return self._convolve(place, False)

    def add(self, sums: list[Value], more: list[Value]) -> list[Value]:
        return list(map(operator.add, sums, more))

    def store(self, first: Place, sums: list[Value]) -> None:
        outputs = list(self.sliding.outputs(first))
        sums = rechecked(self.recheck, [place for place, _ in outputs], sums)
        inputs = [self.epilogue.load(place) for place, _ in outputs]
        for (place, exists), total, loaded in zip(outputs, sums, inputs, strict=True):
            when(exists, partial(self.epilogue.store, place, total, loaded))


def depthwise(p: Depthwise) -> None:
    for place in p.sweep.places():
        p.store(place, p.convolve_interior(place) if p.sliding.is_interior(place) else p.convolve_border(place))


def depthwise_in_passes(p: Depthwise) -> None:
    for place in p.sweep.places():
        sums = p.start()
        for number in range(p.passes.total):
            piece = p.piece(number)
            is_interior = piece.sliding.is_interior(place)
            sums = p.add(sums, piece.convolve_interior(place) if is_interior else piece.convolve_border(place))
        p.store(place, sums)


def is_unrolled(conv: Conv) -> bool:
    return prod(window.kernel for window in conv.windows) * conv.weights.shape[IC] <= _MOST_PRODUCTS


def passes(conv: Conv, patch: Patch) -> Passes:
    return Passes.one(conv.windows) if is_unrolled(conv) else Passes.of(conv.windows, patch, conv.weights.shape[IC])


def _gpu_options(conv: Conv) -> list[tuple[tuple[int, ...], int]]:
    shared, wide = [((2, 4), 4), ((4,), 4), ((2, 2), 4), ((2, 2), 8), ((2,), 8), ((4, 4), 2)], [((1,), 8)]
    # Neighbours share few pixels under a stride, and a vector along the row holds neighbours already.
    shares_pixels = conv.src.order()[0] == 1 and all(window.stride == 1 for window in conv.windows)
    return [*shared, *wide] if shares_pixels else [*wide, *shared]


def _cpu_runs(conv: Conv) -> tuple[int, ...]:
    """Loads set the pace, so a patch takes two lines of outputs where their windows overlap."""
    if len(conv.windows) < 2 or conv.src.order()[0] != 1 or conv.weights.shape[IC] > 1:
        return (4,)
    shared_lines = conv.windows[-2].kernel - conv.windows[-2].stride if conv.windows[-2].dilation == 1 else 0
    return (2, 4) if shared_lines > 1 else (2, 2) if shared_lines == 1 else (4,)


def candidate_patches(conv: Conv, device: Device) -> list[Patch]:
    """The most promising first."""
    tensors = [conv.src, *conv.output.tensors]
    if not is_unrolled(conv):
        return [patch_for_passes(tensors, conv.windows, device, 8)]
    options = _gpu_options(conv) if device.is_gpu else [(_cpu_runs(conv), 16)]
    patches = [choose_patch(tensors, conv.windows, device, *option) for option in options]
    whole_groups = [patch for patch in patches if patch.width % conv.weights.shape[IC] == 0]
    return list(dict.fromkeys(whole_groups or patches))


def _for_each_output(operand: Operand, conv: Conv) -> Operand:
    """With each channel repeated for all the outputs that it feeds."""
    copies = conv.weights.shape[OC] // conv.weights.shape[IC]
    if copies == 1:
        return operand
    repeated = operand.broadcast((copies, *operand.shape))
    return repeated.arranged(1, (2, 0), *range(3, repeated.rank))


def launch(conv: Conv, patch: Patch, device: Device) -> Launch:
    vectors, spatial, zero_point = patch.vectors(device), [()] * len(conv.windows), conv.zero_point
    taps = range(TAP, conv.weights.rank)
    weights = used_taps(conv.weights, conv.tap_ranges).arranged((), (GROUP, OC), *spatial, IC, taps)
    if isinstance(zero_point, Operand):
        zero_point = _for_each_output(zero_point.arranged((), 0, *spatial), conv)
    plan = patch.schedule(conv.src, conv.output.dst, device, weights.shape[-2] * weights.shape[-1])
    record = Depthwise(
        plan.sweep,
        patch.sliding(_for_each_output(conv.src, conv), conv.windows, device, conv.dtype),
        ZeroPoint.of(zero_point, vectors, conv.dtype),
        vectors.view(weights, range(weights.rank)),
        weights.shape[-2],
        conv.output.epilogue(vectors._replace(may_bypass_cache=patch.axis == 1)),
        passes(conv, patch),
        Recheck.of(conv, device),
    )
    return plan.launch(depthwise if is_unrolled(conv) else depthwise_in_passes, record)
