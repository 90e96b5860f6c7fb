"""Finds whether any index of a `take` is out of range.

Each work-group looks at a stretch of the indices and, if all are in range, writes the call's ticket to a word of its
own. So whoever reads the ticket in every word knows both that the check has ended and that it has passed.
"""

from __future__ import annotations

from typing import NamedTuple

from gpudnn.kernels.elementwise.take import position_of
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Pointer,
    Span,
    Value,
    all_of,
    argument,
    buffer,
    constant,
    group_id,
    maximum,
    minimum,
    select,
    when,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import ALONE, GROUP_SIZE, Team, ceil_div, cpu_groups, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.reduce.merging import merge_lanes, merge_team
from gpudnn.kernels.reduce.reducers import State

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.numbers import Number, Scalar
from gpudnn.descriptors.types import DataType, u32, u64

_MOST_GROUPS = 256
_FEW_TRIPS = 4  # of a work-item


def _either(one: State, other: State) -> State:
    return [maximum(one[0], other[0])]


class Check(NamedTuple):
    indices: View  # along one axis
    length: Index
    stretch: Index
    width: int
    team: Team
    size: Value  # of the axis that they index
    ticket: Value
    words: Pointer

    def starts(self) -> Span:
        """Of this work-item's vectors."""
        first = group_id() * self.stretch
        stop = minimum(first + self.stretch, self.length)
        return Span(first + self.team.member() * self.width, stop, self.team.size * self.width)

    def no_strays(self) -> Value:
        return constant(0, u32, self.width)

    def with_strays(self, strays: Value, start: Index) -> Value:
        lanes = Lanes(self.width, self.length - start if self.width > 1 else None)
        is_stray = (position_of(self.indices.load(Place((start,), 0, lanes)), self.size) >= self.size) & lanes.mask()
        return select(is_stray, 1, strays)

    def report(self, strays: Value) -> None:
        (found,) = merge_team(self.team, merge_lanes([strays], _either), _either)
        when(all_of([found == 0, self.team.member() == 0]), lambda: self.words.store(group_id(), self.ticket))


def check_indices(p: Check) -> None:
    strays = p.no_strays()
    for start in p.starts():
        strays = p.with_strays(strays, start)
    p.report(strays)


def _as_it_is(ticket: Number, dtype: DataType) -> Number:
    return ticket


def launch(indices: Operand, size: int, device: Device) -> Launch:
    """It takes the number "ticket", and "dst" is a u64 for each work-group."""
    indices = indices.arranged(tuple(reversed(indices.order())))
    if device.is_gpu:
        vectors, team = Vectors(device), Team(min(GROUP_SIZE, device.largest_group))
        groups = ceil_div(indices.size, team.size * _FEW_TRIPS)
    else:
        vectors, team = widest(device, 0, [indices]), ALONE
        groups = cpu_groups(device, indices.size // vectors.width)
    step = team.size * vectors.width
    stretch = ceil_div(indices.size, min(groups, _MOST_GROUPS) * step) * step
    record = Check(
        vectors.view(indices),
        argument(indices.size),
        argument(stretch),
        vectors.width,
        team,
        argument(size, u64),
        argument(Scalar("ticket", u64, _as_it_is), u64),
        buffer("dst", u64, _MOST_GROUPS, is_written=True),
    )
    return Launch.of(check_indices, record, ceil_div(indices.size, stretch), team.size)
