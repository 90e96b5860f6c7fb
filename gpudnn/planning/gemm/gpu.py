"""When and how a GPU runs the tiled kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm import partial_sums
from gpudnn.kernels.gemm.gpu import tiled
from gpudnn.kernels.gemm.gpu.sizes import Model, Sizes, ranked
from gpudnn.kernels.gemm.gpu.tuning import block_cycles
from gpudnn.kernels.gemm.patches import has_plain_windows
from gpudnn.kernels.gemm.problem import IC, OC, Gemm
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.staging import SourceFormat, Tuned, byte_type, degenerate, pack_weights


def _objection(gemm: Gemm, device: Device) -> str | None:
    return degenerate(gemm) or (None if device.group_lanes else "this engine has no work-groups")


def _wants_copy(gemm: Gemm, device: Device) -> str | None:
    return None if has_plain_windows(gemm) else "the source has 4-bit values, or a blocked spatial axis"


def _source_format(gemm: Gemm, device: Device) -> SourceFormat:
    dtype = gemm.src.dtype
    return SourceFormat(dtype if dtype.bits > 4 else gemm.dtype if dtype.is_float else byte_type(dtype))


def choose_tile(plan: Plan, model: Model, sizes: Sizes, device: Device) -> Any:
    return plan.best(ranked(model, sizes, device))


def add_split(plan: Plan, gemm: Gemm, splits: int, launch: Callable[[Gemm], Launch]) -> None:
    """One launch, or one that leaves partial sums and one that adds them up."""
    if splits == 1:
        plan.add(launch(gemm))
        return
    if gemm.stores_along_rows:  # padding keeps each part's vectors whole and aligned
        rows = ceil_div(gemm.rows, 16) * 16
        target = parts = plan.temporary(Desc((gemm.groups, splits, rows, gemm.columns), gemm.dtype, "abdc"))
    else:
        parts = plan.temporary(Desc((gemm.groups, splits, gemm.rows, gemm.columns), gemm.dtype))
        target = parts.arranged(0, (1, 2), (), 3)  # with no planes, even a single column is stored row by row
    plan.add(launch(replace(gemm, output=Output(target), column_step=0)), partial_sums.launch(parts, gemm, plan.device))


def _plan(plan: Plan, gemm: Gemm) -> None:
    device, weights = plan.device.as_gpu(), gemm.weights
    if weights.name in plan.free or not any(weights.stride(axis) == 1 for axis in (OC, IC)):
        gemm = pack_weights(plan, gemm, weights.dtype, 32 if gemm.columns > 16 else 4)
    block = choose_tile(plan, block_cycles, Sizes.of(gemm), device)
    add_split(plan, gemm, block.splits, lambda part: tiled.launch(part, block, device))


TILED = Tuned("tiled", _plan, _objection, _wants_copy, _source_format)
