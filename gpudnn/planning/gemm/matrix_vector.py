"""When a GPU multiplies a matrix by a few vectors without tiles."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import e8m0
from gpudnn.kernels.gemm.gpu import matrix_vector
from gpudnn.kernels.gemm.gpu.matrix_vector import MOST_VECTORS, Shape
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.matrix_units import has_matrix_units, matrix_types
from gpudnn.planning.gemm.staging import degenerate
from gpudnn.planning.selection import Implementation

_LONGEST_SUM = 1024  # of one work-item. Beyond it, split-K is both faster and more accurate
_FEW_STEPS = 32  # that take less time than a second launch
_FEW_ELEMENTS = 1 << 18


def _objection(gemm: Gemm, device: Device) -> str | None:
    if not device.is_gpu:
        return "it is for GPUs"
    if gemm.flattened().windows or gemm.phase is not None or min(gemm.rows, gemm.columns) > MOST_VECTORS:
        return f"it needs a plain product with at most {MOST_VECTORS} rows or columns"
    if gemm.zero_point is not None or any(
        x.dtype.bits < 8 or x.dtype is e8m0 for x in (gemm.src, gemm.weights, gemm.output.dst)
    ):
        return "it takes no zero point, no 4-bit values and no e8m0"
    if reason := degenerate(gemm):
        return reason
    terms = Shape.of(gemm.flattened(), device).longest_sum
    return f"a work-item would add {terms} terms in a row" if terms > _LONGEST_SUM else None


def _drawback(gemm: Gemm, device: Device) -> str | None:
    shape = Shape.of(gemm.flattened(), device)
    count, matrix = shape.vectors.shape[1], shape.matrix
    is_large = matrix.size > _FEW_ELEMENTS and gemm.depth > MOST_VECTORS
    if has_matrix_units(device) and matrix_types(gemm) and count > 1 and is_large:
        return f"with {count} vectors of narrow values, the matrix units are faster"
    work_items = matrix.size // (shape.loads.width * shape.longest_sum)
    if shape.longest_sum > _FEW_STEPS and work_items < 256 * device.units:
        return f"its {work_items} work-items would leave most of the GPU idle"
    return None


def _plan(plan: Plan, gemm: Gemm) -> None:
    plan.add(matrix_vector.launch(gemm.flattened(), plan.device))


IMPLEMENTATION = Implementation("matrix_vector", _plan, _objection, _drawback)
