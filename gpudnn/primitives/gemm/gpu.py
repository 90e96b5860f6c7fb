"""When and how a GPU runs the tiled kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.kernels.chain import Output
from gpudnn.kernels.convolution import partial_sums, tiled
from gpudnn.kernels.convolution.gpu_tuning import candidate_blocks
from gpudnn.kernels.convolution.patches import has_plain_windows
from gpudnn.kernels.convolution.problem import IC, OC, Gemm
from gpudnn.kernels.language import Launch
from gpudnn.kernels.plan import Plan
from gpudnn.primitives.gemm.staging import SourceFormat, Tuned, byte_type, degenerate, pack_weights


def _objection(gemm: Gemm, device: Device) -> str | None:
    return degenerate(gemm) or (None if device.group_lanes else "this engine has no work-groups")


def _wants_copy(gemm: Gemm, device: Device) -> str | None:
    return None if has_plain_windows(gemm) else "the source has 4-bit values, or a blocked spatial axis"


def _source_format(gemm: Gemm, device: Device) -> SourceFormat:
    dtype = gemm.src.dtype
    return SourceFormat(dtype if dtype.bits > 4 else gemm.dtype if dtype.is_float else byte_type(dtype))


def add_split(plan: Plan, gemm: Gemm, splits: int, launch: Callable[[Gemm], Launch]) -> None:
    """One launch, or one that leaves partial sums and one that adds them up."""
    if splits == 1:
        plan.add(launch(gemm))
        return
    layout = "abdc" if gemm.stores_along_rows else "abcd"
    parts = plan.temporary(Desc((gemm.groups, splits, gemm.rows, gemm.columns), gemm.dtype, layout))
    plan.add(launch(replace(gemm, output=Output(parts), column_step=0)), partial_sums.launch(parts, gemm, plan.device))


def _plan(plan: Plan, gemm: Gemm) -> None:
    device, weights = plan.device.as_gpu(), gemm.weights
    if weights.name in plan.free or not any(weights.stride(axis) == 1 for axis in (OC, IC)):
        gemm = pack_weights(plan, gemm, weights.dtype, 32 if gemm.columns > 16 else 4)
    block = plan.best(candidate_blocks(gemm, device))
    add_split(plan, gemm, block.splits, lambda part: tiled.launch(part, block, device))


TILED = Tuned("tiled", _plan, _objection, _wants_copy, _source_format)
