"""When NVIDIA's f64 tensor cores take a problem.

Hopper's have the peak of its f32 units, and come closer to it. So they take f32 products too, which they add exactly.
"""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import f32, f64
from gpudnn.kernels.gemm.gpu.sizes import Sizes
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.gemm.tensor_core_f64 import setup
from gpudnn.kernels.gemm.tensor_core_f64.tuning import CostModel
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.gpu import add_split, choose_tile, source_format, wants_copy, with_fit_weights
from gpudnn.planning.gemm.matrix_units import no_tensor_cores
from gpudnn.planning.gemm.staging import degenerate, in_place_and_staged
from gpudnn.planning.selection import Implementation


def _objection(gemm: Gemm, device: Device) -> str | None:
    if reason := no_tensor_cores(device):
        return reason
    if gemm.dtype is not f64 and not (gemm.dtype is f32 and {"sm_90", "fast_f64"} <= device.features):
        return f"it is for sums in f64, or in f32 on a Hopper GPU with fast f64, and these are in {gemm.dtype}"
    if min(gemm.src.dtype.bits, gemm.weights.dtype.bits) < 32 or gemm.zero_point is not None:
        return f"it copies whole words with no zero point, and these are {gemm.src.dtype} and {gemm.weights.dtype}"
    return degenerate(gemm)


def _plan(plan: Plan, gemm: Gemm) -> None:
    gemm = with_fit_weights(plan, gemm)
    tile = choose_tile(plan, CostModel.of(gemm, plan.device), Sizes.of(gemm), plan.device)
    add_split(plan, gemm, tile.splits, lambda part: setup.launch(part, tile, plan.device))


IMPLEMENTATIONS = in_place_and_staged(Implementation("tensor_core_f64", _plan, _objection), wants_copy, source_format)
