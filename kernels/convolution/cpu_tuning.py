"""Chooses the register tile from a CPU's vector unit, and cuts a problem into jobs for its threads."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import s32
from gpudnn.kernels.convolution.problem import Gemm
from gpudnn.kernels.language import Index, argument
from gpudnn.kernels.sweep import ceil_div, cpu_groups

_RUN = 512  # the most channels between two address calculations
_PART = 640  # steps of the reduction whose weights are reused by all of a job's rows
_JOB_BYTES = 24 << 10  # of sums
_WEIGHTS_BYTES = 256 << 10  # that a job goes through, and that the next finds in L2
_MOST_POINTERS = 12  # each row of a tile takes a general register


class Tile(NamedTuple):
    rows: int
    vectors: int
    width: int
    pack: int  # channels in a step
    run: int  # channels in a segment
    unroll: int  # steps in a trip of the inner loop
    job_rows: int  # the most that a job can have

    @property
    def columns(self) -> int:
        return self.vectors * self.width


class Grid(NamedTuple):
    rows: Index
    columns: Index
    row_jobs: Index
    column_jobs: Index


def choose_tile(gemm: Gemm, device: Device, pack: int, block: int | None = None) -> Tile:
    """The tile that wastes the fewest columns, or the widest of those that waste little. `block` is the source's."""
    width = device.vector_bytes * 8 // gemm.dtype.bits

    def rows(vectors: int) -> int:
        return min((device.registers - vectors - 1 - (gemm.dtype is s32)) // vectors, _MOST_POINTERS)

    def cost(vectors: int) -> float:
        loads_per_product = (rows(vectors) + vectors) / (rows(vectors) * vectors)
        return ceil_div(gemm.columns, vectors * width) * vectors * (1 + loads_per_product / 4)  # type: ignore[no-any-return]

    vectors = min(range(1, device.registers // 8 + 1), key=cost)
    run = block or (min(gemm.channels, _RUN) if gemm.has_fixed_channels else _RUN)
    run = ceil_div(run, pack) * pack
    unroll = run // pack if run // pack <= 4 and gemm.has_fixed_channels and not block else 1
    tiles = _JOB_BYTES // (rows(vectors) * vectors * device.vector_bytes)
    job_rows = min(tiles, 16) * rows(vectors)
    return Tile(rows(vectors), vectors, width, pack, run, unroll, job_rows)


def part_segments(gemm: Gemm, tile: Tile) -> int:
    return max(1, _PART * tile.pack // min(tile.run, gemm.channels))


def choose_grid(gemm: Gemm, tile: Tile, device: Device, has_spare_row: bool) -> tuple[Grid, int]:
    blocks = ceil_div(gemm.columns, tile.columns)
    wanted = ceil_div(cpu_groups(device, gemm.groups * gemm.rows * blocks * tile.vectors * gemm.depth // (4 * tile.pack)), gemm.groups)
    # Cut the rows no finer than the buffer asks while column blocks can fill the threads: each cut rereads the weights.
    row_jobs = max(ceil_div(gemm.rows, tile.job_rows - has_spare_row), ceil_div(min(wanted, 2 * device.units), blocks))
    rows = ceil_div(ceil_div(gemm.rows, row_jobs) + has_spare_row, tile.rows) * tile.rows - has_spare_row
    row_jobs = ceil_div(gemm.rows, rows)
    cached_blocks = max(1, _WEIGHTS_BYTES // gemm.weights.dtype.nbytes(gemm.depth * tile.columns))
    column_jobs = min(blocks, max(ceil_div(blocks, cached_blocks), ceil_div(wanted, row_jobs)))
    columns = ceil_div(blocks, column_jobs) * tile.columns
    column_jobs = ceil_div(gemm.columns, columns)
    return Grid(*map(argument, (rows, columns, row_jobs, column_jobs))), gemm.groups * row_jobs * column_jobs
