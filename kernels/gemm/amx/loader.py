"""`BlockLoader`: copies a block of the im2col matrix into the L1 cache.

A tile load wants rows that are evenly spaced, and is half as fast unless they are aligned. The copy gives it that for
any window, and then serves all of a job's columns.
"""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.gemm.amx.instructions import SIDE
from gpudnn.kernels.gemm.amx.units import BLOCK
from gpudnn.kernels.gemm.cpu.loader import RowLoader
from gpudnn.kernels.gemm.cpu.origins import Origins
from gpudnn.kernels.language import Index, Lanes, Pointer, Span, constant, either, loop, minimum, prefetch, when

from gpudnn.descriptors.types import s32


class Part(NamedTuple):
    """A stretch of the reduction: the same run of channels at each of a few taps."""

    tap: Index
    taps: Index
    channel: Index
    run_words: Index

    @property
    def words(self) -> Index:
        return self.taps * self.run_words


class BlockLoader(NamedTuple):
    rows: RowLoader  # of a tile with one row
    pitch: int  # of the copy, in words. It leaves room for a vector past the end of a part

    def copy(self, origins: Origins, padding: Pointer, first_row: Index, part: Part, copy: Pointer) -> None:
        """Rows past the job's end repeat its last. Zeros fill the last step."""
        joined = self.rows.tile.joined

        def copy_taps(row: Index, tap: Index, count: int, line: Pointer) -> None:
            (start,), _ = self.rows.rows(origins, padding, row, part.tap + tap, part.channel, 1)
            _copy_words(start.view(s32), line + tap * part.run_words, count * part.run_words)

        def copy_row(i: Index, tap: Index) -> None:
            row, line = minimum(first_row + i, origins.rows - 1), copy + i * self.pitch
            either(
                joined == 1 or origins.cuts(row) & 1 == 0,
                lambda: copy_taps(row, tap, joined, line),
                lambda: loop(Span(tap, tap + joined), None, lambda _, each: copy_taps(row, each, 1, line)),
            )

        def clear_end(_: None, i: Index) -> None:
            copy.store(i * self.pitch + part.words, constant(0, s32, SIDE))

        block = Span(0, BLOCK)
        loop(Span(0, part.taps, joined), None, lambda _, tap: loop(block, None, lambda _, i: copy_row(i, tap)))
        when(part.words % SIDE != 0, lambda: loop(block, None, clear_end))

    def prefetch(self, origins: Origins, rows: Span, part: Part, word: Index) -> None:
        """A cache line of each row, at the part's last tap. Earlier rows have read the other taps."""
        matrix = self.rows.matrix
        start = matrix.src.data + matrix.shift(part.tap + part.taps - 1, part.channel).offset

        def ask(_: None, row: Index) -> None:
            prefetch((start + origins.spots(row)[0].offset).view(s32) + word, 2)

        when(word < part.run_words, lambda: loop(rows._replace(stop=minimum(rows.stop, origins.rows)), None, ask))


def _copy_words(source: Pointer, target: Pointer, count: Index) -> None:
    """It reads no more than `count` words, but writes whole vectors."""

    def move(_: None, first: Index, stop: Index | None = None) -> None:
        target.store(first, source.load(first, Lanes(SIDE, stop)))

    whole = count & -SIDE
    if isinstance(whole, int):
        for first in range(0, whole, SIDE):
            move(None, first)
    else:
        loop(Span(0, whole, SIDE), None, move)
    when(whole < count, lambda: move(None, whole, count % SIDE))
