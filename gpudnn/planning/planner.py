"""`plan`: from an operation and a kind of device to launches. It is a pure function, and compiles nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpudnn import ops
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.device import Device
from gpudnn.kernels.elementwise import zero_pad
from gpudnn.kernels.plan import Plan
from gpudnn.planning import attention, elementwise, gemm, shaping
from gpudnn.planning.gemm import backward_weights, convolution, transposed
from gpudnn.planning.reduce import joint, normalization, reduction
from gpudnn.planning.selection import Choice, Implementation, choose, named
from gpudnn.planning.window import filters, pooling, pooling_backward

# For each operation, the implementations that take its `problem`, in the order that they are tried.
IMPLEMENTATIONS: dict[type[ops.Op], Sequence[Implementation[Any]]] = {
    ops.Binary: elementwise.IMPLEMENTATIONS,
    ops.Elementwise: elementwise.IMPLEMENTATIONS,
    ops.Eltwise: elementwise.IMPLEMENTATIONS,
    ops.EltwiseBackward: elementwise.IMPLEMENTATIONS,
    ops.Reorder: elementwise.IMPLEMENTATIONS,
    ops.Where: elementwise.IMPLEMENTATIONS,
    ops.Concat: shaping.CONCAT,
    ops.Pad: shaping.PAD,
    ops.Resize: shaping.RESIZE,
    ops.Take: shaping.TAKE,
    ops.ZeroPad: (Implementation("general", lambda plan, problem: None),),
    ops.Convolution: convolution.OF_OP,
    ops.ConvolutionTranspose: transposed.OF_OP,
    ops.ConvolutionBackwardData: transposed.OF_OP,
    ops.ConvolutionBackwardWeights: backward_weights.OF_OP,
    ops.Matmul: gemm.OF_OP,
    ops.Attention: attention.IMPLEMENTATIONS,
    ops.MaxPool: pooling.IMPLEMENTATIONS,
    ops.MinPool: pooling.IMPLEMENTATIONS,
    ops.AvgPool: pooling.IMPLEMENTATIONS,
    ops.Filter: filters.IMPLEMENTATIONS,
    ops.MaxPoolBackward: pooling_backward.OF_MAXIMUM,
    ops.AvgPoolBackward: pooling_backward.OF_AVERAGE,
    ops.Reduce: reduction.IMPLEMENTATIONS,
    ops.JointReduction: joint.IMPLEMENTATIONS,
    ops.Softmax: normalization.IMPLEMENTATIONS,
    ops.LogSoftmax: normalization.IMPLEMENTATIONS,
    ops.LayerNorm: normalization.IMPLEMENTATIONS,
    ops.RmsNorm: normalization.IMPLEMENTATIONS,
    ops.GroupNorm: normalization.IMPLEMENTATIONS,
    ops.BatchNorm: normalization.IMPLEMENTATIONS,
}


class Planned(NamedTuple):
    plan: Plan
    impl: str
    declined: dict[str, str]  # why each earlier implementation did
    tensors: Mapping[str, Desc]  # the op's, with the layouts that were chosen for "any"


def plan(op: ops.Op, device: Device, impl: str | None = None, pick: int = 0) -> Planned:
    """`pick` takes a less promising tile, to time it."""
    launches, implementations = Plan(device, op.free, pick, op.constants), IMPLEMENTATIONS[type(op)]
    if op.tensors["dst"].size:
        choice = choose(implementations, op.problem, device, impl)
        choice.implementation.plan(launches, op.problem)
    else:
        choice = Choice(named(implementations, impl or implementations[-1].name), {})
    for name in op.outputs:
        launches.add(*zero_pad.launches(name, op.tensors[name], device))
    return Planned(launches, choice.implementation.name, choice.declined, op.settled(launches.chosen))
