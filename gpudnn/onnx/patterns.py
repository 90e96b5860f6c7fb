"""Recognizes the operators that an exporter or a quantizer has taken apart.

A pattern is a name, which matches any value; a number, which matches that constant; or a tuple of an operator and the
patterns of its inputs. Nodes that a replacement leaves unused are dropped later.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import isclose, sqrt
from typing import Any

import numpy as np

from gpudnn.descriptors.types import f32
from gpudnn.onnx.reading import Network
from gpudnn.onnx.table import Node
from gpudnn.onnx.values import Value

Bound = dict[Any, str]  # the value that each name and each tuple of a pattern matched

_PHI = ("Add", ("Erf", ("Div", "x", sqrt(2))), 1)  # twice the normal distribution function
_GELUS = ("Mul", ("Mul", "x", _PHI), 0.5), ("Mul", ("Mul", "x", 0.5), _PHI), ("Mul", "x", ("Mul", _PHI, 0.5))
_MEAN = ("ReduceMean", "x")
_CENTRED = ("Sub", "x", _MEAN)
_VARIANCE = ("ReduceMean", ("Pow", _CENTRED, 2))
_LAYER_NORM = ("Div", _CENTRED, ("Sqrt", ("Add", _VARIANCE, "eps")))
_PRODUCTS = [
    ("MatMul", q, keys) for q in (("Mul", "q", "q factor"), "q") for keys in (("Mul", "keys", "k factor"), "keys")
]
_SCALED = [x for product in _PRODUCTS for x in (("Div", product, "divisor"), ("Mul", product, "factor"), product)]
_SCORES = [*_SCALED, *(("Add", scaled, "mask") for scaled in _SCALED)]
_SOURCE, _WEIGHTS = (("DequantizeLinear", name, f"{name} scale") for name in "xw")


class _Rewriter:
    def __init__(self, network: Network) -> None:
        self.constants = network.constants
        self.makers = {name: node for node in network.nodes for name in node.outputs}

    def matches(self, patterns: Sequence[Any], names: Sequence[str], bound: Bound) -> Iterator[Bound]:
        """Inputs beyond the patterns match anything."""
        if not patterns or not names:
            yield from () if patterns else [bound]
            return
        for found in self._match(patterns[0], names[0], bound):
            yield from self.matches(patterns[1:], names[1:], found)

    def _match(self, pattern: Any, name: str, bound: Bound) -> Iterator[Bound]:
        if isinstance(pattern, str):
            yield from [bound | {pattern: name}] * (bound.get(pattern, name) == name)
        elif not isinstance(pattern, tuple):
            yield from [bound] * isclose(self.number(name), pattern, rel_tol=1e-6)
        elif (node := self.makers.get(name)) and node.op == pattern[0] and bound.get(pattern, name) == name:
            for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in ("Add", "Mul"))]:
                yield from self.matches(pattern[1:], inputs, bound | {pattern: name})

    def number(self, name: str) -> float:
        """NaN unless it is a constant without axes."""
        return float(x) if (x := self.constants.get(name)) is not None and not x.ndim else np.nan

    def constant(self, name: str, value: Value) -> str:
        self.constants[name] = value
        return name

    def _axes(self, name: str) -> Any:
        """Of a reduction that keeps them, if they are known."""
        node = self.makers[name]
        axes = self.constants.get(node.inputs[1]) if node.inputs[1:] else node.attributes.get("axes")
        return None if axes is None or not node.attributes.get("keepdims", 1) else tuple(map(int, axes))

    def gelu(self, node: Node, bound: Bound) -> list[Node]:
        return [node._replace(op="Gelu", inputs=(bound["x"],))]

    def layer_norm(self, node: Node, bound: Bound) -> list[Node]:
        axes, eps = self._axes(bound[_MEAN]), self.number(bound["eps"])
        if not (axes and axes == self._axes(bound[_VARIANCE]) and eps >= 0):
            return []
        attributes = {"axes": axes, "epsilon": eps, "outputs": 1}
        return [node._replace(op="LayerNormalization", inputs=(bound["x"], ""), attributes=attributes)]

    def attention(self, node: Node, bound: Bound) -> list[Node]:
        factor, divisor = (self.number(bound[name]) if name in bound else 1 for name in ("factor", "divisor"))
        softmax = self.makers[node.inputs[0]].attributes
        if not divisor or not np.isfinite(factor / divisor):
            return []
        inputs = tuple(bound.get(name, "") for name in ("q", "q factor", "keys", "k factor", "v", "mask"))
        return [
            node._replace(op="recognized.Attention", inputs=inputs, attributes={"scale": factor / divisor, **softmax})
        ]

    def integer_product(self, node: Node, bound: Bound) -> list[Node]:
        """A product of dequantized bytes is their exact product, scaled. That needs a scale for each sum."""
        source, weights = (self.makers[bound[x]] for x in (_SOURCE, _WEIGHTS))
        x_scale, w, w_scale = (self.constants.get(bound[name]) for name in ("x scale", "w", "w scale"))
        if x_scale is None or w is None or w_scale is None or x_scale.size != 1 or w_scale.ndim > 1 or w.ndim < 2:
            return []
        options, is_conv = node.attributes, node.op == "Conv"
        channel_axis = 0 if is_conv or options.get("transB") else w.ndim - 1
        is_per_sum = w_scale.size == 1 or weights.attributes.get("axis", 1) % w.ndim == channel_axis
        is_plain = not options.get("transA") and options.get("alpha", 1) == options.get("beta", 1) == 1
        is_f32 = all(x.attributes.get("output_dtype") in (None, f32) for x in (source, weights))
        if not (is_per_sum and is_plain and is_f32 and w.itemsize == 1 and x_scale.dtype == w_scale.dtype == "f4"):
            return []
        (result,), bias = node.outputs, "".join(node.inputs[2:])
        shape = (-1, *[1] * (w.ndim - 2) * is_conv)
        w_name = self.constant(f"{result} weights", w.T if options.get("transB") else w)
        factors = bound["x"], w_name, *("".join(x.inputs[2:]) for x in (source, weights))
        steps: list[tuple[str, tuple[str, ...], Mapping[str, Any]]] = [
            ("ConvInteger", factors, options) if is_conv else ("MatMulInteger", factors, {}),
            ("Cast", (), {"to": f32}),
            ("Mul", (self.constant(f"{result} scale", (x_scale * w_scale).reshape(shape)),), {}),
        ]
        nodes = []
        if bias and is_conv:
            inputs = bias, self.constant(f"{result} shape", np.array(shape))
            nodes.append(Node("Reshape", inputs, (bias := f"{result} bias",), {}))
        steps += [("Add", (bias,), {})] if bias else []
        names = [*(f"{result} step {i}" for i in range(len(steps) - 1)), result]
        for i, (op, operands, attributes) in enumerate(steps):
            nodes.append(Node(op, (*names[:i][-1:], *operands), (names[i],), attributes, node.name))
        return nodes


_RULES: list[tuple[Any, Callable[[_Rewriter, Node, Bound], list[Node]]]] = [
    *((pattern, _Rewriter.gelu) for pattern in _GELUS),
    (_LAYER_NORM, _Rewriter.layer_norm),
    *((("MatMul", ("Softmax", scores), "v"), _Rewriter.attention) for scores in _SCORES),
    *(((op, _SOURCE, _WEIGHTS), _Rewriter.integer_product) for op in ("Conv", "MatMul", "Gemm")),
]


def recognize(network: Network) -> None:
    rewriter = _Rewriter(network)

    def replacement(node: Node) -> list[Node]:
        found = (
            replace(rewriter, node, bound)
            for pattern, replace in _RULES
            if pattern[0] == node.op
            for bound in rewriter.matches([pattern], node.outputs, {})
        )
        return next(filter(None, found), [node])

    network.nodes[:] = [new for node in network.nodes for new in replacement(node)]
