"""Products with a side too short to fill a CPU's tile, such as a matrix times a vector, as reductions."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import Builder
from gpudnn.kernels.epilogue.source import Source
from gpudnn.kernels.gemm.problem import CHANNEL, COLUMN, GROUP, IC, IMAGE, OC, POSITION, Gemm
from gpudnn.kernels.plan import Plan
from gpudnn.kernels.reduce.problem import Reduction
from gpudnn.kernels.reduce.reducers import Sum
from gpudnn.planning.gemm.staging import degenerate
from gpudnn.planning.reduce.reduction import plan_reduction
from gpudnn.planning.selection import Implementation

_FEW_OUTPUTS, _FEW_PRODUCTS = 16, 512  # of each matrix in a batch


def _objection(gemm: Gemm, device: Device) -> str | None:
    if device.is_gpu:
        return "it is for CPUs"
    if gemm.flattened().windows or gemm.column_step or gemm.zero_point is not None:
        return "it takes no window, no groups of channels and no zero point"
    return degenerate(gemm)


def _tile_wins(gemm: Gemm, device: Device) -> str | None:
    outputs = gemm.rows * gemm.columns
    if outputs <= _FEW_OUTPUTS or outputs * gemm.depth <= _FEW_PRODUCTS:
        return None
    if min(gemm.rows, gemm.columns) > 1:
        return f"{gemm.rows} rows and {gemm.columns} columns share their loads in a tile"
    has_words = gemm.multiplies_bytes and gemm.rows == 1 and gemm.weights.stride(OC) != 1
    return "a tile multiplies four bytes at a time" if has_words else None


def _plan(plan: Plan, gemm: Gemm) -> None:
    gemm, builder = gemm.flattened(), Builder()
    factors = gemm.src.arranged(GROUP, IMAGE, (), CHANNEL), gemm.flat_weights().arranged(GROUP, (), OC, IC)
    product = builder.finish(builder.apply("mul", gemm.dtype, *map(builder.tensor, factors)))
    source = Source.computing(product, (gemm.groups, gemm.rows, gemm.columns, gemm.depth), gemm.dtype)
    plan_reduction(plan, Reduction(source, (3,), Sum(gemm.dtype), gemm.by_rows().arranged(GROUP, POSITION, COLUMN, ())))


THIN = Implementation("reduction", _plan, _objection, _tile_wins)
