"""When the matrix units of Intel's GPUs take a problem, and how its operands are made fit for them."""

from __future__ import annotations

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.gemm.im2col import has_plain_windows
from gpudnn.kernels.gemm.problem import CHANNEL, Gemm
from gpudnn.kernels.gemm.xmx import setup
from gpudnn.kernels.gemm.xmx.units import SQUARE
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.plan import Plan
from gpudnn.planning.gemm.gpu import add_split
from gpudnn.planning.gemm.matrix_units import matrix_types, without_zero_point
from gpudnn.planning.gemm.staging import SourceFormat, degenerate, in_place_and_staged, pack_weights
from gpudnn.planning.selection import Implementation

Types = tuple[DataType, DataType]


def is_wrong(types: Types) -> str:
    """A device gets this feature, or the next, if it fails its self-check."""
    return f"xmx-is-wrong-{types[0]}-{types[1]}"


def flushes(types: Types) -> str:
    return f"xmx-flushes-{types[0]}"


def unavailable(types: Types, device: Device, may_flush: bool = False) -> str | None:
    if "xmx" not in device.features:
        return "it needs an Intel GPU with matrix units"
    if is_wrong(types) in device.features:
        return "this device failed its self-check"
    if flushes(types) in device.features and not may_flush:
        return f'this device flushes {types[0]} subnormals, which only math="fast" allows'
    return None


def _objection(gemm: Gemm, device: Device) -> str | None:
    types = matrix_types(gemm)
    if reason := unavailable(types or (gemm.src.dtype, gemm.weights.dtype), device, gemm.is_fast):
        return reason
    if types is None:
        return f"XMX cannot multiply {gemm.src.dtype} by {gemm.weights.dtype} exactly, or with this zero point"
    if 4 * gemm.channels < setup.step_length(types[0]):
        return f"{gemm.channels} channels would leave each step mostly empty"
    return degenerate(gemm)


def _source_format(gemm: Gemm, device: Device) -> SourceFormat:
    dtype = matrix_types(gemm)[0]  # type: ignore[index]
    return SourceFormat(dtype, setup.step_length(dtype))


def _wants_copy(gemm: Gemm, device: Device) -> str | None:
    src, (dtype, length) = gemm.src, _source_format(gemm, device)
    has_steps = gemm.channels % length == 0 and Vectors(device, CHANNEL, length).access(src) == "vector"
    if src.dtype is dtype and has_steps and has_plain_windows(gemm):
        return None
    return f"it loads aligned runs of {length} {dtype} channels, which the source does not have"


def _plan(plan: Plan, gemm: Gemm) -> None:
    types, zero_point, device = matrix_types(gemm), gemm.zero_point, plan.device
    assert types is not None
    plan.xmx_types.add(types)
    gemm = pack_weights(plan, gemm, types[1], SQUARE, setup.step_length(types[1]))
    gemm = gemm if zero_point is None else without_zero_point(plan, gemm)
    splits = setup.choose_splits(gemm, device)
    add_split(plan, gemm, splits, lambda part: setup.launch(part, zero_point, splits, device))


IMPLEMENTATIONS = in_place_and_staged(Implementation("xmx", _plan, _objection), _wants_copy, _source_format)
