"""Groups of a few channels would leave the tensor cores' tiles nearly empty, so neighbouring groups count as one.

Its weights are then block-diagonal. That serves both gradients, where the other blocks can spoil nothing: that of the
weights drops them, and that of the data gathers again each sum that an infinity times zero has made NaN.
"""

from __future__ import annotations

from dataclasses import replace

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.gemm.problem import GROUP, IC, OC, TAP
from gpudnn.kernels.gemm.weights_gradient import WeightsGradient
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.plan import Plan
from gpudnn.planning import elementwise
from gpudnn.planning.gemm import tensor_core

_JOINED_CHANNELS = 64  # a slab, which TMA needs a group to fill


def joined_count(weights: Operand) -> int:
    """Of the groups that become one."""
    most = max(_JOINED_CHANNELS // max(weights.shape[OC:TAP]), 1)
    return max(count for count in range(1, most + 1) if weights.shape[GROUP] % count == 0)


def _joined(plan: Plan, weights: Operand, dtype: DataType) -> tuple[Operand, Operand]:
    """New memory for the joined weights, and its diagonal blocks in the shape of `weights`."""
    (groups, outputs, inputs, *kernel), count = weights.shape, joined_count(weights)
    layout = Layout((GROUP, OC, *range(TAP, weights.rank), IC))
    whole = plan.temporary(Desc((groups // count, count * outputs, count * inputs, *kernel), dtype, layout))
    blocks = whole.split(IC, count).split(OC, count).diagonal(1, 3)
    return whole, blocks.arranged((0, 1), 2, *range(4, blocks.rank))


def block_diagonal(plan: Plan, weights: Operand) -> Operand:
    whole, blocks = _joined(plan, weights, weights.dtype)
    elementwise.apply(plan, Output(whole).of_zero())
    elementwise.apply(plan, Output.copying(weights, blocks))
    return whole


def plan_weights_gradient(plan: Plan, problem: WeightsGradient) -> None:
    if joined_count(problem.output.dst) == 1:
        return tensor_core.plan_gradient(plan, problem)
    sums, blocks = _joined(plan, problem.output.dst, problem.dtype)
    tensor_core.plan_gradient(plan, replace(problem, output=Output(sums), groups=sums.shape[GROUP]))
    return elementwise.apply(plan, problem.output.reading(blocks))
