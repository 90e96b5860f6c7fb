"""Puts Hopper's pipeline together for a problem."""

from __future__ import annotations

from functools import partial
from math import gcd

from gpudnn.kernels.gemm.problem import COLUMN, POSITION
from gpudnn.kernels.gemm.tensor_core.instructions import LINE_BYTES
from gpudnn.kernels.gemm.tensor_core.units import Wgmma
from gpudnn.kernels.gemm.tma.loader import SLAB
from gpudnn.kernels.gemm.tma.operands import Product
from gpudnn.kernels.gemm.tma.pipeline import WORK_ITEMS, Pipeline, tensor_core_tma
from gpudnn.kernels.gemm.tma.schedule import Schedule
from gpudnn.kernels.gemm.tma.stages import Halo
from gpudnn.kernels.gemm.tma.store import BoxStore, Streamed
from gpudnn.kernels.gemm.tma.tuning import CHUNK, CostModel, Rings, TmaTile
from gpudnn.kernels.gemm.transposed.cells import Cells
from gpudnn.kernels.gemm.transposed.recheck import Recheck
from gpudnn.kernels.language import Launch, argument, divisor
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.math.ops import OPS

from gpudnn.descriptors.device import Device

_BAND_ROWS = 2048
_MOST_STREAMED = 3  # of the epilogue's inputs
_COSTLY_OP = 14  # instructions of an op that only floats have, such as GELU


def _store(product: Product, tile: TmaTile, device: Device) -> BoxStore | None:
    """None if TMA cannot address the destination, or an input that is as large."""
    gemm, output, box_columns = (
        product.gemm,
        product.gemm.output,
        gcd(tile.columns, CHUNK, product.has_halo and product.pitch),
    )

    def streamed(tensor: Operand, offset: int, is_written: bool = False) -> Streamed | None:
        lines = product.result_lines(tensor, tile.splits)
        matrix = lines and lines.matrix(min(SLAB, LINE_BYTES * 8 // tensor.dtype.bits), box_columns, is_written)
        return matrix and Streamed(matrix, tensor.dtype, offset, CHUNK)

    dst, inputs, is_early = streamed(output.dst, 0, True), list[Streamed | None](), []
    if dst is None or output.more_dsts or Cells.overhanging(gemm):
        return None
    nbytes = dst.dtype.nbytes(SLAB * CHUNK)
    for tensor, by_rows in zip(output.inputs, gemm.by_rows().inputs, strict=True):
        is_early.append(not any(digit.stride for digit in by_rows.axes[POSITION if product.is_swapped else COLUMN]))
        is_in_place = tensor.dtype.bits == dst.dtype.bits and all(x.offset for x in inputs if x)
        has_room = not is_early[-1] and sum(map(bool, inputs)) < _MOST_STREAMED
        inputs.append(streamed(tensor, 0 if is_in_place else nbytes) if has_room else None)
        if inputs[-1] and not is_in_place:
            nbytes += tensor.dtype.nbytes(SLAB * CHUNK)
        if not (inputs[-1] or is_early[-1] or tensor.is_broadcast):
            return None
    return BoxStore(
        gemm.epilogue(gemm.vectors(device, COLUMN, 1)),
        dst,
        tuple(inputs),
        tuple(is_early),
        tile.slabs,
        tile.columns,
        argument(box_columns) if product.has_halo else box_columns,
        nbytes,
        tuple(map(argument, product.shape)),
        (product.left_planes(), product.right_planes()),
        product.is_swapped,
        gemm.column_step and argument(gemm.column_step),
        Recheck.of(gemm, device),
    )


def _schedule(product: Product, tile: TmaTile, device: Device) -> tuple[Schedule, int]:
    """And its work-groups."""
    row_tiles, column_tiles = map(ceil_div, product.shape, tile[:2])
    band = min(_BAND_ROWS // tile.rows, row_tiles)
    last_band, tiles = (row_tiles - 1) // band, product.gemm.groups * tile.splits * row_tiles * column_tiles
    work_groups, by = min(tiles, device.units), partial(divisor, multiplies=True)
    schedule = Schedule(
        tile.rows,
        tile.columns,
        (by(band), by(row_tiles - last_band * band)),
        argument(last_band),
        by(band * column_tiles),
        by(row_tiles * column_tiles),
        None if tile.splits == 1 else by(tile.splits),
        argument(product.steps),
        0 if tile.splits == 1 else argument(ceil_div(product.steps, tile.splits)),
        argument(tiles),
        argument(work_groups),
    )
    return schedule, work_groups


def cost_model(product: Product, device: Device) -> CostModel | None:
    """None if TMA cannot address the factors."""
    gemm, tile = product.gemm, TmaTile(SLAB, SLAB, 2)
    if not (loaders := "sm_90a" in device.features and product.loaders(SLAB, SLAB, device)):
        return None
    store, haloed = _store(product, tile, device), product.with_halo()
    if not store and gemm.has_fixed_channels:  # only its splits could be stored, which is not worth more kernels
        return None
    if not (haloed and haloed.loaders(SLAB, SLAB, device) and _store(haloed, tile, device)):
        haloed = product
    blocks = ceil_div(gemm.channels, product.span)
    return CostModel(
        product.is_swapped,
        loaders[1].is_transposed,
        product.steps,
        1 - (4 - _last_quarters(product)) / (4 * blocks),
        tuple(loader.matrix.misalignment for loader in loaders),
        gemm.src.dtype.nbytes(1),
        sum(x.dtype.nbytes(1) for x in gemm.output.tensors if not x.is_broadcast),
        sum(_COSTLY_OP if x.op in OPS and not OPS[x.op].bound else 1 for x in gemm.output.steps),
        store.buffer_bytes if store else 0,
        gemm.columns % 4 == 0 if product.is_swapped else product.forward is not None,
        haloed.shifts,
        haloed.halo,
        haloed.gaps,
    )


def _last_quarters(product: Product) -> int:
    """Of each tap's last step, that are multiplied. A single tap is not worth a kernel of its own."""
    gemm, span = product.gemm, product.span
    return ceil_div((gemm.channels - 1) % span + 1, span // 4) if gemm.taps > 1 else 4


def launch(product: Product, tile: TmaTile, rings: Rings, device: Device) -> Launch:
    """With splits, the product's output takes the partial sums."""
    gemm, product = product.gemm, product._replace(has_halo=tile.has_halo)
    loaders, store = product.loaders(*tile[:2], device), _store(product, tile, device)
    assert loaders and store
    types = (gemm.weights.dtype, gemm.src.dtype) if product.is_swapped else (gemm.src.dtype, gemm.weights.dtype)
    transposes = tuple(loader.is_transposed for loader in loaders)
    unit = Wgmma(gemm.dtype, types, transposes, tile.slabs, tile.columns, 2, True, product.is_swapped, is_async=True)
    schedule, work_groups = _schedule(product, tile, device)
    halo = None
    if tile.has_halo:
        halo = Halo(*map(argument, (rings.sources, rings.source_bytes, gemm.windows[-1].dilation * LINE_BYTES)))
    record = Pipeline(
        schedule,
        loaders,
        unit,
        store,
        argument(rings.stages),
        argument(rings.buffers),
        tile.turns,
        _last_quarters(product),
        halo,
    )
    return Launch.of(tensor_core_tma, record, work_groups, WORK_ITEMS, 1, rings.nbytes)
