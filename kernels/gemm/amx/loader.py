"""`BlockLoader`: copies a block of the im2col matrix into the L1 cache.

A tile load wants rows that are evenly spaced, and is slower unless they are aligned. The copy gives it that for any
window, and then serves all of a job's columns.
"""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.amx.instructions import SIDE
from gpudnn.kernels.gemm.amx.units import BLOCK
from gpudnn.kernels.gemm.cpu.loader import RowLoader
from gpudnn.kernels.gemm.cpu.origins import Origins
from gpudnn.kernels.language import Index, Lanes, Pointer, Span, constant, either, loop, minimum, prefetch, when
from gpudnn.kernels.layout.sweep import ceil_div

from gpudnn.descriptors.types import s32

_MOST_UNROLLED = 9  # runs in a row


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


class BlockLoader(NamedTuple):
    rows: RowLoader  # of a tile with one row
    pitch: int  # of the copy, in words. It leaves room for a vector past the end of a part

    def copy(self, origins: Origins, padding: Pointer, first_row: Index, part: Part, copy: Pointer) -> None:
        """Rows past the job's end repeat its last. Zeros fill the last step."""
        joined = self.rows.tile.joined

        def copy_row(_: None, i: Index) -> None:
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
                    loop(Span(0, part.taps, count), None, lambda _, tap: copy_taps(tap, count, known_cuts))

            def at_the_border() -> None:
                either(joined == 1 or cuts & 1 == 0, lambda: in_runs(joined, 1), lambda: in_runs(1, 1))

            either(cuts == 0, lambda: in_runs(joined, 0), at_the_border)
            end, step = part.taps * part.channels, SIDE * part.pack
            when(end % step != 0, lambda: line.store(end, constant(0, line.dtype, step)))

        loop(Span(0, BLOCK), None, copy_row)

    def prefetch(self, origins: Origins, rows: Span, part: Part, word: Index) -> None:
        """A cache line of each row, at the part's last tap. Earlier rows have read the other taps."""
        matrix, channel = self.rows.matrix, word * part.pack
        start = matrix.src.data + matrix.shift(part.tap + part.taps - 1, part.channel).offset + channel

        def ask(_: None, row: Index) -> None:
            prefetch(start + origins.spots(row)[0].offset, 2)

        when(channel < part.channels, lambda: loop(rows._replace(stop=minimum(rows.stop, origins.rows)), None, ask))


def _copy_run(source: Pointer, target: Pointer, count: Index) -> None:
    """It reads no more than `count` elements, but writes whole vectors."""
    width = SIDE * s32.bits // source.dtype.bits

    def move(_: None, first: Index, stop: Index | None = None) -> None:
        target.store(first, source.load(first, Lanes(width, stop)))

    whole = count & -width
    if isinstance(whole, int):
        for first in range(0, whole, width):
            move(None, first)
    else:
        loop(Span(0, whole, width), None, move)
    when(whole < count, lambda: move(None, whole, count % width))
