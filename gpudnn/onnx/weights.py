"""Rewrites around weights: a batch norm or a bias joins its product, and products of one input become one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gpudnn.onnx.rewriting import Bound, Rewriter, Rule, chained
from gpudnn.onnx.table import Node
from gpudnn.onnx.values import Value

_CONV, _PRODUCT = ("Conv", "x", "w"), ("MatMul", "x", "w")


def _fold_batch_norm(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    """Narrow weights would lose too much by another rounding."""
    conv, (result,) = graph.makers[bound[_CONV]], node.outputs
    names = [*node.inputs[1:], *filter(None, conv.inputs[1:])]
    if not graph.only_reader(bound[_CONV], node.op) or not graph.constants.keys() >= {*names}:
        return []
    scale, shift, mean, var, w, *bias = (graph.constants[name] for name in names)
    if w.itemsize < 4 or any(x.shape != w.shape[:1] for x in (scale, shift, mean, var, *bias)):
        return []
    with np.errstate(all="ignore"):
        factor = (scale / np.sqrt(np.float64(var) + node.attributes.get("epsilon", 1e-5))).astype(w.dtype)
    if not np.isfinite(factor).all():
        return []
    w_name = graph.constant(f"{result} weights", (w.T * factor).T)
    bias_name = graph.constant(f"{result} bias", ((sum(bias) - mean) * factor + shift).astype(w.dtype))
    return [conv._replace(inputs=(bound["x"], w_name, bias_name), outputs=node.outputs)]


def _merge_shortcut(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    """A bottleneck's last 1x1 convolution and its shortcut's. Their narrow sources are stored, not a wide term."""
    convs, (result,) = [graph.makers[name] for name in node.inputs], node.outputs
    for conv in convs:
        options, is_known = conv.attributes, graph.constants.keys() >= {*filter(None, conv.inputs[1:])}
        is_plain = options.get("group", 1) == 1 and not any(options.get("pads", ()))
        if not (is_known and is_plain and graph.only_reader(conv.outputs[0], "Add")):
            return []
    a, b = weights = [graph.constants[conv.inputs[1]] for conv in convs]
    biases = [graph.constants[name] for conv in convs for name in conv.inputs[2:] if name]
    is_pointwise = a.ndim == b.ndim > 2 and {*a.shape[2:], *b.shape[2:]} == {1} and a.itemsize >= 4
    if not (is_pointwise and len(a) == len(b) >= a.shape[1] + b.shape[1]) or any(x.shape != (len(a),) for x in biases):
        return []
    merged = {"weights": np.concatenate(weights, 1), "bias": sum(biases, np.zeros(len(a), a.dtype))}
    inputs = *(graph.constant(f"{result} {name}", x) for name, x in merged.items()), *(x.inputs[0] for x in convs)
    strides = [conv.attributes.get("strides", ()) for conv in convs]
    return [node._replace(op="recognized.ConvSum", inputs=inputs, attributes={"strides": strides})]


def _add_bias(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    """In a narrow type, that saves a rounding. Gemm takes a left side of any rank here."""
    w, bias = graph.constants.get(bound["w"]), graph.constants.get(bound["bias"])
    if w is None or bias is None or w.ndim != 2 or bias.shape != w.shape[1:]:
        return []
    inputs = bound["x"], bound["w"], bound["bias"]
    return [node._replace(op="Gemm", inputs=inputs)] if graph.only_reader(bound[_PRODUCT], "Add") else []


NORMS: list[Rule] = [(("BatchNormalization", _CONV), _fold_batch_norm)]
SUMS: list[Rule] = [(("Add", _PRODUCT, "bias"), _add_bias), (("Add", _CONV, ("Conv",)), _merge_shortcut)]


class _Projection(NamedTuple):
    """`(x @ weights + bias) * factor`, which is then cut into heads."""

    result: str
    weights: Value
    bias: Value
    factor: Value


def _projection(graph: Rewriter, product: Node) -> _Projection | None:
    """One with an activation after it is better off alone, with that as its epilogue."""
    if product.op != "MatMul" or (weights := graph.constants.get(product.inputs[1])) is None or weights.ndim != 2:
        return None
    (result,), vectors = product.outputs, []
    for op, neutral in (("Add", 0), ("Mul", 1)):
        node = graph.only_reader(result, op)
        operand = next((graph.constants[x] for x in node.inputs if x in graph.constants), None) if node else None
        if node and operand is not None and operand.shape in ((), (1,), weights.shape[1:]):
            (result,) = node.outputs
        else:
            operand = np.array(neutral, weights.dtype)
        vectors.append(np.broadcast_to(operand, weights.shape[1:]))
    is_cut = all(x and x.op in ("Reshape", "recognized.Rearrange", "Attention") for x in graph.readers[result])
    return _Projection(result, weights, *vectors) if is_cut else None


def merge_projections(graph: Rewriter) -> None:
    """Attention's queries, keys and values are then views of one product."""
    found = {node.outputs: x for node in graph.network.nodes if (x := _projection(graph, node))}
    nodes, merged = [], set[str]()
    for node in graph.network.nodes:
        readers = graph.readers[node.inputs[0]] if node.outputs in found else []
        parts = [found.pop(x.outputs) for x in readers if x and x.outputs in found]
        if len({x.weights.shape[0] for x in parts}) == 1 < len(parts):
            results, *columns = zip(*parts, strict=True)
            name, (weights, bias, factor) = " and ".join(results), (np.concatenate(x, -1) for x in columns)
            steps: list[tuple[Any, ...]] = [("MatMul", {}, graph.constant(f"{name} weights", weights))]
            steps += [("Add", {}, graph.constant(f"{name} bias", bias))] if bias.any() else []
            steps += [("Mul", {}, graph.constant(f"{name} factor", factor))] if (factor != 1).any() else []
            split = {"axis": -1, "split": [x.weights.shape[1] for x in parts], "outputs": len(parts)}
            nodes += [*chained(node.inputs[:1], steps, name), Node("Split", (name,), results, split)]
            merged.update(results)
        nodes += [node] if merged.isdisjoint(node.outputs) else []
    graph.network.nodes[:] = nodes
