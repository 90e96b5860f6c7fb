"""When a CPU convolves with vectors across pixels, and with which tile."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import f32
from gpudnn.descriptors.window import Window
from gpudnn.kernels.elementwise import short_rows
from gpudnn.kernels.gemm import direct
from gpudnn.kernels.gemm.cpu.units import choose_unit
from gpudnn.kernels.gemm.direct import Tile
from gpudnn.kernels.gemm.problem import CHANNEL, COLUMN, IC, IMAGE, OC, POSITION, Conv, Gemm, sum_bound
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import MOST_INTERLEAVED
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.window.sliding import FIRST_SPATIAL
from gpudnn.planning.elementwise import packed, staged
from gpudnn.planning.gemm import amx, cpu
from gpudnn.planning.gemm.staging import FEW_PRODUCTS, panels
from gpudnn.planning.selection import Implementation
from gpudnn.planning.window import depthwise

_MOST_TERMS = 8192  # whose plain sum stays accurate
_MOST_INTERLEAVED_OUTPUTS = 8
_MOST_CHANNELS, _MOST_VECTORS = 8, 8  # of a tile
_MOST_COMPILED_DEPTH = 16  # of a matmul, which then has a kernel for each
_AMX_GAIN = 8  # over the vector unit of the same types


def _objection(conv: Conv, device: Device) -> str | None:
    if device.is_gpu:
        return "it is for CPUs"
    if conv.zero_point is not None or not conv.src.size:
        return "it takes no zero point and no empty source"
    return f"a plain sum of {conv.depth} terms is not accurate" if conv.depth > _MOST_TERMS else None


def _as_one_row(conv: Conv) -> Conv:
    """A 1x1 convolution need not end its vectors where the rows do."""
    axes: list[Any] = [0, 1, *[()] * (len(conv.windows) - 1), range(FIRST_SPATIAL, conv.src.rank)]
    src, output = conv.src.arranged(*axes), conv.output.arranged(*axes)
    if all(window.is_pointwise for window in conv.windows) and all(x.is_plain(-1) for x in (src, *output.tensors)):
        return replace(conv, src=src, windows=tuple(Window(size, 1) for size in src.shape[2:]), output=output)
    return conv


def _simplified(conv: Conv) -> Conv:
    """Small sums of bytes are exact in f32 too, where a product takes one instruction."""
    bound = sum_bound(conv.factors, conv.depth)
    return _as_one_row(replace(conv, dtype=f32) if bound and bound <= 2**24 else conv)


def _interleaves(conv: Conv) -> bool:
    output = conv.output.arranged(0, *range(FIRST_SPATIAL, conv.src.rank), 1)
    return 1 < output.dst.shape[-1] <= _MOST_INTERLEAVED_OUTPUTS and short_rows.are_dense(output)


def _reads_in_place(conv: Conv) -> bool:
    src, last = conv.src, conv.src.rank - 1
    longest = MOST_INTERLEAVED if all(window.is_pointwise for window in conv.windows) else 1
    return src.dtype is conv.dtype and src.is_plain(last) and 0 < src.stride(last) <= longest


# Costs count multiply-adds of vectors. They were fitted on an AMD EPYC (Zen 5), and checked on a Xeon with AVX2.


def _step_cost(tile: Tile, stride: int = 1, border_share: float = 0) -> float:
    """A source vector straddles two cache lines. A stride makes it several, and at the border each has a mask."""
    parts = stride if stride <= MOST_INTERLEAVED else tile.width
    loads = tile.channels + tile.vectors * (2 * parts + border_share * (3 * parts - 2))
    return max(tile.vectors * tile.channels, loads, 8) + loads / 4 + 1.5 * (parts - 1) * tile.vectors


def _tiles_cost(conv: Conv, tile: Tile) -> float:
    counts, window = [*conv.output.dst.shape], conv.windows[-1]
    counts[-1] = ceil_div(counts[-1], tile.width)
    counts[1], counts[tile.axis] = ceil_div(counts[1], tile.channels), ceil_div(counts[tile.axis], tile.vectors)
    step = _step_cost(tile, window.stride, min(1, (1 + window.reads_padding) / counts[-1]))
    return prod(counts) * (conv.depth * step + 6 * tile.vectors * tile.channels + 40)


def _choose_tile(conv: Conv, device: Device) -> Tile:
    """Only its axis depends on the size of the image, so that new sizes compile little."""
    width, outputs, last = device.lanes(conv.dtype), conv.weights.shape[OC], conv.src.rank - 1
    interleaves = _interleaves(conv)
    tiles = (
        Tile(width, min((device.registers - 1) // (channels + 1), _MOST_VECTORS), last, channels, interleaves)
        for channels in range(1, min(outputs, _MOST_CHANNELS) + 1)
        if outputs % channels == 0 or (conv.groups == 1 and not interleaves)
    )
    tile = min(tiles, key=lambda x: ceil_div(outputs, x.channels) * _step_cost(x) / x.vectors)
    axes = range(last, FIRST_SPATIAL - 1, -1)[:2]
    return min((tile._replace(axis=axis) for axis in axes), key=partial(_tiles_cost, conv))


def copy_cost(x: Operand, width: int, is_transposed: bool) -> float:
    return x.size / width * (20 if is_transposed else 10)


def _direct_cost(conv: Conv, device: Device) -> float:
    tile = _choose_tile(conv, device)
    copying = 0 if _reads_in_place(conv) else copy_cost(conv.src, tile.width, conv.src.order()[0] == 1)
    has_vectors = tile.interleaves or conv.output.dst.stride(conv.src.rank - 1) == 1
    storing = 0 if has_vectors else 4 * conv.output.dst.size
    return _tiles_cost(conv, tile) * (1 if conv.dtype.is_float else 2.5) + copying + storing


def _product_cost(conv: Conv, device: Device) -> float:
    """Of the register tile, whose vectors run along the output channels. A lone one loads for every product."""
    gemm = replace(conv, weights=conv.weights.arranged((), *range(OC, conv.weights.rank))).as_gemm()  # of one group
    unit, is_planar = choose_unit(gemm, device), conv.src.order()[0] >= FIRST_SPATIAL
    width, steps = device.lanes(unit.accumulator), gemm.taps * ceil_div(gemm.channels, unit.pack)
    vectors, has_amx = ceil_div(gemm.columns, width), not amx.objection(gemm, device)
    window = conv.windows[-1]  # a row of its taps is one segment, except in the tiles at the border
    segments = gemm.taps * (1 / window.kernel + min(1, 12 / window.outputs) * window.reads_padding)
    row: float = (steps * (vectors + 0.3 / vectors) + 3 * segments) / (_AMX_GAIN if has_amx else 1)
    row += 16 + vectors * (16 if is_planar else 6)
    is_copied = is_planar or conv.src.dtype is not unit.src_type or gemm.channels % unit.pack
    return float(conv.groups * gemm.rows * row + (copy_cost(conv.src, width, is_planar) if is_copied else 0))


def _is_a_planar_product(conv: Conv, device: Device) -> bool:
    if conv.weights.shape[OC] < _MOST_CHANNELS or conv.depth < _MOST_CHANNELS or not conv.src.is_plain(1):
        return False
    pointwise = conv.as_gemm().subsampled()
    return bool(pointwise and cpu.weights_on_the_left(pointwise, device))


def _others_win(conv: Conv, device: Device) -> str | None:
    if _is_a_planar_product(conv, device):
        return "the register tile runs across pixels too, with the weights on the left"
    conv = _as_one_row(conv)
    (_, outputs, inputs, *_), is_planar = conv.weights.shape, conv.output.dst.order()[0] >= FIRST_SPATIAL
    is_narrow = 1 < conv.output.dst.shape[1] <= MOST_INTERLEAVED
    if (outputs * inputs == 1 if is_planar else not is_narrow) and depthwise.suits(conv, device):
        return "the depthwise kernel fills its vectors too, and shares loads between neighbouring windows"
    if conv.output.dst.size * conv.depth <= FEW_PRODUCTS or _direct_cost(_simplified(conv), device) > _product_cost(
        conv, device
    ):
        return "its channels fill vectors better than its rows do"
    is_turned = depthwise.suits_turned(conv, device) and conv.output.dst.shape[-1] < device.vector_bytes // 8
    return "its rows are shorter than half a vector, and its groups can share one" if is_turned else None


def _plan(plan: Plan, conv: Conv) -> None:
    conv = _simplified(conv)
    tile = plan.best([_choose_tile(conv, plan.device)])
    src = conv.src if _reads_in_place(conv) else staged(plan, conv.src, Desc(conv.src.shape, conv.dtype))
    weights = packed(plan, conv.weights, panels(conv.weights.shape, conv.dtype, tile.channels, 1))
    plan.add(direct.launch(replace(conv, src=src, weights=weights), tile, plan.device))


def _as_convolution(plan: Plan, gemm: Gemm) -> Conv:
    """A matmul's rows, as the pixels of a 1x1 convolution."""
    src, output = gemm.src.arranged((), CHANNEL, IMAGE), gemm.by_rows().arranged((), COLUMN, POSITION)
    weights = gemm.weights.arranged((), OC, IC, ())
    return Conv(src, weights, (Window(gemm.rows, 1),), output, gemm.dtype, gemm.zero_point)


def _not_one_matrix(gemm: Gemm, device: Device) -> str | None:
    if gemm.groups > 1:
        return "it takes one matrix on the right, not a batch"
    return _objection(_as_convolution(Plan(device), gemm), device)


def _not_small(gemm: Gemm, device: Device) -> str | None:
    if gemm.depth > _MOST_COMPILED_DEPTH or not 1 < gemm.columns <= _MOST_INTERLEAVED_OUTPUTS:
        return f"it is for a small matrix on the right, not {gemm.depth} by {gemm.columns}"
    return _others_win(_as_convolution(Plan(device), gemm), device)


DIRECT = Implementation("direct", _plan, _objection, _others_win)
OF_MATMUL = replace(DIRECT.after(_as_convolution), objection=_not_one_matrix, drawback=_not_small)
