"""`BlockLoader`: gives the tile registers a block of the im2col matrix.

A tile load wants rows that are evenly spaced, and is slower unless they are aligned. A copy in the L1 cache gives it
that for any window, and then serves all of a job's columns. But 16 rows that lie evenly are read in place.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpudnn.kernels.gemm.amx.instructions import SIDE
from gpudnn.kernels.gemm.amx.units import BLOCK
from gpudnn.kernels.gemm.cpu.loader import RowLoader
from gpudnn.kernels.gemm.cpu.origins import Origins
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Pointer,
    Span,
    Value,
    all_of,
    constant,
    each,
    either,
    index,
    minimum,
    select,
    when,
)
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.types import INDEX, MASK, s32

_MOST_UNROLLED = 9  # runs in a row
_FEW_USES = 2  # of a block, which never pay for its copy
_CROWDED_WORDS = 512  # rows this far apart fall into too few sets of the L1 cache


class Part(NamedTuple):
    """A stretch of the reduction: the same run of channels at each of a few taps."""

    tap: Index
    taps: Index
    channel: Index
    channels: Index
    pack: int

    @property
    def words(self) -> Index:
        return ceil_div(self.taps * self.channels, self.pack)


class TileRows(NamedTuple):
    """Where a tile's rows are read."""

    start: Pointer
    pitch: Value  # in words
    is_in_place: Value


class BlockLoader(NamedTuple):
    rows: RowLoader  # of a tile with one row
    pitch: int  # of the copy, in words. It leaves room for a vector past the end of a part
    spacing: Index  # of neighbouring rows in the source, in words. 0 if its steps cannot be read in place

    def places(self, origins: Origins, first_row: Index, uses: Index) -> tuple[Value, ...]:
        """For each of a block's tiles, whether it is read in place. With no `uses`, none is."""
        spacing, never = index(self.spacing), constant(0, MASK)
        is_aligned = (self.rows.matrix.src.data.address().cast(INDEX) | 4 * spacing) % 64 == 0
        is_quick = is_aligned & (spacing % _CROWDED_WORDS != 0)
        is_wanted = all_of([self.spacing != 0, uses > 0, is_quick | (uses <= _FEW_USES)])

        def ask(row: Index) -> Value:
            return either(
                is_wanted, lambda: origins.lie_evenly(row, SIDE, spacing * self.rows.tile.pack), lambda: never
            )

        return ask(first_row), ask(first_row + SIDE)

    def list_steps(self, part: Part, distances: Pointer) -> None:
        """How far each step lies from the start of a window."""

        def add(word: Index) -> None:
            tap, channel = divmod(word * part.pack, part.channels) if self.rows.matrix.slides else (0, word * part.pack)
            distances.store(word // SIDE, index(self.rows.matrix.shift(part.tap + tap, part.channel + channel).offset))

        when(self.spacing != 0, lambda: each(Span(0, part.words, SIDE), add))

    def tiles(self, origins: Origins, first_row: Index, places: Sequence[Value], copy: Pointer) -> tuple[TileRows, ...]:
        src = self.rows.matrix.src.data

        def tile(row: int, is_in_place: Value) -> TileRows:
            own, copied = src + origins.spots(first_row + row)[0].offset, (copy + row * self.pitch).view(src.dtype)
            pitch = select(is_in_place, index(self.spacing), self.pitch)
            return TileRows(select(is_in_place, own, copied), pitch, is_in_place)

        return tuple(map(tile, (0, SIDE), places))

    def step(self, tiles: Sequence[TileRows], distances: Pointer, word: Index) -> tuple[tuple[Pointer, Value], ...]:
        ways = distances.load(word // SIDE), word * self.rows.tile.pack
        return tuple((tile.start + select(tile.is_in_place, *ways), tile.pitch) for tile in tiles)

    def copy(
        self, origins: Origins, padding: Pointer, first_row: Index, part: Part, places: Sequence[Value], copy: Pointer
    ) -> None:
        """Rows past the job's end repeat its last. Zeros fill the last step."""
        joined = self.rows.tile.joined

        def copy_row(i: Index) -> None:
            row, line = minimum(first_row + i, origins.rows - 1), (copy + i * self.pitch).view(padding.dtype)
            cuts = origins.cuts(row)

            def copy_taps(tap: Index, count: int, known_cuts: int) -> None:
                (start,), _ = self.rows.rows(origins, padding, row, part.tap + tap, part.channel, known_cuts)
                _copy_run(start, line + tap * part.channels, count * part.channels)

            def in_runs(count: int, known_cuts: int) -> None:
                if not known_cuts and isinstance(part.taps, int) and part.taps <= _MOST_UNROLLED * count:
                    for tap in range(0, part.taps, count):
                        copy_taps(tap, count, known_cuts)
                else:
                    each(Span(0, part.taps, count), lambda tap: copy_taps(tap, count, known_cuts))

            def at_the_border() -> None:
                either(joined == 1 or cuts & 1 == 0, lambda: in_runs(joined, 1), lambda: in_runs(1, 1))

            either(cuts == 0, lambda: in_runs(joined, 0), at_the_border)
            end, step = part.taps * part.channels, SIDE * part.pack
            when(end % step != 0, lambda: line.store(end, constant(0, line.dtype, step)))

        each(Span(select(places[0], index(SIDE), 0), select(places[1], index(SIDE), BLOCK)), copy_row)


def _copy_run(source: Pointer, target: Pointer, count: Index) -> None:
    """It reads no more than `count` elements, but writes whole vectors."""
    width = SIDE * s32.bits // source.dtype.bits
    width //= 2 if isinstance(count, int) and 2 * count <= width else 1  # fewer stores then straddle two cache lines

    def move(first: Index, stop: Index | None = None) -> None:
        target.store(first, source.load(first, Lanes(width, stop)))

    whole = count & -width
    if isinstance(whole, int):
        for first in range(0, whole, width):
            move(first)
    else:
        each(Span(0, whole, width), move)
    when(whole < count, lambda: move(whole, count % width))
