"""One stage of a reduction: it reduces each line of elements, or of an earlier stage's states."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.source import Prologue
from gpudnn.kernels.language import Index, Truth, Value, all_of, iota, when
from gpudnn.kernels.layout.sweep import Sweep
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.reduce.reducers import Element, Reducer, State, pairwise
from gpudnn.kernels.reduce.walk import Spot, Walk


class Positions(NamedTuple):
    """Each element's number among those of its result, as the offset of a tensor that has no memory."""

    offsets: View
    total: Index  # an argument, so that indices are wide enough for it

    def at(self, place: Place) -> Any:
        first, width = self.offsets.offset(place.at), place.lanes.width
        return first if width == 1 else first + iota(width) * self.offsets.along(place.axis, 1)


def state_of(
    reducer: Reducer, walk: Walk, spots: Sequence[Spot], terms: Sequence[Sequence[Value]], positions: Positions | None
) -> State:
    """Of a few vectors, each of which has a term for every part of the reducer."""
    state, numbers = [], [positions.at(spot.place) if positions else 0 for spot in spots]
    for part, own in zip(reducer.parts, zip(*terms, strict=True), strict=True):
        values = (convert(x, part.dtype).spread(spot.place.lanes.width) for x, spot in zip(own, spots, strict=True))
        state += part.partial(walk.unpacked([*map(Element, values, numbers, (spot.exists for spot in spots))]))
    return state


class Elements(NamedTuple):
    """What a first stage reads."""

    source: Prologue
    positions: Positions | None

    @property
    def views(self) -> tuple[View, ...]:
        return self.source.inputs

    def partial(self, reducer: Reducer, walk: Walk, spots: Sequence[Spot], is_live: Truth) -> State:
        may_store = [all_of([walk.is_masked or spot.exists, is_live]) for spot in spots]
        terms = self.source.terms([spot.place for spot in spots], may_store)
        return state_of(reducer, walk, spots, terms, self.positions)


class States(NamedTuple):
    """What passes between stages: a tensor for each field of the state."""

    views: tuple[View, ...]

    def partial(self, reducer: Reducer, walk: Walk, spots: Sequence[Spot], is_live: Truth) -> State:
        loaded = [walk.unpacked([Element(view.load(at), 0, exists) for at, exists in spots]) for view in self.views]
        states = [reducer.masked([x.value for x in fields], fields[0].exists) for fields in zip(*loaded, strict=True)]
        return pairwise(reducer.merge, states)

    def store(self, reducer: Reducer, place: Place, state: State) -> None:
        for view, x in zip(self.views, state, strict=True):
            view.store(place, x)


class Results(NamedTuple):
    """What a last stage writes."""

    epilogue: Epilogue
    divisor: Any
    indices: View | None = None

    def store(self, reducer: Any, place: Place, state: State) -> None:
        self.epilogue.store(place, reducer.result(state, self.divisor))
        if self.indices:
            self.indices.store(place, reducer.position(state))


class Stage(NamedTuple):
    sweep: Sweep
    walk: Walk
    reducer: Reducer
    reads: Elements | States
    writes: States | Results

    def _partial(self, first: Place, neighbour: int, spots: Sequence[Spot]) -> State:
        self.walk.prefetch(self.reads.views, first, neighbour, spots)
        return self.reads.partial(self.reducer, self.walk, spots, self.sweep.is_live())

    def start(self, first: Place) -> list[State]:
        running = self.walk.start(self.reducer, first)
        if isinstance(self.reads, States):  # whose fields are all loaded as vectors
            return [[x.spread(state[-1].width) for x in state] for state in running]
        return running

    def add(self, running: list[State], first: Place, position: Index) -> list[State]:
        return self.walk.add_bundle(self.reducer, partial(self._partial, first), running, first, position)

    def finish(self, running: list[State], first: Place) -> None:
        walk = self.walk
        states = walk.add_rest(self.reducer, partial(self._partial, first), running, first)
        for line, own in zip(walk.lines(first), states, strict=True):
            store = partial(self.writes.store, self.reducer, line, walk.merged(self.reducer, own))
            when(all_of([walk.team.member() == 0, self.sweep.is_live()]), store)


def reduce_lines(p: Stage) -> None:
    for first in p.sweep.places():
        running = p.start(first)
        for position in p.walk.bundles(first):
            running = p.add(running, first, position)
        p.finish(running, first)
