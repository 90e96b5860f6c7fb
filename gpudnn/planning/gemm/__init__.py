"""The implementations that convolution and matmul share, in the order that they are tried."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.kernels.gemm import general
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm import (
    amx,
    cpu,
    direct,
    gathering,
    gpu,
    matrix_vector,
    narrow,
    tensor_core,
    tensor_core_f64,
    xmx,
)
from gpudnn.planning.gemm.accumulators import exactly
from gpudnn.planning.gemm.staging import tiny
from gpudnn.planning.gemm.thin import THIN
from gpudnn.planning.selection import Implementation, choose, first_of

# Each in place, and staged.
_KERNELS = [kernel.IMPLEMENTATIONS for kernel in (tensor_core, tensor_core_f64, xmx, amx, cpu, gpu)]
_SMALL = matrix_vector.IMPLEMENTATION, narrow.IMPLEMENTATION
_ANY_KERNEL = first_of("matmul", [implementation for pair in _KERNELS for implementation in pair])

IMPLEMENTATIONS: tuple[Implementation[Gemm], ...] = (
    gathering.IMPLEMENTATION,
    first_of("via_reorder", [staged for _, staged in _KERNELS]),
    *(in_place for in_place, _ in _KERNELS),
    Implementation("general", lambda plan, gemm: plan.add(general.launch(gemm, plan.device))),
)
OF_OP = tuple(map(exactly, (direct.OF_MATMUL, *_SMALL, THIN, *IMPLEMENTATIONS)))


def _not_pointwise(gemm: Gemm, device: Device) -> str | None:
    return _ANY_KERNEL.objection(gemm, device) if gemm.subsampled() else "the window has several taps, or reads padding"


def _plan_pointwise(plan: Plan, gemm: Gemm) -> None:
    subsampled = gemm.subsampled()
    assert subsampled is not None
    product = cpu.weights_on_the_left(subsampled, plan.device) or subsampled
    choose([*_SMALL, gathering.IMPLEMENTATION, _ANY_KERNEL], product, plan.device).implementation.plan(plan, product)


POINTWISE = Implementation("matmul", _plan_pointwise, _not_pointwise, tiny)
