"""Pooling with a lane for each output. Small windows are compiled in and unrolled; any other is a loop."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.language import Index, Launch, argument, when
from gpudnn.kernels.pooling.reducers import Max, Mean, Pooling, State
from gpudnn.kernels.sliding import FIRST_SPATIAL, Slide, Sliding, choose_runs, pixel_axes, slide_over, window_vectors
from gpudnn.kernels.sweep import Sweep
from gpudnn.kernels.view import Place

from gpudnn.descriptors.device import Device

MOST_UNROLLED_TAPS = 32


class Windowed(NamedTuple):
    sweep: Sweep
    sliding: Sliding
    reducer: Max | Mean

    def start(self) -> list[State]:
        return [self.reducer.start(self.sweep.width) for _ in self.sliding.patch]

    def add_tap(self, states: list[State], place: Place, tap: Index) -> list[State]:
        return [self.reducer.add(states[0], self.sliding.tap(place, tap))]

    def _reduce(self, place: Place, is_interior: bool) -> list[State]:
        states = self.start()
        for output, _, tap in self.sliding.taps(place, is_interior):
            states[output] = self.reducer.add(states[output], tap)
        return states

    def reduce_interior(self, place: Place) -> list[State]:
        return self._reduce(place, self.sliding.tests_interior) if self.sliding.tests_interior else self.start()

    def reduce_border(self, place: Place) -> list[State]:
        return self._reduce(place, False)

    def store(self, first: Place, states: list[State]) -> None:
        slides = self.sliding.slides
        for (place, exists), state in zip(self.sliding.outputs(first), states, strict=True):
            firsts = self.sliding.by_lane(place, list(map(Slide.position, slides, place.at[FIRST_SPATIAL:])))
            when(exists, partial(self.reducer.store, place, state, slides, firsts))


def unrolled(p: Windowed) -> None:
    for row in p.sweep.rows():
        for column in p.sweep.columns():
            place = p.sweep.locate(row, column)
            p.store(place, p.reduce_interior(place) if p.sliding.is_interior(place) else p.reduce_border(place))


def looped(p: Windowed) -> None:
    for row in p.sweep.rows():
        for column in p.sweep.columns():
            place, states = p.sweep.locate(row, column), p.start()
            for tap in range(p.sliding.tap_count):
                states = p.add_tap(states, place, tap)
            p.store(place, states)


def launch(problem: Pooling, device: Device, is_unrolled: bool) -> Launch:
    src, windows, dst = problem.src, problem.windows, problem.output.dst
    vectors = window_vectors(src, problem.output.tensors, device)
    shares_loads = is_unrolled and problem.taps <= 9 and not problem.indices
    runs = choose_runs(windows, device, vectors.axis, 2 if shares_loads else 1)
    reducer = problem.reducer(vectors, is_long=not is_unrolled)
    slides = tuple(Slide.of(window, is_unrolled) for window in windows)
    plane = tuple(argument(window.size) for window in windows if problem.indices)
    sliding = Sliding(
        vectors.view(src, pixel_axes(src) if is_unrolled else ()),
        slides,
        runs,
        reducer.dtype,
        reducer.fill,
        not device.is_gpu,
        plane,
    )
    plan = slide_over(src, dst, vectors, runs, problem.taps)
    return plan.launch(unrolled if is_unrolled else looped, Windowed(plan.sweep, sliding, reducer))
