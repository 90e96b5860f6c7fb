"""Global pooling, and sums along an axis: many lanes reduce each plane together."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpudnn.kernels.chain import Output
from gpudnn.kernels.language import Index, Launch, all_of, select, when
from gpudnn.kernels.operand import Operand
from gpudnn.kernels.pooling.reducers import Max, Mean, Pooling, State
from gpudnn.kernels.reduction import Reduction, plan_reduction
from gpudnn.kernels.scalar.convert import convert
from gpudnn.kernels.sliding import FIRST_SPATIAL, Slide, Tap
from gpudnn.kernels.sweep import Sweep
from gpudnn.kernels.view import Place, View

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window


class WholePlane(NamedTuple):
    sweep: Sweep
    reduction: Reduction
    src: View
    reducer: Max | Mean
    width: int
    is_window: bool = True  # False for a plain sum, which divides by nothing

    def start(self) -> State:
        return self.reducer.start(self.width)

    def add(self, state: State, plane: Place, position: Index) -> State:
        value = convert(self.src.load(self.reduction.place(plane, position)), self.reducer.dtype)
        positions, exists = self.reduction.lane_positions(position)
        return self.reducer.add(state, Tap(select(exists, value, self.reducer.fill), positions, exists))

    def store(self, plane: Place, state: State) -> None:
        state, length = self.reduction.merged(state, self.reducer.merge), self.reduction.length
        window = ([Slide(length, 1, length, 1, 1, 0)], [0]) if self.is_window else ([], [])
        when(
            all_of([self.reduction.is_leader(), self.sweep.is_live()]),
            lambda: self.reducer.store(plane, state, *window),
        )


def whole_plane(p: WholePlane) -> None:
    for row in p.sweep.rows():
        for column in p.sweep.columns():
            plane, state = p.sweep.locate(row, column), p.start()
            for position in p.reduction.positions():
                state = p.add(state, plane, position)
            p.store(plane, state)


def is_global(window: Window) -> bool:
    return window.kernel == window.extent == window.size and window.before == window.after == 0 and window.outputs == 1


def launch(problem: Pooling, device: Device) -> Launch:
    def flattened(operand: Operand) -> Operand:
        return operand.arranged(0, 1, range(FIRST_SPATIAL, operand.rank))

    src, indices = flattened(problem.src), problem.indices and flattened(problem.indices)
    reduction, plan, elements, results = plan_reduction(src, device)
    reducer = replace(problem, output=problem.output.map(flattened), indices=indices).reducer(results, is_long=True)
    return plan.launch(whole_plane, WholePlane(plan.sweep, reduction, elements.view(src), reducer, elements.width))


def launch_sum(src: Operand, output: Output, dtype: DataType, device: Device) -> Launch:
    """The sums along the last axis, in the arithmetic of `dtype`. The output has the other axes."""
    reduction, plan, elements, results = plan_reduction(src, device)
    reducer = Mean(dtype, output.arranged(*range(src.rank - 1), ()).epilogue(results), None, dtype.is_float)
    return plan.launch(
        whole_plane, WholePlane(plan.sweep, reduction, elements.view(src), reducer, elements.width, False)
    )
