"""The steps that a ResNet is made of, in f32, bf16 or f16. Each is one gpudnn call."""

from typing import Any, Protocol

import numpy as np

import gpudnn as dnn
from pretrained import Layer

Array = Any  # of NumPy, dpnp or CuPy, whichever the engine has; or a dnn.Tensor, where those lack the type


class Steps(Protocol):
    """The network is written once, in these terms, so that every number format can run it."""

    layers: dict[str, Layer]

    def conv(self, name: str, x: Any, *, stride: int = 1, skip: Any = None, relu: bool = True) -> Any:
        """`relu(conv(x) + bias + skip)`, padded by half the kernel. It may overwrite `skip`."""

    def max_pool(self, x: Any) -> Any:
        """Over 3x3 windows, with stride 2."""

    def mean(self, x: Any) -> Any:
        """Over the whole image."""

    def logits(self, name: str, x: Any) -> Any:
        """The classifier."""


class FloatSteps:
    """Weights and activations are stored as `dtype`. Sums and post-ops are in f32 whatever that is."""

    def __init__(self, engine: dnn.Engine, layers: dict[str, Layer], dtype: dnn.DataType, math: str = "strict") -> None:
        self.engine, self.layers, self.dtype, self.math = engine, layers, dtype, math

    def upload(self, values: np.ndarray) -> Array:
        return self.engine.array(values.astype(self.dtype.dtype, copy=False))

    def conv(self, name: str, x: Array, *, stride: int = 1, skip: Array = None, relu: bool = True) -> Array:
        # Post-ops are applied to each sum while it is still in a register, so they cost no pass over memory.
        post = [] if skip is None else [dnn.post.add(skip)]
        if relu:
            post.append(dnn.post.relu())
        return self._conv(name, x, stride=stride, post=post, dtype=self.dtype)  # else the f32 bias would widen it

    def max_pool(self, x: Array) -> Array:
        return dnn.max_pool(x, (3, 3), stride=2, padding=1)

    def mean(self, x: Array) -> Array:
        return dnn.avg_pool(x, x.shape[2:])

    def logits(self, name: str, x: Array) -> Array:
        return self._conv(name, x, dtype=dnn.f32)

    def _conv(self, name: str, x: Array, **options: Any) -> Array:
        weights, bias = self.layers[name]
        padding = weights.shape[-1] // 2
        return dnn.conv(x, self.upload(weights), self.engine.array(bias), padding=padding, math=self.math, **options)
