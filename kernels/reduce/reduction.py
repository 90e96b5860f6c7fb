"""`Reduction`: walks a tensor's last axis with the lanes of a vector, of a work-group, or of both."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from gpudnn.kernels.language import (
    Index,
    Lanes,
    Span,
    Truth,
    Value,
    argument,
    barrier,
    iota,
    lane_id,
    shared_memory,
    shuffle,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import GROUP_LANES, Schedule, ceil_div, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors

from gpudnn.descriptors.device import Device

Merge = Callable[[list[Value], list[Value]], list[Value]]


class Reduction(NamedTuple):
    length: Index
    width: int  # of vectors along the axis; 1 where vectors run along another axis, and each lane has its own result
    team: int  # GPU lanes that share a result
    teams: int  # in a work-group. Their lanes alternate, so that neighbouring lanes read neighbouring memory
    neighbours: int  # vectors of results that a CPU takes at once, so that it reads longer runs

    def positions(self) -> Span:
        return Span(lane_id() // self.teams * self.width if self.team > 1 else 0, self.length, self.team * self.width)

    def place(self, result: Place, position: Index) -> Place:
        at = (*result.at[:-1], position)
        return (
            Place(at, len(at) - 1, Lanes(self.width, self.length - position))
            if self.width > 1
            else result._replace(at=at)
        )

    def lane_positions(self, position: Index) -> tuple[Index, Truth]:
        """The position of each lane along the axis, and whether it exists."""
        return (
            (position + iota(self.width), Lanes(self.width, self.length - position).mask())
            if self.width > 1
            else (position, True)
        )

    def is_leader(self) -> Truth:
        return self.team == 1 or lane_id() < self.teams

    def merged(self, state: list[Value], merge: Merge) -> list[Value]:
        """Combine what all lanes found, in a fixed order. Every lane of the team gets the result."""
        for level in range(self.width.bit_length() - 1):
            state = merge(state, [shuffle([x], (lane ^ 1 << level for lane in range(self.width))) for x in state])
        if self.width > 1:
            state = [x[0] for x in state]
        boards = [shared_memory(x.dtype, self.team * self.teams * x.width) for x in state] if self.team > 1 else []
        for level in range(self.team.bit_length() - 1):
            for board, x in zip(boards, state, strict=True):
                board.store(lane_id() * x.width, x)
            barrier()
            others = [
                board.load((lane_id() ^ self.teams << level) * x.width, x.width)
                for board, x in zip(boards, state, strict=True)
            ]
            barrier()
            state = merge(state, others)
        return state


class ReductionPlan(NamedTuple):
    reduction: Reduction
    schedule: Schedule
    elements: Vectors  # for tensors that have the reduced axis
    results: Vectors  # for those that have one element along it


def plan_reduction(src: Operand, device: Device, work: int = 1, most_neighbours: int = 1) -> ReductionPlan:
    last, length = src.rank - 1, src.shape[-1]
    order = [axis for axis in src.order() if axis != last]
    runs_along = src.order()[0] == last and length > 1
    elements = widest(device, last if runs_along else order[0], [src], 4 if device.is_gpu else 16)
    results, width = (Vectors(device, order[0]), elements.width) if runs_along else (elements, 1)
    team, teams, lanes = 1, 1, min(GROUP_LANES, device.group_lanes)
    if device.is_gpu and runs_along and length >= 128:
        team = min(max(32, power_of_two_above(length // (4 * width))), lanes)
    elif device.is_gpu and not runs_along:  # enough lanes to fill the device, with a few elements for each
        wanted = 1024 * device.units // ceil_div(src.size // length, results.width)
        team = min(power_of_two_above(min(wanted, length // 4)), lanes // 2)
        teams = lanes // team
    like = replace(src, shape=(*src.shape[:-1], 1))
    vectors, rest = divmod(src.shape[order[0]], results.width)
    has_runs = not (device.is_gpu or runs_along or rest) and src.is_plain(order[0])
    neighbours = gcd(vectors, most_neighbours) if has_runs else 1
    work, steps = work * neighbours * ceil_div(length, width), {order[0]: neighbours * results.width}
    plan = schedule(like, results, steps=steps, work=work, team=team, teams=teams, order=order)
    return ReductionPlan(Reduction(argument(length), width, team, teams, neighbours), plan, elements, results)
