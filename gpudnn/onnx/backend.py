"""`onnx.backend`'s interface, so that ONNX's own tests run on gpudnn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import defs, helper, shape_inference
from onnx.backend import base

from gpudnn.descriptors.errors import Unsupported
from gpudnn.onnx.model import Model
from gpudnn.onnx.reading import read
from gpudnn.runtime.engine import Engine

_ENGINES = {"CPU": "host", "CUDA": "cuda"}


class Prepared(base.BackendRep):  # type: ignore[misc]
    def __init__(self, model: Model) -> None:
        self.model = model

    def run(self, inputs: Any, **options: Any) -> Any:
        inputs = [inputs] if isinstance(inputs, np.ndarray) else inputs
        results = self.model(**inputs) if isinstance(inputs, Mapping) else self.model(*inputs)
        return base.namedtupledict("Outputs", [x.name for x in self.model.outputs])(*results)


class Backend(base.Backend):  # type: ignore[misc]
    """The device is "CPU" or "CUDA". The keyword `engine` names any other."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return any(engine.name == _ENGINES.get(device.partition(":")[0]) for engine in Engine.available())

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **options: Any) -> bool:
        try:
            read(model)
        except Unsupported:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", engine: Any = None, **options: Any) -> Prepared:
        return Prepared(Model(model, engine or _ENGINES.get(device, device.lower())))

    @classmethod
    def run_node(cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any) -> Any:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        ports = [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for k, x in arrays.items()
        ]
        opset = helper.make_opsetid("", options.pop("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", ports, []), opset_imports=[opset])
        for port in shape_inference.infer_shapes(model).graph.value_info:
            model.graph.output.append(helper.make_tensor_value_info(port.name, port.type.tensor_type.elem_type, ()))
        return cls.prepare(model, device, **options).run(arrays)
