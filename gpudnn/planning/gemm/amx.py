"""When and how a CPU multiplies on AMX."""

from __future__ import annotations

from dataclasses import replace

from gpudnn.descriptors.device import Device
from gpudnn.kernels.gemm.amx import setup
from gpudnn.kernels.gemm.amx.instructions import SIDE
from gpudnn.kernels.gemm.amx.tuning import is_dense
from gpudnn.kernels.gemm.amx.units import BLOCK
from gpudnn.kernels.gemm.cpu.panel import PackedPanel, panel_kind
from gpudnn.kernels.gemm.cpu.units import Bf16Dot, ByteDot, MultiplyUnit, choose_unit
from gpudnn.kernels.gemm.problem import CHANNEL, GROUP, IC, OC, TAP, Gemm, used_taps
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.plan import Plan
from gpudnn.planning.elementwise import padded, unblocked
from gpudnn.planning.gemm import cpu
from gpudnn.planning.gemm.staging import SourceFormat, in_place_and_staged, pack_weights, panels
from gpudnn.planning.selection import Implementation

_FEATURES = {Bf16Dot: "amx-bf16", ByteDot: "amx-int8"}  # for the types of each vector unit
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_WORDS = 8, 8, 8  # for which tiles beat vectors
_MANY_GROUPS, _FEWEST_PRODUCTS = 8, {Bf16Dot: 1 << 14, ByteDot: 3 << 16}  # in each, likewise


def objection(gemm: Gemm, device: Device) -> str | None:
    if "amx-tile" not in device.features:
        return "this engine has no AMX"
    unit = choose_unit(gemm, device)
    if _FEATURES.get(type(unit)) not in device.features:
        return f"AMX multiplies bf16 values, or bytes with one zero point, not {gemm.src.dtype} by {gemm.weights.dtype}"
    if gemm.rows < _FEWEST_ROWS or gemm.columns < _FEWEST_COLUMNS or gemm.depth < _FEWEST_WORDS * unit.pack:
        return f"{gemm.rows} rows and {gemm.columns} columns of depth {gemm.depth} would leave the tiles mostly empty"
    if gemm.groups >= _MANY_GROUPS and gemm.rows * gemm.columns * gemm.depth < _FEWEST_PRODUCTS[type(unit)]:
        return (
            f"{gemm.groups} products of {gemm.rows}x{gemm.depth}x{gemm.columns} would not each pay for a job's set-up"
        )
    return cpu.objection(gemm, device)


def _source_format(gemm: Gemm, device: Device) -> SourceFormat:
    unit = choose_unit(gemm, device)
    return SourceFormat(unit.src_type, 1 if is_dense(gemm, unit.pack) else unit.pack)


def _wants_copy(gemm: Gemm, device: Device) -> str | None:
    return (
        "the source's channels are blocked"
        if gemm.src.block(CHANNEL)
        else cpu.misfit(gemm, *_source_format(gemm, device))
    )


def _plan(plan: Plan, gemm: Gemm) -> None:
    unit = choose_unit(gemm, plan.device)
    # A part's weights must follow on without a gap, so a stride phase packs only its own taps.
    gemm = replace(gemm, weights=used_taps(gemm.weights, gemm.tap_ranges), tap_ranges=())
    packs_in_jobs = not (gemm.windows or is_dense(gemm, unit.pack) or cpu.is_packed_once(plan, gemm.weights))
    kind = panel_kind(gemm, setup.row_tile(gemm, unit.pack)) if packs_in_jobs else None
    weights = gemm.flat_weights() if kind else _packed(plan, gemm, unit)
    plan.add(setup.launch(gemm, weights, kind or PackedPanel, unit, plan.device))


def _packed(plan: Plan, gemm: Gemm, unit: MultiplyUnit) -> Operand:
    if not is_dense(gemm, unit.pack):
        return pack_weights(plan, gemm, unit.weights_type, BLOCK, unit.pack).flat_weights()
    plain = unblocked(plan, gemm.weights, *range(gemm.weights.rank))
    columns, step = plain.arranged(GROUP, OC, (*range(TAP, plain.rank), IC), ()), SIDE * unit.pack
    shape = gemm.groups, gemm.columns, ceil_div(gemm.depth, step) * step, 1
    return padded(plan, columns, panels(shape, unit.weights_type, BLOCK, unit.pack), [0] * len(shape))


IMPLEMENTATIONS = in_place_and_staged(Implementation("amx", _plan, objection), _wants_copy, _source_format)
