"""`Reduction`: walks a tensor's last axis with the lanes of a vector, of a work-group, or of both."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gpudnn.descriptors.device import Device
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
from gpudnn.kernels.operand import Operand
from gpudnn.kernels.sweep import GROUP_LANES, Schedule, power_of_two_above, schedule, widest
from gpudnn.kernels.view import Place, Vectors

Merge = Callable[[list[Value], list[Value]], list[Value]]


class Reduction(NamedTuple):
    length: Index
    width: int  # of vectors along the axis; 1 where vectors run along another axis, and each lane has its own result
    team: int  # GPU lanes that share a result

    def positions(self) -> Span:
        return Span(lane_id() * self.width if self.team > 1 else 0, self.length, self.team * self.width)

    def place(self, result: Place, position: Index) -> Place:
        at = (*result.at[:-1], position)
        return Place(at, len(at) - 1, Lanes(self.width, self.length - position)) if self.width > 1 else result._replace(at=at)

    def lane_positions(self, position: Index) -> tuple[Index, Truth]:
        """The position of each lane along the axis, and whether it exists."""
        return (position + iota(self.width), Lanes(self.width, self.length - position).mask()) if self.width > 1 else (position, True)

    def is_leader(self) -> Truth:
        return self.team == 1 or lane_id() == 0

    def merged(self, state: list[Value], merge: Merge) -> list[Value]:
        """Combine what all lanes found, in a fixed order. Every lane of the team gets the result."""
        for level in range(self.width.bit_length() - 1):
            state = merge(state, [shuffle([x], (lane ^ 1 << level for lane in range(self.width))) for x in state])
        if self.width > 1:
            state = [x[0] for x in state]
        boards = [shared_memory(x.dtype, self.team * x.width) for x in state] if self.team > 1 else []
        for level in range(self.team.bit_length() - 1):
            for board, x in zip(boards, state, strict=True):
                board.store(lane_id() * x.width, x)
            barrier()
            others = [board.load((lane_id() ^ 1 << level) * x.width, x.width) for board, x in zip(boards, state, strict=True)]
            barrier()
            state = merge(state, others)
        return state


class ReductionPlan(NamedTuple):
    reduction: Reduction
    schedule: Schedule
    elements: Vectors  # for tensors that have the reduced axis
    results: Vectors  # for those that have one element along it


def plan_reduction(src: Operand, device: Device, work: int = 1) -> ReductionPlan:
    last, length = src.rank - 1, src.shape[-1]
    order = [axis for axis in src.order() if axis != last]
    runs_along = src.order()[0] == last and length > 1
    elements = widest(device, last if runs_along else order[0], [src], 4 if device.is_gpu else 16)
    results, width = (Vectors(device, order[0]), elements.width) if runs_along else (elements, 1)
    team, places = 1, src.size // length // results.width
    if device.is_gpu and (length >= 128 if runs_along else length >= 32 and places < 64 * device.units):
        team = min(max(32, power_of_two_above(length // (4 * width))), GROUP_LANES, device.group_lanes)
    like = replace(src, shape=(*src.shape[:-1], 1))
    plan = schedule(like, results, work=work * -(-length // width), team=team, order=order)
    return ReductionPlan(Reduction(argument(length), width, team), plan, elements, results)
