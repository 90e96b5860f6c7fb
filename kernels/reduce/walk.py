"""`Walk`: how a kernel goes down a *line*, the elements along a tensor's last axis that have one result.

Vectors run either along the line, and their lanes are merged at the end, or across neighbouring lines, with a result
in each lane. A walk takes a *bundle* of vectors at a time, so that their loads are in flight together.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpudnn.kernels.language import (
    Index,
    Lanes,
    Span,
    Truth,
    all_of,
    current_target,
    index,
    loop,
    maximum,
    minimum,
    select,
)
from gpudnn.kernels.layout.sweep import Team, ceil_div
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.reduce.merging import merge_lanes, merge_team
from gpudnn.kernels.reduce.reducers import Element, Merge, Reducer, State


class Spot(NamedTuple):
    """A vector of a line. It is safe to load from `place`, even if the vector lies past the line's end."""

    place: Place
    exists: Truth = True  # of the vector, or of each lane


Partial = Callable[[int, Sequence[Spot]], State]  # the state of a bundle of the neighbour that has this number


class Walk(NamedTuple):
    length: Index
    segment: Index | None  # where several places share a line, the elements of each; a place's last index says which
    width: int  # of vectors along the line; 1 if they run across
    bundle: int
    whole: int | None  # if the line is short, and so one bundle: how many of its vectors are known to be whole
    team: Team
    neighbours: int  # vectors of lines that a CPU takes at once, so that it reads longer runs of memory
    bytes_ahead: Index | None = None  # that a CPU prefetches
    cache_level: int = 1  # that it prefetches into
    is_dense: bool = False  # whether vectors run across lines that, row after row, fill a stretch of memory
    aligned_in: View | None = None  # on a GPU, if lines start anywhere: what lies outside its aligned vectors is peeled

    @property
    def is_short(self) -> bool:
        return self.whole is not None

    @property
    def is_masked(self) -> bool:
        return self.width > 1 and not current_target().device.is_gpu

    @property
    def step(self) -> int:
        return self.team.size * self.width

    def lines(self, first: Place) -> list[Place]:
        width, stop = first.lanes[:2]
        shifts = range(0, self.neighbours * width, width)
        return [
            first.moved(first.axis, by)._replace(lanes=Lanes(width, None if stop is None else stop - by))
            for by in shifts
        ]

    def positions(self, line: Place) -> Span:
        """Of all of this work-item's vectors."""
        (first, stop), start = self._body(line), self.team.member() * self.width
        if self.segment is None:
            return Span(first + start, stop, self.step)
        first += line.at[-1] * self.segment
        return Span(first + start, minimum(first + self.segment, stop), self.step)

    def _body(self, line: Place) -> tuple[Index, Index]:
        """Where the line's vectors start and stop."""
        if self.aligned_in is None:
            return 0, self.length
        head = -self.aligned_in.offset((*line.at[:-1], 0)) & self.width - 1
        return head, self.length - (self.length - head & self.width - 1)

    def peeled(self, line: Place) -> list[Spot]:
        """This work-item's share of the single elements at the line's two ends. They belong to the first segment."""
        if self.aligned_in is None:
            return []
        (head, tail), is_first, spots = self._body(line), self.segment is None or line.at[-1] == 0, []
        for first in range(0, 2 * self.width - 2, self.team.size):
            number = index(first + self.team.member())
            position = select(number < head, number, number - head + tail)
            place = Place((*line.at[:-1], minimum(position, self.length - 1)), len(line.at) - 1)
            spots.append(Spot(place, all_of([is_first, position < self.length])))
        return spots

    def bundles(self, line: Place) -> Span:
        """The first positions of the bundles that lie wholly within the line."""
        start, stop, step = self.positions(line)
        last_lane = (self.bundle - 1) * step + self.width - 1
        return Span(0, 0) if self.is_short else Span(start, stop - last_lane, self.bundle * step)

    def rest(self, line: Place, count: int) -> Span:
        """The positions after the whole bundles, `count` vectors at a time."""
        start, stop, step = self.bundles(line)
        bundled = ceil_div(maximum(stop - start, 0), step) * step
        return Span(start + bundled, self.positions(line).stop, count * self.step)

    def unguarded(self, line: Place, position: Index) -> Spot:
        at = (*line.at[:-1], position)
        return Spot(Place(at, len(at) - 1, Lanes(self.width)) if self.width > 1 else line._replace(at=at))

    def guarded(self, line: Place, position: Index) -> Spot:
        """A CPU masks the last vector along a line. Otherwise vectors tile it, and a spare one repeats the last."""
        stop = self.positions(line).stop
        if self.is_masked:
            lanes = Lanes(self.width, stop - position)
            return Spot(self.unguarded(line, position).place._replace(lanes=lanes), lanes.mask())
        return Spot(self.unguarded(line, minimum(position, stop - self.width)).place, position < stop)

    def prefetch(self, views: Sequence[View], first: Place, neighbour: int, spots: Sequence[Spot]) -> None:
        """For a bundle of one neighbour."""
        if self.bytes_ahead is not None:
            places = self._in_order(first, neighbour, spots) if self.is_dense else [spot.place for spot in spots]
            for place, view in itertools.product(places, views):
                view.prefetch(place, self.bytes_ahead, self.cache_level)

    def _in_order(self, first: Place, neighbour: int, spots: Sequence[Spot]) -> list[Place]:
        """Where a straight pass through a dense segment would be by now.

        Its places read it column by column, but memory is a third faster from end to end.
        """
        (start, stop, _), width = self.positions(first), first.lanes.width
        rows_done = spots[0].place.at[-1] - start
        done = first.at[first.axis] * (stop - start) + (rows_done * self.neighbours + neighbour * len(spots)) * width
        reached = self.unguarded(first, start).place.moved(first.axis, done - first.at[first.axis])
        return [reached.moved(first.axis, number * width) for number in range(len(spots))]

    def spots(self, line: Place, position: Index, count: int, is_guarded: bool) -> list[Spot]:
        spot = self.guarded if is_guarded else self.unguarded
        return [spot(line, position + number * self.step) for number in range(count)]

    def short_spots(self, line: Place) -> list[Spot]:
        assert self.whole is not None
        start, whole = self.positions(line).start, self.whole
        rest = self.spots(line, start + whole * self.step, self.bundle - whole, is_guarded=True)
        return self.spots(line, start, whole, is_guarded=False) + rest

    def unpacked(self, elements: Sequence[Element]) -> list[Element]:
        """A GPU has no vector arithmetic, so along a line it keeps one state rather than one for each lane."""
        if self.width == 1 or self.is_masked:
            return list(elements)
        return [
            Element(value[lane], position if isinstance(position, int) else position[lane], exists)
            for value, position, exists in elements
            for lane in range(value.width)
        ]

    def start(self, reducer: Reducer, first: Place) -> list[State]:
        """A running state for each neighbour."""
        return [reducer.start(self.width if self.is_masked else first.lanes.width)] * self.neighbours

    def add_bundle(
        self, reducer: Reducer, partial: Partial, running: list[State], first: Place, position: Index
    ) -> list[State]:
        if self.is_short:  # whose loop has no trips, and need not be compiled
            return running
        return [
            reducer.accumulate(state, partial(number, self.spots(line, position, self.bundle, is_guarded=False)))
            for number, (state, line) in enumerate(zip(running, self.lines(first), strict=True))
        ]

    def add_rest(self, reducer: Reducer, partial: Partial, running: list[State], first: Place) -> list[State]:
        """Add what follows the whole bundles: at once on a GPU, and a vector at a time on a CPU."""
        lines, count = list(enumerate(self.lines(first))), self.bundle if current_target().device.is_gpu else 1

        def add(states: list[State], position: Index) -> list[State]:
            found = (partial(number, self.spots(line, position, count, is_guarded=True)) for number, line in lines)
            return list(map(reducer.merge, states, found))

        if self.is_short:
            states = [partial(number, self.short_spots(line)) for number, line in lines]
        else:
            width = self.width if self.is_masked else 1
            states = [[x.spread(max(x.width, width)) for x in reducer.settle(state)] for state in running]
            states = loop(self.rest(first, count), states, add)
        return [reducer.merge(states[0], partial(0, self.peeled(first)))] if self.aligned_in else states

    def fold(self, reducer: Reducer, partial: Partial, first: Place) -> list[State]:
        """This work-item's state for each neighbour, for kernels whose main loop is another."""

        def add(running: list[State], position: Index) -> list[State]:
            return self.add_bundle(reducer, partial, running, first, position)

        running = loop(self.bundles(first), self.start(reducer, first), add)
        return self.add_rest(reducer, partial, running, first)

    def merged(self, reducer: Reducer, state: State) -> State:
        """The state of a line, from those of the lanes and the work-items that walked it."""

        def across(own: State, merge: Merge) -> State:
            return merge_team(self.team, merge_lanes(own, merge) if self.width > 1 else own, merge)

        return reducer.combined(state, across) if self.step > 1 else state
