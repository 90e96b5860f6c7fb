"""Fits the tensor-core kernel to a problem: its feeds, its tile and its launch."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpudnn.kernels.gemm.gpu.tiling import Depth, make_tiling
from gpudnn.kernels.gemm.patches import Patches
from gpudnn.kernels.gemm.problem import CHANNEL, GROUP, IC, IMAGE, OC, TAP, Gemm
from gpudnn.kernels.gemm.tensor_core.feed import Feed
from gpudnn.kernels.gemm.tensor_core.instructions import CHUNK_BYTES, LINE_BYTES, SWIZZLE_BYTES
from gpudnn.kernels.gemm.tensor_core.pipeline import Pipeline, tensor_core
from gpudnn.kernels.gemm.tensor_core.tuning import Shape, Workload
from gpudnn.kernels.language import Launch, argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window


def chunk(operand: Operand) -> int:
    return CHUNK_BYTES * 8 // operand.dtype.bits


def pitch(gemm: Gemm) -> int:
    """The channels of a tap, rounded up to whole chunks."""
    return ceil_div(gemm.channels, chunk(gemm.src)) * chunk(gemm.src)


def contiguous_axis(operand: Operand, summed: int, outer: int | None, device: Device) -> int | None:
    """The axis along which aligned chunks can be copied, if there is one. Only 16-bit types can be transposed."""
    axes = (summed, outer) if outer is not None and operand.dtype.bits == 16 else (summed,)
    return next((axis for axis in axes if Vectors(device, axis, chunk(operand)).access(operand) == "vector"), None)


def source_axis(gemm: Gemm, device: Device) -> int | None:
    return contiguous_axis(gemm.src, CHANNEL, None if gemm.windows else IMAGE, device)


def weights_axis(gemm: Gemm, device: Device) -> int | None:
    return contiguous_axis(gemm.flat_weights(), IC, OC, device)


class Operands(NamedTuple):
    """A product, and the convolution whose patches it sums over if it is the gradient of that one's weights."""

    gemm: Gemm
    forward: Gemm | None = None

    def feeds(self, device: Device) -> list[Feed]:
        """Left and right, with their sizes still to be chosen."""
        gemm, flat = self.gemm, self.gemm.flat_weights()
        # The weights are patches too: of one window that covers all taps, with an image for each output channel.
        weights = replace(
            gemm, src=flat.arranged(GROUP, IC, OC, TAP), windows=(Window(gemm.taps, gemm.taps),) * (gemm.taps > 1)
        )
        sides = [(self.forward or gemm, self.forward is not None, source_axis(self.forward or gemm, device) == IMAGE)]
        sides.append((weights, False, weights_axis(gemm, device) == OC))
        feeds = []
        for side, sums_rows, has_contiguous_rows in sides:
            patches = Patches.of(side, Vectors(device, IMAGE if has_contiguous_rows else CHANNEL, chunk(side.src)))
            depth = Depth(side.taps, pitch(side) if side.has_fixed_channels else argument(pitch(side)))
            is_reused = side is not weights and side.taps > 1 and side.channels * side.src.dtype.bits < 8 * LINE_BYTES
            feeds.append(Feed(patches, depth, sums_rows, has_contiguous_rows, 0, 0, 2, is_reused))
        return feeds[::-1] if gemm.stores_along_rows else feeds

    def workload(self, device: Device) -> Workload:
        gemm, is_transposed = self.gemm, self.feeds(device)[1].is_transposed
        steps = ceil_div(gemm.taps * pitch(gemm), 8 * chunk(gemm.src))
        output_bits = sum(x.dtype.bits for x in gemm.output.tensors if not x.is_broadcast)
        return Workload(gemm.stores_along_rows, is_transposed, steps, gemm.src.dtype.bits // 8, output_bits // 8)


def launch(operands: Operands, shape: Shape, device: Device) -> Launch:
    gemm, (left, right) = operands.gemm, operands.feeds(device)
    width = min(max(CHUNK_BYTES * 8 // gemm.output.dst.dtype.bits, 4), 16, (shape.columns & -shape.columns) // 4)
    if right.is_transposed:
        width = 8 if width >= 8 else 2
    feeds = [
        left._replace(size=shape.rows, lanes=shape.lanes),
        right._replace(size=shape.columns, lanes=shape.lanes, run=2 if right.is_transposed else width),
    ]
    sizes = (shape.columns, shape.rows) if gemm.stores_along_rows else (shape.rows, shape.columns)
    if gemm.has_fixed_channels and gemm.columns % sizes[1] == 0:
        feeds[not gemm.stores_along_rows] = feeds[not gemm.stores_along_rows]._replace(has_whole_tiles=True)
    tiling, groups = make_tiling(gemm, (*sizes, 8 * chunk(gemm.src)), shape.splits, width, device, pitch(gemm))
    steps = operands.workload(device).steps  # before any split, whose count must not change the kernel
    streamed_bits = sum(x.dtype.bits for x in gemm.output.inputs if not x.is_broadcast)
    loads_early = steps <= 4 and shape.sums <= 64 and streamed_bits <= 16
    early = tuple(loads_early and not x.is_broadcast for x in gemm.output.inputs)
    record = Pipeline(tuple(feeds), tiling, gemm.dtype, shape.slabs, shape.stages, "sm_90a" in device.features, early)
    memory = shape.shared_bytes(ceil_div(steps, shape.splits)) + SWIZZLE_BYTES
    return Launch.of(tensor_core, record, groups, shape.lanes, shape.residents(steps, device), memory)
