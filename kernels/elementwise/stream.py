"""One pass over the destination, in the order of its memory."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.operand import Digit
from gpudnn.kernels.layout.sweep import Sweep, merged_axes, schedule, widest

from gpudnn.descriptors.device import Device


class Stream(NamedTuple):
    sweep: Sweep
    epilogue: Epilogue


def stream(p: Stream) -> None:
    for place in p.sweep.places():
        p.epilogue.prefetch(place)
        p.epilogue.store(place)


def merged(output: Output) -> Output:
    """With as few axes as can be. Tensors that share a blocked layout with no padding need only one."""
    dst = output.dst
    runs_forward = all(isinstance(digit.stride, int) and digit.stride >= 0 for axis in dst.axes for digit in axis)
    is_whole_blocks = runs_forward and dst.reach == dst.size and any(map(dst.block, range(dst.rank)))
    if is_whole_blocks and all((x.axes, x.start) == (dst.axes, None) for x in output.tensors):
        return output.map(lambda x: replace(x, shape=(x.size,), axes=((Digit(x.size, 1),),)))
    return output.arranged(*merged_axes(output.tensors))


def launch(output: Output, device: Device, widest_vector: int = 16) -> Launch:
    output = merged(output)
    axis = output.dst.order()[0]
    if device.vector_bytes == 32 and (output.dst.rank == 1 or output.dst.shape[axis] > 8):
        device = replace(device, vector_bytes=64)  # two registers at a time hide the latency of a long chain
    vectors = widest(device, axis, output.tensors, widest_vector)
    plan = schedule(output.dst, vectors, work=len(output.tensors) + len(output.steps))
    return plan.launch(stream, Stream(plan.sweep, output.epilogue(vectors._replace(may_bypass_cache=True))))
