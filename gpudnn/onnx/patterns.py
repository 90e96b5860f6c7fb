"""Recognizes the activations, norms and attention that an exporter has taken apart."""

from __future__ import annotations

from math import pi, sqrt
from typing import Any

import numpy as np

from gpudnn.onnx.rewriting import Bound, Rewriter, Rule
from gpudnn.onnx.table import Node

_CUBES = ("Pow", "x", 3), ("Mul", "x", ("Mul", "x", "x"))
_TWICE_PHI: dict[str, list[Any]] = {  # the normal distribution function, by GELU's attribute `approximate`
    "none": [("Add", ("Erf", x), 1) for x in (("Div", "x", sqrt(2)), ("Mul", "x", sqrt(0.5)))],
    "tanh": [("Add", ("Tanh", ("Mul", ("Add", "x", ("Mul", x, 0.044715)), sqrt(2 / pi))), 1) for x in _CUBES],
}
_MEAN = ("ReduceMean", "x")
_CENTRED = ("Sub", "x", _MEAN)
_VARIANCE, _MEAN_SQUARE = (("ReduceMean", ("Pow", x, 2)) for x in (_CENTRED, "x"))
_SOFTMAX = ("Softmax", "scores")
_GUARDED = ("Where", ("IsNaN", _SOFTMAX), "zero", _SOFTMAX)
_CAST = ("Cast", _SOFTMAX)
_AFTER_SOFTMAX = _GUARDED[1], _GUARDED, _CAST, ("Cast", _CAST)
_MOST_STEPS = 5  # between attention's first product and its softmax


def _halved(phi: Any) -> list[Any]:
    return [("Mul", ("Mul", "x", phi), 0.5), ("Mul", ("Mul", "x", 0.5), phi), ("Mul", "x", ("Mul", phi, 0.5))]


def _over_root(x: Any, mean: Any) -> list[Any]:
    root = ("Sqrt", ("Add", mean, "eps"))
    return [("Div", x, root), ("Mul", x, ("Div", 1, root)), ("Mul", x, ("Reciprocal", root))]


def _activation(pattern: Any, op: str, **attributes: Any) -> Rule:
    return pattern, lambda _, node, bound: [node._replace(op=op, inputs=(bound["x"],), attributes=attributes)]


def _axes(graph: Rewriter, name: str) -> tuple[int, ...]:
    """Of a reduction that keeps them, if they are known."""
    node = graph.makers[name]
    axes = graph.constants.get(node.inputs[1]) if node.inputs[1:] else node.attributes.get("axes")
    return () if axes is None or not node.attributes.get("keepdims", 1) else tuple(map(int, axes))


def _norm(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    axes, *others = {_axes(graph, bound[x]) for x in (_MEAN, _VARIANCE, _MEAN_SQUARE) if x in bound}
    if not (axes and not others and (eps := graph.number(bound["eps"])) >= 0):
        return []
    op, more = ("LayerNormalization", {"outputs": 1}) if _MEAN in bound else ("RMSNormalization", {})
    return [node._replace(op=op, inputs=(bound["x"], ""), attributes={"axes": axes, "epsilon": eps, **more})]


def _rearrange(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    earlier = graph.makers[node.inputs[0]]
    steps, inputs = (*earlier.attributes.get("steps", [earlier]), node), (*earlier.inputs, *node.inputs[1:])
    return [node._replace(op="recognized.Rearrange", inputs=inputs, attributes={"steps": steps})]


def _from_product(graph: Rewriter, name: str, most: int = _MOST_STEPS) -> list[Node]:
    """The matrix product that a value comes from, and the steps that scale and mask it on the way."""
    if product := graph.maker(name, "MatMul"):
        return [product]
    if not (most and (node := graph.maker(name, "Add", "Mul", "Div", "Where", "Cast"))):
        return []
    sources = {"Div": node.inputs[:1], "Where": node.inputs[1:]}.get(node.op, node.inputs)
    chains = (_from_product(graph, x, most - 1) for x in sources if len(graph.readers[x]) == 1)
    return next(([*chain, node] for chain in chains if chain), [])


def _attention(graph: Rewriter, node: Node, bound: Bound) -> list[Node]:
    is_zero = "zero" not in bound or graph.constants.get(bound["zero"], np.ones(())).tolist() in (0, [0])
    if not (is_zero and (chain := _from_product(graph, bound["scores"]))):
        return []
    scalings = [x for name in chain[0].inputs if (x := graph.maker(name, "Mul", "Div"))]
    after = [graph.makers[bound[x]] for x in _AFTER_SOFTMAX if x in bound]
    parts = scalings, chain[:1], chain[1:], [graph.makers[bound[_SOFTMAX]]], after, [node]
    nodes = [x for part in parts for x in part]
    names = tuple(sorted({name for x in nodes for name in x.inputs}.difference(*(x.outputs for x in nodes))))
    if bound["v"] not in names or any(name not in names for x in scalings for name in x.inputs):
        return []
    return [node._replace(op="recognized.Attention", inputs=names, attributes={"names": names, "parts": parts})]


RULES: list[Rule] = [
    *(
        _activation(x, "Gelu", approximate=way)
        for way, phis in _TWICE_PHI.items()
        for phi in phis
        for x in _halved(phi)
    ),
    _activation(("Mul", "x", ("Sigmoid", "x")), "Swish"),
    *((x, _norm) for x in (*_over_root(_CENTRED, _VARIANCE), *_over_root("x", _MEAN_SQUARE))),
    (("Transpose", ("Reshape",)), _rearrange),
    *(((op, ("recognized.Rearrange",)), _rearrange) for op in ("Reshape", "Transpose")),
    *((("MatMul", weights, "v"), _attention) for weights in (_SOFTMAX, *_AFTER_SOFTMAX[1:])),
]
