"""What the matrix units of NVIDIA's and Intel's GPUs have in common."""

from __future__ import annotations

from dataclasses import replace

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.expression import Builder
from gpudnn.descriptors.types import DataType, bf16, f8_e4m3, f8_e5m2, f16, f32, holds, s32
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Gemm, byte_type
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.reduce.reduction import plan_sum


def has_matrix_units(device: Device) -> bool:
    return bool({"sm_80", "xmx"} & device.features)


def no_tensor_cores(device: Device) -> str | None:
    return None if "sm_80" in device.features else "it needs an NVIDIA GPU from Ampere on"


def matrix_types(gemm: Gemm, nvidia: Device | None = None) -> tuple[DataType, DataType] | None:
    """What they would multiply. Only on an `nvidia` device does fast math allow TF32, and fp8 that is not widened."""
    stored = gemm.src.dtype, gemm.weights.dtype
    if gemm.multiplies_bytes:
        return byte_type(stored[0]), byte_type(stored[1])
    if gemm.dtype is not f32 or gemm.zero_point is not None:
        return None
    if nvidia and gemm.is_fast and "sm_90a" in nvidia.features and {*stored} <= {f8_e4m3, f8_e5m2}:
        return stored
    common = next(
        (dtype for dtype in (f16, bf16) if all(holds(dtype, x) for x in stored)),
        f32 if nvidia and gemm.is_fast else None,
    )
    return (common, common) if common else None


def without_zero_point(plan: Plan, gemm: Gemm) -> Gemm:
    """The sums are taken of the stored bytes, and the epilogue takes off the zero point times each column's sum."""
    weights, output = gemm.flat_weights(), gemm.output
    totals = plan.temporary(Desc(weights.shape[:2], s32))
    plan_sum(plan, weights.arranged(GROUP, OC, TAP, IC), Output(totals), s32)
    columns = totals.arranged((), (), (), (0, 1)) if gemm.column_step else totals.arranged(0, (), (), 1)
    zero_point = gemm.zero_point.arranged() if isinstance(gemm.zero_point, Operand) else gemm.zero_point

    def corrected(builder: Builder) -> int:
        excess = builder.apply("mul", s32, builder.tensor(columns), elementwise.integer_node(builder, zero_point))
        return builder.apply("sub", s32, builder.computed(), excess)

    return replace(gemm, zero_point=None, output=output.starting_from(corrected))
