"""One pass of a filter, read straight from memory. A work-item takes a run of outputs along a filtered axis."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.evaluation import scalar_argument
from gpudnn.kernels.language import Index, Lanes, Launch, Span, Value, all_of, either, minimum, vector, when
from gpudnn.kernels.layout import view
from gpudnn.kernels.layout.sweep import Sweep, schedule, widest
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.window.filters import Arithmetic, Edge, Filter, Taps, Vectors, slowest_first

from gpudnn.descriptors.device import Device

_RUN, _LONG_RUN = 4, 8


class Direct(NamedTuple):
    """Its tensors are (outer, *filtered, inner)."""

    sweep: Sweep
    src: View
    edges: tuple[Edge, ...]
    arithmetic: Arithmetic
    taps: Taps | None
    run: int
    shares_taps: bool
    stores_vector: bool  # where the run lies along the fastest axis
    fill: Any
    epilogue: Epilogue

    def _read(self, place: Place, is_interior: bool, *taps: Index) -> Vectors:
        positions = [at - edge.before + tap for edge, at, tap in zip(self.edges, place.at[1:], taps, strict=False)]
        shown = is_interior or all_of(map(Edge.shows_source, self.edges, positions))
        sources = positions if is_interior else map(Edge.source, self.edges, positions)
        value = convert(self.src.load(place._replace(at=(place.at[0], *sources, place.at[-1]))), self.arithmetic.dtype)
        return [value if is_interior else value.where(shown, convert(self.fill, value.dtype))]

    def _totals(self, place: Place, is_interior: bool) -> Vectors:
        arithmetic, taps, read = self.arithmetic, self.taps, partial(self._read, place, is_interior)
        if taps is None:
            windows = arithmetic.sharing if self.shares_taps else arithmetic.sliding
            start = arithmetic.start(1, place.lanes.width)
            return [total for (total,) in windows(read, self.edges[0].kernel, self.run, start)]

        def read_run(tap: Index) -> Vectors:
            first, *others = taps.position(tap)
            return [read(first + output, *others)[0] for output in range(self.run)]

        return arithmetic.over(arithmetic.start(self.run, place.lanes.width), Span(0, taps.total), read_run)

    def totals(self, place: Place) -> Vectors:
        runs = self.run, *[1] * len(self.edges)
        is_interior = all_of(map(Edge.is_interior, self.edges, place.at[1:], runs))
        totals: Vectors = either(is_interior, partial(self._totals, place, True), partial(self._totals, place, False))
        return totals

    def store(self, place: Place, totals: Sequence[Value]) -> None:
        first, outputs = place.at[1], self.edges[0].outputs
        if self.stores_vector:
            whole = Place(place.at, 1, Lanes(self.run, outputs - first))
            return self.epilogue.store(whole, self.arithmetic.finish(vector(totals)))
        places = [place.at_position(1, minimum(first + output, outputs - 1)) for output in range(self.run)]
        inputs = list(map(self.epilogue.load, places))
        for output, (each, total, loaded) in enumerate(zip(places, totals, inputs, strict=True)):
            when(first + output < outputs, partial(self.epilogue.store, each, self.arithmetic.finish(total), loaded))
        return None


def direct_filter(p: Direct) -> None:
    for place in p.sweep.places():
        p.store(place, p.totals(place))


def launch(problem: Filter, device: Device) -> Launch:
    """For one stage, or for a list of taps."""
    order = slowest_first(problem.src)
    stages = sorted(problem.stages, key=lambda stage: order.index(stage.axis))
    axes = [stage.axis for stage in stages]
    inner = order[order.index(axes[-1]) + 1 :]
    groups = [axis for axis in order if axis not in (*axes, *inner)], *([axis] for axis in axes), inner
    src, output, last = problem.src.arranged(*groups), problem.output.arranged(*groups), len(groups) - 1
    is_wide = device.is_gpu and src.is_plain(last) and src.shape[last] % 4 == 0
    vectors = widest(device, last, [src, *output.tensors], 4) if is_wide else view.Vectors(device, last)
    is_long = problem.taps is None and stages[0].window.kernel >= _LONG_RUN
    run = _LONG_RUN if is_long and device.is_gpu else _RUN
    shares_taps = is_long and problem.weights is None
    stores_vector = device.is_gpu and len(stages) == 1 and not inner
    work = run * (problem.taps.shape[0] if problem.taps else stages[0].window.kernel)
    grid = schedule(output.dst, vectors, steps={1: run}, work=work, order=range(last, -1, -1))
    record = Direct(
        grid.sweep,
        vectors.view(src),
        tuple(Edge.of(stage, device.is_gpu) for stage in stages),
        Arithmetic.of(problem, stages[0]),
        Taps.of(problem, stages),
        run,
        shares_taps,
        stores_vector,
        scalar_argument(problem.fill),
        output.epilogue(view.Vectors(device, 1, run) if stores_vector else vectors),
    )
    return grid.launch(direct_filter, record)
