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
from gpudnn.kernels.layout.view import View
from gpudnn.kernels.math.ops import OPS
from gpudnn.kernels.plan import Direction

from gpudnn.descriptors.device import Device

_BAND_ROWS = 1024
_MOST_STREAMED = 3  # of the epilogue's inputs
_COSTLY_OP = 14  # instructions of an op that only floats have, such as GELU


def _type_of(view: View) -> View:
    """All that the epilogue needs of a streamed tensor. Its size then never forces the kernel to 64-bit indices."""
    return View(None, view.dtype, 0, (), "vector")  # type: ignore[arg-type]


def _store(product: Product, tile: TmaTile, device: Device) -> BoxStore | None:
    """None if TMA cannot address the destination, or an input that is as large."""
    gemm, output = product.gemm, product.gemm.output
    box_columns = gcd(tile.own_columns, CHUNK, product.pitch if product.has_halo else 0)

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
    epilogue = gemm.epilogue(gemm.vectors(device, COLUMN, 1))
    views = tuple(_type_of(view) if tensor else view for view, tensor in zip(epilogue.inputs, inputs, strict=True))
    return BoxStore(
        epilogue._replace(dst=_type_of(epilogue.dst), inputs=views),
        dst,
        tuple(inputs),
        tuple(is_early),
        tile.slabs,
        tile.own_columns,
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
        argument(Direction()),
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
    is_mostly_empty = gemm.src.dtype.nbytes(gemm.channels) < LINE_BYTES or product.gaps[0] > 1.5
    if product.planes and gemm.has_fixed_channels and is_mostly_empty:  # for channels-first, it is this or cp.async
        return None
    if not (haloed and haloed.loaders(SLAB, SLAB, device) and _store(haloed, tile, device)):
        haloed = product
    (left, right), blocks = loaders, ceil_div(gemm.channels, product.span)
    of_dst = store.dst.matrix.misalignment if store else 0
    return CostModel(
        is_swapped=product.is_swapped,
        has_transposed_columns=right.is_transposed,
        steps=product.steps,
        step_bytes=product.step_bytes,
        fill=(4 * (blocks - 1) + _last_quarters(product)) / (4 * blocks),
        unused=1 - gemm.channels / (blocks * product.span),
        has_edges=(left.edge is not None, right.edge is not None),
        misalignments=(left.matrix.misalignment, right.matrix.misalignment, of_dst),
        input_bytes=gemm.src.dtype.nbytes(1),
        output_bytes=sum(x.dtype.nbytes(1) for x in gemm.output.tensors if not x.is_broadcast),
        instructions=sum(_COSTLY_OP if x.op in OPS and not OPS[x.op].bound else 1 for x in gemm.output.steps),
        buffer_bytes=store.buffer_bytes if store else 0,
        can_split=gemm.columns % 4 == 0 if product.is_swapped else product.forward is not None,
        shifts=haloed.shifts,
        halo=haloed.halo,
        gaps=haloed.gaps,
    )


def _last_quarters(product: Product) -> int:
    """Of each tap's last step, that are multiplied. A single tap is not worth a kernel of its own."""
    gemm, nbytes = product.gemm, product.gemm.src.dtype.nbytes((product.gemm.channels - 1) % product.span + 1)
    return ceil_div(nbytes, 32) if gemm.taps > 1 else product.step_bytes // 32


def launch(product: Product, tile: TmaTile, rings: Rings, device: Device) -> Launch:
    """With splits, the product's output takes the partial sums."""
    gemm, product = product.gemm, product._replace(has_halo=tile.has_halo)
    loaders, store = product.loaders(*tile[:2], device), _store(product, tile, device)
    assert loaders and store
    types = (gemm.weights.dtype, gemm.src.dtype) if product.is_swapped else (gemm.src.dtype, gemm.weights.dtype)
    transposes = tuple(loader.is_transposed for loader in loaders)
    fragments = gemm.dtype, types, transposes, tile.slabs, tile.own_columns, 2, True, product.is_swapped
    unit = Wgmma(*fragments, is_async=True, step_bytes=product.step_bytes)
    schedule, work_groups = _schedule(product, tile, device)
    halo = None
    if tile.has_halo:
        halo = Halo(*map(argument, (rings.sources, rings.source_bytes, gemm.windows[-1].dilation * product.step_bytes)))
    counts = argument(rings.stages), argument(rings.buffers)
    record = Pipeline(schedule, loaders, unit, store, *counts, tile.turns, _last_quarters(product), halo)
    return Launch.of(tensor_core_tma, record, work_groups, WORK_ITEMS, 1, rings.nbytes)
