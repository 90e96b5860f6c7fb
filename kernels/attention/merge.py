"""Where the keys were split in parts, weighs the parts' results in a fixed order, and applies the epilogue."""

from __future__ import annotations

from operator import add
from typing import NamedTuple

from gpudnn.kernels.attention.problem import Groups
from gpudnn.kernels.attention.scoring import rate
from gpudnn.kernels.attention.softmax import Softmax
from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.gemm.problem import COLUMN, POSITION
from gpudnn.kernels.language import Index, Launch, Value, argument, constant, fma, maximum, minimum, select
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import Place, Vectors, View
from gpudnn.kernels.reduce.reducers import pairwise

from gpudnn.descriptors.device import Device


class Merged(NamedTuple):
    softmax: Softmax
    sums: Value


class Parts(NamedTuple):
    sweep: Sweep
    results: View
    statistics: View
    splits: Index
    batch: int  # of parts, whose loads are under way together
    rows: Index
    rate: Value
    epilogue: Epilogue

    def start(self) -> Merged:
        return Merged(Softmax.start(self.rate.dtype, self.rate), constant(0, self.rate.dtype, self.sweep.width))

    def add(self, merged: Merged, place: Place, first: Index) -> Merged:
        """A batch of parts. Those past the last repeat it, with no weight."""
        splits = [first + number for number in range(self.batch)]
        places = [place.moved(POSITION, minimum(split, self.splits - 1) * self.rows) for split in splits]
        peaks, totals = ([self.statistics.load(Place((i, x.at[0], x.at[POSITION]))) for x in places] for i in range(2))
        softmax, shrink = merged.softmax.raised(pairwise(maximum, peaks))
        weights = [softmax.weight(peak) * total for peak, total in zip(peaks, totals, strict=True)]
        terms = [self.results.load(x) * weight for x, weight in zip(places, weights, strict=True)]
        weights, terms = (
            [select(split < self.splits, x, 0) for split, x in zip(splits, xs, strict=True)] for xs in (weights, terms)
        )
        return Merged(softmax.counting(weights), fma(merged.sums, shrink, pairwise(add, terms)))

    def store(self, place: Place, merged: Merged) -> None:
        self.epilogue.store(place, merged.sums * merged.softmax.normalizer())


def merge_parts(p: Parts) -> None:
    for place in p.sweep.places():
        merged = p.start()
        for first in range(0, p.splits, p.batch):
            merged = p.add(merged, place, first)
        p.store(place, merged)


def launch(groups: Groups, results: Operand, statistics: Operand, device: Device) -> Launch:
    """`results` has the axes of the output, with the rows of one part after those of another."""
    splits, vectors = results.shape[POSITION] // groups.rows, widest(device, COLUMN, [results])
    grid = schedule(results.sliced(POSITION, 0, groups.rows), vectors, work=splits, order=(COLUMN, POSITION, 0))
    batch = min(power_of_two_above(splits), power_of_two_above(device.registers // 24))
    views, sizes = (
        (vectors.view(results), Vectors(device).view(statistics)),
        (argument(splits), batch, argument(groups.rows)),
    )
    return grid.launch(merge_parts, Parts(grid.sweep, *views, *sizes, rate(groups), groups.output.epilogue(vectors)))
