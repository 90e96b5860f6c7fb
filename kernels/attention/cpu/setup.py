"""Cuts attention into jobs for a CPU's threads, and puts its kernel together."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from gpudnn.kernels.attention.cpu import amx, few_rows, strips
from gpudnn.kernels.attention.cpu.rows import Rows
from gpudnn.kernels.attention.problem import DEPTH, KEY, ROW, Groups
from gpudnn.kernels.attention.scoring import Scoring
from gpudnn.kernels.attention.tiling import Tiling
from gpudnn.kernels.gemm.amx.units import BLOCK
from gpudnn.kernels.gemm.cpu.units import Bf16Dot, MultiplyUnit
from gpudnn.kernels.gemm.problem import COLUMN
from gpudnn.kernels.gemm.zero_point import ZeroPoint
from gpudnn.kernels.language import Launch
from gpudnn.kernels.layout.sweep import ceil_div
from gpudnn.kernels.layout.view import Vectors

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import bf16

MOST_ROW_BYTES = 4096  # of a query and its sums together, for a strip and a block to fit a thread's stack
_JOB_BYTES, _JOB_ROWS = 256 << 10, 768  # the most of a job's queries and sums, which stay in the L2 cache
_COPY_ROWS = 12  # that vector registers could take through a block in the time that copying it takes
_START_KEYS = 32  # that a row could attend to while it is transposed twice


class Job(NamedTuple):
    rows: int
    keys: int  # of a block
    splits: int = 1
    is_on_tiles: bool = False  # AMX's, rather than in vector registers

    @property
    def vectors(self) -> int:
        """Of a strip."""
        return 2 if self.is_on_tiles else 3


def _width(groups: Groups, device: Device) -> int:
    return device.lanes(groups.dtype)


def _most_strips(groups: Groups, span: int) -> int:
    return max(min(_JOB_BYTES // groups.dtype.nbytes(groups.depth + groups.columns), _JOB_ROWS) // span, 1)


def tiles(groups: Groups, device: Device, is_on_tiles: bool = False) -> dict[Job, Groups]:
    """The most promising first. Large jobs copy the keys less often, and small ones share out more evenly."""
    kind = Job(0, (256 if groups.keys > 128 else 128) if is_on_tiles else 64, is_on_tiles=is_on_tiles)
    span, copy_rows = kind.vectors * _width(groups, device), _COPY_ROWS * (4 if is_on_tiles else 1)

    def time(job: Job) -> float:
        keys = ceil_div(groups.keys, job.keys * job.splits) * job.keys
        each = (min(job.rows, groups.rows) + copy_rows) * (keys + _START_KEYS * (1 + 2 * (job.splits > 1)))
        count = groups.count * job.splits * ceil_div(groups.rows, job.rows)
        return each * (ceil_div(count, device.units) + (device.units > 1) / 4)  # threads seldom keep in step

    sizes = range(span, min(groups.rows + span, _most_strips(groups, span) * span + 1), span)
    options = product(sizes, groups.split_counts(kind.keys, 1 if groups.is_causal else device.units))
    return dict.fromkeys(sorted((kind._replace(rows=rows, splits=n) for rows, n in options), key=time), groups)


def launch(groups: Groups, job: Job, device: Device) -> Launch:
    width, dtype, is_on_tiles = _width(groups, device), groups.dtype, job.is_on_tiles
    loaded, zero_point = bf16 if is_on_tiles else dtype, ZeroPoint.of(None, Vectors(device), dtype)
    unit = (Bf16Dot if is_on_tiles else MultiplyUnit)(dtype, loaded, loaded, zero_point)
    widths = zip(groups.factors, (width * unit.pack, width * unit.pack, width), strict=True)
    q, k, v = (Rows(Vectors(device, DEPTH, lanes).view(x), x.shape[DEPTH], lanes, loaded) for x, lanes in widths)
    has_few_rows = groups.rows <= width // 2 and not is_on_tiles
    has_mask_lines = not groups.mask or Vectors(device, ROW, width).access(groups.mask) in ("vector", "splat")
    mask_axis = ROW if has_mask_lines and not has_few_rows else KEY
    tiling, count = Tiling.of(groups, job.rows, job.keys, job.splits, device)
    scoring = Scoring.of(groups, Vectors(device, mask_axis, width))
    shared = tiling, scoring, q, k, v, groups.output.epilogue(Vectors(device, COLUMN, width))
    if has_few_rows:
        return Launch.of(few_rows.attention_of_few_rows, few_rows.Attend(*shared), count)
    vectors, most = job.vectors, _most_strips(groups, job.vectors * width)
    if is_on_tiles:
        return Launch.of(
            amx.attention_on_tiles, amx.AttendOnTiles(*shared, unit, mask_axis, vectors, BLOCK, most), count
        )
    lines = min(device.registers // (vectors + 1), strips.MOST_LINES)
    return Launch.of(strips.attention_in_strips, strips.Attend(*shared, unit, mask_axis, vectors, lines, most), count)
