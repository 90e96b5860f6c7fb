"""Pooling backward. Each input gathers from the windows that cover it, so a wild index can cause no stray write."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Launch,
    Truth,
    Value,
    all_of,
    argument,
    constant,
    index,
    maximum,
    minimum,
    select,
    vector,
    when,
    within,
)
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Box, Sweep, ceil_div, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.total import Total
from gpudnn.kernels.reduce.problem import fractional_type
from gpudnn.kernels.reduce.reducers import position_type
from gpudnn.kernels.window.blocking import choose_blocking
from gpudnn.kernels.window.pooling import TapCount
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Slide, ravel, taps_reaching

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, s64, u64
from gpudnn.descriptors.window import Window

_MOST_INDICES = 4  # in a GPU's vector, since each takes two registers


@dataclass(frozen=True)
class PoolingGradient:
    diff_dst: Operand
    windows: tuple[Window, ...]
    output: Output
    indices: Operand | None = None
    counts_padding: bool = True

    @property
    def block(self) -> int:
        """The inputs that the unrolled kernel gives to a work-item."""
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
    tap_count: TapCount
    counts_taps: tuple[bool, ...]  # along each axis, whether an input has fewer taps to try than windows
    dtype: DataType
    position_type: DataType
    epilogue: Epilogue

    def _at(self, place: Place, spatial: Sequence[Index]) -> Place:
        return place._replace(at=(*place.at[:FIRST_SPATIAL], *spatial))

    def _offer(self, place: Place, outputs: Sequence[Index], exists: Truth) -> Offer:
        window = self._at(place, outputs)
        value = select(exists, convert(self.diff_dst.load(window), self.dtype), 0)
        if self.indices:  # one that is negative, or too large for the narrow type, becomes no position at all
            winner = convert(self.indices.load(window), s64).view(u64)
            return Offer(value, minimum(winner, self.position_type.highest).cast(self.position_type))
        firsts = list(map(Slide.position, self.slides, outputs))
        return Offer(value * (1 / self.tap_count.at(self.slides, firsts, self.dtype)), None)

    def _takes(self, offer: Offer, inputs: Sequence[Index]) -> Truth:
        return offer.winner is None or offer.winner == index(ravel(inputs, self.plane)).cast(self.position_type)

    def _cropped(self, inputs: Sequence[Index], total: Value) -> Value:
        return select(all_of(i < slide.size for i, slide in zip(inputs, self.slides, strict=True)), total, 0)

    def gather_block(self, place: Place) -> None:
        """A block of whole strides, whose inputs always meet the same taps. Vectors along a row are stored as one."""
        slides: Any = self.slides
        corner, offers = place.at[FIRST_SPATIAL:], {}
        is_along_row = place.axis >= FIRST_SPATIAL and place.lanes.width > 1
        own = place._replace(lanes=Lanes()) if is_along_row else place

        def total(shift: Sequence[int]) -> Value:
            inputs = [first + by for first, by in zip(corner, shift, strict=True)]
            found = constant(0, self.dtype, own.lanes.width)
            for pairs in itertools.product(*map(taps_reaching, slides, shift)):
                steps = tuple(step for _, step in pairs)
                if steps not in offers:
                    outputs = [first // s.stride + step for first, s, step in zip(corner, slides, steps, strict=True)]
                    exist = [within(o, slide.outputs) for o, slide in zip(outputs, slides, strict=True)]
                    safe = [select(e, o, 0) for e, o in zip(exist, outputs, strict=True)]
                    offers[steps] = self._offer(own, safe, all_of(exist))
                found = select(self._takes(offers[steps], inputs), found + offers[steps].value, found)
            return self._cropped(inputs, found)

        shifts = list(itertools.product(*(range(slide.stride) for slide in slides[: -1 if is_along_row else None])))
        lanes = [(lane,) for lane in range(place.lanes.width)]
        totals = [vector([total(shift + lane) for lane in lanes]) if is_along_row else total(shift) for shift in shifts]
        for shift, value in zip(shifts, totals, strict=True):
            inputs = [first + by for first, by in itertools.zip_longest(corner, shift, fillvalue=0)]
            when(all_of(map(within, inputs, self.plane)), partial(self.epilogue.store, self._at(place, inputs), value))

    def start(self) -> Total:
        return Total.zero(self.dtype, self.sweep.width)

    def _searches(self, place: Place) -> Iterator[tuple[Index, tuple[Index, Index], tuple[Index, Index]]]:
        """An input lies `output * stride + tap * dilation` into the padded axis. One term is tried, and one solved for.

        For each axis: that distance, and the count and the step of each term.
        """
        for slide, i, counts_taps in zip(self.slides, place.at[FIRST_SPATIAL:], self.counts_taps, strict=True):
            outputs, taps = (slide.outputs, slide.stride), (slide.kernel, slide.dilation)
            yield (i + slide.before, taps, outputs) if counts_taps else (i + slide.before, outputs, taps)

    def candidates(self, place: Place) -> Box:
        box = Box([], [])
        for distance, (count, step), (others, other_step) in self._searches(place):
            box.starts.append(ceil_div(maximum(distance - (others - 1) * other_step, 0), step))
            box.stops.append(minimum(distance // step + 1, count))
        return box

    def add(self, total: Total, place: Place, candidate: list[Index]) -> Total:
        outputs, hits = [], []
        for tried, counts_taps, (distance, (_, step), (_, other_step)) in zip(
            candidate, self.counts_taps, self._searches(place), strict=True
        ):
            solved, miss = divmod(distance - tried * step, other_step)
            outputs.append(solved if counts_taps else tried)
            hits.append(miss == 0)
        offer = self._offer(place, outputs, all_of(hits))
        return total.plus(select(self._takes(offer, place.at[FIRST_SPATIAL:]), offer.value, 0))

    def store(self, place: Place, total: Total) -> None:
        self.epilogue.store(place, self._cropped(place.at[FIRST_SPATIAL:], total.value))


def gather_by_blocks(p: Gather) -> None:
    for place in p.sweep.places():
        p.gather_block(place)


def gather_by_inputs(p: Gather) -> None:
    for place in p.sweep.places():
        candidates, total = p.candidates(place), p.start()
        candidate = candidates.first()
        for _ in range(candidates.size):
            total, candidate = p.add(total, place, candidate), candidates.after(candidate)
        p.store(place, total)


def _without_divisions(slide: Slide, window: Window) -> Slide:
    """Steps of 1 are compiled in. A lone window's stride makes no difference."""
    stride = 1 if 1 in (window.stride, window.outputs) else slide.stride
    return slide._replace(stride=stride, dilation=1 if window.dilation == 1 else slide.dilation)


def launch(problem: PoolingGradient, device: Device, is_unrolled: bool) -> Launch:
    dst, windows = problem.output.dst, problem.windows
    axis, limit = dst.order()[0], _MOST_INDICES if problem.indices and device.is_gpu else 16
    reading = vectors = Vectors(device, axis)
    if axis < FIRST_SPATIAL:
        reading = vectors = choose_blocking([dst, problem.diff_dst], windows, device, limit=limit).vectors(device)
    elif is_unrolled and axis == dst.rank - 1:
        along_row = widest(device, axis, [dst], power_of_two_above(4 * windows[-1].stride) if device.is_gpu else 4)
        vectors = along_row if along_row.width % windows[-1].stride == 0 else vectors
    slides = [Slide.of(window, is_unrolled) for window in windows]
    steps = {}
    if is_unrolled:
        slides = [slide._replace(before=window.before) for slide, window in zip(slides, windows, strict=True)]
        steps = {a: w.stride for a, w in enumerate(windows, FIRST_SPATIAL) if a != axis or vectors.width == 1}
    else:
        slides = list(map(_without_divisions, slides, windows))
    grid = schedule(dst, vectors, steps=steps, work=4 * problem.covering, is_size_fixed=axis == 1)
    record = Gather(
        grid.sweep,
        reading.view(problem.diff_dst),
        reading.view(problem.indices) if problem.indices else None,
        tuple(slides),
        tuple(argument(window.size) for window in windows),
        TapCount(None) if problem.indices else TapCount.of(windows, problem.counts_padding),
        tuple(not is_unrolled and w.kernel < min(w.outputs, w.extent // w.stride) for w in windows),
        fractional_type(problem.diff_dst.dtype, problem.output, device.has_f64),
        position_type(prod(window.size for window in windows)),
        problem.output.epilogue(vectors),
    )
    return grid.launch(gather_by_blocks if is_unrolled else gather_by_inputs, record)
