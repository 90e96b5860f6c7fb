"""The networks that `models.py` times, with random weights. All but the U-Net come from `transformers`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional


class UNet(nn.Module):
    """Ronneberger's, with padding and batch norm. Each level holds the one below."""

    def __init__(self, inputs: int, width: int, levels: int) -> None:
        super().__init__()
        self.down, self.levels = self._pair(inputs, width), levels
        if levels:
            self.below = nn.Sequential(UNet(width, 2 * width, levels - 1), nn.ConvTranspose2d(2 * width, width, 2, 2))
            self.up = self._pair(2 * width, width)

    @staticmethod
    def _pair(inputs: int, width: int) -> nn.Module:
        steps = [(nn.Conv2d(n, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for n in (inputs, width)]
        return nn.Sequential(*steps[0], *steps[1])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.down(x)
        return self.up(torch.cat([x, self.below(functional.max_pool2d(x, 2))], 1)) if self.levels else x


class FirstOutput(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.inner(*inputs)[0]


def _published(kind: str, family: str, **settings: Any) -> nn.Module:
    import transformers

    model = getattr(transformers, kind)(getattr(transformers, f"{family}Config")(**settings))
    return FirstOutput(model.encoder if family == "Whisper" else model)


def _classifier(family: str, **settings: Any) -> nn.Module:
    return _published(f"{family}ForImageClassification", family, num_labels=1000, **settings)


BUILDERS = {
    "resnet50": lambda: _classifier("ResNet"),
    "mobilenetv2": lambda: _classifier("MobileNetV2", tf_padding=False),
    "convnext-t": lambda: _classifier("ConvNext", layer_scale_init_value=0.5),
    "unet": lambda: nn.Sequential(UNet(3, 32, 4), nn.Conv2d(32, 2, 1)),
    "vit-s": lambda: _classifier("ViT", hidden_size=384, num_attention_heads=6, intermediate_size=1536),
    "minilm": lambda: _published("BertModel", "Bert", hidden_size=384, num_hidden_layers=6, intermediate_size=1536),
    "whisper-tiny": lambda: _published("WhisperModel", "Whisper", decoder_layers=0, vocab_size=50258),
}


def build(name: str) -> nn.Module:
    """Its activations neither vanish nor overflow, and no two parameters are equal, which an exporter would merge."""
    torch.manual_seed(0)
    network = BUILDERS[name]().eval().requires_grad_(False)
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, a=0.5)
    for parameter in (x for x in network.parameters() if x.ndim == 1):
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return network


def export(name: str, inputs: dict[str, Any], path: Path, dynamo: bool) -> None:
    """With a symbolic batch."""
    examples, axes = tuple(map(torch.from_numpy, inputs.values())), {x: {0: "batch"} for x in inputs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        options: Any = {"dynamo": dynamo, "opset_version": 18, "input_names": [*inputs], "verbose": False}
        options |= {"dynamic_shapes": (tuple(axes.values()),)} if dynamo else {"dynamic_axes": axes}
        torch.onnx.export(build(name), examples, str(path), **options)


def compiled(name: str, inputs: dict[str, Any], dtype: str, math: str) -> Any:
    """A function that replays `torch.compile`'s kernels from a CUDA graph: channels-last, with cuDNN's fastest."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = math == "fast"
    stored = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}[dtype]
    network = build(name).to("cuda", stored, memory_format=torch.channels_last)
    tensors = [torch.from_numpy(x).to("cuda", stored if x.dtype.kind == "f" else None) for x in inputs.values()]
    tensors = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]
    function, graph, stream = torch.compile(network, dynamic=False), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(stream):  # compiling and tuning must be over before the capture
            for _ in range(3):
                function(*tensors)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            result = function(*tensors)

    def replay(keep_alive: Any = (network, tensors)) -> list[torch.Tensor]:  # the graph holds only their addresses
        graph.replay()
        return [result]

    return replay
