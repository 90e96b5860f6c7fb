"""Chooses the register tile from a CPU's vector unit, and cuts a problem into jobs for its threads."""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.convolution.problem import CHANNEL, IC, IMAGE, OC, TAP, Gemm
from gpudnn.kernels.language import Index, argument
from gpudnn.kernels.sweep import ceil_div, cpu_groups

from gpudnn.descriptors.device import Device

PART_STEPS = 640  # of the reduction, whose weights all of a job's rows reuse from the L2 cache
_RUN_STEPS = 512  # between two address calculations
_WEIGHTS_BYTES = 256 << 10  # that a job goes through, and that the next finds in L2
_MOST_POINTERS = 10  # each row of a tile takes a general register, and with more the inner loop spills
_MOST_JOINED_STEPS = 256
_CACHED_BYTES = 2 << 20  # of a source that gains nothing from prefetches
_SHORTEST_STRETCH = 10  # steps
_SHORTEST_RUN = 48  # that pays for its address calculation
_CHEAPLY_PACKED = 1 << 16  # weights


class Tile(NamedTuple):
    rows: int
    vectors: int
    width: int
    pack: int  # channels in a step
    run: int  # channels in a segment
    joined: int  # taps that may share a segment
    unroll: int  # steps in a trip of the inner loop
    job_rows: int  # the most that a job can have
    taps_together: int = 1  # if above 1, a part is one run of channels at each of this many taps

    @property
    def columns(self) -> int:
        return self.vectors * self.width


class Grid(NamedTuple):
    rows: Index
    columns: Index
    row_jobs: Index
    column_jobs: Index


def choose_tile(gemm: Gemm, device: Device, pack: int) -> Tile:
    """The tile that wastes the fewest columns, or the widest of those that waste little."""
    width, block = device.vector_bytes * 8 // gemm.dtype.bits, gemm.src.block(CHANNEL)
    unpacks = pack == 4 and not device.has_byte_products

    def rows(vectors: int) -> int:
        spare = (vectors + 1) * (1 + unpacks) + (pack == 4)
        return min((device.registers - spare) // vectors, _MOST_POINTERS)

    def cost(vectors: int) -> float:
        loads_per_product = (rows(vectors) + vectors) / (rows(vectors) * vectors)
        return (
            ceil_div(gemm.columns, vectors * width) * vectors * max(1 + loads_per_product / 4, 1.3 * loads_per_product)
        )

    most = 4 if device.registers > 16 else 3 if gemm.columns < 128 else 2  # a wider tile streams more weights
    vectors = min(range(1, most + 1), key=cost)
    steps, joined, unroll = _RUN_STEPS, 1, 1
    if block:
        steps = block // pack
    elif gemm.has_fixed_channels:
        steps = ceil_div(gemm.channels, pack * ceil_div(gemm.channels, pack * steps))
        joined, unroll = _joinable_taps(gemm, steps, pack), steps if steps <= 4 else 1
    return Tile(rows(vectors), vectors, width, pack, steps * pack, joined, unroll, 384 // rows(vectors) * rows(vectors))


def following_taps(gemm: Gemm, tile: Tile) -> Tile:
    """The tile that sums in the order of large OIHW weights, if it can, so that they need not be packed first."""
    weights, longest = gemm.flat_weights(), PART_STEPS // gemm.taps // 16 * 16  # whole cache lines of the source
    is_plain = all(map(weights.is_plain, (OC, IC, TAP))) and weights.dtype.bits > 4 and not gemm.src.block(CHANNEL)
    if not (is_plain and tile.pack == 1 and gemm.has_fixed_channels and weights.size > _CHEAPLY_PACKED):
        return tile
    if (weights.stride(TAP), weights.stride(IC)) != (1, gemm.taps) or min(longest, gemm.channels) < _SHORTEST_RUN:
        return tile
    run = min(gemm.channels, 16 * ceil_div(gemm.channels, 16 * ceil_div(gemm.channels, longest)))
    return tile._replace(run=run, joined=1, taps_together=gemm.taps) if gemm.taps > 1 else tile


def _joinable_taps(gemm: Gemm, steps: int, pack: int) -> int:
    """A row of the window, if both its source and its weights follow on without a gap."""
    if not gemm.windows or any(taps.step != 1 for taps in gemm.tap_ranges):
        return 1
    last = gemm.windows[-1]
    is_gapless = last.dilation * gemm.src.stride(gemm.src.rank - 1) == steps * pack
    return last.kernel if is_gapless and last.kernel * steps <= _MOST_JOINED_STEPS else 1


def part_segments(gemm: Gemm, tile: Tile) -> int:
    if tile.taps_together > 1:
        return tile.taps_together
    steps = ceil_div(min(tile.run, gemm.channels), tile.pack)
    return PART_STEPS // (steps * tile.joined) * tile.joined


def choose_prefetches(gemm: Gemm, tile: Tile) -> tuple[int, Index]:
    """Into how many stretches to cut the inner loop, and whether to ask for the next tile's source."""
    if gemm.windows:  # they overlap, and a processor follows long runs by itself
        is_large = gemm.src.dtype.nbytes(gemm.src.size) > _CACHED_BYTES
        return 1, argument(int(is_large)) if tile.taps_together > 1 else 0
    # Rows that are whole pages apart share one set of the L1 cache, which on small cores cannot hold two tiles of them.
    is_crowded = tile.columns <= 16 and gemm.src.dtype.nbytes(gemm.src.stride(IMAGE)) % 4096 == 0
    if gemm.has_fixed_channels and is_crowded:
        return 1, 0
    most = max(1, tile.run // tile.pack // _SHORTEST_STRETCH)
    return max(count for count in range(1, most + 1) if tile.rows % count == 0), int(gemm.has_fixed_channels)


def choose_grid(gemm: Gemm, tile: Tile, device: Device, has_spare_row: bool, is_packed: bool) -> tuple[Grid, int]:
    """Every cut of the rows goes through the weights again, which costs more if each has to pack them."""
    blocks = ceil_div(gemm.columns, tile.columns)
    products = gemm.groups * gemm.rows * blocks * tile.vectors * ceil_div(gemm.depth, tile.pack)
    wanted = ceil_div(cpu_groups(device, products // 4), gemm.groups)
    most_rows = tile.job_rows // (2 if is_packed else 1) - has_spare_row
    row_jobs = max(ceil_div(gemm.rows, most_rows), ceil_div(min(wanted, 2 * device.units), blocks))
    while (
        row_jobs * blocks * gemm.groups < 8 * device.units
        and row_jobs * blocks * gemm.groups % device.units
        and wanted > 1
    ):
        row_jobs += 1  # with few jobs, one left over would keep the other threads waiting
    rows = ceil_div(ceil_div(gemm.rows, row_jobs) + has_spare_row, tile.rows) * tile.rows - has_spare_row
    row_jobs = ceil_div(gemm.rows, rows)
    cached_blocks = max(1, _WEIGHTS_BYTES // (4 * ceil_div(gemm.depth, tile.pack) * tile.columns))
    column_jobs = min(blocks, max(ceil_div(blocks, cached_blocks), ceil_div(wanted, row_jobs)))
    columns = ceil_div(blocks, column_jobs) * tile.columns
    column_jobs = ceil_div(gemm.columns, columns)
    return Grid(*map(argument, (rows, columns, row_jobs, column_jobs))), gemm.groups * row_jobs * column_jobs
