"""Convolution and pooling in f32 as an ONNX model, for the peers that run those. They pack its weights once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gpudnn.descriptors.types import f32
from gpudnn.runtime.arrays import inspect, to_numpy
from gpudnn.tools.cli.clocks import Run
from gpudnn.tools.cli.peers import Task

_OPERATORS = {"conv": "Conv", "max_pool": "MaxPool", "avg_pool": "AveragePool"}
_STEPS = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "relu": "Relu", "logistic": "Sigmoid", "tanh": "Tanh"}
_OPSET, _IR_VERSION = 19, 9

Session = Callable[[Mapping[str, Any]], list[Any]]  # from a model's inputs by name to its outputs


def variants_in(session: Callable[[bytes, int], Session], task: Task) -> dict[str, Run]:
    case, steps = task.case, task.steps({name: name for name in task.arrays})
    is_plain = all(op.name in _STEPS and all(isinstance(x, str) for x in op.operands) for op in steps)
    if (
        not task.is_common
        or task.op.name not in _OPERATORS
        or task.dst.dtype is not f32
        or not is_plain
        or task.op.arguments.get("return_indices")
    ):
        return {}

    # ONNX has no strides. So an array is fed in the order of its memory, and the graph transposes it.
    nodes, feeds, constants = [], {}, []
    for name, array in task.arrays.items():
        if name in ("weights", "bias"):
            values = to_numpy(array)
            values = values.reshape(-1, *values.shape[1 - task.dst.rank :]) if name == "weights" else values
            constants.append(numpy_helper.from_array(values, name))
        else:
            order = inspect(array).desc.layout.order
            feeds[f"stored {name}"] = np.ascontiguousarray(to_numpy(array).transpose(order))
            nodes.append(helper.make_node("Transpose", [f"stored {name}"], [name], perm=np.argsort(order).tolist()))
    nodes.append(
        helper.make_node(
            _OPERATORS[task.op.name],
            [name for name in case.inputs if not name.startswith("post")],
            ["0"],
            **_attributes(task),
        )
    )
    nodes += [helper.make_node(_STEPS[op.name], [f"{i}", *op.operands], [f"{i + 1}"]) for i, op in enumerate(steps)]
    nodes.append(helper.make_node("Transpose", [f"{len(steps)}"], ["result"], perm=task.dst.layout.order))

    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in feeds.items()]
    result = helper.make_tensor_value_info("result", TensorProto.FLOAT, None)
    graph, logical = helper.make_graph(nodes, "case", inputs, [result], constants), np.argsort(task.dst.layout.order)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    # Opened late, so that a refusal comes with the first run.
    opened = cache(lambda: session(model.SerializeToString(), task.engine.device.units))
    return {"session": lambda: opened()(feeds)[0].transpose(logical)}


def _attributes(task: Task) -> dict[str, Any]:
    arguments, windows = task.op.arguments, task.windows
    pads = [window.before for window in windows] + [window.after for window in windows]
    found = {"kernel_shape": [window.kernel for window in windows], "pads": 2 * (task.even_padding or []) or pads}
    found |= {"strides": arguments["stride"], "dilations": arguments["dilation"]}
    renamed = {"groups": "group", "count_include_pad": "count_include_pad"}
    return found | {theirs: int(arguments[ours]) for ours, theirs in renamed.items() if ours in arguments}
