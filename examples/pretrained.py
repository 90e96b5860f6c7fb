"""Pretrained weights: fetching them from Hugging Face, and folding batch norm into the convolutions.

The models are Ross Wightman's, from timm (https://github.com/huggingface/pytorch-image-models), under Apache-2.0.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

EPSILON = 1e-5  # PyTorch's default for batch norm, which these models were trained with


class Layer(NamedTuple):
    weights: np.ndarray  # (output channels, input channels in a group, height, width)
    bias: np.ndarray


def fetch(repository: str, filename: str, *, download: bool = True) -> Path:
    """A file from Hugging Face. One that was fetched before costs no round trip."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(repository, filename)
    return Path(
        cached if isinstance(cached, str) else hf_hub_download(repository, filename, local_files_only=not download)
    )


def read(repository: str, file: Path | None = None) -> dict[str, np.ndarray]:
    """A model's tensors in f32, from `file` if there is one."""
    try:
        tensors = load_file(file or fetch(repository, "model.safetensors"))
    except (OSError, SafetensorError) as error:
        sys.exit(f"cannot read the weights {file or repository}: {error}")
    return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}


def fold(tensors: dict[str, np.ndarray], norm_after: Callable[[str], str]) -> dict[str, Layer]:
    """Every layer as a convolution with a bias. `norm_after` names the batch norm that follows a convolution.

    Once trained, batch norm only scales and shifts each channel, which the weights and a bias can do for nothing.
    """
    layers = {}
    for key, weights in tensors.items():
        name = key.removesuffix(".weight")
        if weights.ndim == 4:
            norm = norm_after(name)
            scale = tensors[f"{norm}.weight"] / np.sqrt(tensors[f"{norm}.running_var"] + EPSILON)
            bias = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
            layers[name] = Layer(weights * scale[:, None, None, None], bias)
        elif weights.ndim == 2:  # the classifier, which is a 1x1 convolution of a 1x1 image
            layers[name] = Layer(weights[:, :, None, None], tensors[f"{name}.bias"])
    return layers
