"""Classify a photograph with a pretrained ResNet, on any engine, in f32, bf16, f16 or int8.

    python examples/resnet.py
    python examples/resnet.py dog.jpg --engine host --dtype int8

This file has the network. `steps.py` and `int8_steps.py` have the gpudnn calls that it is made of.
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpudnn as dnn
import imagenet
import pretrained
from int8_steps import Int8Steps, calibrate
from pretrained import Layer
from steps import FloatSteps, Steps

MODELS = {"resnet50": "timm/resnet50.a1_in1k", "resnet18": "timm/resnet18.a1_in1k"}
CROP = 0.95
FLOATS = {"f32": dnn.f32, "bf16": dnn.bf16, "f16": dnn.f16}
DTYPES = (*FLOATS, "int8")
CALIBRATION_PHOTOS = ("astronaut.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")


def resnet(steps: Steps, x: Any) -> Any:
    """The logits of a batch of images. The names of the layers tell how deep the network is."""
    x = steps.max_pool(steps.conv("conv1", x, stride=2))
    for stage in range(1, 5):
        index = 0
        while f"layer{stage}.{index}.conv1" in steps.layers:
            x = block(steps, f"layer{stage}.{index}", x, stride=2 if stage > 1 and index == 0 else 1)
            index += 1
    return steps.logits("fc", steps.mean(x))


def block(steps: Steps, name: str, x: Any, stride: int) -> Any:
    """Two or three convolutions, the last of which adds the block's input."""
    skip = x
    if f"{name}.downsample.0" in steps.layers:
        skip = steps.conv(f"{name}.downsample.0", x, stride=stride, relu=False)
    if f"{name}.conv3" not in steps.layers:
        x = steps.conv(f"{name}.conv1", x, stride=stride)
        return steps.conv(f"{name}.conv2", x, skip=skip)
    x = steps.conv(f"{name}.conv1", x)
    x = steps.conv(f"{name}.conv2", x, stride=stride)
    return steps.conv(f"{name}.conv3", x, skip=skip)


def norm_after(conv: str) -> str:
    return conv.replace("conv", "bn").replace("downsample.0", "downsample.1")


def load(model: str, file: Path | None = None) -> dict[str, Layer]:
    return pretrained.fold(pretrained.read(MODELS[model], file), norm_after)


def capture(
    engine: dnn.Engine, layers: dict[str, Layer], images: np.ndarray, dtype: str, math: str = "strict"
) -> dnn.Captured:
    """The network, ready to replay, with `images` as its input."""
    steps: FloatSteps | Int8Steps
    if dtype == "int8":
        samples = imagenet.load_photos([imagenet.sample(name) for name in CALIBRATION_PHOTOS], CROP)
        steps = Int8Steps(engine, layers, calibrate(resnet, engine, layers, samples))
    else:
        steps = FloatSteps(engine, layers, FLOATS[dtype], math)
    # This runs `resnet` once to record its calls. Then it compiles their kernels, in parallel, and packs the weights.
    return dnn.capture(partial(resnet, steps), steps.upload(images))


def main() -> None:
    parser = imagenet.command_line(__doc__)
    parser.add_argument("--model", choices=MODELS, default="resnet50")
    parser.add_argument("--dtype", choices=DTYPES, default="f32")
    args = parser.parse_args()

    images = imagenet.load_photos([args.photo or imagenet.sample("chelsea.png")], CROP)
    engine = imagenet.open_engine(args.engine)
    net = capture(engine, load(args.model, args.weights), images, args.dtype)
    net.replay()  # from `net.inputs` to `net.outputs`; `net(x)` would copy `x` in, and return a new array
    logits = dnn.to_numpy(net.outputs)

    print(f"{args.weights or args.model} in {args.dtype} on {engine.name} ({engine.hardware})")
    imagenet.print_top_five(logits, imagenet.class_names(download=args.weights is None))


if __name__ == "__main__":
    main()
