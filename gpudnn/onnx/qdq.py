"""Rewrites a QDQ model, whose float operators lie between DequantizeLinear and QuantizeLinear, to work on the bytes."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.descriptors.types import as_type, f32
from gpudnn.onnx.rewriting import Bound, Rewriter, Rule, chained
from gpudnn.onnx.table import Node
from gpudnn.onnx.values import Value

_SOURCE, _WEIGHTS = (("DequantizeLinear", name, f"{name} scale") for name in "xw")
_MOVES = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "MaxPool", "Resize")
_MOST_STEPS = 4  # between integers and their next quantization
Affine = dict[str, Value]  # the factor of each tensor of integers, and under "" what is added to their sum


def _grid(graph: Rewriter, node: Node) -> tuple[float, Value] | None:
    """The scale and the zero point, if they are known and serve a whole tensor of f32."""
    scale, zero_point = graph.constants.get(node.inputs[1]), np.uint8(0)
    if name := "".join(node.inputs[2:]):
        zero_point = graph.constants.get(name)  # type: ignore[assignment]
    if scale is None or zero_point is None or node.attributes.get("output_dtype") or node.attributes.get("block_size"):
        return None
    is_plain = scale.dtype == "f4" and scale.size == zero_point.size == 1 and 0 < scale.item() < np.inf
    return (scale.item(), zero_point.reshape(())) if is_plain else None


def _move_bytes(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    """An operator that only moves or picks values comes before their dequantization."""
    source = graph.makers[bound[_SOURCE]]
    if not _grid(graph, source) or node.outputs[1:] or node.attributes.get("mode", "nearest") != "nearest":
        return []
    steps = [(node.op, node.attributes, *node.inputs[1:]), (source.op, {}, *source.inputs[1:])]
    return chained([bound["x"]], steps, node.outputs[0])


def _integer_product(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    """A product of dequantized bytes is their exact product, scaled. That needs a scale for each sum."""
    source, weights = (graph.makers[bound[x]] for x in (_SOURCE, _WEIGHTS))
    x_scale, w, w_scale = (graph.constants.get(bound[name]) for name in ("x scale", "w", "w scale"))
    if x_scale is None or w is None or w_scale is None or x_scale.size != 1 or w_scale.ndim > 1 or w.ndim < 2:
        return []
    options, is_conv = node.attributes, node.op == "Conv"
    channel_axis = 0 if is_conv or options.get("transB") else w.ndim - 1
    is_per_sum = w_scale.size == 1 or weights.attributes.get("axis", 1) % w.ndim == channel_axis
    is_plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
    is_f32 = all(x.attributes.get("output_dtype") in (None, f32) for x in (source, weights))
    if not (is_per_sum and is_plain and is_f32 and w.itemsize == 1 and x_scale.dtype == w_scale.dtype == "f4"):
        return []
    (result,), bias, shape = node.outputs, "".join(node.inputs[2:]), (-1, *[1] * (w.ndim - 2) * is_conv)
    w_name = graph.constant(f"{result} weights", w.T if options.get("transB") else w)
    zero_points = ["".join(x.inputs[2:]) for x in (source, weights)]
    steps: list[tuple[Any, ...]] = [
        (*(("ConvInteger", options) if is_conv else ("MatMulInteger", {})), w_name, *zero_points),
        ("Cast", {"to": f32}),
        ("Mul", {}, graph.constant(f"{result} scale", (x_scale * w_scale).reshape(shape))),
    ]
    nodes = []
    if bias and is_conv:
        inputs = bias, graph.constant(f"{result} shape", shape)
        nodes.append(Node("Reshape", inputs, (bias := f"{result} bias",), {}))
    return nodes + chained([bound["x"]], steps + [("Add", {}, bias)] * bool(bias), result)


def _affine(graph: Rewriter, name: str, most: int = _MOST_STEPS) -> Affine | None:
    """A value as a weighted sum of integers, in float64."""
    if name in graph.constants:
        return {"": graph.constants[name].astype(np.float64)}
    if (node := graph.maker(name, "DequantizeLinear")) and (grid := _grid(graph, node)):
        return {node.inputs[0]: grid[0], "": -grid[0] * grid[1].item()}
    if (node := graph.maker(name, "Cast")) and graph.maker(node.inputs[0], "ConvInteger", "MatMulInteger"):
        return {node.inputs[0]: 1.0, "": 0.0} if node.attributes["to"] is f32 else None
    if not (most and (node := graph.maker(name, "Add", "Mul"))):
        return None
    sides = [_affine(graph, x, most - 1) for x in node.inputs]
    if sides[0] is None or sides[1] is None:
        return None
    a, b = sorted((sides[0], sides[1]), key=len)
    if node.op == "Add":
        return {key: a.get(key, 0) + b.get(key, 0) for key in a | b}
    return {key: factor * a[""] for key, factor in b.items()} if len(a) == 1 else None


def _requantize(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    """All the scales between two roundings become one factor for each term, as in QLinearConv."""
    name, low, high = node.inputs[0], -np.inf, np.inf
    if clamp := graph.maker(name, "Relu", "Clip"):
        name, limits = clamp.inputs[0], (*clamp.inputs[1:], "", "")
        low, high = (graph.number(x) if x else y for x, y in zip(limits, (low, high), strict=False))
        low = 0.0 if clamp.op == "Relu" else low
    if not ((grid := _grid(graph, node)) and (terms := _affine(graph, name)) and len(terms) > 1 and low <= high):
        return []
    (scale, zero_point), (result,) = grid, node.outputs
    source = graph.maker(node.inputs[0], "DequantizeLinear")
    if source and any(source.inputs[2:]) and repr(_grid(graph, source)) == repr(grid):
        return [Node("Identity", source.inputs[:1], node.outputs, {})]
    odd = zero_point.item() % 2  # rounding to even is the same before and after a move by the rest
    moved, terms = zero_point.item() - odd, {key: np.asarray(factor / scale) for key, factor in terms.items()}
    terms[""] = terms[""] + moved
    if not all(abs(factor).max(initial=0) < 2**64 for factor in terms.values()):
        return []
    factors = {key: graph.constant(f"{result} factor of {key}", np.float32(x)) for key, x in terms.items()}
    inputs = factors.pop(""), *(name for pair in factors.items() for name in pair)
    limits_and_type = {"low": low / scale + moved, "high": high / scale + moved, "dtype": as_type(zero_point.dtype)}
    return [Node("recognized.Requantize", inputs, node.outputs, {"zero_point": odd, **limits_and_type}, node.name)]


def _concatenate_bytes(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    joined, (result,) = graph.makers[node.inputs[0]], node.outputs
    if not _grid(graph, node):
        return []
    parts = [Node(node.op, (x, *node.inputs[1:]), (f"{result} part {i}",), {}) for i, x in enumerate(joined.inputs)]
    return [*parts, joined._replace(inputs=tuple(x.outputs[0] for x in parts), outputs=node.outputs)]


# Those that need the weights still quantized, and those that need the biases dequantized.
PRODUCTS: list[Rule] = [
    *(((op, _SOURCE), _move_bytes) for op in _MOVES),
    *(((op, _SOURCE, _WEIGHTS), _integer_product) for op in ("Conv", "MatMul", "Gemm")),
]
RESULTS: list[Rule] = [(("QuantizeLinear", ("Concat",)), _concatenate_bytes), (("QuantizeLinear",), _requantize)]
