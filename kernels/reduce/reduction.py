"""One stage of a reduction: it reduces each line of elements, or of an earlier stage's states."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.source import Prologue
from gpudnn.kernels.language import Index, all_of, iota, when
from gpudnn.kernels.layout.sweep import Sweep
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.reduce.reducers import Element, Reducer, State, pairwise
from gpudnn.kernels.reduce.walk import Spot, Walk

from gpudnn.descriptors.types import DataType


class Positions(NamedTuple):
    """Each element's number among those of its result, as the offset of a tensor that has no memory."""

    offsets: View
    total: Index  # an argument, so that indices are wide enough for it

    def at(self, place: Place) -> Any:
        first, width = self.offsets.offset(place.at), place.lanes.width
        return first if width == 1 else first + iota(width) * self.offsets.along(place.axis, 1)


class Elements(NamedTuple):
    """What a first stage reads."""

    source: Prologue
    positions: Positions | None

    @property
    def views(self) -> tuple[View, ...]:
        return self.source.inputs

    def _element(self, dtype: DataType, spot: Spot) -> Element:
        position = self.positions.at(spot.place) if self.positions else 0
        return Element(convert(self.source.load(spot.place), dtype), position, spot.exists)

    def partial(self, reducer: Reducer, walk: Walk, spots: Sequence[Spot]) -> State:
        return reducer.partial(walk.unpacked([self._element(reducer.dtype, spot) for spot in spots]))


class States(NamedTuple):
    """What passes between stages: a tensor for each field of the state."""

    views: tuple[View, ...]

    def partial(self, reducer: Reducer, walk: Walk, spots: Sequence[Spot]) -> State:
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
        return self.reads.partial(self.reducer, self.walk, spots)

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
