"""Divides a network into stages that can each be captured. Most networks are one.

A stage ends where the host needs a value that the device computes: for a size, or for an operator of its own. Once
sizes depend on values, as a detector's do, each input would need new captures. So the host then keeps all that it can.
"""

from __future__ import annotations

import threading
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpudnn.api.capture import Captured
from gpudnn.api.functions import reorder
from gpudnn.descriptors.types import DataType
from gpudnn.onnx.reading import Network
from gpudnn.onnx.table import Node, operator
from gpudnn.onnx.values import SETTINGS, Settings, Value, cast, contiguous, is_known
from gpudnn.runtime.arrays import Guard, guard_for, inspect, to_numpy
from gpudnn.runtime.engine import Data
from gpudnn.runtime.observers import IS_COMPARING, setting

_MOST_CAPTURES, _MOST_BYTES = 16, 2 << 30  # of a stage; each has its own temporaries
_SELECTIONS = ("NonZero", "Compress", "NonMaxSuppression")  # whose sizes depend on values


def _are_too_many(captures: Collection[Captured]) -> bool:
    return len(captures) > _MOST_CAPTURES or sum(x.nbytes for x in captures) > _MOST_BYTES


@dataclass
class Stage:
    constants: Mapping[str, Value]
    settings: Settings
    is_on_host: bool = False
    nodes: list[Node] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: dict[str, DataType | None] = field(default_factory=dict)  # with the types of the model's own
    static: set[str] = field(default_factory=set)  # the inputs that it is captured for each value of
    captures: dict[Any, Captured] = field(default_factory=dict)  # the most recently used is last
    latest: Captured | None = None
    is_whole: bool = False  # whether it is the whole model
    bound: tuple[Captured, list[tuple[type, Guard | None]]] | None = None  # the latest call of such a one
    lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, arrays: Sequence[Any], leader: Data) -> Sequence[Any]:
        """The outputs, as arrays like the `leader`."""
        if self.is_on_host:
            results = self._run(dict(zip(self.inputs, map(to_numpy, arrays), strict=True)))
            return [leader.library.upload(leader.engine, np.asarray(x, order="C")) for x in results]
        known = {name: to_numpy(x) for name, x in zip(self.inputs, arrays, strict=True) if name in self.static}
        arrays = arrays or [leader.library.upload(leader.engine, np.zeros(1, np.float32))]
        types = [(desc.shape, desc.dtype) for desc in (inspect(x).desc for x in arrays)]
        key = leader.engine, leader.library, *types, *(x.tobytes() for x in known.values())
        with self.lock, setting(IS_COMPARING, False):
            captured = self.captures.pop(key, None) or Captured(
                lambda *lazies: self._record(lazies, known), tuple(map(self._converted, arrays)), leader.engine
            )
            self.latest = self.captures[key] = captured
            while len(self.captures) > 2 and _are_too_many(self.captures.values()):
                del self.captures[next(iter(self.captures))]
            if self.is_whole:
                self.bound = captured, [(type(x), guard_for(x, inspect(x), False)) for x in arrays]
        return captured.call_unchecked(arrays)  # type: ignore[no-any-return]

    def take_whole(self, network: Network) -> None:
        """If one capture can stand for the network, give it the network's order of inputs and outputs."""
        inputs, outputs = ([x.name for x in ports] for ports in (network.inputs, network.outputs))
        is_same = (sorted(inputs), sorted(outputs)) == (sorted(self.inputs), sorted(self.outputs))
        if is_same and inputs and not (self.is_on_host or self.static):
            self.inputs, self.outputs, self.is_whole = inputs, {name: self.outputs[name] for name in outputs}, True

    def repeat(self, arrays: Sequence[Any]) -> tuple[Any, ...] | None:
        """The outputs, if the arrays are like those of the latest call, which has checked all else."""
        if (bound := self.bound) is None or len(arrays) != len(bound[1]):
            return None
        for x, (kind, guard) in zip(arrays, bound[1], strict=True):
            if type(x) is not kind or guard is None or guard(x) is None:
                return None
        return bound[0].call_unchecked(arrays)  # type: ignore[no-any-return]

    def _converted(self, x: Any) -> Any:
        """In the type that the model computes in. A call then converts its input as it copies that in."""
        dtype = inspect(x).desc.dtype
        return x if self.settings.converted(dtype) is dtype else reorder(x, dtype=self.settings.converted(dtype))

    def _record(self, arrays: Sequence[Value], known: Mapping[str, Value]) -> list[Value]:
        values = dict(known)
        with setting(SETTINGS, replace(self.settings, constants={})):
            for name, x in zip(self.inputs, arrays, strict=False):
                if name not in known:
                    values[name] = x if x.size else np.empty(x.shape, x.dtype)
            results = self._run(values)
            return [contiguous(x) if is_known(x) or not inspect(x).desc.is_c_contiguous else x for x in results]

    def _run(self, given: dict[str, Value]) -> list[Value]:
        values = ChainMap(given, self.constants)  # type: ignore[arg-type]
        for node in self.nodes:
            node.run(values)
        return [cast(values[name], dtype) if dtype else values[name] for name, dtype in self.outputs.items()]


def run_stages(stages: Sequence[Stage], values: dict[str, Any], leader: Data) -> None:
    """Add their outputs to `values`."""
    for stage in stages:
        values.update(zip(stage.outputs, stage([values[name] for name in stage.inputs], leader), strict=True))


@operator("If")
def choose_branch(condition: Value, *outer: Value, then_branch: Any, else_branch: Any) -> Any:
    return then_branch if condition.item() else else_branch


class Choice(Stage):
    """An `If` node. It waits for the condition, and runs the stages of one branch."""

    def __init__(self, node: Node, constants: Mapping[str, Value], settings: Settings, sizes_vary: bool) -> None:
        super().__init__(constants, settings, is_on_host=True)
        self._branches = {
            name: (divide(x, settings, is_branch=True, sizes_vary=sizes_vary), [port.name for port in x.outputs])
            for name, x in node.attributes.items()
        }

    def __call__(self, arrays: Sequence[Any], leader: Data) -> Sequence[Any]:
        (node,), values = self.nodes, dict(zip(self.inputs, arrays, strict=True))
        condition = to_numpy(values[name]) if (name := node.inputs[0]) in values else self.constants[name]
        stages, names = choose_branch(condition, **self._branches)
        run_stages(stages, values, leader)
        results = {own: values[name] for own, name in zip(node.outputs, names, strict=True)}
        types = self.outputs.items()
        return [reorder(results[name], dtype=dtype) if dtype else results[name] for name, dtype in types]


def divide(network: Network, settings: Settings, is_branch: bool = False, sizes_vary: bool = False) -> list[Stage]:
    constants = network.constants
    stages, known, made = [Stage(constants, settings, sizes_vary)], set(constants), set[str]()
    for node in network.nodes:
        kind, inputs = node.operator.kind, {*node.inputs} - {""}
        is_on_host = kind == "host" and not inputs <= known
        sizes_vary |= is_on_host and node.op in _SELECTIONS
        is_on_host |= sizes_vary and kind != "device" and stages[-1].is_on_host
        if node.op == "If":
            stages.append(Choice(node, constants, settings, sizes_vary))
            is_on_host, made = True, set()
        elif (
            isinstance(stages[-1], Choice)
            or is_on_host != stages[-1].is_on_host
            or (not is_on_host and (node.static_inputs - known) & made)
        ):
            stages.append(Stage(constants, settings, is_on_host))
            made = set()
        stage = stages[-1]
        stage.nodes.append(node)
        stage.inputs += sorted(inputs - made - constants.keys() - {*stage.inputs})
        if not is_on_host:
            known |= node.static_inputs
            stage.static |= (inputs & known) - made
            known.update(node.outputs if kind == "shape" or (kind != "device" and inputs <= known) else ())
        made.update(node.outputs)

    results = {x.name: None if is_branch else x.dtype for x in network.outputs}
    # Some stage must copy an output that no node makes.
    computed = {name for node in network.nodes for name in node.outputs}
    copier = Stage(constants, settings, outputs={name: x for name, x in results.items() if name not in computed})
    copier.inputs = [name for name in copier.outputs if name not in constants]
    needed: dict[str, DataType | None] = {name: None for stage in stages for name in stage.inputs}
    needed |= results
    for stage in stages:
        stage.outputs = {name: needed[name] for node in stage.nodes for name in node.outputs if name in needed}
    stages = [stage for stage in (*stages, copier) if stage.outputs]
    if len(stages) == 1 and not is_branch:
        stages[0].take_whole(network)
    return stages
