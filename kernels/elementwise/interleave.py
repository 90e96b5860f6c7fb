"""Concatenates a few elements of each part at a time, as when colours gain an alpha channel.

A copy for each part would write every cache line several times, with mostly empty vectors.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from gpudnn.kernels.elementwise.gather import streamed
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Launch, vector
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, schedule, widest
from gpudnn.kernels.layout.view import Place, View

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType

_LONGEST_ROW = 12  # elements of the result, for each of which the kernel holds a vector


class Concatenation(NamedTuple):
    parts: tuple[Operand, ...]
    axis: int
    dtype: DataType  # that holds the values of all parts
    output: Output


class Interleave(NamedTuple):
    """A place is a vector of rows, which are as many vectors of a tensor as a row of it has elements."""

    sweep: Sweep
    parts: tuple[View, ...]
    lengths: tuple[int, ...]  # of each part's rows
    epilogue: Epilogue

    def copy(self, rows: Place) -> None:
        width = rows.lanes.width

        def places(length: int) -> list[Place]:
            return [Place((rows.at[0] * length + at,), 0, lanes) for at, lanes in rows.lanes.times(length).items()]

        pairs = zip(self.parts, self.lengths, strict=True)
        loaded = [([x for place in places(n) for x in streamed(part, place).lanes()], n) for part, n in pairs]
        joined = [x for row in range(width) for elements, n in loaded for x in elements[row * n : (row + 1) * n]]
        for number, place in enumerate(places(sum(self.lengths))):
            self.epilogue.prefetch(place)
            self.epilogue.store(place, vector(joined[number * width : (number + 1) * width]))


def interleave(p: Interleave) -> None:
    for rows in p.sweep.places():
        p.copy(rows)


def _row_length(x: Operand, problem: Concatenation) -> int:
    order = problem.output.dst.order()
    return prod(x.shape[axis] for axis in order[: order.index(problem.axis) + 1])


def _flat(x: Operand, problem: Concatenation) -> Operand:
    """In the order of the destination's memory."""
    return x.arranged([axis for axis in reversed(problem.output.dst.order()) if x.shape[axis] > 1])


def objection(problem: Concatenation, device: Device) -> str | None:
    dst, parts = problem.output.dst, [part for part in problem.parts if part.size]
    if (length := _row_length(dst, problem)) > _LONGEST_ROW:
        return f"the parts take turns only every {length} elements"
    flat = [_flat(x, problem) for x in (dst, *parts)]
    if any(not x.is_plain(0) or x.stride(0) != 1 or x.dtype.bits == 4 for x in flat):
        return "a tensor has gaps, half bytes, or another layout than the result"
    return "the parts have different types" if len({part.dtype for part in parts}) > 1 else None


def launch(problem: Concatenation, device: Device) -> Launch:
    parts, output = [part for part in problem.parts if part.size], problem.output.map(lambda x: _flat(x, problem))
    lengths, parts = tuple(_row_length(x, problem) for x in parts), [_flat(x, problem) for x in parts]
    vectors = widest(device, 0, [output.dst, *parts])._replace(may_bypass_cache=True)
    rows = Operand.of("rows", Desc((output.dst.size // sum(lengths),), output.dst.dtype))
    grid = schedule(rows, vectors, work=3 * sum(lengths))
    return grid.launch(
        interleave, Interleave(grid.sweep, tuple(map(vectors.view, parts)), lengths, output.epilogue(vectors))
    )
