"""The folded ResNet of `examples/resnet.py` in other libraries: the peers that are timed, and the reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpudnn import reference

if TYPE_CHECKING:
    from pretrained import Layer

Network = Callable[[Any, Any], Any]  # from steps and images to logits


class Contender(NamedTuple):
    name: str
    dtype: str
    start: Callable[[], object]  # one pass over the batch
    wait: Callable[[], object]
    logits: Callable[[], np.ndarray]  # of the last pass


@dataclass
class ReferenceSteps:
    """In float64 NumPy."""

    layers: dict[str, Layer]

    def conv(self, name: str, x: Any, *, stride: int = 1, skip: Any = None, relu: bool = True) -> Any:
        weights, bias = self.layers[name]
        y = reference.conv(x, weights, bias, stride=stride, padding=weights.shape[-1] // 2)
        y = y if skip is None else y + skip
        return np.maximum(y, 0) if relu else y

    def max_pool(self, x: Any) -> Any:
        return reference.max_pool(x, (3, 3), stride=2, padding=1)

    def mean(self, x: Any) -> Any:
        return x.mean(axis=(2, 3), keepdims=True)

    def logits(self, name: str, x: Any) -> Any:
        return self.conv(name, x, relu=False)


class OnnxSteps:
    """Writes the graph that an exporter would. A value is the name of a node's output."""

    def __init__(self, layers: dict[str, Layer]) -> None:
        self.layers = layers
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}

    def _node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        from onnx.helper import make_node

        output = f"{kind}{len(self.nodes)}"
        self.nodes.append(make_node(kind, inputs, [output], **attributes))
        return output

    def _parameters(self, name: str, weights: np.ndarray, bias: np.ndarray) -> list[str]:
        parameters = {f"{name}.weight": weights, f"{name}.bias": bias}
        self.constants.update(parameters)
        return list(parameters)

    def conv(self, name: str, x: str, *, stride: int = 1, skip: str | None = None, relu: bool = True) -> str:
        weights, bias = self.layers[name]
        pads = [weights.shape[-1] // 2] * 4
        y = self._node("Conv", x, *self._parameters(name, weights, bias), strides=[stride] * 2, pads=pads)
        y = y if skip is None else self._node("Add", y, skip)
        return self._node("Relu", y) if relu else y

    def max_pool(self, x: str) -> str:
        return self._node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def mean(self, x: str) -> str:
        return self._node("Flatten", self._node("GlobalAveragePool", x))

    def logits(self, name: str, x: str) -> str:
        weights, bias = self.layers[name]
        return self._node("Gemm", x, *self._parameters(name, weights[:, :, 0, 0], bias), transB=1)


def onnx_runtime(network: Network, layers: dict[str, Layer], images: np.ndarray, threads: int) -> Contender:
    """In f32, with all of its fusions and its blocked layout, and with its input and output bound beforehand."""
    import onnxruntime as ort
    from onnx import TensorProto, helper, numpy_helper

    steps = OnnxSteps(layers)
    output = network(steps, "images")
    graph = helper.make_graph(
        steps.nodes,
        "resnet",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, images.shape)],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(values, name) for name, values in steps.constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("images", np.ascontiguousarray(images))
    binding.bind_output(output)
    return Contender(
        f"ONNX Runtime {ort.__version__}",
        "f32",
        start=lambda: session.run_with_iobinding(binding),
        wait=lambda: None,
        logits=lambda: binding.copy_outputs_to_cpu()[0],
    )


@dataclass
class TorchSteps:
    """Only tensor methods and `functional`, which is `torch.nn.functional`, so that the compiler sees one graph."""

    layers: dict[str, Any]
    functional: Any

    def conv(self, name: str, x: Any, *, stride: int = 1, skip: Any = None, relu: bool = True) -> Any:
        weights, bias = self.layers[name]
        y = self.functional.conv2d(x, weights, bias, stride=stride, padding=weights.shape[-1] // 2)
        y = y if skip is None else y + skip
        return y.relu() if relu else y

    def max_pool(self, x: Any) -> Any:
        return self.functional.max_pool2d(x, 3, stride=2, padding=1)

    def mean(self, x: Any) -> Any:
        return x.mean(dim=(2, 3))

    def logits(self, name: str, x: Any) -> Any:
        weights, bias = self.layers[name]
        return self.functional.linear(x, weights.flatten(1), bias)


def torch_compile(
    network: Network, layers: dict[str, Layer], images: np.ndarray, dtype: str, math: str, mode: str
) -> Contender:
    """Channels last, with cuDNN's fastest algorithms, replayed from a CUDA graph. TF32 is allowed where we allow it."""
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = math == "fast"
    stored = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[dtype]

    def upload(values: np.ndarray) -> Any:
        tensor = torch.from_numpy(values).to("cuda", stored)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    steps = TorchSteps({name: tuple(map(upload, layer)) for name, layer in layers.items()}, torch.nn.functional)
    x, compiled = upload(images), torch.compile(network, fullgraph=True, dynamic=False, mode=mode)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):  # compiling and tuning must be over before the capture
            for _ in range(3):
                compiled(steps, x)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            y = compiled(steps, x)

    def start(keep_alive: Any = (steps, x)) -> None:  # the graph holds only their addresses
        graph.replay()

    name = f"torch.compile {torch.__version__}"
    return Contender(name, dtype, start, torch.cuda.synchronize, lambda: y.float().cpu().numpy())
