"""Transposed convolution, which is also the gradient of a convolution's source.

Outputs that are a stride apart meet the same taps. Each such phase is a dense forward convolution, so no inserted zero
is ever multiplied.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window, phases
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP, Conv
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.gemm import convolution
from gpudnn.planning.gemm.convolution import group_axis
from gpudnn.planning.selection import Implementation

_MOST_PHASES = 1024  # each is a launch


@dataclass(frozen=True)
class Transposed:
    """`conv` holds the tensors as the caller gave them, and the windows of the convolution that this one transposes."""

    conv: Conv
    groups: int

    def _forward(self, plan: Plan) -> Conv:
        weights = group_axis(plan, self.conv.weights, self.conv.src.rank, self.groups)
        taps = range(TAP, weights.rank)
        return replace(self.conv, weights=elementwise.unblocked(plan, weights, *taps).arranged(GROUP, IC, OC, *taps))

    def phases(self, plan: Plan) -> Iterator[Conv | Output]:
        """A convolution for each phase that taps reach, and just the output of those that none does."""

        def along(axis: int, part: Conv) -> Iterator[Conv | Output]:
            if axis == len(self.conv.windows):
                yield part
                return
            for first, count, window, taps in phases(self.conv.windows[axis]):
                step = self.conv.windows[axis].stride
                output = part.output.map(lambda x: x.sliced(axis + 2, first, count, step)) if step > 1 else part.output  # noqa: B023
                if window and taps:
                    more = replace(
                        part, output=output, windows=(*part.windows, window), tap_ranges=(*part.tap_ranges, taps)
                    )
                    yield from along(axis + 1, more)
                else:
                    yield output

        return along(0, replace(self._forward(plan), windows=()))

    def spaced(self, plan: Plan) -> Conv:
        """One convolution with flipped taps, over a source whose elements lie a stride apart."""
        windows = []
        for window in self.conv.windows:
            size, before = max((window.outputs - 1) * window.stride + 1, 0), window.extent - 1 - window.before
            windows.append(Window(size, window.kernel, 1, window.dilation, before, window.size + window.before - size))
        flipped = tuple(range(window.kernel)[::-1] for window in windows)
        spacings = tuple(window.stride for window in self.conv.windows)
        return replace(self._forward(plan), windows=tuple(windows), tap_ranges=flipped, spacings=spacings)


def _by_phases(implementation: Implementation[Conv]) -> Implementation[Transposed]:
    def plan_phases(plan: Plan, problem: Transposed) -> None:
        for phase in problem.phases(plan):
            if isinstance(phase, Conv):
                implementation.plan(plan, phase)
            else:
                elementwise.apply(plan, phase.of_zero())

    def convolutions(problem: Transposed, device: Device) -> Iterator[Conv]:
        return (phase for phase in problem.phases(Plan(device)) if isinstance(phase, Conv))

    def objection(problem: Transposed, device: Device) -> str | None:
        windows, tensors = problem.conv.windows, problem.conv.output.tensors
        if prod(min(window.stride, window.size) for window in windows) > _MOST_PHASES:
            return f"the strides make more than {_MOST_PHASES} phases"
        if not all(x.is_plain(axis) for x in tensors for axis in range(2, x.rank)) or tensors[0].dtype.bits == 4:
            return "the result has 4-bit values, or a blocked spatial axis"
        return next(
            filter(None, (implementation.objection(conv, device) for conv in convolutions(problem, device))), None
        )

    def drawback(problem: Transposed, device: Device) -> str | None:
        reasons = [implementation.drawback(conv, device) for conv in convolutions(problem, device)]
        return reasons[0] if reasons and all(reasons) else None

    return Implementation(implementation.name, plan_phases, objection, drawback)


*_TUNED, _GENERAL = convolution.IMPLEMENTATIONS
IMPLEMENTATIONS: tuple[Implementation[Transposed], ...] = (
    *map(_by_phases, _TUNED),
    Implementation("general", lambda plan, problem: _GENERAL.plan(plan, problem.spaced(plan))),
)
OF_OP: tuple[Implementation[tuple[Conv, int]], ...] = tuple(
    x.after(lambda plan, problem: Transposed(*problem)) for x in IMPLEMENTATIONS
)
