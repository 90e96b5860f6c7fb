"""What is done to a network once, at load, whatever the sizes of its inputs."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.onnx import patterns, qdq, weights
from gpudnn.onnx.reading import Network
from gpudnn.onnx.rewriting import Rewriter

_MOST_COMPARED = 64  # elements of a constant that may be found equal to another


def simplify(network: Network) -> None:
    _drop_unused(network)
    _fold_constants(network, but="DequantizeLinear")
    for rules in (qdq.PRODUCTS, [*patterns.RULES, *weights.NORMS, *qdq.RESULTS]):
        _merge_repeats(network)
        Rewriter(network).rewrite(rules)
        _drop_unused(network)
        _fold_constants(network)
    weights.merge_projections(Rewriter(network))
    _drop_unused(network)
    Rewriter(network).rewrite(weights.SUMS)
    for branch in (x for node in network.nodes for x in node.attributes.values() if isinstance(x, Network)):
        branch.constants.update({name: network.constants[name] for name in branch.outer_names & {*network.constants}})
        simplify(branch)
    _drop_unused(network)


def _fold_constants(network: Network, but: str = "") -> None:
    constants, nodes = network.constants, []
    for node in network.nodes:
        if node.op != but and node.operator.kind != "device" and all(name in constants for name in node.inputs if name):
            node.run(constants)
        else:
            nodes.append(node)
    network.nodes[:] = nodes


def _spelt(attributes: Any) -> str:
    """With every digit of a tensor among them, which NumPy would otherwise round."""
    with np.printoptions(floatmode="unique"):
        return repr(attributes)


def _merge_repeats(network: Network) -> None:
    """Nodes read the first of equal values. A branch names its inputs itself, so it keeps them."""
    first: dict[Any, Any] = {}
    small = ((name, x) for name, x in network.constants.items() if x.size <= _MOST_COMPARED)
    same = {name: first.setdefault((x.dtype, x.shape, x.tobytes()), name) for name, x in small}
    for number, node in enumerate(network.nodes):
        if node.op != "If":
            network.nodes[number] = node = node._replace(inputs=tuple(same.get(x, x) for x in node.inputs))
            key = node.op, node.inputs, _spelt(node.attributes), tuple(map(bool, node.outputs))
            outputs = node.inputs if node.op == "Identity" else first.setdefault(key, node.outputs)
            same.update(zip(node.outputs, outputs, strict=True))
    _drop_unused(network)


def _drop_unused(network: Network) -> None:
    used, nodes = {x.name for x in network.outputs}, []
    for node in reversed(network.nodes):
        if used.intersection(filter(None, node.outputs)):
            used.update(node.inputs)
            nodes.append(node)
    network.nodes[:] = nodes[::-1]
    for name in network.constants.keys() - used:
        del network.constants[name]
