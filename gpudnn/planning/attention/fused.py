"""When a fused kernel takes attention, and how its operands are made fit for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, f32
from gpudnn.kernels.attention import merge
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
from gpudnn.planning.selection import Implementation

_DEPTH = 3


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


def _bands(problem: Attending, most_columns: int) -> Iterator[Attending]:
    """More columns than a GPU's registers hold take several launches, each of which computes the scores again."""
    columns = problem.v.shape[_DEPTH]
    for first in range(0, columns, most_columns):
        band = partial(Operand.sliced, axis=_DEPTH, first=first, count=min(most_columns, columns - first))
        yield (
            problem._replace(v=band(problem.v), output=problem.output.map(band)) if columns > most_columns else problem
        )


def _degenerate(problem: Attending) -> str | None:
    return None if problem.q.shape[_DEPTH] else "q and k have no depth"


def _tensor_core_objection(problem: Attending, device: Device) -> str | None:
    if "sm_80" not in device.features:
        return "it needs an NVIDIA GPU from Ampere on"
    if problem.dtype is not f32 or not problem.narrow_type:
        return "it needs q, k and v to fit one type of 16 bits, and sums in f32"
    if not tensor_core.fits(depth := problem.q.shape[_DEPTH], device):
        return f"a tile with a depth of {depth} does not fit shared memory"
    return _degenerate(problem)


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


def _cpu_objection(problem: Attending, device: Device) -> str | None:
    if device.is_gpu:
        return "it needs a CPU"
    if problem.dtype.nbytes(depths := problem.q.shape[_DEPTH] + problem.v.shape[_DEPTH]) > cpu.MOST_ROW_BYTES:
        return f"a block with depths of {depths} in all does not fit a thread's stack"
    return _degenerate(problem)


def _plan_cpu(plan: Plan, problem: Attending) -> None:
    _add(plan, cpu.tiles(problem.grouped(), plan.device), cpu.launch)


def _gpu_objection(problem: Attending, device: Device) -> str | None:
    if not device.is_gpu:
        return "it needs a GPU"
    return _degenerate(problem) if problem.dtype is f32 else f"its sums are f32, not {problem.dtype}"


def _plan_gpu(plan: Plan, problem: Attending) -> None:
    for band in _bands(problem, gpu.MOST_COLUMNS):
        _add(plan, gpu.tiles(band.grouped(), plan.device), gpu.launch)


IMPLEMENTATIONS = (
    Implementation("tensor_core", _plan_tensor_core, _tensor_core_objection),
    Implementation("register_tile", _plan_cpu, _cpu_objection),
    Implementation("tiled", _plan_gpu, _gpu_objection),
)
