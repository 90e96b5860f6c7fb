"""Keeps a weight that is infinite or NaN out of the outputs of a transposed convolution that it does not reach.

A forward kernel runs each phase of the stride, and multiplies the zeros around the source like any padding. That adds
nothing, unless the weight is not finite: then it makes the sum NaN. So a sum that comes out NaN is gathered again, from
its real terms alone. Ordinary data pay one comparison for each output, and the main loops stay as they are.
The same mends a source element that is not finite, where it meets the zeros that round a kernel up to whole strides.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.problem import COLUMN, POSITION, AllPhases, Conv, Gemm
from gpudnn.kernels.gemm.transposed.cells import Cells
from gpudnn.kernels.gemm.transposed.gather import Gather, Indices
from gpudnn.kernels.language import (
    Index,
    Lanes,
    Span,
    Truth,
    Value,
    argument,
    constant,
    either,
    index,
    loop,
    minimum,
    select,
    vector,
)
from gpudnn.kernels.layout.sweep import unravel
from gpudnn.kernels.layout.view import Place
from gpudnn.kernels.math.branches import any_lane

from gpudnn.descriptors.device import Device


def may_hold_nan(sums: Sequence[Value]) -> Truth:
    """One test for them all. Infinities of both signs set it off too, which does no harm."""
    totals = [reduce(add, sums[first::4]) for first in range(min(4, len(sums)))]  # chains that can overlap
    total = reduce(add, totals)
    return any_lane(total != total)


class Recheck(NamedTuple):
    gather: Gather
    firsts: tuple[Index, ...]  # the phase's first output along each spatial axis
    counts: tuple[Index, ...]  # and how many it has, if places are a `Gemm`'s. Otherwise they are a `Conv`'s
    cells: Cells | None = None  # in place of those two, where the product computes all phases

    @staticmethod
    def of(problem: Conv | Gemm, device: Device) -> Recheck | None:
        if problem.phase is None:
            return None
        if isinstance(problem.phase, AllPhases):
            whole = problem.phase.whole
            is_dense = all(w.kernel == w.stride and w.before == 0 and w.reach == w.size for w in whole.windows)
            if is_dense or not (whole.src.dtype.is_float or whole.weights.dtype.is_float):
                return None
            return Recheck(Gather.of(whole, device), (), (), Cells.of(problem.phase))
        whole, firsts, counts = problem.phase
        sizes = tuple(map(argument, counts)) if isinstance(problem, Gemm) else ()
        return Recheck(Gather.of(whole, device), tuple(map(argument, firsts)), sizes)

    def _in_whole(self, at: Indices) -> Indices:
        if self.cells:
            return self.cells.locate(at[POSITION], at[COLUMN])
        image, channel, *outputs = at
        if self.counts:
            _, image, position, channel = at
            further, *outputs = unravel(position, [0, *self.counts])
            image += further
        axes = zip(self.firsts, outputs, self.gather.slides, strict=True)
        return image, channel, *(first + output * slide.stride for first, output, slide in axes)

    def gathered(self, place: Place) -> Value:
        """The sums at this place, from their real terms."""
        zeros = constant(0, self.gather.dtype)

        def gather(lanes: list[Value], lane: Index) -> list[Value]:
            total = self.gather.total(self._in_whole(place.moved(place.axis, lane).at))
            return [select(lane == i, total, old) for i, old in enumerate(lanes)]

        width, stop = place.lanes[:2]
        return vector(loop(Span(0, width if stop is None else minimum(stop, width)), [zeros] * width, gather))


def rechecked(recheck: Recheck | None, places: Sequence[Place], sums: list[Value]) -> Any:
    """A few vectors of sums, with each NaN gathered again. They share one copy of the code for that."""
    if recheck is None:
        return sums

    def gather(sums: list[Value], number: Index) -> list[Value]:
        def picked(options: Sequence[Any]) -> Any:
            return reduce(lambda found, i: select(number == i, index(options[i]), found), range(len(options)), 0)

        (width, stop, *_), at = places[0].lanes, tuple(map(picked, zip(*(x.at for x in places), strict=True)))
        lanes = Lanes(width, None if stop is None else picked([x.lanes.stop for x in places]))
        exact = recheck.gathered(Place(at, places[0].axis, lanes))
        return [select(number == i, select(x != x, exact, x), x) for i, x in enumerate(sums)]

    return either(may_hold_nan(sums), lambda: loop(Span(0, len(sums)), sums, gather), lambda: sums)
