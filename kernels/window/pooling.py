"""Pooling with a lane for each output. A window is unrolled, whole or a piece at a time, or else is a plain loop."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from gpudnn.kernels.language import Index, Launch, when
from gpudnn.kernels.layout.sweep import Sweep
from gpudnn.kernels.layout.view import Place
from gpudnn.kernels.reduce.reducers import Max, Mean, Pooling, State
from gpudnn.kernels.window.passes import Passes, patch_for_passes
from gpudnn.kernels.window.patch import Patch, choose_patch
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Slide, Sliding

from gpudnn.descriptors.device import Device

_MOST_UNROLLED_TAPS = 32


class Windowed(NamedTuple):
    sweep: Sweep
    sliding: Sliding
    reducer: Max | Mean
    passes: Passes | None

    def piece(self, number: Index) -> Windowed:
        assert self.passes is not None
        return self._replace(sliding=self.passes.sliding(self.sliding, number))

    def merge(self, states: list[State], more: list[State]) -> list[State]:
        return list(map(self.reducer.merge, states, more))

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
    for place in p.sweep.places():
        p.store(place, p.reduce_interior(place) if p.sliding.is_interior(place) else p.reduce_border(place))


def in_passes(p: Windowed) -> None:
    for place in p.sweep.places():
        states = p.start()
        for number in range(p.passes.total):  # type: ignore[union-attr]
            piece = p.piece(number)
            is_interior = piece.sliding.is_interior(place)
            states = p.merge(states, piece.reduce_interior(place) if is_interior else piece.reduce_border(place))
        p.store(place, states)


def looped(p: Windowed) -> None:
    for place in p.sweep.places():
        states = p.start()
        for tap in range(p.sliding.tap_count):
            states = p.add_tap(states, place, tap)
        p.store(place, states)


def passes(problem: Pooling, patch: Patch) -> Passes | None:
    return Passes.of(problem.windows, patch) if problem.taps > _MOST_UNROLLED_TAPS else None


def candidate_patches(problem: Pooling, device: Device) -> list[Patch]:
    tensors, shares_loads = [problem.src, *problem.output.tensors], problem.taps <= 9 and not problem.indices
    if problem.taps > _MOST_UNROLLED_TAPS:
        overlaps = all(window.kernel > 2 * window.stride for window in problem.windows) and not problem.indices
        return [patch_for_passes(tensors, problem.windows, device, 4 if overlaps else 1)]
    options = [((2,), 16), ((1,), 16), ((2,), 4), ((4,), 4)] if shares_loads else [((1,), 16)]
    patches = (
        choose_patch(tensors, problem.windows, device, *option) for option in options[: 4 if device.is_gpu else 1]
    )
    return list(dict.fromkeys(patches))


def launch(problem: Pooling, patch: Patch | None, device: Device) -> Launch:
    """Without a patch, the window is a loop."""
    src, is_unrolled = problem.src, patch is not None
    patch = patch or choose_patch([src, *problem.output.tensors], problem.windows, device)
    reducer = problem.reducer(patch.vectors(device), is_long=not is_unrolled)
    sliding = patch.sliding(
        src, problem.windows, device, reducer.dtype, reducer.fill, is_unrolled, bool(problem.indices)
    )
    plan = patch.schedule(src, problem.output.dst, device, problem.taps)
    record = Windowed(plan.sweep, sliding, reducer, passes(problem, patch) if is_unrolled else None)
    return plan.launch(in_passes if record.passes else unrolled if is_unrolled else looped, record)
