"""How many accumulators a thread can hold beside a product's epilogue, as the logs of CUDA 13's ptxas show."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.gemm.tensor_core.units import sums_by_steps
from gpudnn.kernels.math.ops import OPS

# Beside the exact ops, these keep few values alive. A logarithm or a power would spill 60 to 200 registers.
_SHORT_FORMULAS = {"div", "erf", "exp", "tanh"}
_SHORT_FORMULAS |= {"elu", "gelu_erf", "gelu_tanh", "hardsigmoid", "hardswish", "logistic", "mish", "swish"}
_FEW_INPUTS = 3


class Room(NamedTuple):
    """In accumulators, for each pipeline."""

    copying: int
    tma: int


def room(gemm: Gemm) -> Room:
    output = gemm.output
    if sums_by_steps(gemm.src.dtype):  # which holds each sum twice
        return Room(32, 96)
    formulas = {step.op for step in output.steps if step.op in OPS and not OPS[step.op].bound}
    if formulas - _SHORT_FORMULAS or any(dtype and dtype.bits > 32 for dtype in output.expression.dtypes):
        return Room(96, 128)
    # Only 16-bit values go through shared memory as whole matrices. Others take a register and an address each.
    has_many_loads = len(output.inputs) > _FEW_INPUTS or not all(x.is_broadcast for x in output.inputs)
    return Room(96, 160) if has_many_loads and output.dst.dtype.bits != 16 else Room(128, 208)
