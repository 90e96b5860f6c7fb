"""Merges the states of a vector's lanes, and of a team's work-items, in a fixed order."""

from __future__ import annotations

from gpudnn.kernels.language import Value, barrier, current_target, exchange, shared_memory, shuffle, work_item_id
from gpudnn.kernels.layout.sweep import Team
from gpudnn.kernels.reduce.reducers import Merge, State, pairwise

_RADIX = 8  # states that a work-item reads in one round through work-group memory


def _rotated(x: Value, by: int, width: int) -> Value:
    return x if x.width == 1 else shuffle([x], ((lane + by) % x.width for lane in range(width)))


def merge_lanes(state: State, merge: Merge) -> State:
    """The state of all the lanes together, as scalars.

    Vectors of integers keep their width. LLVM turns a sum of products of bytes into x86's `vpdpbusd`, and then adds
    only as many of its lanes as the last vector calls for.
    """
    half, narrows = max(x.width for x in state), any(x.dtype.is_float for x in state)
    while (half := half // 2) > 0:
        low, high = ([_rotated(x, by, half if narrows else x.width) for x in state] for by in (0, half))
        state = merge(low, high)
    return [x[0] for x in state]


def merge_team(team: Team, state: State, merge: Merge) -> State:
    """The state of the whole team, for each member. Every work-item of the work-group must get here.

    It shuffles as far as the device's smallest sub-group reaches, and goes on through work-group memory.
    """
    distance, end = team.spacing, team.spacing * team.size
    sub_group = min(current_target().device.sub_group_sizes, default=1)
    while distance < min(sub_group, end):
        state, distance = merge(state, [exchange(x, distance) for x in state]), distance * 2
    if distance == end:
        return state
    boards = [shared_memory(x.dtype, team.size * team.count * x.width) for x in state]
    while distance < end:
        radix = min(_RADIX, end // distance)
        for board, x in zip(boards, state, strict=True):
            board.store(work_item_id() * x.width, x)
        barrier()
        first = work_item_id() & ~((radix - 1) * distance)
        peers = [first + number * distance for number in range(radix)]
        states = [[board.load(at * x.width, x.width) for board, x in zip(boards, state, strict=True)] for at in peers]
        state, distance = pairwise(merge, states), distance * radix
        if distance < end:
            barrier()
    return state
