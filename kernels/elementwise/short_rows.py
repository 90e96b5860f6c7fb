"""One pass over rows of two to four elements, such as coordinates or colours, with full vectors on a CPU.

A place is a vector of rows. Dense tensors take it as several vectors in the order of their memory. Any other is loaded
by columns, which are then interleaved.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Launch, Value, shuffle
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, schedule
from gpudnn.kernels.layout.view import MOST_INTERLEAVED, Place, Vectors, View

from gpudnn.descriptors.device import Device

ROW, COLUMN = -2, -1
_LEAST_ROWS = 16


class ShortRows(NamedTuple):
    sweep: Sweep
    epilogue: Epilogue
    columns: int
    is_dense: tuple[bool, ...]  # for each input

    def _interleaved(self, view: View, rows: Place) -> list[Value]:
        width, count = rows.lanes.width, self.columns
        columns = [view.load(rows.moved(len(rows.at) - 1, column)) for column in range(count)]
        picks = [element % count * width + element // count for element in range(count * width)]
        return [shuffle(columns, picks[part * width : (part + 1) * width]) for part in range(count)]

    def store(self, rows: Place) -> None:
        last = len(rows.at) - 1
        inputs = zip(self.epilogue.inputs, self.is_dense, strict=True)
        known = [[None] * self.columns if is_dense else self._interleaved(view, rows) for view, is_dense in inputs]
        for part, (at, lanes) in enumerate(rows.lanes.times(self.columns).items()):
            place = Place(rows.moved(last, at).at, last, lanes)
            self.epilogue.prefetch(place)
            self.epilogue.store(place, inputs=self.epilogue.load(place, [parts[part] for parts in known]))


def short_rows(p: ShortRows) -> None:
    for rows in p.sweep.places():
        p.store(rows)


def _is_dense(x: Operand) -> bool:
    return (x.stride(ROW), x.stride(COLUMN)) == (x.shape[COLUMN], 1)


def suits(output: Output, device: Device) -> bool:
    """Of an output whose axes are merged."""
    dst = output.dst
    if device.is_gpu or dst.rank < 2 or dst.shape[COLUMN] > MOST_INTERLEAVED or dst.shape[ROW] < _LEAST_ROWS:
        return False
    is_plain = all(x.is_plain(ROW) and x.is_plain(COLUMN) and x.dtype.bits > 4 for x in output.tensors)
    return is_plain and all(map(_is_dense, (dst, *output.more_dsts)))


def launch(output: Output, device: Device) -> Launch:
    last, columns = output.dst.rank - 1, output.dst.shape[COLUMN]
    width = device.vector_bytes * 8 // max(32, *(x.dtype.bits for x in output.tensors))
    in_memory_order, by_columns = Vectors(device, last, width), Vectors(device, last - 1, width)
    inputs = tuple((in_memory_order if _is_dense(x) else by_columns).view(x) for x in output.inputs)
    epilogue = output.epilogue(in_memory_order)._replace(inputs=inputs)
    rows = replace(output.dst, shape=(*output.dst.shape[:COLUMN], 1))
    work = columns * (len(output.tensors) + len(output.steps))
    plan = schedule(rows, by_columns, work=work, order=range(last - 1, -1, -1))
    return plan.launch(short_rows, ShortRows(plan.sweep, epilogue, columns, tuple(map(_is_dense, output.inputs))))
