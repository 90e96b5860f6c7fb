"""The steps of a ResNet in int8: u8 activations, s8 weights with a scale for each channel, and exact s32 sums.

Every scale is known before the network runs, so they are all multiplied out beforehand. What is left for a kernel to
do with a sum is `sum * scale + bias`, perhaps the residual, and the store, which rounds and saturates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gpudnn as dnn
from pretrained import Layer
from steps import Array, FloatSteps, Steps


class Grid(NamedTuple):
    """The 256 values of a u8 tensor: `q` stands for `scale * (q - zero_point)`."""

    scale: float
    zero_point: int

    @classmethod
    def covering(cls, values: np.ndarray) -> "Grid":
        low, high = min(float(values.min()), 0), max(float(values.max()), 0)
        scale = (high - low) / 255 or 1.0
        return cls(scale, round(-low / scale))


class Quantized(NamedTuple):
    array: Array
    grid: Grid


class _Watched(FloatSteps):
    """Keeps every activation that int8 will have to store."""

    def __init__(self, engine: dnn.Engine, layers: dict[str, Layer]) -> None:
        super().__init__(engine, layers, dnn.f32)
        self.seen: dict[str, Array] = {}

    def conv(self, name: str, x: Array, **options: Any) -> Array:
        self.seen[name] = super().conv(name, x, **options)
        return self.seen[name]

    def mean(self, x: Array) -> Array:
        self.seen["mean"] = super().mean(x)
        return self.seen["mean"]


def calibrate(
    network: Callable[[Steps, Any], Any], engine: dnn.Engine, layers: dict[str, Layer], images: np.ndarray
) -> dict[str, Grid]:
    """A grid for each activation, from the values that it takes when `network` runs on `images` in f32."""
    steps = _Watched(engine, layers)

    def activations(x: Array) -> tuple[Array, ...]:
        network(steps, x)
        return tuple(steps.seen.values())

    x = steps.upload(images)
    results = dnn.capture(activations, x)(x)
    grids = {name: Grid.covering(dnn.to_numpy(y)) for name, y in zip(steps.seen, results, strict=True)}
    return {"images": Grid.covering(images), **grids}


class Int8Steps:
    def __init__(self, engine: dnn.Engine, layers: dict[str, Layer], grids: dict[str, Grid]) -> None:
        self.engine, self.layers, self.grids = engine, layers, grids

    def upload(self, images: np.ndarray) -> Array:
        scale, zero_point = self.grids["images"]
        quant = dnn.Quant(dst_scale=scale, dst_zero_point=zero_point)
        return dnn.reorder(self.engine.array(images), dtype=dnn.u8, quant=quant)

    def conv(
        self, name: str, x: Quantized | Array, *, stride: int = 1, skip: Quantized | None = None, relu: bool = True
    ) -> Quantized:
        # A relu needs no post-op. The grid of its results starts at 0, so saturating to u8 does the same.
        grid = self.grids[name]
        if not isinstance(x, Quantized):
            x = Quantized(x, self.grids["images"])
        if skip is None:
            return Quantized(self._conv(name, x, grid, stride=stride, dtype=dnn.u8), grid)
        # `sum` rescales what `out` holds and adds it, so the residual is read and replaced as 8-bit values.
        residual = dnn.post.sum(skip.grid.scale / grid.scale, skip.grid.zero_point)
        return Quantized(self._conv(name, x, grid, stride=stride, post=[residual], out=skip.array), grid)

    def max_pool(self, x: Quantized) -> Quantized:
        return Quantized(dnn.max_pool(x.array, (3, 3), stride=2, padding=1), x.grid)

    def mean(self, x: Quantized) -> Quantized:
        grid = self.grids["mean"]  # much finer than that of `x`; both follow a relu, so neither has a zero point
        rescale = dnn.post.mul(x.grid.scale / grid.scale)
        return Quantized(dnn.avg_pool(x.array, x.array.shape[2:], post=[rescale], dtype=dnn.u8), grid)

    def logits(self, name: str, x: Quantized) -> Array:
        return self._conv(name, x, Grid(1.0, 0), dtype=dnn.f32)

    def _conv(self, name: str, x: Quantized, grid: Grid, **options: Any) -> Array:
        """The result, counted in steps of `grid`. `Quant(dst_scale=...)` would do that too, but with a division."""
        weights, bias = self.layers[name]
        scales = np.maximum(np.abs(weights).max(axis=(1, 2, 3)), 1e-20) / 127  # a dead channel's weights are all 0
        upload = self.engine.array
        return dnn.conv(
            x.array,
            upload(np.rint(weights / scales[:, None, None, None]).astype(np.int8)),
            upload(bias / grid.scale + grid.zero_point),
            padding=weights.shape[-1] // 2,
            quant=dnn.Quant(
                weights_scale=upload(scales * (x.grid.scale / grid.scale)), src_zero_point=x.grid.zero_point
            ),
            **options,
        )
