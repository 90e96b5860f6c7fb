"""Global pooling, and sums along an axis: many lanes reduce each plane together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Launch, Span, all_of, select, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.reduce.reducers import Max, Mean, Pooling, State
from gpudnn.kernels.reduce.reduction import Reduction, plan_reduction
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Slide, Tap

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window


class WholePlane(NamedTuple):
    sweep: Sweep
    reduction: Reduction
    src: View
    reducer: Max | Mean
    width: int
    bundle: int  # vectors that a CPU combines first, since each step of the state waits for the last
    is_window: bool  # False for a plain sum, which divides by nothing

    def start(self) -> list[State]:
        return [self.reducer.start(self.width)] * self.reduction.neighbours

    def _planes(self, first: Place) -> list[Place]:
        return [first.moved(first.axis, i * self.width) for i in range(self.reduction.neighbours)]

    def _tap(self, plane: Place, position: Index) -> Tap:
        value = convert(self.src.load(self.reduction.place(plane, position)), self.reducer.dtype)
        positions, exists = self.reduction.lane_positions(position)
        return Tap(select(exists, value, self.reducer.fill), positions, exists)

    def _add(self, states: list[State], first: Place, positions: list[Index]) -> list[State]:
        taps = ([self._tap(plane, position) for position in positions] for plane in self._planes(first))
        return list(map(self.reducer.add_all, states, taps))

    def add(self, states: list[State], first: Place, position: Index) -> list[State]:
        return self._add(states, first, [position])

    def _bundled(self) -> Index:
        """How much of the axis is taken in bundles."""
        length, width = self.reduction.length, self.reduction.width
        return length - length % (self.bundle * width) if self.bundle else 0

    def bundles(self) -> Span:
        return Span(0, self._bundled(), max(self.bundle, 1) * self.reduction.width)

    def add_bundle(self, states: list[State], first: Place, position: Index) -> list[State]:
        return self._add(states, first, [position + i * self.reduction.width for i in range(max(self.bundle, 1))])

    def rest(self) -> Span:
        start, stop, step = self.reduction.positions()
        return Span(start + self._bundled(), stop, step)

    def store(self, first: Place, states: list[State]) -> None:
        for plane, state in zip(self._planes(first), states, strict=True):
            self._store(plane, state)

    def _store(self, plane: Place, state: State) -> None:
        state, length = self.reduction.merged(state, self.reducer.merge), self.reduction.length
        window = ([Slide(length, 1, length, 1, 1, 0)], [0]) if self.is_window else ([], [])
        when(
            all_of([self.reduction.is_leader(), self.sweep.is_live()]),
            lambda: self.reducer.store(plane, state, *window),
        )


def whole_plane(p: WholePlane) -> None:
    for first in p.sweep.places():
        states = p.start()
        for position in p.bundles():
            states = p.add_bundle(states, first, position)
        for position in p.rest():
            states = p.add(states, first, position)
        p.store(first, states)


def is_global(window: Window) -> bool:
    return window.kernel == window.extent == window.size and window.before == window.after == 0 and window.outputs == 1


def _launch(src: Operand, device: Device, reducer: Callable[[Vectors], Max | Mean], is_window: bool) -> Launch:
    reduction, plan, elements, results = plan_reduction(src, device, most_neighbours=4)
    bundle = 0 if device.is_gpu else min(8, 16 // reduction.neighbours)
    record = WholePlane(plan.sweep, reduction, elements.view(src), reducer(results), elements.width, bundle, is_window)
    return plan.launch(whole_plane, record)


def launch(problem: Pooling, device: Device) -> Launch:
    def flattened(operand: Operand) -> Operand:
        return operand.arranged(0, 1, range(FIRST_SPATIAL, operand.rank))

    indices = problem.indices and flattened(problem.indices)
    flat = replace(problem, output=problem.output.map(flattened), indices=indices)
    return _launch(flattened(problem.src), device, partial(flat.reducer, is_long=True), True)


def launch_sum(src: Operand, output: Output, dtype: DataType, device: Device) -> Launch:
    """The sums along the last axis, in the arithmetic of `dtype`. The output has the other axes."""
    sums = output.arranged(*range(src.rank - 1), ())
    return _launch(src, device, lambda results: Mean(dtype, sums.epilogue(results), None, dtype.is_float), False)
