"""A transposed convolution whose groups are too small for a product. A work-item takes every phase of a few cells.

Which taps reach which output is the same in every cell, so it is worked out while the kernel compiles.
"""

from __future__ import annotations

from functools import cache, partial
from itertools import product
from math import prod
from operator import add
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, TransposedConv
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Truth,
    Value,
    all_of,
    argument,
    constant,
    either,
    fma,
    select,
    vector,
    when,
    within,
)
from gpudnn.kernels.layout.sweep import Sweep, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.sliding import taps_reaching

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

Offsets = tuple[int, ...]  # along each spatial axis


class Axis(NamedTuple):
    """A spatial axis, with the geometry of the window that slides over the result."""

    block: int  # outputs that a work-item takes, which are whole strides
    kernel: int
    stride: int
    dilation: int
    before: int
    sources: Index
    outputs: Index


class FewChannels(NamedTuple):
    sweep: Sweep
    src: View
    weights: View  # (output channel, input channel of its group, *taps)
    axes: tuple[Axis, ...]
    inputs: int  # channels of a group
    outputs: int
    dtype: DataType
    epilogue: Epilogue

    def sums(self, place: Place) -> dict[Offsets, Value]:
        """Of the block that starts here. They are vectors if those run along the channels."""
        (image, channel, *starts), lanes = place.at, place.lanes if place.axis == 1 else Lanes()
        firsts = [start // axis.stride for start, axis in zip(starts, self.axes, strict=True)]

        @cache
        def source(member: int, offsets: Offsets) -> tuple[Value, Truth]:
            at = list(map(add, firsts, offsets))
            exists = all_of(within(position, axis.sources) for position, axis in zip(at, self.axes, strict=True))
            load = partial(self.src.load, Place((image, channel // self.outputs * self.inputs + member, *at), 1, lanes))
            return convert(either(exists, load, partial(constant, 0, self.src.dtype, lanes.width)), self.dtype), exists

        @cache
        def weight(member: int, taps: Offsets) -> Value:
            return convert(self.weights.load(Place((channel, member, *taps), 0, lanes)), self.dtype)

        def total(output: Offsets) -> Value:
            result = constant(0, self.dtype, lanes.width)
            for member, *terms in product(range(self.inputs), *map(taps_reaching, self.axes, output)):
                taps, offsets = zip(*terms, strict=True)
                x, exists = source(member, offsets)
                result = select(exists, fma(x, weight(member, taps), result), result)  # a weight may be infinite
            return result

        return {output: total(output) for output in product(*(range(axis.block) for axis in self.axes))}

    def compute(self, place: Place) -> None:
        sums, run = self.sums(place), place.lanes.width if place.axis > 1 else 1
        results: list[Any] = []
        for *outer, first in (output for output in sums if output[-1] % run == 0):
            at = list(map(add, place.at[2:], (*outer, first)))
            exists = all_of(position < axis.outputs for position, axis in zip(at, self.axes, strict=True))
            inside = (select(exists, position, start) for position, start in zip(at, place.at[2:], strict=True))
            target = place._replace(at=(*place.at[:2], *inside))
            value = vector([sums[(*outer, first + lane)] for lane in range(run)])
            results.append((exists, partial(self.epilogue.store, target, value, self.epilogue.load(target))))
        for exists, store in results:
            when(exists, store)


def few_channels(p: FewChannels) -> None:
    for place in p.sweep.places():
        p.compute(place)


def vectors_of(problem: TransposedConv, device: Device) -> Vectors:
    """Along the channels of a depthwise problem, or along whole cells of a row, if the result runs that way."""
    tensors, last, stride = problem.output.tensors, problem.src.rank - 1, problem.windows[-1].stride
    axis = tensors[0].order()[0]
    if axis == 1 and problem.weights.shape[OC:TAP] == (1, 1):
        return widest(device, 1, [*tensors, problem.src], 4)
    if axis == last and stride in (1, 2, 4, 8):
        return Vectors(device, last, max(widest(device, last, tensors, 8).width, stride))
    return Vectors(device, 1)


def _blocks(problem: TransposedConv, vectors: Vectors) -> list[int]:
    return [vectors.width if axis == vectors.axis else x.stride for axis, x in enumerate(problem.windows, 2)]


def unrolled_terms(problem: TransposedConv, device: Device) -> int:
    """How many products and results a work-item has."""
    outputs = prod(_blocks(problem, vectors_of(problem, device)))
    cells = outputs // prod(window.stride for window in problem.windows)
    return outputs + cells * prod(problem.weights.shape[IC:])


def launch(problem: TransposedConv, device: Device) -> Launch:
    vectors, weights = vectors_of(problem, device), problem.weights
    blocks, width = _blocks(problem, vectors), vectors.width if vectors.axis == 1 else 1
    grid = schedule(problem.output.dst, vectors, steps=dict(enumerate(blocks, 2)))
    axes = tuple(
        Axis(block, x.kernel, x.stride, x.dilation, x.before, argument(x.outputs), argument(x.size))
        for block, x in zip(blocks, problem.windows, strict=True)
    )
    by_output = weights.arranged((GROUP, OC), *range(IC, weights.rank))
    record = FewChannels(
        grid.sweep,
        Vectors(device, 1, width).view(problem.src),
        Vectors(device, 0, width).view(by_output, range(by_output.rank)),
        axes,
        weights.shape[IC],
        weights.shape[OC],
        problem.dtype,
        problem.output.epilogue(vectors),
    )
    return grid.launch(few_channels, record)
