"""Cuts attention into jobs for a CPU's threads, and puts its kernel together."""

from __future__ import annotations

from itertools import product, starmap
from typing import NamedTuple

from gpudnn.kernels.attention.cpu import few_rows, strips
from gpudnn.kernels.attention.cpu.parts import BLOCK_KEYS, Rows
from gpudnn.kernels.attention.problem import DEPTH, KEY, ROW, Groups
from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.tiling import Tiling
from gpudnn.kernels.gemm.cpu.units import MultiplyUnit
from gpudnn.kernels.gemm.problem import COLUMN
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device

MOST_ROW_BYTES = 4096  # of a query and its sums together, for a strip and a block to fit a thread's stack
_JOB_BYTES = 256 << 10  # of a job's queries and sums, which stay in the L2 cache
_MOST_STRIPS = 16
_COPY_ROWS = 12  # that could attend to a block in the time that fetching it takes
_START_BLOCKS = 0.5  # that a row could attend to while it is transposed twice


class Job(NamedTuple):
    rows: int
    splits: int


def _width(groups: Groups, device: Device) -> int:
    return device.vector_bytes * 8 // groups.dtype.bits


def _most_strips(groups: Groups, device: Device) -> int:
    strip_bytes = strips.VECTORS * device.vector_bytes * (groups.depth + groups.columns)
    return max(min(_JOB_BYTES // strip_bytes, _MOST_STRIPS), 1)


def tiles(groups: Groups, device: Device) -> dict[Job, Groups]:
    """The most promising first. Large jobs fetch the keys less often, and small ones share out more evenly."""
    span = strips.VECTORS * _width(groups, device)

    def time(job: Job) -> float:
        row_tiles, blocks = ceil_div(groups.rows, job.rows), ceil_div(groups.keys, BLOCK_KEYS * job.splits)
        each = (min(job.rows, groups.rows) + _COPY_ROWS) * (blocks + _START_BLOCKS + (job.splits > 1))
        count = groups.count * job.splits * row_tiles
        return each * (ceil_div(count, device.units) + (device.units > 1) / 4)  # threads seldom keep in step

    sizes = range(span, min(groups.rows + span, _most_strips(groups, device) * span + 1), span)
    splits = groups.split_counts(BLOCK_KEYS, device.units)
    return dict.fromkeys(sorted(starmap(Job, product(sizes, splits)), key=time), groups)


def launch(groups: Groups, job: Job, device: Device) -> Launch:
    width, dtype = _width(groups, device), groups.dtype
    q, k, v = (Rows(Vectors(device, DEPTH, width).view(x), x.shape[DEPTH], width, dtype) for x in groups.factors)
    has_few_rows = groups.rows <= width // 2
    has_mask_lines = not groups.mask or Vectors(device, ROW, width).access(groups.mask) in ("vector", "splat")
    mask_axis = ROW if has_mask_lines and not has_few_rows else KEY
    tiling, count = Tiling.of(groups, job.rows, BLOCK_KEYS, job.splits, device)
    scoring = Scoring.of(groups, Vectors(device, mask_axis, width))
    epilogue = groups.output.epilogue(Vectors(device, COLUMN, width))
    if has_few_rows:
        return Launch.of(few_rows.attention_of_few_rows, few_rows.Attend(tiling, scoring, q, k, v, epilogue), count)
    unit = MultiplyUnit(dtype, dtype, dtype, ZeroPoint.of(None, Vectors(device), dtype))
    sizes = min(device.registers // (strips.VECTORS + 1), strips.MOST_LINES), _most_strips(groups, device)
    record = strips.Attend(tiling, scoring, q, k, v, epilogue, unit, mask_axis, *sizes)
    return Launch.of(strips.attention_in_strips, record, count)
