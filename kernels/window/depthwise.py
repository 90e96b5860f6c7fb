"""Groups of one input channel, and small groups that map onto themselves: a vector holds several groups."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Conv, used_taps
from gpudnn.kernels.gemm.transposed.recheck import Recheck, rechecked
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Lanes, Launch, fma, select, shuffle, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.reduce.reducers import State, Sum
from gpudnn.kernels.window import driver
from gpudnn.kernels.window.blocking import Blocking, choose_blocking
from gpudnn.kernels.window.passes import Passes, TapNumber, blocking_for_passes
from gpudnn.kernels.window.sliding import Sliding

from gpudnn.descriptors.device import Device

_MOST_PRODUCTS = 81  # for each output, that are unrolled
_FEW_OUTPUTS = 3000  # for each multiprocessor, which large blocks would leave with under four warps


class Depthwise(NamedTuple):
    """The `WindowOp` of a depthwise convolution."""

    reducer: Sum
    zero_point: ZeroPoint
    weights: View  # (batch, channel, *spatial, channel within the group, tap), so that a place of the output indexes it
    group_size: int
    epilogue: Epilogue
    # In a transposed convolution, a weight that is not finite must not meet the padding. A CPU skips those taps, which
    # only its borders have. A GPU's work-items all take one path, so there the sums are rechecked.
    skips_padding: bool
    recheck: Recheck | None

    def states(self, sliding: Sliding, place: Place, is_interior: bool, number: TapNumber) -> list[State]:
        sums, size, weights = self.reducer.empty(place.lanes.width) * len(sliding.block), self.group_size, {}
        zero_point = self.zero_point.load(place)
        channels = place if place.axis == 1 else place._replace(lanes=Lanes(place.lanes.width))
        for output, tap, read in sliding.taps(place, is_interior):
            x = read.value if self.zero_point.stored is None else select(read.exists, read.value - zero_point, 0)
            total = sums[output]
            for member in range(size):
                if (member, tap) not in weights:
                    at = *place.at, member, number(tap)
                    weights[member, tap] = convert(self.weights.load(channels._replace(at=at)), sliding.dtype)
                spread = x if size == 1 else shuffle([x], (lane - lane % size + member for lane in range(x.width)))
                total = fma(spread, weights[member, tap], total)
            sums[output] = select(not self.skips_padding or read.exists, total, sums[output])
        return [[total] for total in sums]

    def store(self, sliding: Sliding, place: Place, states: list[State]) -> None:
        outputs = list(sliding.outputs(place))
        inputs = [self.epilogue.load(output) for output, _ in outputs]
        sums = rechecked(self.recheck, [output for output, _ in outputs], [total for (total,) in states])
        for (output, exists), total, loaded in zip(outputs, sums, inputs, strict=True):
            when(exists, partial(self.epilogue.store, output, total, loaded))


def is_unrolled(conv: Conv) -> bool:
    return prod(window.kernel for window in conv.windows) * conv.weights.shape[IC] <= _MOST_PRODUCTS


def passes(conv: Conv, blocking: Blocking) -> Passes | None:
    return None if is_unrolled(conv) else Passes.of(conv.windows, blocking, conv.weights.shape[IC])


def _gpu_options(conv: Conv, device: Device) -> list[tuple[tuple[int, ...], int]]:
    shared = [((2, 4), 4), ((4,), 4), ((2, 2), 4), ((2, 2), 8), ((2,), 8), ((4, 4), 2)]
    wide = [((1,), 8)]
    if conv.output.dst.size < _FEW_OUTPUTS * device.units:
        shared.insert(0, ((2,), 4))
    if conv.src.order()[0] > 1 and len(conv.windows) > 1 and conv.windows[-2].dilation == 1:
        has_vectors = (conv.windows[-1].size | conv.windows[-1].outputs) % 2 == 0  # along the row
        return [((4,), 4) if has_vectors else ((8,), 1), *wide, *shared]
    # Neighbours share few pixels under a stride, and a vector along a lone row holds neighbours already.
    shares_pixels = conv.src.order()[0] == 1 and all(window.stride == 1 for window in conv.windows)
    return [*shared, *wide] if shares_pixels else [*wide, *shared]


def _cpu_runs(conv: Conv) -> tuple[int, ...]:
    """Loads set the pace, so a block takes two lines of outputs where their windows overlap."""
    if len(conv.windows) < 2 or conv.src.order()[0] != 1 or conv.weights.shape[IC] > 1:
        return (4,)
    shared_lines = conv.windows[-2].kernel - conv.windows[-2].stride if conv.windows[-2].dilation == 1 else 0
    return (2, 4) if shared_lines > 1 else (2, 2) if shared_lines == 1 else (4,)


def candidate_blockings(conv: Conv, device: Device) -> list[Blocking]:
    """The most promising first."""
    tensors = [conv.src, *conv.output.tensors]
    if not is_unrolled(conv):
        return [blocking_for_passes(tensors, conv.windows, device, 8)]
    options = _gpu_options(conv, device) if device.is_gpu else [(_cpu_runs(conv), 16)]
    blockings = [choose_blocking(tensors, conv.windows, device, *option) for option in options]
    whole_groups = [blocking for blocking in blockings if blocking.width % conv.weights.shape[IC] == 0]
    return list(dict.fromkeys(whole_groups or blockings))


def _for_each_output(operand: Operand, conv: Conv) -> Operand:
    """With each channel repeated for all the outputs that it feeds."""
    copies = conv.weights.shape[OC] // conv.weights.shape[IC]
    if copies == 1:
        return operand
    repeated = operand.broadcast((copies, *operand.shape))
    return repeated.arranged(1, (2, 0), *range(3, repeated.rank))


def channel_views(conv: Conv, vectors: Vectors) -> tuple[Operand, ZeroPoint, View]:
    """The source, its zero point and the weights, all indexed by the output's channels."""
    spatial, zero_point, taps = [()] * len(conv.windows), conv.zero_point, range(TAP, conv.weights.rank)
    weights = used_taps(conv.weights, conv.tap_ranges).arranged((), (GROUP, OC), *spatial, IC, taps)
    if isinstance(zero_point, Operand):
        zero_point = _for_each_output(zero_point.arranged((), 0, *spatial), conv)
    zero = ZeroPoint.of(zero_point, vectors, conv.dtype)
    return _for_each_output(conv.src, conv), zero, vectors.view(weights, range(weights.rank))


def launch(conv: Conv, blocking: Blocking, device: Device) -> Launch:
    vectors, group_size = blocking.vectors(device), conv.weights.shape[IC]
    src, zero_point, weights = channel_views(conv, vectors)
    epilogue = conv.output.epilogue(vectors._replace(may_bypass_cache=blocking.axis == 1))
    padding = (False, Recheck.of(conv, device)) if device.is_gpu else (conv.phase is not None, None)
    op = Depthwise(Sum(conv.dtype, is_long=False), zero_point, weights, group_size, epilogue, *padding)
    work = group_size * prod(window.kernel for window in conv.windows)
    schedule = blocking.schedule(conv.src, conv.output.dst, device, work)
    sliding = blocking.sliding(src, conv.windows, device, conv.dtype)._replace(mode=conv.padding_mode)
    return driver.launch(schedule, sliding, op, passes(conv, blocking))
