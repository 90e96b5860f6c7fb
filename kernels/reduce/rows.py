"""Reductions that depend on one another, and the elementwise work on their results, a line at a time.

A short line stays in registers between the passes, where the compiler shares what they both compute. A longer one is
read again from a cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.evaluation import evaluate
from gpudnn.kernels.language import Index, Span, Value, all_of, when
from gpudnn.kernels.layout.sweep import Sweep
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.reduce.reducers import State
from gpudnn.kernels.reduce.reduction import Positions, state_of
from gpudnn.kernels.reduce.several import Several
from gpudnn.kernels.reduce.walk import Spot, Walk

from gpudnn.descriptors.expression import Expression

Held = list[list[Any]]  # for each vector of a short line, the inputs that stay in registers


class Pass(NamedTuple):
    terms: Expression
    reducer: Several
    divisors: Any
    numbers: tuple[int, ...]  # of its results, among the computed leaves


class Stores(NamedTuple):
    values: Expression
    dsts: tuple[View, ...]


class Rows(NamedTuple):
    """All its expressions number their leaves alike."""

    sweep: Sweep
    walk: Walk
    inputs: tuple[View, ...]
    streams: tuple[bool, ...]  # whether each comes from memory, rather than being broadcast
    scalars: tuple[Any, ...]
    positions: Positions | None
    passes: tuple[Pass, ...]
    elements: Stores | None  # with a value for each element
    results: Stores | None  # with one for each line
    row_inputs: tuple[View | None, ...]  # those that `results` reads, as it sees them

    def hold(self, line: Place) -> Held:
        spots = self.walk.short_spots(line) if self.walk.is_short else []
        pairs = list(zip(self.inputs, self.streams, strict=True))
        return [[view.load(spot.place) if is_held else None for view, is_held in pairs] for spot in spots]

    def _evaluate(self, expression: Expression, spots: Sequence[Spot], held: Held, computed: Any) -> list[list[Value]]:
        """All loads come first, so that they are in flight together."""
        loaded = [
            {
                n: held[at][n] if held and self.streams[n] else self.inputs[n].load(spot.place)
                for n in expression.tensors
            }
            for at, spot in enumerate(spots)
        ]
        return [evaluate(expression, tensors, self.scalars, computed) for tensors in loaded]

    def reduce(self, line: Place, held: Held) -> list[Any]:
        computed: list[Any] = [None] * sum(len(each.numbers) for each in self.passes)
        for each in self.passes:

            def of_bundle(neighbour: int, spots: Sequence[Spot], each: Pass = each) -> State:
                if each is self.passes[-1]:
                    self.walk.prefetch([*compress(self.inputs, self.streams)], line, 0, spots)
                is_peeled = spots[0].place.lanes.width < self.walk.width
                terms = self._evaluate(each.terms, spots, [] if is_peeled else held, computed)
                return state_of(each.reducer, self.walk, spots, terms, self.positions)

            (state,) = self.walk.fold(each.reducer, of_bundle, line)
            results = each.reducer.result(self.walk.merged(each.reducer, state), each.divisors)
            for number, result in zip(each.numbers, results, strict=True):
                computed[number] = result
        return computed

    def _store(self, stores: Stores, place: Place, values: Sequence[Value]) -> None:
        for dst, value in zip(stores.dsts, values, strict=True):
            dst.store(place, convert(value, dst.dtype).spread(place.lanes.width))

    def _write(self, spots: Sequence[Spot], held: Held, computed: Any) -> None:
        if self.elements:
            for spot, values in zip(spots, self._evaluate(self.elements.values, spots, held, computed), strict=True):
                store = partial(self._store, self.elements, spot.place, values)
                when(all_of([self.walk.is_masked or spot.exists, self.sweep.is_live()]), store)

    def bundles(self, line: Place) -> Span:
        return self.walk.bundles(line) if self.elements else Span(0, 0)

    def rest(self, line: Place) -> Span:
        return self.walk.rest(line, 1) if self.elements and not self.walk.is_short else Span(0, 0)

    def write_bundle(self, line: Place, position: Index, computed: Any) -> None:
        if not self.walk.is_short:
            self._write(self.walk.spots(line, position, self.walk.bundle, is_guarded=False), [], computed)

    def write_vector(self, line: Place, position: Index, computed: Any) -> None:
        if not self.walk.is_short:
            self._write([self.walk.guarded(line, position)], [], computed)

    def finish(self, line: Place, held: Held, computed: Any) -> None:
        def store_results(results: Stores) -> None:
            tensors: Any = [view and view.load(line) for view in self.row_inputs]
            self._store(results, line, evaluate(results.values, tensors, self.scalars, computed))

        if self.walk.is_short:
            self._write(self.walk.short_spots(line), held, computed)
        self._write(self.walk.peeled(line), [], computed)
        if self.results:
            when(all_of([self.walk.team.member() == 0, self.sweep.is_live()]), partial(store_results, self.results))


def reduce_rows(p: Rows) -> None:
    for line in p.sweep.places():
        held = p.hold(line)
        computed = p.reduce(line, held)
        for position in p.bundles(line):
            p.write_bundle(line, position, computed)
        for position in p.rest(line):
            p.write_vector(line, position, computed)
        p.finish(line, held, computed)
