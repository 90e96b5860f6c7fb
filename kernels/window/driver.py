"""The kernels of pooling and depthwise convolution: they slide a window, and a `WindowOp` makes use of its taps."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from gpudnn.kernels.language import Index, Launch
from gpudnn.kernels.layout.sweep import Box, Schedule, Sweep
from gpudnn.kernels.layout.view import Place
from gpudnn.kernels.reduce.reducers import Reducer, State
from gpudnn.kernels.window.passes import Passes, TapNumber
from gpudnn.kernels.window.sliding import Sliding


class WindowOp(Protocol):
    @property
    def reducer(self) -> Reducer:
        """That merges the states of a window's pieces."""

    def states(self, sliding: Sliding, place: Place, is_interior: bool, number: TapNumber) -> list[State]:
        """For each output of the block, from the taps of a window or of a piece of one."""

    def store(self, sliding: Sliding, place: Place, states: list[State]) -> None: ...


class Windowed(NamedTuple):
    sweep: Sweep
    sliding: Sliding
    op: WindowOp
    passes: Passes | None

    def _states(self, sliding: Sliding, place: Place, number: TapNumber) -> list[State]:
        return sliding.by_region(place, lambda is_interior: self.op.states(sliding, place, is_interior, number))

    def whole(self, place: Place) -> None:
        self.op.store(self.sliding, place, self._states(self.sliding, place, lambda number: number))

    def pieces(self, place: Place) -> Box:
        assert self.passes is not None
        return self.passes.reaching(self.sliding, place)

    def start(self) -> list[State]:
        return [self.op.reducer.start(self.sweep.width) for _ in self.sliding.block]

    def add(self, running: list[State], place: Place, piece: list[Index]) -> list[State]:
        assert self.passes is not None
        states = self.passes.visit(self.sliding, piece, lambda sliding, number: self._states(sliding, place, number))
        return list(map(self.op.reducer.accumulate, running, states))

    def store(self, place: Place, running: list[State]) -> None:
        self.op.store(self.sliding, place, list(map(self.op.reducer.settle, running)))


def whole_window(p: Windowed) -> None:
    for place in p.sweep.places():
        p.whole(place)


def window_in_passes(p: Windowed) -> None:
    for place in p.sweep.places():
        pieces, running = p.pieces(place), p.start()
        piece = pieces.first()
        for _ in range(pieces.size):
            running, piece = p.add(running, place, piece), pieces.after(piece)
        p.store(place, running)


def launch(schedule: Schedule, sliding: Sliding, op: WindowOp, passes: Passes | None, residents: int = 0) -> Launch:
    """Without passes, the whole window is unrolled."""
    body = window_in_passes if passes else whole_window
    return schedule.launch(body, Windowed(schedule.sweep, sliding, op, passes), residents)
