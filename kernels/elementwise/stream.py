"""One pass over the destination, in the order of its memory."""

from __future__ import annotations

from dataclasses import replace
from math import gcd
from typing import Any, NamedTuple

from gpudnn.kernels.elementwise.gather import Unrolled, doubled, gpu_walk
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.operand import Digit
from gpudnn.kernels.layout.sweep import Sweep, merged_axes, schedule, widest
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.math.ops import OPS

from gpudnn.descriptors.device import Device

_MOST_UNROLLED_WORK = 8  # tensors and steps


class Stream(NamedTuple):
    sweep: Sweep
    epilogue: Epilogue
    repeats: Any  # `Repeats`, `Unrolled`, or one of those in stencil.py


def stream(p: Stream) -> None:
    for place in p.sweep.places():
        p.repeats.store(p.epilogue, place)


def merged(output: Output) -> Output:
    """With as few axes as can be. Tensors that share a blocked layout with no padding need only one."""
    dst = output.dst
    runs_forward = all(isinstance(digit.stride, int) and digit.stride >= 0 for axis in dst.axes for digit in axis)
    is_whole_blocks = runs_forward and dst.reach == dst.size and any(map(dst.block, range(dst.rank)))
    if is_whole_blocks and all((x.axes, x.start) == (dst.axes, None) for x in output.tensors):
        return output.map(lambda x: replace(x, shape=(x.size,), axes=((Digit(x.size, 1),),)))
    return output.arranged(*merged_axes(output.tensors))


def _gpu_repeats(output: Output, width: int) -> int:
    """Narrow loads need several, and so does long arithmetic, during which a work-item has none in flight."""
    if width == 1:
        return 2 if output.dst.dtype.bits == 64 else 4
    is_costly = any(step.op in OPS and OPS[step.op].bound is None for step in output.steps)
    bits = sum(x.dtype.bits for x in output.tensors if not x.is_broadcast)
    return 2 if is_costly and bits * width <= 3 * 128 else 1


def _most_unrolled(output: Output, vectors: Vectors) -> int:
    """Only a few operations on whole vectors take so little time that the loop's own matters.

    Narrow integers are unrolled so that they can be joined into vectors that fill a register.
    """
    are_vectors = all(vectors.access(x) in ("vector", "splat") and x.dtype.bits > 4 for x in output.tensors)
    dtypes = {x.dtype for x in output.tensors} | output.expression.dtypes
    are_narrow = all(not dtype.is_float and dtype.bits <= 16 for dtype in dtypes if dtype)
    return 4 if are_vectors and (are_narrow or len(output.tensors) + len(output.steps) <= _MOST_UNROLLED_WORK) else 1


def _in_whole_vectors(output: Output) -> Output:
    """With one axis, if rows of an odd length would keep a GPU from aligned vectors. It gathers what is broadcast."""
    dst, flat = output.dst, output.arranged(output.dst.order()[::-1])
    streams = [x for x, whole in zip(flat.tensors, output.tensors, strict=True) if not whole.is_broadcast]
    is_dense = all(x.is_plain(0) and x.stride(0) == 1 and not x.alignment(0) % 16 for x in streams)
    has_odd_rows = dst.dtype.nbytes(gcd(dst.shape[dst.order()[0]], 8)) < 8
    return flat if is_dense and has_odd_rows else output


def launch(output: Output, device: Device, widest_vector: int = 16) -> Launch:
    output = _in_whole_vectors(merged(output)) if device.is_gpu and widest_vector > 1 else merged(output)
    axis = output.dst.order()[0]
    device = doubled(device) if output.dst.rank == 1 or output.dst.shape[axis] > 8 else device
    if device.is_gpu:  # two stores from each work-item would each write half of every sector
        widest_vector = min(widest_vector, max(4, device.lanes(output.dst.dtype)))
    vectors = widest(device, axis, output.tensors, widest_vector)
    if device.is_gpu:
        _, grid, repeats = gpu_walk(output.dst, vectors, _gpu_repeats(output, vectors.width))
    else:
        repeats = Unrolled.of(output.tensors, vectors, _most_unrolled(output, vectors))
        work = (len(output.tensors) + len(output.steps)) * repeats.count
        grid = schedule(output.dst, vectors, steps={axis: repeats.count * vectors.width}, work=work)
    return grid.launch(stream, Stream(grid.sweep, output.epilogue(vectors._replace(may_bypass_cache=True)), repeats))
