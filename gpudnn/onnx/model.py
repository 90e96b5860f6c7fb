"""`Model`: a loaded network, which is captured for each set of input shapes that it meets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpudnn.api.functions import Array
from gpudnn.descriptors.types import as_type, bf16, f16, f32, f64
from gpudnn.onnx.passes import simplify
from gpudnn.onnx.reading import Port, read
from gpudnn.onnx.stages import divide, run_stages
from gpudnn.onnx.values import SETTINGS, Settings
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import inspect, to_numpy
from gpudnn.runtime.engine import Data, Engine
from gpudnn.runtime.observers import RECORDER, setting
from gpudnn.runtime.untraced import untraced


class Model:
    """Call it with arrays, by position or by name. `inputs` and `outputs` hold the names, types and shapes."""

    @untraced
    def __init__(self, source: Any, engine: Any = None, *, dtype: Any = None, math: str = "strict") -> None:
        if math not in ("strict", "fast"):
            raise ValueError(f"math must be 'strict' or 'fast', got {math!r}")
        if dtype is not None and as_type(dtype) not in (f16, bf16, f32, f64):
            raise ValueError(f"dtype must be f16, bf16, f32 or f64, got {dtype}")
        self.engine = None if engine is None else Engine(engine)
        self._settings = settings = Settings(None if dtype is None else as_type(dtype), math)
        network = read(source)
        with setting(SETTINGS, settings):
            simplify(network)
        settings.weights = {id(x): x for x in network.constants.values()}
        self.inputs, self.outputs, self._stages = network.inputs, network.outputs, divide(network, settings)
        self._names = [x.name for x in self.inputs]

    def __repr__(self) -> str:
        return f"<Model {', '.join(map(str, self.inputs))} -> {', '.join(map(str, self.outputs))}>"

    @untraced
    def __call__(self, /, *arrays: Array, **named: Array) -> tuple[Array, ...]:
        """The outputs, as new arrays of the same kind as the inputs."""
        if (recorder := RECORDER.get()) is not None:
            return recorder.eagerly("an ONNX model", self, *arrays, **named)  # type: ignore[no-any-return]
        if self._stages and len(arrays) + len(named) == len(self._names):
            given = (*arrays, *map(named.get, self._names[len(arrays) :])) if named else arrays
            if (results := self._stages[0].repeat(given)) is not None:
                return results
        values = self._bind(arrays, named)
        leader = inspect(next(iter(values.values()), np.empty(0)))
        is_moved = self.engine is not None and self.engine.memory != leader.engine.memory
        if self.engine is not None and is_moved:
            if not all(isinstance(x, np.ndarray) for x in values.values()):
                raise TypeError(f"the model is on {self.engine}, but its inputs are on {leader.engine}; move them")
            values = {name: self.engine.array(x) for name, x in values.items()}
            leader = inspect(self.engine.array(np.empty(1, np.uint8)))
        if self.engine is not None and self.engine.name == "host":  # whose arrays do not tell its threads
            leader = leader._replace(engine=self.engine)
        run_stages(self._stages, values, leader)
        return tuple(to_numpy(values[x.name]) if is_moved else values[x.name] for x in self.outputs)

    def _bind(self, arrays: Sequence[Array], named: Mapping[str, Array]) -> dict[str, Array]:
        names = self._names
        if len(arrays) > len(names) or named.keys() != {*names[len(arrays) :]}:
            raise TypeError(f"the model takes {names}, but got {len(arrays)} by position and {[*named]} by name")
        given = dict(zip(names, arrays, strict=False)) | dict(named)
        values = {name: np.asarray(x) if isinstance(x := given[name], np.generic) else x for name in names}
        found = [*map(inspect, values.values())]
        for port, data in zip(self.inputs, found, strict=True):
            self._check(port, data)
            if data.engine.memory != found[0].engine.memory:
                raise TypeError(
                    f"{names[0]} is on {found[0].engine} and {port.name} on {data.engine}; move them to one"
                )
        return values

    def _check(self, port: Port, data: Data) -> None:
        shape, dtype = data.desc.shape, data.desc.dtype
        if dtype not in (port.dtype, self._settings.converted(port.dtype)):
            raise TypeError(f"the model takes {port}, but got the type {dtype}")
        sizes = zip(port.shape, shape, strict=False)
        if len(shape) != len(port.shape) or any(isinstance(a, int) and a != b for a, b in sizes):
            raise ValueError(f"the model takes {port}, but got the shape {shape}")

    @property
    def calls(self) -> list[Primitive]:
        """The primitive of each step of the latest call."""
        return [call for stage in self._stages if stage.latest for call in stage.latest.calls]

    def explain(self) -> str:
        """The inputs and outputs, and the kernels of the latest call, with what was fused into each."""
        lines = [*(f"input {x}" for x in self.inputs), *(f"output {x}" for x in self.outputs)]
        for stage in self._stages:
            latest = stage.latest
            if stage.is_on_host:
                lines.append(f"on the host: {', '.join(node.op for node in stage.nodes)}")
            else:
                lines.append(f"{len(stage.nodes)} nodes: {latest.explain() if latest else 'not called yet'}")
        return "\n".join(lines)


def load(path_or_proto: Any, engine: Any = None, *, dtype: Any = None, math: str = "strict") -> Model:
    """Read a model. It runs where its inputs are, or on `engine`, to and from which NumPy arrays are then copied.

    `dtype` converts a float model; its outputs keep their types. `math="fast"` allows TF32 and Winograd.
    """
    return Model(path_or_proto, engine, dtype=dtype, math=math)
