"""`RowLoader`: `cp.async` copies rows of q, k or v into shared memory."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.gemm.tensor_core.instructions import CHUNK_BYTES, LINE_BYTES, copy_async, swizzled
from gpudnn.kernels.language import Index, either, maximum, minimum, select, when, work_item_id
from gpudnn.kernels.layout.sweep import ceil_div, power_of_two_above
from gpudnn.kernels.layout.view import View

CHUNK, LINE, SLICE = CHUNK_BYTES // 2, LINE_BYTES // 2, 16  # elements: of a copy, of a line, of one multiplication


class Stage(NamedTuple):
    """Rows in shared memory. It has a panel for every 64 elements of the depth, and a panel has a line for each row."""

    lines: int
    depth: int
    address: Index = 0

    @property
    def slices(self) -> int:
        return ceil_div(self.depth, SLICE)

    @property
    def panels(self) -> int:
        return ceil_div(self.depth, LINE)

    @property
    def panel_bytes(self) -> int:
        return self.lines * LINE_BYTES

    @property
    def nbytes(self) -> int:
        return self.panels * self.panel_bytes

    def at(self, address: Index) -> Stage:
        return self._replace(address=address)

    def panel(self, number: int) -> Index:
        return self.address + number * self.panel_bytes


class RowLoader(NamedTuple):
    view: View  # (group, row, depth)
    rows: Index
    stage: Stage
    work_items: int

    def fetch(self, stage: Index, group: Index, first: Index) -> None:
        """What lies past the end of the rows, or of the depth in the last slice, becomes zero."""
        copy = partial(self._copy, stage, group, first)
        either(first + self.stage.lines <= self.rows, partial(copy, True), partial(copy, False))

    def _copy(self, stage: Index, group: Index, first: Index, has_all_rows: bool) -> None:
        for panel, start in enumerate(range(0, self.stage.depth, LINE)):
            chunks = min(power_of_two_above(self.stage.slices * SLICE - start), LINE) // CHUNK
            (line, chunk), left = divmod(work_item_id(), chunks), self.stage.depth - start
            size = CHUNK_BYTES if left >= chunks * CHUNK else 2 * minimum(maximum(left - chunk * CHUNK, 0), CHUNK)
            own = stage + panel * self.stage.panel_bytes + swizzled(line, chunk)
            lines_at_once = self.work_items // chunks
            for skipped in range(0, self.stage.lines, lines_at_once):
                row = first + line + skipped
                source = self.view.data + self.view.offset((group, row, chunk * CHUNK)) + start
                exists = has_all_rows or row < self.rows
                copy = partial(copy_async, own + skipped * LINE_BYTES, source, select(exists, size, 0), False)
                when(skipped + lines_at_once <= self.stage.lines or line < self.stage.lines - skipped, copy)
