"""Lists the source position and the weight of each tap of each output of a resized axis.

Positions are exact fractions, which take a 64-bit division: too slow for the kernel that moves the data.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.language import (
    Index,
    Pointer,
    Span,
    Value,
    argument,
    buffer,
    constant,
    fma,
    index,
    loop,
    maximum,
    minimum,
    select,
    when,
    within,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, ceil_div, schedule
from gpudnn.kernels.layout.view import Place, Vectors
from gpudnn.kernels.plan import Plan

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.resampling import Resampling
from gpudnn.descriptors.types import DataType, f32, s32, s64

_WIDEST_VECTOR = 16  # a table's rows are padded to whole vectors, with valid entries


class Table(NamedTuple):
    """Tap `t` of output `o` is at `t * pitch + o`. Nearest neighbours have no weights."""

    positions: Pointer
    weights: Pointer | None
    pitch: Index


def _filter(distance: Value, mode: str, is_antialiased: bool) -> Any:
    """A tent, or Keys' cubic with PyTorch's coefficient, which is Pillow's when it antialiases."""
    if mode == "linear":
        return maximum(1 - distance, 0)
    a = -0.5 if is_antialiased else -0.75
    inner = fma(fma(distance, a + 2, -(a + 3)), distance * distance, 1)
    return select(distance < 1, inner, select(distance < 2, (distance - 1) * (distance - 2) ** 2 * a, 0))


class Column(NamedTuple):
    """What fills one table. The axis may have taken in the `pixel` channels of each position."""

    table: Table
    mode: str
    is_antialiased: bool
    size: Index
    outputs: Index
    pixel: Index
    taps: Index
    line: tuple[Value, Value, Value]  # output `o` lies at `(line[0] * o + line[1]) / line[2]`
    rounded_step: Value | None  # for nearest neighbours as PyTorch finds them
    narrowing: Value | None  # of distances, by which an antialiasing filter is stretched

    def fill(self, entry: Index) -> None:
        output, channel = divmod(minimum(entry, self.outputs * self.pixel - 1), self.pixel)
        slope, offset, denominator = self.line
        numerator = index(output).cast(s64) * slope + offset
        if self.mode == "linear" and not self.is_antialiased:
            numerator = maximum(numerator, 0)
        above, rest = divmod(numerator + denominator, denominator)  # no output lies a whole step before the first
        whole = index(above - 1 if self.rounded_step is None else index(output).cast(f32) * self.rounded_step)

        def store_position(tap: Index, position: Index) -> None:
            element = index(minimum(maximum(position, 0), self.size - 1) * self.pixel + channel)
            self.table.positions.store(tap * self.table.pitch + entry, element.cast(self.table.positions.dtype))

        weights = self.table.weights
        if weights is None:
            return store_position(0, whole)
        lead, fraction = self.taps // 2 - 1, rest.cast(weights.dtype) / denominator.cast(weights.dtype)

        def weight(tap: Index) -> Any:
            distance = abs(index(tap - lead).cast(weights.dtype) - fraction) * self.narrowing
            is_counted = not self.is_antialiased or within(whole + tap - lead, self.size)
            return select(is_counted, _filter(distance, self.mode, self.is_antialiased), 0)

        def store(total: Any, tap: Index) -> Any:
            store_position(tap, whole + tap - lead)
            weights.store(tap * self.table.pitch + entry, weight(tap) / total)
            return total

        taps, zero = Span(0, self.taps), constant(0, weights.dtype)
        loop(taps, loop(taps, zero, lambda total, tap: total + weight(tap)) if self.is_antialiased else 1, store)


class ResizeTables(NamedTuple):
    sweep: Sweep
    columns: tuple[Column, ...]

    def fill(self, place: Place) -> None:
        for column in self.columns:
            when(place.at[0] < column.table.pitch, partial(column.fill, place.at[0]))


def resize_tables(p: ResizeTables) -> None:
    for place in p.sweep.places():
        p.fill(place)


def add_tables(plan: Plan, axes: Sequence[Resampling], pixels: Sequence[int], dtype: DataType) -> list[Table]:
    """One launch fills them all, in scratch memory. `dtype` is that of the weights."""
    pitches = [ceil_div(x.outputs * n, _WIDEST_VECTOR) * _WIDEST_VECTOR for x, n in zip(axes, pixels, strict=True)]

    def scratch(count: int, element: DataType) -> Pointer:
        return buffer(plan.temporary(Desc((count,), element)).name, element, count, is_written=True)

    def column(axis: Resampling, pixel: int, pitch: int) -> Column:
        count, is_nearest = axis.taps * pitch, axis.mode == "nearest"
        positions = scratch(count, s32 if axis.size * pixel <= s32.highest else s64)
        table = Table(positions, None if is_nearest else scratch(count, dtype), argument(pitch))
        sizes = argument(axis.size), argument(axis.outputs), argument(pixel), argument(axis.taps)
        line: Any = tuple(argument(number, s64) for number in axis.line)
        step = argument(float(axis.step), f32) if axis.rounds_step else None
        narrowing = None if is_nearest else argument(float(1 / axis.stretch), dtype)
        return Column(table, axis.mode, axis.is_antialiased, *sizes, line, step, narrowing)

    columns = tuple(map(column, axes, pixels, pitches))
    entries = Operand.of("entries", Desc((max(pitches),), s32))
    grid = schedule(entries, Vectors(plan.device), work=16 * sum(axis.taps for axis in axes))
    plan.add(grid.launch(resize_tables, ResizeTables(grid.sweep, columns)))
    tables = (column.table for column in columns)
    return [Table(_read_only(x.positions), x.weights and _read_only(x.weights), x.pitch) for x in tables]


def _read_only(pointer: Pointer) -> Pointer:
    return pointer.like(pointer.ir._replace(is_written=False))
