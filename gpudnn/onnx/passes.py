"""What is done to a network once, at load, whatever the sizes of its inputs."""

from __future__ import annotations

from gpudnn.onnx.patterns import recognize
from gpudnn.onnx.reading import Network


def simplify(network: Network) -> None:
    _drop_unused(network)
    _fold_constants(network, but="DequantizeLinear")
    recognize(network)
    _drop_unused(network)
    _fold_constants(network)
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


def _drop_unused(network: Network) -> None:
    used, nodes = {x.name for x in network.outputs}, []
    for node in reversed(network.nodes):
        if used.intersection(filter(None, node.outputs)):
            used.update(node.inputs)
            nodes.append(node)
    network.nodes[:] = nodes[::-1]
    for name in network.constants.keys() - used:
        del network.constants[name]
