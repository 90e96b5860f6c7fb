"""Lists the source position and the weight of each tap of each output of a resized axis.

Positions are exact fractions, which may take a 64-bit division: too slow for the kernel that moves the data.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from gpudnn.kernels.language import (
    Index,
    Pointer,
    Span,
    Value,
    argument,
    buffer,
    constant,
    divisor,
    each,
    fma,
    index,
    iota,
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
from gpudnn.kernels.math.floats import quotient
from gpudnn.kernels.plan import Plan

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.resampling import Resampling
from gpudnn.descriptors.types import INDEX, DataType, f32, s32, s64

_WIDEST_VECTOR = 16  # a table's rows are padded to whole vectors, with valid entries


class Table(NamedTuple):
    """Tap `t` of output `o` is at `t * pitch + o`. Nearest neighbours have no weights."""

    positions: Pointer
    weights: Pointer | None
    pitch: Index

    def tap(self, tap: Index, output: Index, width: int) -> tuple[Value, Value | None]:
        """Its position and its weight, for `width` neighbouring outputs."""
        at = tap * self.pitch + output
        return self.positions.load(at, width), self.weights.load(at, width) if self.weights else None


def _filter(distance: Value, mode: str, is_antialiased: bool) -> Any:
    """A tent, or Keys' cubic with PyTorch's coefficient, which is Pillow's when it antialiases."""
    if mode == "linear":
        return maximum(1 - distance, 0)
    a = -0.5 if is_antialiased else -0.75
    inner = fma(fma(distance, a + 2, -(a + 3)), distance * distance, 1)
    return select(distance < 1, inner, select(distance < 2, (distance - 1) * (distance - 2) ** 2 * a, 0))


class Formula(NamedTuple):
    """Computes what a table lists."""

    mode: str
    is_antialiased: bool
    size: Index
    taps: Index
    line: tuple[Value, Value, Value]  # output `o` lies at `(line[0] * o + line[1]) / line[2]`
    divisor: Any  # the last of those
    rounded_step: Value | None  # for nearest neighbours as PyTorch finds them
    narrowing: Value | None  # of distances, by which an antialiasing filter is stretched

    @staticmethod
    def of(axis: Resampling, dtype: DataType, is_narrow: bool) -> Formula:
        line: Any = tuple(argument(number, INDEX if is_narrow else s64) for number in axis.line)
        return Formula(
            axis.mode,
            axis.is_antialiased,
            argument(axis.size),
            argument(axis.taps) if axis.is_antialiased else axis.taps,
            line,
            divisor(axis.line[2], True) if is_narrow else line[2],
            argument(float(axis.step), f32) if axis.rounds_step else None,
            None if axis.mode == "nearest" else argument(float(1 / axis.stretch), dtype),
        )

    def tap(self, tap: Index, output: Index, width: int) -> tuple[Value, Value | None]:
        """An antialiasing filter's weights are yet to be divided by their sum."""
        (slope, offset, denominator), outputs = self.line, iota(width) + output
        numerator = outputs.cast(slope.dtype) * slope + offset
        if self.mode == "linear" and not self.is_antialiased:
            numerator = maximum(numerator, 0)
        above, rest = divmod(numerator + denominator, self.divisor)  # no output lies a whole step before the first
        whole = index(above - 1 if self.rounded_step is None else outputs.cast(f32) * self.rounded_step)
        if self.narrowing is None:
            return minimum(maximum(whole, 0), self.size - 1), None
        shift, dtype = index(tap - (self.taps // 2 - 1)), self.narrowing.dtype
        distance = abs(shift.cast(dtype) - quotient(rest.cast(dtype), denominator.cast(dtype))) * self.narrowing
        is_counted = not self.is_antialiased or within(whole + shift, self.size)
        weight = select(is_counted, _filter(distance, self.mode, self.is_antialiased), 0)
        return minimum(maximum(whole + shift, 0), self.size - 1), weight


class Column(NamedTuple):
    """What fills one table. The axis may have taken in the `pixel` channels of each position."""

    table: Table
    formula: Formula
    outputs: Index
    pixel: Index

    def fill(self, entry: Index) -> None:
        (positions, weights, pitch), taps, total = self.table, Span(0, self.formula.taps), cast(Any, 1)
        output, channel = divmod(minimum(entry, self.outputs * self.pixel - 1), self.pixel)

        def store(tap: Index) -> None:
            position, weight = self.formula.tap(tap, output, 1)
            positions.store(tap * pitch + entry, (position * self.pixel + channel).cast(positions.dtype))
            if weights:
                weights.store(tap * pitch + entry, weight / total)

        if weights and self.formula.is_antialiased:
            total = loop(taps, constant(0, weights.dtype), lambda x, tap: x + self.formula.tap(tap, output, 1)[1])
        each(taps, store)


class ResizeTables(NamedTuple):
    sweep: Sweep
    columns: tuple[Column, ...]

    def fill(self, place: Place) -> None:
        for column in self.columns:
            when(place.at[0] < column.table.pitch, partial(column.fill, place.at[0]))


def resize_tables(p: ResizeTables) -> None:
    for place in p.sweep.places():
        p.fill(place)


def _is_simple(axis: Resampling) -> bool:
    slope, offset, denominator = axis.line
    is_narrow = (axis.outputs + _WIDEST_VECTOR) * slope + abs(offset) + denominator < 2**30
    return is_narrow and axis.mode != "cubic" and not axis.is_antialiased


def add_tables(
    plan: Plan, axes: Sequence[Resampling], pixels: Sequence[int], dtype: DataType
) -> Sequence[Table | Formula]:
    """One launch fills them all, in scratch memory, unless a GPU can do without. `dtype` is that of the weights."""
    if plan.device.is_gpu and all(map(_is_simple, axes)) and max(pixels) == 1:
        return [Formula.of(axis, dtype, is_narrow=True) for axis in axes]
    pitches = [ceil_div(x.outputs * n, _WIDEST_VECTOR) * _WIDEST_VECTOR for x, n in zip(axes, pixels, strict=True)]

    def scratch(count: int, element: DataType) -> Pointer:
        return buffer(plan.temporary(Desc((count,), element)).name, element, count, is_written=True)

    def column(axis: Resampling, pixel: int, pitch: int) -> Column:
        count, is_nearest = axis.taps * pitch, axis.mode == "nearest"
        positions = scratch(count, s32 if axis.size * pixel <= s32.highest else s64)
        table = Table(positions, None if is_nearest else scratch(count, dtype), argument(pitch))
        return Column(table, Formula.of(axis, dtype, is_narrow=False), argument(axis.outputs), argument(pixel))

    columns = tuple(map(column, axes, pixels, pitches))
    entries = Operand.of("entries", Desc((max(pitches),), s32))
    grid = schedule(entries, Vectors(plan.device), work=16 * sum(axis.taps for axis in axes))
    plan.add(grid.launch(resize_tables, ResizeTables(grid.sweep, columns)))
    tables = (column.table for column in columns)
    return [Table(_read_only(x.positions), x.weights and _read_only(x.weights), x.pitch) for x in tables]


def _read_only(pointer: Pointer) -> Pointer:
    return pointer.like(pointer.ir._replace(is_written=False))
