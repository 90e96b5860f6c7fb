"""The implementations that convolution and matmul share, in the order that they are tried."""

from __future__ import annotations

from functools import partial

from gpudnn.descriptors.device import Device
from gpudnn.kernels.gemm import general
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm import cpu, gpu, tensor_core
from gpudnn.planning.gemm.staging import Tuned, stage_source
from gpudnn.planning.selection import Implementation

_TUNED = (tensor_core.TENSOR_CORE, cpu.REGISTER_TILE, gpu.TILED)
SMALL = 4096  # multiplications that the general kernel does in the time that packing weights takes


def tiny(gemm: Gemm, device: Device) -> str | None:
    products = gemm.groups * gemm.rows * gemm.columns * gemm.depth
    return f"{products} multiplications are too few to pay for its set-up" if products <= SMALL else None


def _direct(tuned: Tuned) -> Implementation[Gemm]:
    return Implementation(
        tuned.name,
        lambda plan, gemm: tuned.plan(plan, gemm.flattened()),
        lambda gemm, device: tuned.objection(gemm, device) or tuned.wants_copy(gemm, device),
        tiny,
    )


def _best_tuned(gemm: Gemm, device: Device) -> Tuned | None:
    return next((tuned for tuned in _TUNED if not tuned.objection(gemm, device)), None)


def _nothing_tuned(gemm: Gemm, device: Device) -> str | None:
    return None if _best_tuned(gemm, device) else _TUNED[-1].objection(gemm, device)


def _plan_tuned(plan: Plan, gemm: Gemm, always_copies: bool = False) -> None:
    """The best tuned kernel, on a copy of the source if it needs one."""
    tuned = _best_tuned(gemm, plan.device)
    assert tuned is not None
    if always_copies or tuned.wants_copy(gemm, plan.device):
        gemm = stage_source(plan, gemm, *tuned.source_format(gemm, plan.device))
    tuned.plan(plan, gemm.flattened())


def _no_copy_needed(gemm: Gemm, device: Device) -> str | None:
    tuned = _best_tuned(gemm, device)
    return tiny(gemm, device) or (None if tuned and tuned.wants_copy(gemm, device) else "the source is fit as it is")


IMPLEMENTATIONS: tuple[Implementation[Gemm], ...] = (
    Implementation("via_reorder", partial(_plan_tuned, always_copies=True), _nothing_tuned, _no_copy_needed),
    *map(_direct, _TUNED),
    Implementation("general", lambda plan, gemm: plan.add(general.launch(gemm, plan.device))),
)


def _not_pointwise(gemm: Gemm, device: Device) -> str | None:
    return _nothing_tuned(gemm, device) if gemm.subsampled() else "the window has several taps, or reads padding"


def _plan_pointwise(plan: Plan, gemm: Gemm) -> None:
    subsampled = gemm.subsampled()
    assert subsampled is not None
    _plan_tuned(plan, cpu.weights_on_the_left(subsampled, plan.device) or subsampled)


POINTWISE = Implementation("matmul", _plan_pointwise, _not_pointwise, tiny)
