"""When and how a GPU runs the tiled kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm import partial_sums
from gpudnn.kernels.gemm.gpu import setup
from gpudnn.kernels.gemm.gpu.sizes import Model, Sizes, ranked
from gpudnn.kernels.gemm.gpu.tuning import tile_cycles
from gpudnn.kernels.gemm.im2col import has_plain_windows
from gpudnn.kernels.gemm.problem import IC, OC, Gemm, byte_type
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.staging import SourceFormat, degenerate, in_place_and_staged, pack_weights
from gpudnn.planning.selection import Implementation

_FEW_PRODUCTS = 1 << 24  # for which reading scattered weights costs less than a launch that packs them


def _objection(gemm: Gemm, device: Device) -> str | None:
    return degenerate(gemm) or (None if device.largest_group else "this engine has no work-groups")


def wants_copy(gemm: Gemm, device: Device) -> str | None:
    return None if has_plain_windows(gemm) else "the source has 4-bit values, or a blocked spatial axis"


def source_format(gemm: Gemm, device: Device) -> SourceFormat:
    dtype = gemm.src.dtype
    return SourceFormat(dtype if dtype.bits > 4 else gemm.dtype if dtype.is_float else byte_type(dtype))


def choose_tile(plan: Plan, model: Model, sizes: Sizes, device: Device, typical: Model | None = None) -> Any:
    return plan.best(ranked(model, sizes, device, typical))


def add_split(plan: Plan, gemm: Gemm, splits: int, launch: Callable[[Gemm], Launch]) -> None:
    """One launch or, for split-K, one that leaves partial sums and one that adds them up."""
    if splits == 1:
        plan.add(launch(gemm))
        return
    if gemm.stores_along_rows:  # padding keeps each part's vectors whole and aligned
        rows = ceil_div(gemm.rows, 16) * 16
        target = parts = plan.temporary(Desc((gemm.groups, splits, rows, gemm.columns), gemm.dtype, "abdc"))
    else:
        parts = plan.temporary(Desc((gemm.groups, splits, gemm.rows, gemm.columns), gemm.dtype))
        target = parts.arranged(0, (1, 2), (), 3)  # with no planes, even a single column is stored row by row
    plan.add(
        launch(replace(gemm, output=Output(target), column_step=0, phase=None)),
        partial_sums.launch(parts, gemm, plan.device),
    )


def with_fit_weights(plan: Plan, gemm: Gemm) -> Gemm:
    """Packed, unless the portable loaders can read them in runs as they are."""
    weights = gemm.weights
    has_runs = any(weights.stride(axis) == 1 for axis in (OC, IC))
    is_worth_a_launch = weights.name in plan.constants or gemm.rows * weights.size > _FEW_PRODUCTS
    if weights.name in plan.free or (is_worth_a_launch and not has_runs):
        return pack_weights(plan, gemm, weights.dtype, 32 if gemm.columns > 16 else 4)
    return gemm


def _plan(plan: Plan, gemm: Gemm) -> None:
    device, gemm = plan.device.as_gpu(), with_fit_weights(plan, gemm)
    tile = choose_tile(plan, tile_cycles, Sizes.of(gemm), device)
    add_split(plan, gemm, tile.splits, lambda part: setup.launch(part, tile, device))


IMPLEMENTATIONS = in_place_and_staged(Implementation("tiled", _plan, _objection), wants_copy, source_format)
