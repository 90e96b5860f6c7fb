"""Pooling with a work-item for each block of outputs. A window is unrolled whole, or a piece or a tap at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Launch, Value, argument, index, maximum, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, schedule
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.reduce.problem import comparing_type, fractional_type
from gpudnn.kernels.reduce.reducers import Extreme, MaxWithPosition, Mean, Reducer, State, position_type
from gpudnn.kernels.reduce.reduction import Results
from gpudnn.kernels.window import driver
from gpudnn.kernels.window.blocking import Blocking, choose_blocking
from gpudnn.kernels.window.passes import Passes, TapNumber, blocking_for_passes
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Slide, Sliding

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window

_MOST_UNROLLED_TAPS = 32
_RESIDENT_ITEMS = 1024


@dataclass(frozen=True)
class Pooling:
    """A pooling problem. It is an average unless `counts_padding` is None."""

    src: Operand
    windows: tuple[Window, ...]
    output: Output
    indices: Operand | None = None
    counts_padding: bool | None = None
    is_max: bool = True
    padding_mode: str = "zeros"  # with any other, every tap counts

    @property
    def taps(self) -> int:
        return prod(window.kernel for window in self.windows)

    def reducer(self, device: Device, is_long: bool = True) -> Reducer:
        if self.counts_padding is not None:
            return Mean(fractional_type(self.src.dtype, self.output, device.has_f64), is_long)
        if self.indices is None:
            return Extreme(comparing_type(self.src.dtype), self.is_max)
        return MaxWithPosition(
            comparing_type(self.src.dtype), self.is_max, position_type(prod(self.src.shape[FIRST_SPATIAL:]))
        )


class TapCount(NamedTuple):
    """What an average divides by: the taps between `bounds`, which take in the padding or leave it out."""

    bounds: tuple[tuple[Index, Index], ...] | None  # None where every window has all of its taps between them

    @staticmethod
    def of(windows: Sequence[Window], counts_padding: bool) -> TapCount:
        bounds = [(-w.before, w.size + w.after) if counts_padding else (0, w.uncropped) for w in windows]
        if all(low <= -w.before and w.reach <= high for w, (low, high) in zip(windows, bounds, strict=True)):
            return TapCount(None)
        return TapCount(tuple((argument(low), argument(high)) for low, high in bounds))

    def at(self, slides: Sequence[Slide], firsts: Sequence[Index], dtype: DataType) -> Value:
        """For the window that starts at `firsts`. It is never 0."""
        counts = [slide.kernel for slide in slides]
        if self.bounds:
            edges = zip(slides, firsts, self.bounds, strict=True)
            counts = [s.taps_below(first, high) - s.taps_below(first, low) for s, first, (low, high) in edges]
        return index(maximum(prod(counts), 1)).cast(dtype)


class Pool(NamedTuple):
    """The `WindowOp` of pooling."""

    reducer: Reducer
    results: Results
    tap_count: TapCount | None

    def states(self, sliding: Sliding, place: Place, is_interior: bool, number: TapNumber) -> list[State]:
        states = [self.reducer.empty(place.lanes.width) for _ in sliding.block]
        for output, _, read in sliding.taps(place, is_interior):
            states[output] = self.reducer.append(states[output], read)
        return states

    def _store(self, sliding: Sliding, output: Place, state: State) -> None:
        firsts = sliding.by_lane(output, list(map(Slide.position, sliding.slides, output.at[FIRST_SPATIAL:])))
        taps = self.tap_count and self.tap_count.at(sliding.slides, firsts, self.reducer.dtype)
        self.results._replace(divisor=taps).store(self.reducer, output, state)

    def store(self, sliding: Sliding, place: Place, states: list[State]) -> None:
        for (output, exists), state in zip(sliding.outputs(place), states, strict=True):
            when(exists, partial(self._store, sliding, output, state))


class TapCounts(NamedTuple):
    sweep: Sweep
    slide: Slide
    count: TapCount  # type: ignore[assignment]
    dst: View

    def store(self, place: Place) -> None:
        self.dst.store(place, self.count.at([self.slide], [self.slide.position(place.at[0])], self.dst.dtype))


def tap_counts(p: TapCounts) -> None:
    for place in p.sweep.places():
        p.store(place)


def launch_tap_counts(window: Window, dst: Operand, device: Device) -> Launch:
    """For each output along one axis, how many of its taps are not padding."""
    vectors = Vectors(device)
    grid, slide = schedule(dst, vectors), Slide.of(window, is_constant=False)
    return grid.launch(tap_counts, TapCounts(grid.sweep, slide, TapCount.of([window], False), vectors.target(dst)))


def passes(problem: Pooling, blocking: Blocking) -> Passes | None:
    return Passes.of(problem.windows, blocking) if problem.taps > _MOST_UNROLLED_TAPS else None


def candidate_blockings(problem: Pooling, device: Device) -> list[Blocking]:
    tensors, shares_loads = [problem.src, *problem.output.tensors], problem.taps <= 9 and not problem.indices
    if problem.taps > _MOST_UNROLLED_TAPS:
        overlaps = all(window.kernel > 2 * window.stride for window in problem.windows) and not problem.indices
        return [blocking_for_passes(tensors, problem.windows, device, 4 if overlaps else 1)]
    options = [((2,), 16), ((1,), 16), ((2,), 4), ((4,), 4)] if shares_loads else [((1,), 16)]
    if device.is_gpu and not shares_loads and (problem.taps <= 9 or not problem.indices):
        options.insert(0, ((2,), 8) if problem.indices else ((4,), 4))
    if not device.is_gpu and all(window.extent <= window.stride for window in problem.windows) and problem.taps > 4:
        options = [((1,), 16)]  # neighbours share nothing, and a spare output would be wasted
    blockings = (
        choose_blocking(tensors, problem.windows, device, *option) for option in options[: 4 if device.is_gpu else 1]
    )
    return list(dict.fromkeys(blockings))


def _tap_count(problem: Pooling) -> TapCount:
    is_filled = problem.padding_mode == "zeros"
    return TapCount.of(problem.windows, bool(problem.counts_padding)) if is_filled else TapCount(None)


def launch(problem: Pooling, blocking: Blocking | None, device: Device) -> Launch:
    """Without a blocking, it takes a tap at a time, and nothing of the window is compiled in."""
    src, windows, is_unrolled = problem.src, problem.windows, blocking is not None
    blocking = blocking or blocking_for_passes([src, *problem.output.tensors], windows, device)
    vectors, reducer = blocking.vectors(device), problem.reducer(device, is_long=not is_unrolled)
    op = Pool(
        reducer,
        Results(problem.output.epilogue(vectors), None, vectors.target(problem.indices) if problem.indices else None),
        None if problem.counts_padding is None else _tap_count(problem),
    )
    sliding = blocking.sliding(
        src, windows, device, reducer.dtype, reducer.fields[0][0], is_unrolled, bool(problem.indices)
    )._replace(mode=problem.padding_mode)
    schedule = blocking.schedule(src, problem.output.dst, device, problem.taps)
    # Left to itself, ptxas fits a small window into 32 registers by waiting for one load before it starts the next.
    is_small = problem.taps <= 9 and not problem.indices and reducer.dtype.nbytes(blocking.width) <= 16
    residents = _RESIDENT_ITEMS // schedule.work_items if device.is_gpu and is_small else 0
    pieces = passes(problem, blocking) if is_unrolled else Passes.by_taps(sliding)
    return driver.launch(schedule, sliding, op, pieces, residents)
