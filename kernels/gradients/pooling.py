"""Pooling backward. Each input gathers from the windows that cover it, so a wild index can cause no stray write."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.chain import Output
from gpudnn.kernels.epilogue import Epilogue
from gpudnn.kernels.language import (
    Index,
    Launch,
    Value,
    all_of,
    argument,
    index,
    maximum,
    minimum,
    select,
    when,
    within,
)
from gpudnn.kernels.operand import Operand
from gpudnn.kernels.pooling.reducers import counted_bounds, divisor
from gpudnn.kernels.scalar.convert import convert
from gpudnn.kernels.scalar.total import Total
from gpudnn.kernels.sliding import FIRST_SPATIAL, Slide, ravel, window_vectors
from gpudnn.kernels.sweep import Sweep, ceil_div, schedule, unravel
from gpudnn.kernels.view import Place, Vectors, View

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, f32, f64, s64
from gpudnn.descriptors.window import Window


@dataclass(frozen=True)
class PoolingGradient:
    diff_dst: Operand
    windows: tuple[Window, ...]
    output: Output
    indices: Operand | None = None
    counts_padding: bool = True

    @property
    def patch(self) -> int:
        """The inputs that the unrolled kernel gives to a lane."""
        return prod(window.stride for window in self.windows)

    @property
    def covering(self) -> int:
        """The most windows that reach into them."""
        return prod(ceil_div(window.extent, window.stride) for window in self.windows)


class Offer(NamedTuple):
    """What a window gives to each of its taps, or only to the `winner`."""

    value: Value
    winner: Value | None


class Gather(NamedTuple):
    sweep: Sweep
    diff_dst: View
    indices: View | None
    slides: tuple[Slide, ...]
    plane: tuple[Index, ...]
    bounds: Any
    dtype: DataType
    epilogue: Epilogue

    def _at(self, place: Place, spatial: Sequence[Index]) -> Place:
        return place._replace(at=(*place.at[:FIRST_SPATIAL], *spatial))

    def _offer(self, place: Place, outputs: Sequence[Index]) -> Offer:
        window = self._at(place, outputs)
        value = convert(self.diff_dst.load(window), self.dtype)
        if self.indices:
            return Offer(value, convert(self.indices.load(window), s64))
        return Offer(
            value / divisor(self.slides, list(map(Slide.position, self.slides, outputs)), self.bounds, self.dtype), None
        )

    def _share(self, offer: Offer, inputs: Sequence[Index], is_covered: Any) -> Value:
        has_won = offer.winner is None or offer.winner == index(ravel(inputs, self.plane)).cast(s64)
        is_uncropped = all_of(i < slide.size for i, slide in zip(inputs, self.slides, strict=True))
        return select(all_of([is_covered, is_uncropped, has_won]), offer.value, 0)

    def gather_patch(self, place: Place) -> None:
        """The inputs from where one window starts up to where the next does. Which taps reach them is constant."""
        slides: Any = self.slides
        latest, offers = place.at[FIRST_SPATIAL:], {}
        for steps_back in itertools.product(*(range((s.kernel - 1) * s.dilation // s.stride + 1) for s in slides)):
            outputs = [o - back for o, back in zip(latest, steps_back, strict=True)]
            exist = [within(o, slide.outputs) for o, slide in zip(outputs, slides, strict=True)]
            offers[steps_back] = self._offer(place, list(map(select, exist, outputs, [0] * len(exist)))), all_of(exist)
        for shift in itertools.product(*(range(slide.stride) for slide in slides)):
            inputs = [slide.position(o) + by for slide, o, by in zip(slides, latest, shift, strict=True)]
            total = Total.zero(self.dtype, place.lanes.width, is_long=False)
            for steps_back, (offer, exists) in offers.items():
                taps = [
                    divmod(by + back * s.stride, s.dilation)
                    for s, by, back in zip(slides, shift, steps_back, strict=True)
                ]
                if all(tap < slide.kernel and not between for (tap, between), slide in zip(taps, slides, strict=True)):
                    total = total.plus(self._share(offer, inputs, exists))
            when(
                all_of(map(within, inputs, self.plane)),
                partial(self.epilogue.store, self._at(place, inputs), total.value),
            )

    def start(self) -> Total:
        return Total.zero(self.dtype, self.sweep.width)

    def _covering(self, place: Place) -> tuple[list[Index], list[Index]]:
        """Along each axis, the first window that reaches an input, and how many do."""
        firsts, counts = [], []
        for slide, i in zip(self.slides, place.at[FIRST_SPATIAL:], strict=True):
            firsts.append(ceil_div(maximum(i + slide.before - (slide.kernel - 1) * slide.dilation, 0), slide.stride))
            counts.append(maximum(minimum((i + slide.before) // slide.stride + 1, slide.outputs) - firsts[-1], 0))
        return firsts, counts

    def window_count(self, place: Place) -> Index:
        return prod(self._covering(place)[1])

    def add(self, total: Total, place: Place, number: Index) -> Total:
        (firsts, counts), inputs = self._covering(place), place.at[FIRST_SPATIAL:]
        outputs = [first + step for first, step in zip(firsts, unravel(number, counts), strict=True)]
        is_tap = all_of(
            (i - s.position(o)) % s.dilation == 0 for s, i, o in zip(self.slides, inputs, outputs, strict=True)
        )
        return total.plus(self._share(self._offer(place, outputs), inputs, is_tap))


def by_patches(p: Gather) -> None:
    for row in p.sweep.rows():
        for column in p.sweep.columns():
            p.gather_patch(p.sweep.locate(row, column))


def by_inputs(p: Gather) -> None:
    for row in p.sweep.rows():
        for column in p.sweep.columns():
            place, total = p.sweep.locate(row, column), p.start()
            for number in range(p.window_count(place)):
                total = p.add(total, place, number)
            p.epilogue.store(place, total.value)


def launch(problem: PoolingGradient, device: Device, is_unrolled: bool) -> Launch:
    dst, windows = problem.output.dst, problem.windows
    vectors = window_vectors(dst, [problem.diff_dst], device) if dst.order()[0] < FIRST_SPATIAL else Vectors(device)
    if problem.indices and device.is_gpu:  # eight indices of 64 bits would take too many registers
        vectors = vectors._replace(width=min(vectors.width, 4))
    starts = [ceil_div(window.size + window.before, window.stride) for window in windows]
    like = replace(dst, shape=(*dst.shape[:FIRST_SPATIAL], *starts)) if is_unrolled else dst
    plan = schedule(like, vectors, work=4 * problem.covering, order=dst.order(), is_size_fixed=vectors.axis == 1)
    record = Gather(
        plan.sweep,
        vectors.view(problem.diff_dst),
        vectors.view(problem.indices) if problem.indices else None,
        tuple(Slide.of(window, is_unrolled) for window in windows),
        tuple(argument(window.size) for window in windows),
        None if problem.indices else counted_bounds(windows, problem.counts_padding),
        f64 if problem.diff_dst.dtype is f64 else f32,
        problem.output.epilogue(vectors),
    )
    return plan.launch(by_patches if is_unrolled else by_inputs, record)
