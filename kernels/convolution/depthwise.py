"""Depthwise convolution, and small groups that map onto themselves: a vector holds the channels of several groups."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.convolution.patches import ZeroPoint
from gpudnn.kernels.convolution.problem import GROUP, IC, OC, TAP, Conv, used_taps
from gpudnn.kernels.epilogue import Epilogue
from gpudnn.kernels.language import Lanes, Launch, Value, constant, fma, select, shuffle, when
from gpudnn.kernels.operand import Operand
from gpudnn.kernels.patch import Patch, choose_patch
from gpudnn.kernels.scalar.convert import convert
from gpudnn.kernels.sliding import Sliding
from gpudnn.kernels.sweep import Sweep
from gpudnn.kernels.view import Place, View

from gpudnn.descriptors.device import Device

MOST_PRODUCTS = 81


class Depthwise(NamedTuple):
    sweep: Sweep
    sliding: Sliding
    zero_point: ZeroPoint
    weights: View  # (batch, channel, *spatial, channel within the group, tap), so that a place of the output indexes it
    group_size: int
    epilogue: Epilogue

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
                    loaded = self.weights.load(channels._replace(at=(*place.at, member, number)))
                    weights[member, number] = convert(loaded, self.sliding.dtype)
                spread = x if size == 1 else shuffle([x], (lane - lane % size + member for lane in range(x.width)))
                sums[output] = fma(spread, weights[member, number], sums[output])
        return sums

    def convolve_interior(self, place: Place) -> list[Value]:
        return self._convolve(place, True) if self.sliding.tests_interior else self.start()

    def convolve_border(self, place: Place) -> list[Value]:
        return self._convolve(place, False)

    def store(self, first: Place, sums: list[Value]) -> None:
        outputs = list(self.sliding.outputs(first))
        inputs = [self.epilogue.load(place) for place, _ in outputs]
        for (place, exists), total, loaded in zip(outputs, sums, inputs, strict=True):
            when(exists, partial(self.epilogue.store, place, total, loaded))


def depthwise(p: Depthwise) -> None:
    for row in p.sweep.rows():
        for column in p.sweep.columns():
            place = p.sweep.locate(row, column)
            p.store(place, p.convolve_interior(place) if p.sliding.is_interior(place) else p.convolve_border(place))


def _gpu_options(conv: Conv) -> list[tuple[tuple[int, ...], int]]:
    shared, wide = [((2, 4), 4), ((4,), 4), ((2, 2), 4), ((2, 2), 8), ((2,), 8), ((4, 4), 2)], [((1,), 8)]
    # Neighbours share few pixels under a stride, and a vector along the row holds neighbours already.
    shares_pixels = conv.src.order()[0] == 1 and all(window.stride == 1 for window in conv.windows)
    return [*shared, *wide] if shares_pixels else [*wide, *shared]


def _cpu_runs(conv: Conv) -> tuple[int, ...]:
    """Loads set the pace, so a patch takes two lines of outputs where their windows overlap."""
    if len(conv.windows) < 2 or conv.src.order()[0] != 1 or conv.weights.shape[IC] > 1:
        return (4,)
    shared_lines = conv.windows[-2].kernel - conv.windows[-2].stride
    return (2, 4) if shared_lines > 1 else (2, 2) if shared_lines == 1 else (4,)


def candidate_patches(conv: Conv, device: Device) -> list[Patch]:
    """The most promising first."""
    options = _gpu_options(conv) if device.is_gpu else [(_cpu_runs(conv), 16)]
    patches = [choose_patch([conv.src, *conv.output.tensors], conv.windows, device, *option) for option in options]
    whole_groups = [patch for patch in patches if patch.width % conv.weights.shape[IC] == 0]
    return list(dict.fromkeys(whole_groups or patches))


def launch(conv: Conv, patch: Patch, device: Device) -> Launch:
    vectors, spatial, zero_point = patch.vectors(device), [()] * len(conv.windows), conv.zero_point
    taps = range(TAP, conv.weights.rank)
    weights = used_taps(conv.weights, conv.tap_ranges).arranged((), (GROUP, OC), *spatial, IC, taps)
    if isinstance(zero_point, Operand):
        zero_point = zero_point.arranged((), 0, *spatial)
    plan = patch.schedule(conv.src, conv.output.dst, device, weights.shape[-2] * weights.shape[-1])
    record = Depthwise(
        plan.sweep,
        patch.sliding(conv.src, conv.windows, device, conv.dtype),
        ZeroPoint.of(zero_point, vectors, conv.dtype),
        vectors.view(weights, range(weights.rank)),
        weights.shape[-2],
        conv.output.epilogue(vectors._replace(may_bypass_cache=patch.axis == 1)),
    )
    return plan.launch(depthwise, record)
