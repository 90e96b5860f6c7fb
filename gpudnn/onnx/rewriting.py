"""Finds patterns in a network, and replaces them.

A pattern is a name, which matches any value; a number, which matches that constant; or a tuple of an operator and the
patterns of its inputs. Nodes that a replacement leaves unused are dropped later.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import isclose
from typing import Any

import numpy as np

from gpudnn.onnx.reading import Network
from gpudnn.onnx.table import Node
from gpudnn.onnx.values import Value

Bound = dict[Any, str]  # the value that each name and each tuple of a pattern matched
# A pattern, and what gives the nodes that replace its last one. No nodes means that it does not apply after all.
Rule = tuple[Any, Callable[["Rewriter", Node, Bound], list[Node]]]


class Rewriter:
    def __init__(self, network: Network) -> None:
        self.network, self.constants = network, network.constants
        self.makers = {name: node for node in network.nodes for name in node.outputs}
        self.readers: dict[str, list[Node | None]] = defaultdict(list)  # of the values; None is the caller
        for node in (x for x in network.nodes if x.operator.kind != "shape"):
            for name in node.inputs:
                self.readers[name].append(node)
        for port in network.outputs:
            self.readers[port.name].append(None)

    def rewrite(self, rules: Sequence[Rule]) -> None:
        """In the order of the nodes, by the first rule that applies. New nodes are rewritten too."""

        def replaced(node: Node) -> list[Node]:
            self.makers.update(dict.fromkeys(node.outputs, node))
            found = (
                replace(self, node, bound)
                for pattern, replace in rules
                if pattern[0] == node.op
                for bound in self._matches([pattern], node.outputs, {})
            )
            return [x for new in next(filter(None, found), ()) for x in replaced(new)] or [node]

        self.network.nodes[:] = [new for node in self.network.nodes for new in replaced(node)]

    def _matches(self, patterns: Sequence[Any], names: Sequence[str], bound: Bound) -> Iterator[Bound]:
        """Inputs beyond the patterns match anything."""
        if not patterns or not names:
            yield from () if patterns else [bound]
            return
        for found in self._match(patterns[0], names[0], bound):
            yield from self._matches(patterns[1:], names[1:], found)

    def _match(self, pattern: Any, name: str, bound: Bound) -> Iterator[Bound]:
        if isinstance(pattern, str):
            yield from [bound | {pattern: name}] * (bound.get(pattern, name) == name)
        elif not isinstance(pattern, tuple):
            yield from [bound] * isclose(self.number(name), pattern, rel_tol=1e-6)
        elif (node := self.maker(name, pattern[0])) and bound.get(pattern, name) == name:
            for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in ("Add", "Mul"))]:
                yield from self._matches(pattern[1:], inputs, bound | {pattern: name})

    def maker(self, name: str, *ops: str) -> Node | None:
        """The node that computes a value, if it is one of these."""
        return node if (node := self.makers.get(name)) and node.op in ops else None

    def only_reader(self, name: str, *ops: str) -> Node | None:
        node, *others = self.readers[name] or [None]
        return node if node and not others and node.op in ops else None

    def number(self, name: str) -> float:
        """NaN unless it is a constant without axes."""
        return float(x) if (x := self.constants.get(name)) is not None and not x.ndim else np.nan

    def constant(self, name: str, value: Value) -> str:
        self.constants[name] = np.asarray(value)
        return name


def chained(first: Sequence[str], steps: Sequence[tuple[Any, ...]], result: str) -> list[Node]:
    """Each step is an operator, its attributes and its further inputs. It takes the result of the one before."""
    nodes: list[Node] = []
    for number, (op, attributes, *inputs) in enumerate(steps, 1):
        output = result if number == len(steps) else f"{result} step {number}"
        nodes.append(Node(op, (*(nodes[-1].outputs if nodes else first), *inputs), (output,), attributes))
    return nodes
