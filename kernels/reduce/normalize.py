"""Softmax and the norms in one launch, for lines that stay in registers or in a cache between the passes.

Tensors are (*others, run, position), and a line takes in the last two axes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.evaluation import coarsely
from gpudnn.kernels.language import Index, Pointer, Span, Value, all_of, fma, loop, private_memory, when
from gpudnn.kernels.layout.sweep import Sweep
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert, is_narrow_float
from gpudnn.kernels.reduce.reducers import Element, Reducer, State
from gpudnn.kernels.reduce.rules import Coefficients, Rule
from gpudnn.kernels.reduce.walk import Spot, Walk

STASH_BYTES = 128 << 10
RUN = -2


class Statistics(NamedTuple):
    """Of one vector of lines."""

    centre: Value | None
    coefficients: Coefficients


class Normalize(NamedTuple):
    sweep: Sweep
    walk: Walk
    runs: Index
    rule: Rule
    src: View
    epilogue: Epilogue
    count: Value  # type: ignore[assignment]
    eps: Value
    has_stash: bool = False
    is_one_run: bool = True  # whether the source's runs follow one another, so that only the epilogue tells them apart

    def _load(self, spot: Spot) -> Value:
        return convert(self.src.load(spot.place), self.rule.dtype)

    def _partial(self, reducer: Reducer, values: Sequence[Value], spots: Sequence[Spot]) -> State:
        elements = [Element(x, 0, spot.exists) for x, spot in zip(values, spots, strict=True)]
        return reducer.partial(self.walk.unpacked(elements))

    def _store(self, spot: Spot, term: Value, coefficients: Coefficients) -> None:
        scale, shift = coefficients
        result = term * scale if shift is None else term + shift if scale is None else fma(term, scale, shift)
        exists = self.walk.is_masked or spot.exists
        when(all_of([exists, self.sweep.is_live()]), partial(self.epilogue.store, spot.place, result))

    def _coarse_if_narrow(self, compute: Callable[[], Any]) -> Any:
        """Its exponentials may be coarse, if the rule's result goes straight into a narrow float."""
        is_narrowed = is_narrow_float(self.epilogue.dst.dtype) and not self.epilogue.steps
        return coarsely(compute) if is_narrowed else compute()

    def in_registers(self, line: Place) -> None:
        walk, rule, spots = self.walk, self.rule, self.walk.short_spots(line) + self.walk.peeled(line)
        values, centre = list(map(self._load, spots)), None
        walk.prefetch([self.src], line, 0, spots)
        if rule.centre:
            centre = rule.centre.result(walk.merged(rule.centre, self._partial(rule.centre, values, spots)), self.count)
        terms = self._coarse_if_narrow(lambda: [rule.term(x, centre) for x in values])
        spread = walk.merged(rule.spread, self._coarse_if_narrow(partial(self._partial, rule.spread, terms, spots)))
        coefficients = rule.coefficients(spread, self.count, self.eps)
        for spot, term in zip(spots, terms, strict=True):
            self._store(spot, term, coefficients)

    # In two passes, by a team of a GPU.

    def in_one_pass(self, line: Place) -> Statistics:
        reducer = self.rule.one_pass

        def of_bundle(_: int, spots: Sequence[Spot]) -> State:
            return self._coarse_if_narrow(partial(self._partial, reducer, list(map(self._load, spots)), spots))

        (state,) = self.walk.fold(reducer, of_bundle, line)
        centre, spread = self.rule.split(self.walk.merged(reducer, state))
        return Statistics(centre, self.rule.coefficients(spread, self.count, self.eps))

    def all_bundles(self, line: Place) -> Span:
        return self.walk.positions(line)._replace(step=self.walk.bundle * self.walk.step)

    def rewrite(self, found: Statistics, line: Place, position: Index | None = None) -> None:
        """The line's peeled ends, or else a bundle. Those go backwards, since what was read last is still cached."""
        walk, (start, stop, step), spots = self.walk, self.all_bundles(line), self.walk.peeled(line)
        if position is not None:
            spots = walk.spots(line, start + (stop - 1 - position) // step * step, walk.bundle, is_guarded=True)
        for spot, x in zip(spots, list(map(self._load, spots)), strict=True):
            self._store(spot, self._coarse_if_narrow(partial(self.rule.term, x, found.centre)), found.coefficients)

    # In passes, on a CPU. The stash holds the lines side by side: first their elements, and then their terms.

    def stash(self) -> Pointer | None:
        return private_memory(self.rule.dtype, STASH_BYTES * 8 // self.rule.dtype.bits) if self.has_stash else None

    def _slot(self, stash: Pointer, neighbour: int, spot: Spot) -> Pointer:
        position, width = spot.place.at[-1], spot.place.lanes.width
        return stash + (position if self.walk.width > 1 else (position * self.walk.neighbours + neighbour) * width)

    def _fold(self, reducer: Reducer, first: Place, value: Callable[[int, Spot], Value]) -> list[State]:
        def of_bundle(neighbour: int, spots: Sequence[Spot]) -> State:
            return self._partial(reducer, [value(neighbour, spot) for spot in spots], spots)

        def add_run(running: list[State], run: Index) -> list[State]:
            return list(map(reducer.accumulate, running, self.walk.fold(reducer, of_bundle, first.moved(RUN, run))))

        if self.is_one_run:
            states = self.walk._replace(length=self.walk.length * self.runs).fold(reducer, of_bundle, first)
        else:
            states = list(map(reducer.settle, loop(Span(0, self.runs), self.walk.start(reducer, first), add_run)))
        return [self.walk.merged(reducer, state) for state in states]

    def statistics(self, first: Place, stash: Pointer | None) -> list[Statistics]:
        rule = self.rule

        def element(neighbour: int, spot: Spot) -> Value:
            x = self._load(spot)
            if stash:
                self._slot(stash, neighbour, spot).store(0, x)
            return x

        def term(neighbour: int, spot: Spot) -> Value:
            # The next line, while this pass leaves the memory idle.
            self.walk.prefetch([self.src], first, neighbour, [spot])
            if not rule.centre:
                return element(neighbour, spot)
            if not stash:
                return rule.term(self._load(spot), centres[neighbour])
            slot = self._slot(stash, neighbour, spot)
            slot.store(0, found := rule.term(slot.load(0, spot.place.lanes.width), centres[neighbour]))
            return found

        centres: list[Any] = [None] * self.walk.neighbours
        if rule.centre:
            centres = [rule.centre.result(state, self.count) for state in self._fold(rule.centre, first, element)]
        spreads = self._fold(rule.spread, first, term)
        return [
            Statistics(c, rule.coefficients(s, self.count, self.eps)) for c, s in zip(centres, spreads, strict=True)
        ]

    def write(self, first: Place, stash: Pointer | None, found: list[Statistics], run: Index, position: Index) -> None:
        for neighbour, line in enumerate(self.walk.lines(first.moved(RUN, run))):
            centre, coefficients = found[neighbour]
            spot = self.walk.guarded(line, position) if self.walk.is_masked else self.walk.unguarded(line, position)
            if stash:
                term = self._slot(stash, neighbour, spot).load(0, spot.place.lanes.width)
            else:
                term = self.rule.term(self._load(spot), centre)
            self._store(spot, term, coefficients)


def normalize_in_registers(p: Normalize) -> None:
    for line in p.sweep.places():
        p.in_registers(line)


def normalize_by_teams(p: Normalize) -> None:
    for line in p.sweep.places():
        found = p.in_one_pass(line)
        for position in p.all_bundles(line):
            p.rewrite(found, line, position)
        p.rewrite(found, line)


def normalize_in_passes(p: Normalize) -> None:
    stash = p.stash()
    for first in p.sweep.places():
        found = p.statistics(first, stash)
        for run in range(p.runs):
            for position in p.walk.positions(first):
                p.write(first, stash, found, run, position)
