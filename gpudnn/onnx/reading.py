"""Reads and checks a file with the `onnx` package, and refuses at once all that gpudnn cannot run."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx.inliner

from gpudnn.descriptors import types
from gpudnn.descriptors.errors import Unsupported
from gpudnn.descriptors.types import DataType
from gpudnn.onnx import attention, quantized, reductions, sampling, selection  # noqa: F401 (they fill the table)
from gpudnn.onnx.table import OPERATORS, Node
from gpudnn.onnx.values import Value, checked_shape

OLDEST_OPSET = 11
TYPES = {"FLOAT": types.f32, "DOUBLE": types.f64, "FLOAT16": types.f16, "BFLOAT16": types.bf16, "BOOL": types.boolean}
TYPES |= {
    f"{word}{bits}": types.as_type(f"{word.lower()}{bits}") for word in ("INT", "UINT") for bits in (8, 16, 32, 64)
}
_TYPE_NAMES = {number: name for name, number in onnx.TensorProto.DataType.items()}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_LACKING_VALUES = {"Resize": [b"tf_crop_and_resize"], "GridSample": [b"cubic", b"bicubic"]}
_LACKING_VALUES |= {"ScatterND": [b"mean"], "ScatterElements": [b"mean"]}
_DOMAINS = ("", "ai.onnx")
_LFS_POINTER = b"version https://git-lfs"


class Port(NamedTuple):
    """An input or an output. A symbolic size is its name, or "?"."""

    name: str
    dtype: DataType
    shape: tuple[int | str, ...]

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} ({', '.join(map(str, self.shape))})"


class Network(NamedTuple):
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: list[Node]
    constants: dict[str, Value]

    @property
    def outer_names(self) -> set[str]:
        """The values that a branch takes from the graphs around it."""
        used = {x.name for x in self.outputs}.union(*(node.inputs for node in self.nodes))
        return used.difference(self.constants, [""], *(node.outputs for node in self.nodes))


def read(source: Any) -> Network:
    is_path = isinstance(source, str | os.PathLike)
    if not is_path and not isinstance(source, onnx.ModelProto):
        raise TypeError(f"expected a path or an onnx.ModelProto, got {type(source).__name__}")
    content = Path(source).read_bytes() if is_path else b""
    if content.startswith(_LFS_POINTER):
        raise ValueError(f"{source} is a Git LFS pointer, not the model; fetch that with `git lfs pull`")
    try:
        model = onnx.load_model_from_string(content) if is_path else source
        del content  # the checker makes two more copies
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        opset = max((x.version for x in model.opset_import if x.domain in _DOMAINS), default=OLDEST_OPSET)
        if lacking := sorted(set(_lacking(model.graph, opset))):
            raise Unsupported(f"gpudnn cannot run this model, which needs: {', '.join(lacking)}")
        onnx.checker.check_model(source)
        return _network(model.graph, opset, str(Path(source).parent) if is_path else None)
    except (Unsupported, MemoryError):
        raise
    except Exception as error:  # protobuf and onnx raise many kinds, some from C++
        raise ValueError(f"{source if is_path else 'this'} is not a valid ONNX model: {error}") from error


def _lacking(graph: Any, opset: int) -> Iterator[str]:
    numbers = [x.data_type for x in graph.initializer]
    for port in (*graph.input, *graph.output):
        kind = port.type.WhichOneof("value") or "tensor_type"
        yield from [f"an input or output of {kind}"] * (kind != "tensor_type")
        numbers.append(port.type.tensor_type.elem_type)
    yield from ["sparse weights"] * bool(graph.sparse_initializer)
    if opset > onnx.defs.onnx_opset_version():
        yield f"opset {opset} (the onnx package knows {onnx.defs.onnx_opset_version()})"
    for node in graph.node:
        if node.domain not in _DOMAINS or node.op_type not in OPERATORS:
            yield f"{node.domain}.{node.op_type}".lstrip(".")
            continue
        # An older opset will do for an operator that has not changed since.
        if opset < OLDEST_OPSET and onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version > opset:
            yield f"opset {opset} (the oldest is {OLDEST_OPSET}; onnx.version_converter can upgrade it)"
        operator = OPERATORS[node.op_type]
        if any(node.input[operator.most_inputs :]):
            yield f"{node.op_type} with {len(node.input)} inputs"
        if any(node.output[operator.only.get("outputs", len(node.output)) :]):
            yield f"{node.op_type} with {len(node.output)} outputs"
        for attribute in node.attribute:
            name, value = attribute.name, onnx.helper.get_attribute_value(attribute)
            yield from _lacking(value, opset) if isinstance(value, onnx.GraphProto) else ()
            numbers += [value] if name in _TYPE_ATTRIBUTES else [attribute.t.data_type]
            if value != operator.only.get(name, value) or value in _LACKING_VALUES.get(node.op_type, ()):
                yield f"{node.op_type} with {name}={_plain(value)}"
            elif name not in operator.only and not operator.takes(name):
                yield f"{node.op_type} with {name}"
    names = (_TYPE_NAMES.get(number, number) for number in numbers if number)
    yield from (f"the type {name}" for name in names if name not in TYPES)


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def _network(graph: Any, opset: int, folder: str | None) -> Network:
    def array(tensor: Any) -> Value:
        checked_shape(tensor.dims)
        if folder is None and onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError(f"{tensor.name!r} is in an external file, so load the model by its path")
        return onnx.numpy_helper.to_array(tensor, folder or "")

    def attribute(proto: Any) -> Any:
        value = onnx.helper.get_attribute_value(proto)
        if isinstance(value, onnx.GraphProto):
            return _network(value, opset, folder)
        if proto.name in _TYPE_ATTRIBUTES:
            return TYPES.get(_TYPE_NAMES[value])
        return array(value) if isinstance(value, onnx.TensorProto) else _plain(value)

    def node(proto: Any) -> Node:
        operator = OPERATORS[proto.op_type]
        attributes = {x.name: attribute(x) for x in proto.attribute if x.name not in operator.only}
        implied = {"opset": opset, "outputs": len(proto.output)}
        attributes |= {name: value for name, value in implied.items() if name in operator.parameters}
        outer = {name for x in attributes.values() if isinstance(x, Network) for name in x.outer_names}
        inputs = *proto.input[: operator.most_inputs], *sorted(outer)
        return Node(proto.op_type, inputs, tuple(proto.output), attributes, proto.name)

    def port(proto: Any) -> Port:
        tensor = proto.type.tensor_type
        shape = tuple(
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?"
            for x in tensor.shape.dim
        )
        return Port(proto.name, TYPES.get(_TYPE_NAMES[tensor.elem_type], types.f32), shape)

    constants = {x.name: array(x) for x in graph.initializer}
    inputs = tuple(port(x) for x in graph.input if x.name not in constants)
    for each in inputs:
        checked_shape([size for size in each.shape if isinstance(size, int)])
    return Network(inputs, tuple(map(port, graph.output)), [*map(node, graph.node)], constants)
