"""`Expression`: elementwise arithmetic on any number of tensors and scalars, as a DAG.

Post-ops, scales, quantization, custom ops and fused array code all lower to it. A kernel runs one as its epilogue, or
as the prologue of a reduction.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from gpudnn.descriptors.numbers import Number
from gpudnn.descriptors.types import DataType

LEAVES = ("tensor", "scalar", "constant", "computed")


class Node(NamedTuple):
    """An op of the op table, applied to earlier nodes that are first converted to `dtype`; or one of the `LEAVES`.

    A tensor or a scalar has its position among the expression's as `leaf`, and a constant its `repr`, which tells
    -0.0 from 0.0. "computed" is the kernel's own result, with its position as text if there are several. A node has no
    `dtype` until the types of its inputs are known.
    """

    op: str
    dtype: DataType | None
    operands: tuple[int, ...] = ()
    leaf: int | str | None = None

    @property
    def number(self) -> Number:
        """Of a constant."""
        assert isinstance(self.leaf, str)
        return int(self.leaf) if self.leaf.lstrip("-").isdecimal() else float(self.leaf)

    def among(self, computed: Any) -> Any:
        """Of a "computed" leaf: the kernel's result, or its own among several."""
        return computed if self.leaf is None else computed[int(self.leaf)]


@dataclass(frozen=True)
class Expression:
    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        def spelt(node: Node) -> str:
            inside = ",".join(f"%{operand}" for operand in node.operands) if node.leaf is None else node.leaf
            return f"{node.op}{f'.{node.dtype}' if node.dtype else ''}({inside})"

        return f"<{' '.join(map(spelt, self.nodes))} -> {','.join(f'%{result}' for result in self.results)}>"

    @property
    def steps(self) -> tuple[Node, ...]:
        """The nodes that compute something."""
        return tuple(node for node in self.nodes if node.op not in LEAVES)

    @property
    def dtypes(self) -> set[DataType | None]:
        return {node.dtype for node in self.nodes}

    @property
    def tensors(self) -> list[int]:
        """The positions of those that it reads."""
        return [int(node.leaf or 0) for node in self.nodes if node.op == "tensor"]

    @property
    def computed(self) -> list[int]:
        """The positions of the kernel's results that it uses."""
        return [int(node.leaf or 0) for node in self.nodes if node.op == "computed"]

    def only(self, *positions: int) -> Expression:
        """With these of its results, and the nodes that they need. Its leaves keep their positions."""
        return Expression(*_needed(self.nodes, [self.results[position] for position in positions]))

    def evaluate(self, visit: Callable[[Node, list[Any]], Any]) -> list[Any]:
        """The results, where `visit` gives a node's value from those of its operands."""
        values: list[Any] = []
        for node in self.nodes:
            values.append(visit(node, [values[operand] for operand in node.operands]))
        return [values[result] for result in self.results]


def _needed(nodes: Sequence[Any], results: Sequence[int]) -> tuple[tuple[Node, ...], tuple[int, ...]]:
    """The nodes that lead to the results, and the results, numbered anew."""
    needed = set(results)
    for number in range(max(results), -1, -1):
        needed.update(nodes[number][2] if number in needed else ())
    renumbered = {old: new for new, old in enumerate(sorted(needed))}.__getitem__
    kept = map(nodes.__getitem__, sorted(needed))
    found = tuple(Node(op, dtype, tuple(map(renumbered, operands)), leaf) for op, dtype, operands, leaf in kept)
    return found, tuple(map(renumbered, results))


# The expressions that do nothing to a kernel's result, and to a tensor.
COMPUTED = Expression((Node("computed", None),), (0,))
COPY = Expression((Node("tensor", None, (), 0),), (0,))


class Built(NamedTuple):
    """An expression, and what its tensor and scalar leaves stand for."""

    expression: Expression
    tensors: tuple[Any, ...] = ()
    scalars: tuple[Any, ...] = ()


class Builder:
    """Makes an expression, node by node. A repeat is the same node, and `finish` drops those that no result needs."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}
        self._nodes: list[Any] = []  # as `Node`s, but a tensor's or a scalar's leaf is the thing itself

    def _add(self, op: str, dtype: DataType | None, operands: tuple[int, ...] = (), leaf: Any = None) -> int:
        node = op, dtype, operands, leaf
        if node not in self._numbers:
            self._numbers[node] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[node]

    def apply(self, op: str, dtype: DataType | None, *operands: int) -> int:
        return self._add(op, dtype, operands)

    def tensor(self, tensor: Hashable) -> int:
        return self._add("tensor", None, (), tensor)

    def scalar(self, scalar: Hashable) -> int:
        return self._add("scalar", None, (), scalar)

    def constant(self, number: Number, dtype: DataType | None = None) -> int:
        """Without a type, an op gets it as a Python number."""
        return self._add("constant", dtype, (), repr(number + 0 if isinstance(number, int) else number))

    def computed(self, position: int | None = None) -> int:
        return self._add("computed", None, (), None if position is None else str(position))

    def splice(
        self, expression: Expression, tensors: Sequence[int], scalars: Sequence[int] = (), computed: Any = None
    ) -> list[int]:
        """The results of another expression, whose leaves are these nodes."""

        def visit(node: Node, operands: list[int]) -> int:
            if isinstance(node.leaf, int):
                return (tensors if node.op == "tensor" else scalars)[node.leaf]
            if node.op == "computed" and computed is not None:
                return int(node.among(computed))
            return self._add(node.op, node.dtype, tuple(operands), node.leaf)

        return expression.evaluate(visit)

    def include(self, built: Built, computed: int | None = None) -> list[int]:
        """The same, with the leaves that it has."""
        leaves = [*map(self.tensor, built.tensors)], [*map(self.scalar, built.scalars)]
        return self.splice(built.expression, *leaves, computed)

    def finish(self, *results: int) -> Built:
        needed, results = _needed(self._nodes, results)
        nodes, leaves = [], dict[str, list[Any]](tensor=[], scalar=[])
        for node in needed:
            if node.op in leaves:
                leaves[node.op].append(node.leaf)
                node = node._replace(leaf=len(leaves[node.op]) - 1)
            nodes.append(node)
        expression = Expression(tuple(nodes), results)
        return Built(expression, tuple(leaves["tensor"]), tuple(leaves["scalar"]))
