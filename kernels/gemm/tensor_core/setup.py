"""Puts the tensor-core kernel together for a problem: `cp.async` loaders, a multiply unit and the ring of stages.

The right-hand operand is the one along which the destination is contiguous, so a channels-first result swaps the two.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.gpu.parts import MultiplyUnit
from gpudnn.kernels.gemm.gpu.store import TileStore
from gpudnn.kernels.gemm.gpu.tiling import Depth, make_tiling
from gpudnn.kernels.gemm.im2col import Im2col
from gpudnn.kernels.gemm.problem import CHANNEL, GROUP, IC, IMAGE, OC, TAP, Gemm
from gpudnn.kernels.gemm.tensor_core.instructions import CHUNK_BYTES, LINE_BYTES, SWIZZLE_BYTES
from gpudnn.kernels.gemm.tensor_core.loader import CopyLoader
from gpudnn.kernels.gemm.tensor_core.pipeline import CopyRing, tensor_core
from gpudnn.kernels.gemm.tensor_core.store import staged_store
from gpudnn.kernels.gemm.tensor_core.tuning import CostModel, TensorTile
from gpudnn.kernels.gemm.tensor_core.units import MmaSync, Wgmma
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import SECTOR_BYTES, Vectors

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window

_BATCH_WORDS = 64  # registers for the epilogue's inputs that are loaded together


def chunk(operand: Operand) -> int:
    return CHUNK_BYTES * 8 // operand.dtype.bits


def pitch(gemm: Gemm) -> int:
    """The channels of a tap, rounded up to whole chunks."""
    return ceil_div(gemm.channels, chunk(gemm.src)) * chunk(gemm.src)


def _contiguous_axis(operand: Operand, summed: int, outer: int | None, device: Device) -> int | None:
    """The axis along which aligned chunks can be copied, if there is one. Only 16-bit types can be transposed."""
    axes = (summed, outer) if outer is not None and operand.dtype.bits == 16 else (summed,)
    return next((axis for axis in axes if Vectors(device, axis, chunk(operand)).access(operand) == "vector"), None)


def source_axis(gemm: Gemm, device: Device) -> int | None:
    return _contiguous_axis(gemm.src, CHANNEL, None if gemm.windows else IMAGE, device)


def weights_axis(gemm: Gemm, device: Device) -> int | None:
    return _contiguous_axis(gemm.flat_weights(), IC, OC, device)


class Operands(NamedTuple):
    """A product, and the convolution whose im2col matrix it sums over if it is the gradient of that one's weights."""

    gemm: Gemm
    forward: Gemm | None = None

    def loaders(self, device: Device) -> list[CopyLoader]:
        """Left and right, with their sizes still to be chosen."""
        gemm, flat = self.gemm, self.gemm.flat_weights()
        # The weights are an im2col matrix too: one window covers all taps, with an image for each output channel.
        weights = replace(
            gemm, src=flat.arranged(GROUP, IC, OC, TAP), windows=(Window(gemm.taps, gemm.taps),) * (gemm.taps > 1)
        )
        source = self.forward or gemm
        axes = source_axis(source, device), weights_axis(gemm, device)
        assert None not in axes, "planning copies an operand that has no aligned chunks"
        sides = (source, self.forward is not None, axes[0] == IMAGE), (weights, False, axes[1] == OC)
        loaders = []
        for side, sums_rows, has_contiguous_rows in sides:
            matrix = Im2col.of(side, Vectors(device, IMAGE if has_contiguous_rows else CHANNEL, chunk(side.src)))
            depth = Depth(side.taps, side.size(pitch(side)))
            is_reused = side is not weights and side.taps > 1 and side.channels * side.src.dtype.bits < 8 * LINE_BYTES
            loaders.append(CopyLoader(matrix, depth, sums_rows, has_contiguous_rows, is_reused, side is weights))
        return loaders[::-1] if gemm.stores_along_rows else loaders

    def cost_model(self, device: Device) -> CostModel:
        gemm, is_transposed = self.gemm, self.loaders(device)[1].is_transposed
        steps = ceil_div(gemm.taps * pitch(gemm), 8 * chunk(gemm.src))
        output_bits = sum(x.dtype.bits for x in gemm.output.tensors if not x.is_broadcast)
        factors = () if gemm.has_fixed_channels or self.forward else (gemm.src, gemm.weights)  # a matmul's
        misaligned = sum(x.dtype.nbytes(x.alignment(x.order()[0])) % SECTOR_BYTES > 0 for x in factors)
        nbytes = gemm.src.dtype.bits // 8, output_bits // 8
        return CostModel(gemm.stores_along_rows, is_transposed, steps, *nbytes, misaligned)


def _store(gemm: Gemm, tile: TensorTile, columns: int, width: int, steps: int, device: Device) -> TileStore:
    store = TileStore.of(gemm, columns, tile.splits, width, device)
    words = sum(32 if view.access == "scattered" else view.dtype.bits for view in store.epilogue.inputs) * width // 32
    streamed_bits = sum(x.dtype.bits for x in gemm.output.inputs if not x.is_broadcast)
    loads_early = steps <= 4 and tile.accumulators <= 64 and streamed_bits <= 16
    early = tuple(loads_early and not x.is_broadcast for x in gemm.output.inputs)
    return store._replace(batch=max(2, _BATCH_WORDS // max(words, 8) & -2), early_inputs=early)


def vector_width(gemm: Gemm, tile: TensorTile, can_shuffle: bool) -> int:
    """Of the results. Unless the loader `can_shuffle` the columns, threads trade their accumulators in eights."""
    width = min(max(CHUNK_BYTES * 8 // gemm.output.dst.dtype.bits, 4), 16, (tile.columns & -tile.columns) // 4)
    return width if can_shuffle else 8 if width >= 8 else 2


def multiply_unit(
    gemm: Gemm, tile: TensorTile, stages: Sequence[Any], width: int, is_shuffled: bool, device: Device
) -> MultiplyUnit:
    """Each of the two `stages` has a `dtype`, and `is_transposed` or not."""
    kinds = tuple(stage.dtype for stage in stages), tuple(stage.is_transposed for stage in stages)
    fragments = gemm.dtype, *kinds, tile.slabs, tile.columns, width, is_shuffled, gemm.stores_along_rows
    return Wgmma(*fragments, is_async=tile.stages > 3) if "sm_90a" in device.features else MmaSync(*fragments)


def launch(operands: Operands, tile: TensorTile, device: Device) -> Launch:
    gemm, (left, right) = operands.gemm, operands.loaders(device)
    rows, columns = (tile.columns, tile.rows) if gemm.stores_along_rows else (tile.rows, tile.columns)
    width = vector_width(gemm, tile, not right.is_transposed)
    if staged := staged_store(gemm, (rows, columns), tile.splits, tile.work_items, width, device):
        width = 2
    if not right.is_transposed:
        right = right._replace(run=width)
    has_whole_tiles = gemm.has_fixed_channels and gemm.columns % columns == 0
    loaders = tuple(
        loader._replace(size=size, work_items=tile.work_items, has_whole_tiles=loader.is_weights and has_whole_tiles)
        for loader, size in ((left, tile.rows), (right, tile.columns))
    )
    unit = multiply_unit(gemm, tile, loaders, width, right.run == width, device)

    tiling, groups = make_tiling(gemm, (rows, columns, 8 * chunk(gemm.src)), tile.splits, pitch(gemm))
    steps = operands.cost_model(device).steps  # before any split, whose count must not change the kernel
    record = CopyRing(tiling, loaders, unit, staged or _store(gemm, tile, columns, width, steps, device), tile.stages)
    memory = max(tile.shared_bytes(ceil_div(steps, tile.splits)), staged.nbytes if staged else 0) + SWIZZLE_BYTES
    return Launch.of(tensor_core, record, groups, tile.work_items, tile.residents(steps, device), memory)
