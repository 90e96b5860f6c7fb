"""The table of operators, and `Node`, which is a use of one.

An operator is a function. A node's inputs are its positional arguments, and attributes are keywords, so one parameter
serves an attribute that a later opset made an input. It may also ask for `opset`, and for the number of `outputs`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from inspect import Parameter, signature
from itertools import chain, repeat
from sys import maxsize
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from gpudnn.onnx.values import Value

F = TypeVar("F", bound=Callable[..., Any])
# "device" operators only record. Those that "fold" compute on the host if their inputs are known, "shape" operators
# need no values at all, and "host" operators always need them.
Kind = Literal["device", "fold", "shape", "host"]


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    kind: Kind
    static: tuple[str, ...]  # the parameters that shape the graph, as Python numbers and lists unless they are `Value`s
    only: Mapping[str, Any]  # attributes that it takes with this value alone, and perhaps the most `outputs`

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        return signature(self.function).parameters

    @cached_property
    def most_inputs(self) -> int:
        kinds = [x.kind for x in self.parameters.values()]
        return maxsize if Parameter.VAR_POSITIONAL in kinds else kinds.count(Parameter.POSITIONAL_OR_KEYWORD)

    def takes(self, attribute: str) -> bool:
        return any(name == attribute or x.kind is x.VAR_KEYWORD for name, x in self.parameters.items())


OPERATORS: dict[str, Operator] = {}


def operator(name: str, kind: Kind = "device", static: str = "", **only: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS[name] = Operator(function, kind, tuple(static.split()), only)
        return function

    return register


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]  # with "" for one that is left out
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    name: str = ""

    @property
    def operator(self) -> Operator:
        return OPERATORS[self.op]

    @property
    def static_inputs(self) -> set[str]:
        names = [name for name, x in self.operator.parameters.items() if x.kind is not x.KEYWORD_ONLY]
        pairs = zip(self.inputs, chain(names, repeat(names[-1] if names else "")), strict=False)
        return {name for name, parameter in pairs if name and parameter in self.operator.static}

    def run(self, values: MutableMapping[str, Value]) -> None:
        """Add its outputs to `values`."""
        inputs: list[Any] = [values[name] if name else None for name in self.inputs]
        for position, (name, parameter) in enumerate([*self.operator.parameters.items()][: len(inputs)]):
            if name in self.operator.static and parameter.annotation != "Value" and inputs[position] is not None:
                inputs[position] = inputs[position].tolist()
        try:
            with np.errstate(all="ignore"):
                results = self.operator.function(*inputs, **self.attributes)
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            kind = IndexError if isinstance(error, IndexError) else ValueError
            shapes = ", ".join(str(values[name].shape) for name in self.inputs if name)
            raise kind(f"{self.op} node {self.name or self.outputs[0]!r}, with inputs {shapes}: {error}") from error
        results = results if isinstance(results, tuple | list) else [results]
        for name, x in zip(self.outputs, results, strict=False):
            values[name] = np.empty(x.shape, x.dtype) if not x.size else np.asarray(x) if np.isscalar(x) else x
