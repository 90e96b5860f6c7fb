"""Classify a photograph with a pretrained MobileNetV2: depthwise convolutions, with relu6 and the residuals fused.

python examples/mobilenet.py [PHOTO]
"""

from functools import partial
from typing import Any

import gpudnn as dnn
import imagenet
import pretrained
from pretrained import Layer

MODEL = "timm/mobilenetv2_100.ra_in1k"
CROP = 0.875
STAGES = ((2, 2), (3, 2), (4, 2), (3, 1), (3, 2), (1, 1))  # how many blocks, and the stride of the first
RELU6 = dnn.post.clip(0, 6)


def mobilenet(engine: dnn.Engine, layers: dict[str, Layer], x: Any) -> Any:
    """The logits of a batch of images."""

    def conv(name: str, x: Any, *post: dnn.PostOp, stride: int = 1) -> Any:
        weights, bias = map(engine.array, layers[name])
        groups = x.shape[1] // weights.shape[1]  # a depthwise layer has a group for each channel
        return dnn.conv(x, weights, bias, stride=stride, padding=weights.shape[-1] // 2, groups=groups, post=post)

    x = conv("conv_stem", x, RELU6, stride=2)
    x = conv("blocks.0.0.conv_dw", x, RELU6)
    x = conv("blocks.0.0.conv_pw", x)
    for stage, (blocks, stride) in enumerate(STAGES, start=1):
        for index in range(blocks):
            # Widen, filter each channel, and narrow again. A block that keeps the shape adds its input.
            name = f"blocks.{stage}.{index}"
            wide = conv(f"{name}.conv_pw", x, RELU6)
            wide = conv(f"{name}.conv_dw", wide, RELU6, stride=1 if index else stride)
            x = conv(f"{name}.conv_pwl", wide, dnn.post.add(x)) if index else conv(f"{name}.conv_pwl", wide)
    x = conv("conv_head", x, RELU6)
    return conv("classifier", dnn.avg_pool(x, x.shape[2:]))


def norm_after(conv: str) -> str:
    block, dot, name = conv.rpartition(".")
    if not block:
        order = ["conv_stem", "conv_head"]
    else:
        order = ["conv_dw", "conv_pw"] if block == "blocks.0.0" else ["conv_pw", "conv_dw", "conv_pwl"]
    return f"{block}{dot}bn{order.index(name) + 1}"


def main() -> None:
    args = imagenet.command_line(__doc__).parse_args()
    images = imagenet.load_photos([args.photo or imagenet.sample("chelsea.png")], CROP)
    engine = imagenet.open_engine(args.engine)
    layers = pretrained.fold(pretrained.read(MODEL, args.weights), norm_after)

    x = engine.array(images)
    net = dnn.capture(partial(mobilenet, engine, layers), x)
    logits = dnn.to_numpy(net(x))

    print(f"{args.weights or 'mobilenetv2'} on {engine.name} ({engine.hardware})")
    imagenet.print_top_five(logits, imagenet.class_names(download=args.weights is None))


if __name__ == "__main__":
    main()
