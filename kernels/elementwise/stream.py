"""One pass over the destination, in the order of its memory."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpudnn.kernels.elementwise.gather import Unrolled, doubled
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Launch, argument, minimum, when
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.layout.sweep import GROUP_SIZE, Sweep, ceil_div, merged_axes, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors

from gpudnn.descriptors.device import Device

_MOST_UNROLLED_WORK = 8  # tensors and steps
_LEAST_BATCHED = 1 << 20  # elements, below which a GPU is short of work-items rather than of loads in flight


class Batch(NamedTuple):
    """The elements that one GPU work-item takes where it cannot take a vector, to keep as many bytes in flight."""

    axis: int
    size: Index  # of that axis
    length: int
    spacing: Index

    def store(self, epilogue: Epilogue, first: Place) -> None:
        start = first.at[self.axis]
        distances = [number * self.spacing for number in range(self.length)]
        places = [first.moved(self.axis, minimum(distance, self.size - 1 - start)) for distance in distances]
        for distance, place, inputs in zip(distances, places, list(map(epilogue.load, places)), strict=True):
            when(start + distance < self.size, partial(epilogue.store, place, inputs=inputs))


class Stream(NamedTuple):
    sweep: Sweep
    epilogue: Epilogue
    batch: Batch | Unrolled


def stream(p: Stream) -> None:
    for place in p.sweep.places():
        p.batch.store(p.epilogue, place)


def merged(output: Output) -> Output:
    """With as few axes as can be. Tensors that share a blocked layout with no padding need only one."""
    dst = output.dst
    runs_forward = all(isinstance(digit.stride, int) and digit.stride >= 0 for axis in dst.axes for digit in axis)
    is_whole_blocks = runs_forward and dst.reach == dst.size and any(map(dst.block, range(dst.rank)))
    if is_whole_blocks and all((x.axes, x.start) == (dst.axes, None) for x in output.tensors):
        return output.map(lambda x: replace(x, shape=(x.size,), axes=((Digit(x.size, 1),),)))
    return output.arranged(*merged_axes(output.tensors))


def _batch(dst: Operand) -> tuple[Operand, dict[int, int], Batch | None]:
    """What to sweep, and with which steps. Neighbouring rows share a stencil's loads; a lone row is cut into parts."""
    (along, *across), length = dst.order(), 2 if dst.dtype.bits == 64 else 4
    if dst.size >= _LEAST_BATCHED and all(map(dst.is_plain, dst.order())):
        if across and (rows := dst.shape[across[0]]) >= 4 * length:
            return dst, {across[0]: length}, Batch(across[0], argument(rows), length, 1)
        if (part := ceil_div(dst.shape[along], length)) >= GROUP_SIZE:
            return dst.sliced(along, 0, part), {}, Batch(along, argument(dst.shape[along]), length, argument(part))
    return dst, {}, None


def _most_unrolled(output: Output, vectors: Vectors) -> int:
    """Only a few operations on whole vectors take so little time that the loop's own matters."""
    are_vectors = all(vectors.access(x) in ("vector", "splat") and x.dtype.bits > 4 for x in output.tensors)
    return 4 if are_vectors and len(output.tensors) + len(output.steps) <= _MOST_UNROLLED_WORK else 1


def launch(output: Output, device: Device, widest_vector: int = 16) -> Launch:
    output = merged(output)
    axis = output.dst.order()[0]
    device = doubled(device) if output.dst.rank == 1 or output.dst.shape[axis] > 8 else device
    if device.is_gpu:  # two stores from each work-item would each write half of every sector
        widest_vector = min(widest_vector, max(4, device.vector_bytes * 8 // output.dst.dtype.bits))
    vectors = widest(device, axis, output.tensors, widest_vector)
    like, steps, batch = _batch(output.dst) if device.is_gpu and vectors.width == 1 else (output.dst, {}, None)
    work = len(output.tensors) + len(output.steps)
    run = Unrolled() if device.is_gpu else Unrolled.of(like, vectors, _most_unrolled(output, vectors))
    plan = schedule(like, vectors, steps={axis: run.count * vectors.width, **steps}, work=work * run.count)
    epilogue = output.epilogue(vectors._replace(may_bypass_cache=True))
    return plan.launch(stream, Stream(plan.sweep, epilogue, batch or run))
