"""One pass over rows of two to four elements, such as coordinates or colours, with full vectors on a CPU.

A place is a vector of rows. Dense tensors take it as several vectors in the order of their memory. Any other is loaded
by columns, which are then interleaved.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Launch, Value, shuffle
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, schedule
from gpudnn.kernels.layout.view import MOST_INTERLEAVED, Place, Vectors

from gpudnn.descriptors.device import Device

ROW, COLUMN = -2, -1
_LEAST_ROWS = 16


def _is_dense(x: Operand) -> bool:
    return (x.stride(ROW), x.stride(COLUMN)) == (x.shape[COLUMN], 1)


def _interleaved(columns: Sequence[Value]) -> list[Value]:
    """The same elements in the order of memory."""
    width, count = columns[0].width, len(columns)
    picks = [element % count * width + element // count for element in range(count * width)]
    return [shuffle(columns, picks[part * width : (part + 1) * width]) for part in range(count)]


class RowStore(NamedTuple):
    """An epilogue that takes a vector of rows."""

    epilogue: Epilogue
    columns: int
    is_dense: tuple[bool, ...]  # for each input

    @staticmethod
    def of(output: Output, device: Device, width: int) -> RowStore:
        last = output.dst.rank - 1
        in_memory_order, by_columns = Vectors(device, last, width), Vectors(device, last - 1, width)
        inputs = tuple((in_memory_order if _is_dense(x) else by_columns).view(x) for x in output.inputs)
        epilogue = output.epilogue(in_memory_order)._replace(inputs=inputs)
        return RowStore(epilogue, output.dst.shape[COLUMN], tuple(map(_is_dense, output.inputs)))

    def store(self, rows: Place, computed: Sequence[Value] = ()) -> None:
        """`computed` has a vector for each column."""
        last, nothing = len(rows.at) - 1, [None] * self.columns
        columns = [rows.moved(last, column) for column in range(self.columns)]
        known: list[Any] = [
            nothing if is_dense else _interleaved(list(map(view.load, columns)))
            for view, is_dense in zip(self.epilogue.inputs, self.is_dense, strict=True)
        ]
        results = _interleaved(computed) if computed else nothing
        for part, (at, lanes) in enumerate(rows.lanes.times(self.columns).items()):
            place = Place(rows.moved(last, at).at, last, lanes)
            self.epilogue.prefetch(place)
            self.epilogue.store(place, results[part], self.epilogue.load(place, [parts[part] for parts in known]))


class ShortRows(NamedTuple):
    sweep: Sweep
    results: RowStore


def short_rows(p: ShortRows) -> None:
    for rows in p.sweep.places():
        p.results.store(rows)


def are_dense(output: Output) -> bool:
    """Whether a `RowStore` can take its last two axes."""
    is_plain = all(x.is_plain(ROW) and x.is_plain(COLUMN) and x.dtype.bits > 4 for x in output.tensors)
    return is_plain and all(map(_is_dense, (output.dst, *output.more_dsts)))


def suits(output: Output, device: Device) -> bool:
    """Of an output whose axes are merged."""
    dst = output.dst
    if device.is_gpu or dst.rank < 2 or dst.shape[COLUMN] > MOST_INTERLEAVED or dst.shape[ROW] < _LEAST_ROWS:
        return False
    return are_dense(output)


def launch(output: Output, device: Device) -> Launch:
    last, columns = output.dst.rank - 1, output.dst.shape[COLUMN]
    width = device.vector_bytes * 8 // max(32, *(x.dtype.bits for x in output.tensors))
    rows = replace(output.dst, shape=(*output.dst.shape[:COLUMN], 1))
    work = columns * (len(output.tensors) + len(output.steps))
    grid = schedule(rows, Vectors(device, last - 1, width), work=work, order=range(last - 1, -1, -1))
    return grid.launch(short_rows, ShortRows(grid.sweep, RowStore.of(output, device, width)))
