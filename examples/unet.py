"""A U-Net with group norm, on random weights. Only its convolutions are gpudnn's; the rest is plain dpnp, fused.

python examples/unet.py [--size N] [--width N] [--levels N]
"""

import argparse
import time
from itertools import pairwise
from typing import Any

import dpnp
import numpy as np

import gpudnn as dnn  # before the first dpnp array is made, so that dpnp finds the CPU device

Array = dpnp.ndarray
Layer = tuple[Array, Array, Array]  # a convolution's weights, and the scale and the shift of its norm
Weights = dict[str, Any]
GROUPS, CLASSES = 8, 4


def group_norm(x: Array, scale: Array, shift: Array) -> Array:
    groups = x.reshape(len(x), GROUPS, -1)
    groups = (groups - groups.mean(axis=2, keepdims=True)) / dpnp.sqrt(groups.var(axis=2, keepdims=True) + 1e-5)
    return groups.reshape(x.shape) * scale[:, None, None] + shift[:, None, None]


def block(x: Array, layers: list[Layer], math: str) -> Array:
    for weights, scale, shift in layers:
        x = group_norm(dnn.conv(x, weights, padding=1, math=math), scale, shift)
        x = x / (1 + dpnp.exp(-x))
    return x


def unet(x: Array, weights: Weights, math: str = "strict") -> Array:
    """From images, (batch, 3, height, width), to each pixel's score for each class."""
    skips = []
    for layers in weights["down"]:
        skips.append(x := block(x, layers, math))
        batch, channels, height, width = x.shape
        x = x.reshape(batch, channels, height // 2, 2, width // 2, 2).max(axis=(3, 5))
    x = block(x, weights["bottom"], math)
    for layers in weights["up"]:
        x = dpnp.repeat(dpnp.repeat(x, 2, axis=2), 2, axis=3)
        x = block(dpnp.concatenate([skips.pop(), x], axis=1), layers, math)
    return dnn.conv(x, weights["head"])


def random_weights(width: int, levels: int, device: str | None = None) -> Weights:
    random = np.random.default_rng(0)

    def normal(*shape: int, mean: float = 0) -> Array:
        return dpnp.asarray(random.normal(mean, np.prod(shape[1:] or 100) ** -0.5, shape), dtype="f4", device=device)

    def layers(inputs: int, outputs: int) -> list[Layer]:
        return [(normal(outputs, n, 3, 3), normal(outputs, mean=1), normal(outputs)) for n in (inputs, outputs)]

    widths = [width << level for level in range(levels + 1)]
    *down, bottom = (layers(*pair) for pair in pairwise([3, *widths]))
    up = [layers(wide + narrow, narrow) for wide, narrow in pairwise(reversed(widths))]
    return {"down": down, "bottom": bottom, "up": up, "head": normal(CLASSES, width, 1, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=256, help="of the image, a multiple of 8; default: %(default)s")
    parser.add_argument("--width", type=int, default=32, help="channels, a multiple of 8; default: %(default)s")
    parser.add_argument("--levels", type=int, default=3, help="each halves the image; default: %(default)s")
    args = parser.parse_args()
    image = dpnp.asarray(np.random.default_rng(1).random((1, 3, args.size, args.size)), dtype="f4")
    weights, scores = random_weights(args.width, args.levels), []

    for name, net in {"plain": unet, "fused": dnn.fuse(unet)}.items():
        dpnp.asnumpy(net(image, weights))  # it compiles here
        start = time.perf_counter()
        scores.append(dpnp.asnumpy(net(image, weights)))
        print(f"{name}: {(time.perf_counter() - start) * 1e3:.1f} ms")
    print(f"the scores differ by {abs(scores[0] - scores[1]).max():.1e}")


if __name__ == "__main__":
    main()
