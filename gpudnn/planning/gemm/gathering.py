"""When NVIDIA's tensor cores read awkward operands in place, rather than from aligned copies."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.kernels.gemm.gpu.sizes import Sizes
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.gemm.tensor_core import gathering, setup
from gpudnn.kernels.gemm.tensor_core.gathering import CostModel
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.gpu import add_split, choose_tile, wants_copy, with_fit_weights
from gpudnn.planning.gemm.matrix_units import matrix_types, no_tensor_cores
from gpudnn.planning.gemm.staging import degenerate, simplified
from gpudnn.planning.selection import Implementation

_LAUNCH_CYCLES = 7000
_COPY_CYCLES = 0.35  # of a multiprocessor, for each element
_ALIGNED_LOADS = 8  # with which the gathering kernel would be as fast as the others


def _objection(gemm: Gemm, device: Device) -> str | None:
    if reason := no_tensor_cores(device):
        return reason
    types = matrix_types(gemm, device)
    if types is None or types[0].bits != 16:
        return f"it multiplies 16-bit floats, and these are {gemm.src.dtype} and {gemm.weights.dtype}"
    return degenerate(gemm) or wants_copy(gemm, device)


def _drawback(gemm: Gemm, device: Device) -> str | None:
    gemm, types = gemm.flattened(), matrix_types(gemm)
    assert types is not None
    if gemm.windows and gemm.windows[-1].dilation > 1 and gemm.channels <= (4 if gemm.stores_along_rows else 2):
        return None  # an aligned copy would be nearly all padding, and no row of taps is a run
    if gemm.taps > 1 and gemm.depth > gathering.DEPTH:
        return "each tap would gather the source again"
    copied = [gemm.src] * (gemm.src.dtype is not types[0] or setup.source_axis(gemm, device) is None)
    if copied or not gemm.has_fixed_channels:  # a layer's weights may well be packed beforehand
        copied += [gemm.weights] * (gemm.weights.dtype is not types[1] or setup.weights_axis(gemm, device) is None)
    if not copied:
        return "the operands are fit for asynchronous copies as they are"
    sizes = Sizes.of(gemm)
    gathered, aligned = (
        min(x(sizes, device).values()) for x in (CostModel.of(gemm, device), CostModel(_ALIGNED_LOADS, 0))
    )
    copying = sum(_LAUNCH_CYCLES + x.size * _COPY_CYCLES / device.units for x in copied)
    return "aligned copies of the operands pay for themselves" if gathered > aligned + copying else None


def _plan(plan: Plan, gemm: Gemm) -> None:
    gemm, device, types = with_fit_weights(plan, simplified(gemm, plan.device)), plan.device, matrix_types(gemm)
    assert types is not None
    tile = choose_tile(plan, CostModel.of(gemm, device), Sizes.of(gemm), device)
    add_split(plan, gemm, tile.splits, lambda part: gathering.launch(part, types[0], tile, device))


IMPLEMENTATION = Implementation("tensor_core_gather", _plan, _objection, _drawback)
