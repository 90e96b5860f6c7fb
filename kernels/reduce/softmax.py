"""Finds the maximum, sums the exponentials, then writes. The later passes read from the cache."""

from __future__ import annotations

import math
from typing import NamedTuple

from gpudnn.kernels.epilogue.epilogue import Epilogue
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.language import Index, Launch, Value, constant, maximum, select, when
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Sweep, merged_axes
from gpudnn.kernels.layout.view import Place, View
from gpudnn.kernels.math.convert import convert
from gpudnn.kernels.math.elementary import exp
from gpudnn.kernels.math.total import Total
from gpudnn.kernels.reduce.reduction import Reduction, plan_reduction

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType, f32, f64


class Softmax(NamedTuple):
    sweep: Sweep
    reduction: Reduction
    src: View
    epilogue: Epilogue
    dtype: DataType
    width: int

    def start(self) -> tuple[Value, Total]:
        return constant(-math.inf, self.dtype, self.width), Total.zero(self.dtype, self.width)

    def load(self, line: Place, position: Index) -> Value:
        value = convert(self.src.load(self.reduction.place(line, position)), self.dtype)
        return select(self.reduction.lane_positions(position)[1], value, -math.inf)

    def weight(self, line: Place, position: Index, top: Value) -> Value:
        return exp(self.load(line, position) - top)

    def overall_top(self, top: Value) -> Value:
        return self.reduction.merged([top], lambda a, b: [maximum(a[0], b[0])])[0]

    def overall_sum(self, total: Total) -> Value:
        return self.reduction.merged([total.value], lambda a, b: [a[0] + b[0]])[0]

    def store(self, line: Place, position: Index, top: Value, total: Value) -> None:
        share = self.weight(line, position, top) / total
        when(self.sweep.is_live(), lambda: self.epilogue.store(self.reduction.place(line, position), share))


def softmax(p: Softmax) -> None:
    for line in p.sweep.places():
        seen, running = p.start()
        for position in p.reduction.positions():
            seen = maximum(seen, p.load(line, position))
        top = p.overall_top(seen)
        for position in p.reduction.positions():
            running = running.plus(p.weight(line, position, top))
        total = p.overall_sum(running)
        for position in p.reduction.positions():
            p.store(line, position, top, total)


def launch(src: Operand, axis: int, output: Output, device: Device) -> Launch:
    groups = [*merged_axes([src, *output.tensors], [axis]), [axis]]
    src, output = src.arranged(*groups), output.arranged(*groups)
    reduction, plan, elements, _ = plan_reduction(src, device, work=30)
    dtype = f64 if src.dtype is f64 else f32
    record = Softmax(plan.sweep, reduction, elements.view(src), output.epilogue(elements), dtype, elements.width)
    return plan.launch(softmax, record)
