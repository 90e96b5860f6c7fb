"""Built-in problems: the layers of well-known networks at batch 8."""

from __future__ import annotations

from collections.abc import Iterator


def _conv(name: str, ic: int, oc: int, size: int, kernel: int, stride: int = 1, groups: int = 1) -> str:
    """A square convolution, padded so that only its stride shrinks the image."""
    prefix = f"g{groups}" if groups > 1 else ""
    return f"{prefix}mb8ic{ic}oc{oc}_ih{size}kh{kernel}sh{stride}ph{kernel // 2}_n{name}"


_RESNET_STEM = _conv("resnet50:stem", 3, 64, 224, 7, 2)
_RESNET_STAGES = (2, 64, 56), (3, 128, 28), (4, 256, 14), (5, 512, 7)  # number, narrowest width, image size


def _resnet50() -> Iterator[str]:
    """Version 1.5, where the 3x3 layer of a stage's first block has the stride."""
    yield _RESNET_STEM
    for stage, width, size in _RESNET_STAGES:
        name = f"resnet50:res{stage}"
        if stage == 2:  # it follows the pooling, so its shortcut has the shape of its expansion
            yield _conv(f"{name}_entry", 64, width, size, 1)
        else:
            yield _conv(f"{name}_entry", 2 * width, width, 2 * size, 1)
            yield _conv(f"{name}_3x3/2", width, width, 2 * size, 3, 2)
            yield _conv(f"{name}_shortcut", 2 * width, 4 * width, 2 * size, 1, 2)
        yield _conv(f"{name}_reduce", 4 * width, width, size, 1)
        yield _conv(f"{name}_3x3", width, width, size, 3)
        yield _conv(f"{name}_expand", width, 4 * width, size, 1)


_OTHER = [
    _conv("vgg16:conv3_1", 128, 256, 56, 3),
    _conv("vgg16:conv5_1", 512, 512, 14, 3),
    _conv("alexnet:conv2", 64, 192, 27, 5),
    _conv("alexnet:conv3", 192, 384, 13, 3),
    _conv("googlenet:4a_3x3", 96, 208, 14, 3),
    _conv("googlenet:4d_1x1", 512, 112, 14, 1),
    "mb8ic80oc192_ih73kh3_ninception3:conv4a",
    _conv("inception3:5b_5x5", 48, 64, 35, 5),
    "mb8ic288oc384_ih35kh3sh2_ninception3:6a_3x3/2",
    "mb8ic160oc160_ih17kh1_iw17kw7pw3_ninception3:6c_1x7",
    "mb8ic160oc192_ih17kh7ph3_iw17kw1_ninception3:6c_7x1",
    _conv("densenet121:growth", 128, 32, 28, 3),
    _conv("densenet121:bottleneck", 992, 128, 14, 1),
    _conv("yolo3:down", 128, 256, 104, 3, 2),
    _conv("yolo3:head", 1024, 255, 13, 1),
    "mb8ic256oc512_ih68kh3_nunet:down4",
    "mb8ic512oc256_ih104kh3_nunet:up2",
    _conv("efficientnet_b0:expand", 40, 240, 28, 1),
    _conv("efficientnet_b0:project", 672, 112, 14, 1),
    _conv("squeezenet:fire7_3x3", 48, 192, 13, 3),
]

_MOBILENET2 = (  # channels, image size, stride
    *((32, 112, 1), (96, 112, 2), (144, 56, 1), (144, 56, 2), (192, 28, 1)),
    *((192, 28, 2), (384, 14, 1), (576, 14, 1), (576, 14, 2), (960, 7, 1)),
)

SUITES = {
    "resnet50": list(_resnet50()),
    "resnet50-3x3": [layer for layer in _resnet50() if "3x3" in layer],
    "other": _OTHER,
    "depthwise": [_conv(f"mobilenet2:{c}@{size}/{s}", c, c, size, 3, s, groups=c) for c, size, s in _MOBILENET2],
    "large-depthwise": [
        _conv("efficientnet_b0:5x5", 672, 672, 14, 5, groups=672),
        _conv("convnext:7x7", 192, 192, 28, 7, groups=192),
        _conv("replknet:13x13", 128, 128, 28, 13, groups=128),
    ],
    "grouped": [
        _conv(f"resnext50:res{stage}/{stride}", 2 * width, 2 * width, stride * size, 3, stride, groups=32)
        for stage, width, size in _RESNET_STAGES
        for stride in ((1,) if stage == 2 else (2, 1))
    ],
    "stem": [_RESNET_STEM, _conv("mobilenet2:stem", 3, 32, 224, 3, 2), _conv("vgg16:stem", 3, 64, 224, 3)],
    "pool": [
        "mb8ic64_ih112kh3sh2ph1_nresnet50:3x3/2",
        "mb8ic128_ih112kh2sh2_nvgg16:2x2/2",
        "mb8ic192_ih71kh3sh2_ninception3:3x3/2",
        "mb8ic288_ih35kh3ph1_ninception3:3x3",
        "mb8ic2048_ih7kh7_nresnet50:global",
    ],
}
