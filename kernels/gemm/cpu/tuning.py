"""Chooses the register tile from a CPU's vector unit, and cuts a problem into jobs for its threads."""

from __future__ import annotations

from math import gcd
from typing import NamedTuple

from gpudnn.kernels.gemm.cpu.units import PART_STEPS, MultiplyUnit
from gpudnn.kernels.gemm.problem import CHANNEL, IC, IMAGE, OC, TAP, Gemm
from gpudnn.kernels.language import Index, argument
from gpudnn.kernels.layout.sweep import ceil_div, cpu_groups

from gpudnn.descriptors.device import Device

_RUN_STEPS = 512  # between two address calculations
_WEIGHTS_BYTES = 256 << 10  # that a job goes through, and that the next finds in L2
_JOB_ROWS = 768
_MOST_POINTERS = 10  # each row of a tile takes a general register, and with more the inner loop spills
_MOST_JOINED_STEPS = 256
_CACHED_BYTES = 2 << 20  # of a source that gains nothing from prefetches
_SHORTEST_STRETCH = 10  # steps
_SHORTEST_RUN = 48  # that pays for its address calculation
_MOST_SKIPPING_TAPS = 128
_LEAST_SKIPPING_STEPS = 256
_FEW_ROWS = (2, 4)  # of a whole problem, that get a tile of their own
_FEW_CHANNELS = 16
_FEW_WEIGHTS = 1 << 16  # which are cheap to pack, and to fetch when they are first needed


class Tile(NamedTuple):
    rows: int
    vectors: int
    tail: int  # vectors that suffice for the last block of columns, if it is short
    width: int
    pack: int  # channels in a step
    run: int  # channels in a segment
    joined: int  # taps that may share a segment
    unroll: int  # steps in a trip of the inner loop
    job_rows: int  # the most that a job can have
    lookahead: int  # words of the next tile's source that each step prefetches
    prefetches_weights: bool
    taps_together: int = 1  # if above 1, a part is one run of channels at each of this many taps
    skips_padding: bool = False

    @property
    def columns(self) -> int:
        return self.vectors * self.width


class Grid(NamedTuple):
    rows: Index
    columns: Index
    row_jobs: Index
    column_jobs: Index


def choose_tile(gemm: Gemm, unit: MultiplyUnit, device: Device) -> Tile:
    """The tile that needs the fewest loads and products for all blocks of columns."""
    pack, width, block = unit.pack, device.lanes(unit.accumulator), gemm.src.block(CHANNEL)

    def rows(vectors: int) -> int:
        most = 8 if vectors == 2 else _MOST_POINTERS  # 16 accumulators are plenty, and prefetches need pointers
        return min((device.registers - unit.temporaries(vectors, device)) // (vectors * unit.sets), most)

    def tail(vectors: int) -> int:
        """A lone vector would wait on its own accumulator, and makes LLVM spill those of the full loop."""
        used = max(2, (ceil_div(gemm.columns, width) - 1) % vectors + 1 if gemm.has_fixed_channels else 0)
        return used if used < vectors else 0

    def block_cost(vectors: int, used: int) -> float:
        loads_per_product = (rows(vectors) + used) / (rows(vectors) * used)
        return used * max(1 + loads_per_product / 4, 1.3 * loads_per_product)

    def cost(vectors: int) -> float:
        blocks, rest = divmod(ceil_div(gemm.columns, width), vectors)
        last = rest and block_cost(vectors, tail(vectors) if rest <= tail(vectors) else vectors)
        is_ragged = gemm.has_fixed_channels and gemm.columns % (vectors * width) != 0
        storing = 0.02 + 4 * pack / gemm.depth if is_ragged else 0  # masked stores, which matter beside a short sum
        return (blocks * block_cost(vectors, vectors) + last) * (1 + storing)

    most = 4 if device.registers > 16 else 3 if gemm.columns < 128 else 2  # a wider tile streams more weights
    vectors = min(range(1, most // unit.sets + 1), key=cost)
    steps, joined, unroll = min(_RUN_STEPS, unit.longest_part), 1, 1
    if block:
        steps = block // pack
    elif gemm.has_fixed_channels:
        steps = ceil_div(gemm.channels, pack * ceil_div(gemm.channels, pack * steps))
        is_short_step = vectors == pack == 1  # too short to hide the loop's overhead
        unroll = steps if steps <= 4 else gcd(steps, ceil_div(gemm.channels, pack), 16 if is_short_step else 2)
        joined = joinable_taps(gemm, steps, pack, min(_MOST_JOINED_STEPS, unit.longest_part))
    # The columns stay as they are for few rows, so that weights that were packed for one batch serve any other.
    height = min([rows(vectors), *(few for few in _FEW_ROWS if gemm.rows <= few)])
    job_rows = _JOB_ROWS // height * height
    prefetches = _lookahead(gemm), not gemm.has_fixed_channels or gemm.weights.size > _FEW_WEIGHTS
    return Tile(height, vectors, tail(vectors), width, pack, steps * pack, joined, unroll, job_rows, *prefetches)


def _lookahead(gemm: Gemm) -> int:
    """Where windows read whole pixels, the next tile's come next in memory. Prefetch about eight pixels ahead."""
    if not (gemm.windows and gemm.has_fixed_channels and gemm.groups == 1) or gemm.channels < _FEW_CHANNELS:
        return 0
    return 8 * min(gemm.windows[-1].stride, 2)


def following_taps(gemm: Gemm, tile: Tile) -> Tile:
    """The tile that sums in the order of large OIHW weights, if it can, so that they need not be packed first."""
    weights, longest = gemm.flat_weights(), PART_STEPS // gemm.taps // 16 * 16  # whole cache lines of the source
    is_plain = all(map(weights.is_plain, (OC, IC, TAP))) and weights.dtype.bits > 4 and not gemm.src.block(CHANNEL)
    if not (is_plain and tile.pack == 1 and gemm.has_fixed_channels and weights.size > _FEW_WEIGHTS):
        return tile
    if (weights.stride(TAP), weights.stride(IC)) != (1, gemm.taps) or min(longest, gemm.channels) < _SHORTEST_RUN:
        return tile
    run = min(gemm.channels, 16 * ceil_div(gemm.channels, 16 * ceil_div(gemm.channels, longest)))
    return tile._replace(run=run, joined=1, taps_together=gemm.taps) if gemm.taps > 1 else tile


def joinable_taps(gemm: Gemm, steps: int, pack: int, most_steps: int) -> int:
    """A row of the window, if both its source and its weights follow on without a gap."""
    if not gemm.windows or any(taps.step != 1 for taps in gemm.tap_ranges):
        return 1
    last = gemm.windows[-1]
    is_gapless = last.dilation * gemm.src.stride(gemm.src.rank - 1) == steps * pack
    return last.kernel if is_gapless and last.kernel * steps <= most_steps else 1


def gains_by_skipping(gemm: Gemm, tile: Tile) -> bool:
    """Whether tiles should look out for taps that lie in the padding for all of their rows."""
    is_padded = gemm.has_fixed_channels and any(window.reads_padding for window in gemm.windows)
    return is_padded and 1 < gemm.taps <= _MOST_SKIPPING_TAPS and gemm.depth // tile.pack >= _LEAST_SKIPPING_STEPS


def gains_by_sorting(gemm: Gemm) -> bool:
    """Sorted rows leave the L1 cache before they are stored, which pays only where the border cuts many windows."""
    return gemm.windows[-1].outputs <= 20 * max((window.extent - 1) / window.stride for window in gemm.windows)


def part_segments(gemm: Gemm, unit: MultiplyUnit, tile: Tile) -> int:
    if tile.taps_together > 1:
        return tile.taps_together
    steps = ceil_div(min(tile.run, gemm.channels), tile.pack)
    return unit.longest_part // (steps * tile.joined) * tile.joined


def choose_prefetches(gemm: Gemm, tile: Tile) -> tuple[int, Index]:
    """Into how many stretches to cut the inner loop, and whether to prefetch the next tile's source by rows."""
    if gemm.windows:  # they overlap, so most prefetches are wasted, and a one-vector tile is bound by loads
        can_afford = tile.vectors > 1 or any(window.stride > 1 for window in gemm.windows)
        gains = can_afford and gemm.has_fixed_channels and not tile.lookahead and tile.run // tile.pack >= tile.width
        return 1, argument(int(gemm.src.dtype.nbytes(gemm.src.size) > _CACHED_BYTES)) if gains else 0
    # Rows that are whole pages apart share one set of the L1 cache, which on small cores cannot hold two tiles of them.
    is_crowded = tile.columns <= 16 and gemm.src.dtype.nbytes(gemm.src.stride(IMAGE)) % 4096 == 0
    if gemm.has_fixed_channels and is_crowded:
        return 1, 0
    most = max(1, tile.run // tile.pack // _SHORTEST_STRETCH)
    return max(count for count in range(1, most + 1) if tile.rows % count == 0), int(gemm.has_fixed_channels)


def choose_grid(gemm: Gemm, tile: Tile, device: Device, has_offset: bool) -> tuple[Grid, int]:
    """Every cut of the rows goes through the weights again, and may have to pack them, so columns are cut first."""
    blocks = ceil_div(gemm.columns, tile.columns)
    products = gemm.groups * gemm.rows * blocks * tile.vectors * ceil_div(gemm.depth, tile.pack)
    wanted = ceil_div(cpu_groups(device, products // 4), gemm.groups)
    most_rows = tile.job_rows - has_offset
    row_jobs = max(ceil_div(gemm.rows, most_rows), ceil_div(min(wanted, 2 * device.units), blocks))
    while (
        row_jobs * blocks * gemm.groups < 8 * device.units
        and row_jobs * blocks * gemm.groups % device.units
        and wanted > 1
    ):
        row_jobs += 1  # with few jobs, one left over would keep the other threads waiting
    rows = ceil_div(ceil_div(gemm.rows, row_jobs) + has_offset, tile.rows) * tile.rows - has_offset
    row_jobs = ceil_div(gemm.rows, rows)
    cached_blocks = max(1, _WEIGHTS_BYTES // (4 * ceil_div(gemm.depth, tile.pack) * tile.columns))
    column_jobs = min(blocks, max(ceil_div(blocks, cached_blocks), ceil_div(wanted, row_jobs)))
    columns = ceil_div(blocks, column_jobs) * tile.columns
    column_jobs = ceil_div(gemm.columns, columns)
    return Grid(*map(argument, (rows, columns, row_jobs, column_jobs))), gemm.groups * row_jobs * column_jobs
