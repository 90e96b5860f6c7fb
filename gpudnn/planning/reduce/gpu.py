"""The routes of a GPU: how many work-items share a line, and how much each loads at once. Tuned on an H100."""

from __future__ import annotations

from dataclasses import replace
from math import prod

from gpudnn.kernels.layout.sweep import GROUP_SIZE, Team, ceil_div, power_of_two_above
from gpudnn.kernels.layout.view import SECTOR_BYTES
from gpudnn.kernels.reduce.reducers import Reducer
from gpudnn.planning.reduce.lines import BUNDLE_SIZES, MOST_BUNDLES, Lines, Route

_HELD_BYTES = 128  # of a line, in the registers of each work-item
_RESIDENT_ITEMS = 1024  # work-items for each multiprocessor, whose loads keep the memory busy
_COSTLY = 7  # operations for each vector, from which on a reducer keeps many values in registers
_SMALL = 1 << 20  # elements, below which a GPU is short of work-items rather than of bandwidth
_LIGHT_TEAM = 256  # the largest whose members hold only half of what they can
_ACROSS_TEAM = 8  # the largest that merges vectors across lines in one round
_SMALL_TEAMS = (16, 128)  # the only sizes for a small problem, where lines of many lengths are to share kernels
_PASSES_BUNDLE = 8
_FEW_STEPS = 1 << 14  # which one work-group walks in less time than more launches take
_LEAST_ACCESS = 4  # bytes that are worth a work-item's load


def _usual_group(lines: Lines) -> int:
    return min(GROUP_SIZE, lines.device.largest_group)


def _shortfall(lines: Lines, size: int) -> int:
    """How many times more work-items the device could run than teams of this size would give it."""
    return _RESIDENT_ITEMS * lines.device.units // (lines.places * size)


def reducing_route(lines: Lines, reducer: Reducer) -> Route:
    """Lines are cut into segments only where the wait for them would outlast another launch.

    Problems that cannot fill the device get few sizes of team and a looping kernel, so that new sizes compile little.
    """
    steps, group, is_cheap = lines.steps, _usual_group(lines), lines.cost < _COSTLY
    bundle = max(1, min(4 if lines.vectors.width * lines.tensors[0].dtype.bits >= 128 else 8, 160 // lines.cost))
    for_one_trip = power_of_two_above(ceil_div(steps, bundle))
    if lines.is_along:  # a team of 32 needs no barrier
        size, largest = min(for_one_trip, max(32, for_one_trip // (2 if is_cheap else 4)), group), group
    else:
        side_by_side = min(8 if prod(lines.shape) <= _SMALL else 32, power_of_two_above(lines.columns))
        size, largest = 1, group // side_by_side
    is_filled = _shortfall(lines, size) <= 1
    if not is_filled:
        wanted = min(size * _shortfall(lines, size), for_one_trip)
        size = min(largest, next((each for each in (1, 8, 32) if each >= wanted), largest))
    elif lines.is_along and is_cheap and steps <= 2 * size * bundle:  # which saves a second trip
        bundle *= 2
    groups, trips = ceil_div(lines.places * size, group), ceil_div(steps, size * bundle)
    resident = _RESIDENT_ITEMS // group * lines.device.units
    segments = min(ceil_div(2 * resident, groups), trips // 2) if groups < resident and trips > 8 else 1
    segments = max(segments, ceil_div(trips, MOST_BUNDLES) if reducer.drifts else 1)
    return lines.route(bundle, Team(size, group // size, not lines.is_along), segments=segments, may_be_short=is_filled)


def _held(lines: Lines) -> int:
    """How many vectors a work-item holds at most."""
    bits = lines.dtype.bits * lines.vectors.width * power_of_two_above(len(lines.streams))
    return min(max(_HELD_BYTES * 8 // bits, 1), BUNDLE_SIZES[-1])


def _holding_along(lines: Lines) -> Team:
    """A team covers a sector with each access, unless its members would then have under two vectors each."""
    group, size = _usual_group(lines), power_of_two_above(ceil_div(lines.steps, _held(lines)))
    size = size if size >= _LIGHT_TEAM else power_of_two_above(ceil_div(2 * lines.steps, _held(lines)))
    for_a_sector = SECTOR_BYTES // lines.tensors[0].dtype.nbytes(lines.vectors.width)
    size = max(size, min(for_a_sector, power_of_two_above(lines.steps + 1) // 4))
    return Team(size, max(group // size, 1))


def _holding_across(lines: Lines) -> Team:
    group = _usual_group(lines)
    size = power_of_two_above(ceil_div(lines.steps, _held(lines)))
    if _shortfall(lines, size) > 1 and lines.steps > _ACROSS_TEAM:
        size = max(size, _ACROSS_TEAM)
    side_by_side = min(8, power_of_two_above(lines.columns))
    return Team(size, max(group // size, side_by_side), is_interleaved=True)


def _narrowed(lines: Lines) -> Lines:
    """Each lane of a vector across lines has its own states to merge, so longer lines get narrower vectors."""
    width = lines.vectors.width
    is_narrowest = width == 1 or lines.tensors[0].dtype.nbytes(width) <= _LEAST_ACCESS
    if lines.is_along or is_narrowest or lines.steps <= _ACROSS_TEAM * _held(lines):
        return lines
    return _narrowed(replace(lines, widest=width // 2))


def holding_route(lines: Lines) -> Route | None:
    """One on which each line stays in registers, if there is one. Intel's GPUs have too few for the largest teams."""
    lines, device = _narrowed(lines), lines.device
    if lines.lengths_vary and lines.is_along and is_small(lines) and lines.steps <= _SMALL_TEAMS[-1] * _held(lines):
        size = next(size for size in _SMALL_TEAMS if lines.steps <= size * _held(lines))
        route = lines.route(_held(lines), Team(size, max(_usual_group(lines) // size, 1)))
        return route._replace(walk=route.walk._replace(bundle=_held(lines), whole=0))
    team = _holding_along(lines) if lines.is_along else _holding_across(lines)
    largest = min(device.largest_group, 1024 if lines.is_along and device.sub_group_sizes == (32,) else 512)
    return lines.route(_held(lines), team) if team.size * team.count <= largest else None


def passes_route(lines: Lines) -> Route:
    """A whole work-group goes down each line twice. A large one has fewer lines under way, so more stay in L2."""
    size = _usual_group(lines) if lines.lengths_vary else min(2 * GROUP_SIZE, lines.device.largest_group)
    bundle = max(min(_held(lines) * GROUP_SIZE // max(size, GROUP_SIZE), _PASSES_BUNDLE), 1)
    return lines.route(bundle, Team(size), may_be_short=False)


def passes_lose(lines: Lines) -> str | None:
    if is_small(lines):
        return None
    if not lines.is_along or not lines.tensors[0].is_plain(lines.last):
        return "the elements of a line are not neighbours"
    return f"{lines.places} lines are too few to fill the device" if lines.places * 3 < lines.device.units else None


def is_small(lines: Lines) -> bool:
    """Whether any one launch takes less time than several."""
    return prod(lines.shape) <= _SMALL and lines.steps <= _FEW_STEPS
