"""When a fused kernel takes attention, and how its operands are made fit for it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.tags import Block, Layout
from gpudnn.descriptors.types import DataType, bf16, f32
from gpudnn.kernels.attention import merge, xmx
from gpudnn.kernels.attention.cpu import setup as cpu
from gpudnn.kernels.attention.gpu import setup as gpu
from gpudnn.kernels.attention.problem import Attending, Groups
from gpudnn.kernels.attention.tensor_core import setup as tensor_core
from gpudnn.kernels.attention.tensor_core.loader import CHUNK
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.gemm.matrix_units import no_tensor_cores
from gpudnn.planning.gemm.xmx import unavailable
from gpudnn.planning.selection import Implementation

_DEPTH = 3
_FEWEST_ROWS, _FEWEST_SCORES = 12, 512  # for Intel's matrix units


def _add(plan: Plan, tiles: Mapping[Any, Groups], launch: Callable[[Groups, Any, Device], Launch]) -> None:
    """`tiles` has the most promising first, each with the problem as it takes it."""
    groups = tiles[tile := plan.best(list(tiles))]
    if tile.splits == 1:
        plan.add(launch(groups, tile, plan.device))
        return
    rows = tile.splits * groups.rows
    results = plan.temporary(Desc((groups.count, 1, rows, groups.columns), groups.dtype))
    statistics = plan.temporary(Desc((2, groups.count, rows), groups.dtype))
    plan.add(launch(groups._replace(output=Output(results), statistics=statistics), tile, plan.device))
    plan.add(merge.launch(groups, results, statistics, plan.device))


def _bands(problem: Attending, most_columns: int) -> list[Attending]:
    """More columns than a GPU's registers hold take several launches, each of which computes the scores again."""
    columns = problem.v.shape[_DEPTH]
    if columns <= most_columns:
        return [problem]
    spans = ((first, min(most_columns, columns - first)) for first in range(0, columns, most_columns))
    cuts = (partial(Operand.sliced, axis=_DEPTH, first=first, count=count) for first, count in spans)
    return [problem._replace(v=cut(problem.v), output=problem.output.map(cut)) for cut in cuts]


def _degenerate(problem: Attending) -> str | None:
    return None if problem.q.shape[_DEPTH] else "q and k have no depth"


def _not_narrow(problem: Attending) -> str | None:
    is_narrow = problem.narrow_type and problem.dtype is f32
    return None if is_narrow else "it needs q, k and v to fit one type of 16 bits, and sums in f32"


def _too_few_rows(problem: Attending, device: Device) -> str | None:
    rows = problem.q.shape[1] // max(problem.k.shape[1], 1) * problem.q.shape[2]
    is_small = rows < _FEWEST_ROWS or rows * problem.k.shape[2] < _FEWEST_SCORES
    return f"{rows} rows for each head of k do not pay for packing it" if is_small else None


def _tensor_core_objection(problem: Attending, device: Device) -> str | None:
    if reason := no_tensor_cores(device):
        return reason
    if not tensor_core.fits(depth := problem.q.shape[_DEPTH], device):
        return f"a tile with a depth of {depth} does not fit shared memory"
    return _not_narrow(problem) or _degenerate(problem)


def _in_chunks(plan: Plan, x: Operand, dtype: DataType) -> Operand:
    """The operand, or a copy, whose rows are contiguous and aligned."""
    if x.dtype is dtype and Vectors(plan.device, _DEPTH, CHUNK).access(x) == "vector":
        return x
    padded = Desc((*x.shape[:_DEPTH], ceil_div(x.shape[_DEPTH], CHUNK) * CHUNK), dtype)
    copy = replace(plan.temporary(padded), shape=x.shape)
    elementwise.apply(plan, Output.copying(x, copy))
    return copy


def _plan_tensor_core(plan: Plan, problem: Attending) -> None:
    assert problem.narrow_type
    q, k, v = (_in_chunks(plan, x, problem.narrow_type) for x in problem.factors)
    for band in _bands(problem._replace(q=q, k=k, v=v), tensor_core.MOST_COLUMNS):
        _add(plan, tensor_core.tiles(band, plan.device), tensor_core.launch)


def _xmx_objection(problem: Attending, device: Device) -> str | None:
    dtype = problem.narrow_type or problem.q.dtype
    return unavailable((dtype, dtype), device) or _not_narrow(problem) or _degenerate(problem)


def _plan_xmx(plan: Plan, problem: Attending) -> None:
    dtype = problem.narrow_type
    assert dtype
    plan.xmx_types.add((dtype, dtype))

    def packed(x: Operand, blocks: tuple[Block, ...]) -> Operand:
        return elementwise.staged(plan, x, Desc(x.shape, dtype, Layout(tuple(range(x.rank)), blocks)))

    q, (of_q, of_k, of_v) = problem.q, xmx.BLOCKS
    has_steps = q.shape[_DEPTH] % xmx.STEP == 0 and Vectors(plan.device, _DEPTH, xmx.STEP).access(q) == "vector"
    problem = problem._replace(q=q if has_steps and q.dtype is dtype else packed(q, of_q), k=packed(problem.k, of_k))
    for band in _bands(problem, xmx.MOST_COLUMNS):
        _add(plan, xmx.tiles(band._replace(v=packed(band.v, of_v)).grouped(), plan.device), xmx.launch)


def _cpu_objection(problem: Attending, device: Device) -> str | None:
    if device.is_gpu:
        return "it needs a CPU"
    if problem.dtype.nbytes(depths := problem.q.shape[_DEPTH] + problem.v.shape[_DEPTH]) > cpu.MOST_ROW_BYTES:
        return f"a block with depths of {depths} in all does not fit a thread's stack"
    return _degenerate(problem)


def _plan_cpu(plan: Plan, problem: Attending) -> None:
    _add(plan, cpu.tiles(problem.grouped(), plan.device), cpu.launch)


def _amx_objection(problem: Attending, device: Device) -> str | None:
    if "amx-bf16" not in device.features:
        return "this engine has no AMX"
    if any(x.dtype is not bf16 for x in problem.factors) or problem.digits > bf16.mantissa + 1:
        return "it needs bf16 operands, and rounds the weights too coarsely for a finer result"
    return _cpu_objection(problem, device)


def _plan_amx(plan: Plan, problem: Attending) -> None:
    _add(plan, cpu.tiles(problem.grouped(), plan.device, is_on_tiles=True), cpu.launch)


def _gpu_objection(problem: Attending, device: Device) -> str | None:
    if not device.is_gpu:
        return "it needs a GPU"
    return _degenerate(problem) if problem.dtype is f32 else f"its sums are f32, not {problem.dtype}"


def _plan_gpu(plan: Plan, problem: Attending) -> None:
    for band in _bands(problem, gpu.MOST_COLUMNS):
        _add(plan, gpu.tiles(band.grouped(), plan.device), gpu.launch)


IMPLEMENTATIONS = (
    Implementation("tensor_core", _plan_tensor_core, _tensor_core_objection),
    Implementation("xmx", _plan_xmx, _xmx_objection, _too_few_rows),
    Implementation("amx", _plan_amx, _amx_objection, _too_few_rows),
    Implementation("register_tile", _plan_cpu, _cpu_objection),
    Implementation("tiled", _plan_gpu, _gpu_objection),
)
