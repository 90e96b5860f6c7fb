"""Cuts a reduction into parts whose source fits the L1 cache, and the output into jobs that fit L2."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

from gpudnn.kernels.gemm.amx.instructions import SIDE
from gpudnn.kernels.gemm.amx.units import BLOCK
from gpudnn.kernels.gemm.cpu.tuning import Grid, joinable_taps
from gpudnn.kernels.gemm.problem import Gemm
from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.device import Device

_PART_WORDS = 288  # of each row of a block: 36 KiB in all, of an L1 cache of 48
_WHOLE_WORDS, _WHOLE_WINDOW_WORDS = 384, 1152  # of a sum that is better left in one part
_FEW_COLUMNS = 256  # whose weights for a whole window stay in L2
JOB_ROWS, JOB_COLUMNS, JOB_SUMS = 768, 512, 1 << 17  # at most
# Rough cycles for one step: to multiply a block, to copy a block of the source, and to fetch a block of weights.
_MULTIPLY, _COPY, _FETCH = 90, 150, 150
_CACHED_WORDS = 1 << 18  # of weights, that stay in L2 from job to job
_LATENESS = 0.2  # of the last thread, in jobs


class Parts(NamedTuple):
    taps: int
    run: int  # channels
    joined: int  # taps that are copied as one, away from the left and right borders


def is_dense(gemm: Gemm, pack: int) -> bool:
    """Whether a tap's channels follow the last's within a word, as suits an image's three. There is then one part."""
    return gemm.has_fixed_channels and gemm.channels % pack != 0 and gemm.depth <= _PART_WORDS * pack


def longest_part(gemm: Gemm) -> int:
    """In words. Its source overflows the L1 cache, but no sums have to wait for another part."""
    gains = gemm.windows and gemm.columns <= _FEW_COLUMNS and gemm.dtype.is_float  # bf16 also checks each part's sums
    return _WHOLE_WINDOW_WORDS if gains else _WHOLE_WORDS


def choose_parts(gemm: Gemm, pack: int) -> Parts:
    """Of about equal length."""
    if is_dense(gemm, pack):
        return Parts(gemm.taps, gemm.channels, joinable_taps(gemm, gemm.channels, 1, gemm.depth))
    words = ceil_div(gemm.channels, pack)
    most = longest_part(gemm) if gemm.taps * words <= longest_part(gemm) else _PART_WORDS
    if words > most:
        return Parts(1, _even_share(words, most, SIDE) * pack, 1)
    joined = joinable_taps(gemm, words, pack, most)
    return Parts(_even_share(gemm.taps, most // words, joined), gemm.channels, joined)


def _even_share(total: int, most: int, multiple: int) -> int:
    count = ceil_div(total, multiple)
    return ceil_div(count, ceil_div(count, most // multiple)) * multiple


def choose_grid(gemm: Gemm, parts: Parts, pack: int, has_offset: bool, device: Device) -> tuple[Grid, int]:
    """Large jobs copy and fetch less, and small ones keep the threads equally busy."""
    has_one_part = (parts.taps, parts.run) == (gemm.taps, gemm.channels)
    fetch = _FETCH // 3 if gemm.weights.size // pack <= _CACHED_WORDS else _FETCH

    def grid(blocks: tuple[int, int]) -> tuple[int, int, int, int]:
        rows, columns = blocks[0] * BLOCK - has_offset, blocks[1] * BLOCK
        return rows, columns, ceil_div(gemm.rows, rows), ceil_div(gemm.columns, columns)

    def jobs(blocks: tuple[int, int]) -> int:
        return gemm.groups * grid(blocks)[2] * grid(blocks)[3]

    def cycles(blocks: tuple[int, int]) -> float:
        (down, across), rounds = blocks, ceil_div(jobs(blocks), device.units) + _LATENESS * (device.units > 1)
        return rounds * (down * across * _MULTIPLY + down * _COPY + across * fetch)

    options = product(range(1, JOB_ROWS // BLOCK + 1), range(1, JOB_COLUMNS // BLOCK + 1))
    best = min((x for x in options if has_one_part or x[0] * x[1] * BLOCK**2 <= JOB_SUMS), key=cycles)
    return Grid(*map(argument, grid(best))), jobs(best)
