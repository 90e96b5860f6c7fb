"""When a GPU's product is so small in two directions that the tiles of its matrix units would be mostly padding."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.kernels.gemm import general
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.gemm.tensor_core import setup
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm import gpu
from gpudnn.planning.gemm.matrix_units import has_matrix_units, matrix_types
from gpudnn.planning.selection import Implementation

# From an H200, where the other kernels take up to four times as long:
_FEW_PRODUCTS = 512  # of each matrix in a batch, for which a work-item takes one result
_FEW_WEIGHTS, _FEW_IF_COPIED = 256, 1024  # the second where the matrix units would need an aligned copy of the source
_NARROWEST_TILE = 16  # columns
_TILED = gpu.IMPLEMENTATIONS[0]


def _objection(gemm: Gemm, device: Device) -> str | None:
    if not device.is_gpu:
        return "it is for GPUs"
    return "it needs a plain product" if gemm.flattened().windows else _TILED.objection(gemm, device)


def _is_tiny(gemm: Gemm) -> bool:
    return gemm.groups > 1 and gemm.phase is None and gemm.rows * gemm.columns * gemm.depth <= _FEW_PRODUCTS


def _drawback(gemm: Gemm, device: Device) -> str | None:
    if _is_tiny(gemm):
        return None
    if not (has_matrix_units(device) and (types := matrix_types(gemm))):
        return "no matrix unit with wide tiles would take it"
    is_copied = gemm.src.dtype is not types[0] or setup.source_axis(gemm.flattened(), device) is None
    if max(gemm.columns, _NARROWEST_TILE) * gemm.depth > (_FEW_IF_COPIED if is_copied else _FEW_WEIGHTS):
        return f"{gemm.columns} columns and a depth of {gemm.depth} are enough for the matrix units"
    return None


def _plan(plan: Plan, gemm: Gemm) -> None:
    plan.add(general.launch(gemm, plan.device)) if _is_tiny(gemm) else _TILED.plan(plan, gemm)


IMPLEMENTATION = Implementation("narrow", _plan, _objection, _drawback)
