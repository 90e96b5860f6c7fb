"""Checks the shapes of a convolution or a pooling against each other, and finds their windows.

The batch and image sizes may be torch's symbolic integers, on which every comparison becomes a guard.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import prod

from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.limits import MAX_WINDOW
from gpudnn.descriptors.window import Padding, PerAxis, Window, is_sequence, make_windows


def check_rank(src: Shape) -> None:
    if not 3 <= len(src) <= 5:
        raise ValueError(f"src must be (batch, channels) and 1 to 3 spatial axes, got shape {src}")


def grouped_shape(src: Shape, weights: Shape, groups: int) -> Shape:
    """The weights' shape as (groups, outputs in a group, inputs in a group, *kernel), checked against the source."""
    check_rank(src)
    if (groups := operator.index(groups)) < 1:
        raise ValueError(f"groups must be at least 1, got {groups}")
    if len(weights) - len(src) not in (0, 1) or 0 in weights:
        raise ValueError(
            f"for src {src}, weights must be (OC, IC/groups, *kernel) with {len(src) - 2} kernel sizes, "
            f"or have a leading axis of groups, and no size may be 0; got {weights}"
        )
    if len(weights) == len(src):
        if weights[0] % groups:
            raise ValueError(
                f"the {weights[0]} channels along axis 0 of weights {weights} do not divide into {groups} groups"
            )
        return (groups, weights[0] // groups, *weights[1:])
    if groups not in (1, weights[0]):
        raise ValueError(f"weights {weights} have {weights[0]} groups, but groups is {groups}")
    return weights


def check_channels(name: str, shape: Shape, weights: Shape, needed: int) -> None:
    if shape[1] != needed:
        raise ValueError(f"{name} {shape} has {shape[1]} channels, but weights {weights} need {needed}")


def check_bias(bias: Shape, dst: Shape) -> None:
    if bias != dst[1:2]:
        raise ValueError(f"bias has shape {bias}; expected {dst[1:2]}, a value for each output channel")


def forward_geometry(
    src: Shape,
    weights: Shape,
    groups: int,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    dst: Shape | None = None,
) -> tuple[Shape, tuple[Window, ...]]:
    """The grouped shape of the weights, and the windows. A backward pass also checks the shape of its `diff_dst`."""
    grouped = groups, outputs, inputs, *kernel = grouped_shape(src, weights, groups)
    check_channels("src", src, weights, groups * inputs)
    windows = make_windows(src[2:], kernel, stride, padding, dilation)
    expected = (src[0], groups * outputs, *(window.outputs for window in windows))
    if dst not in (None, expected):
        raise ValueError(f"src {src} and weights {weights} give {expected}, but diff_dst has shape {dst}")
    return grouped, windows


def check_kernel(shape: Shape, kernel: Sequence[int]) -> None:
    if not is_sequence(kernel):
        raise TypeError(f"kernel needs one entry for each spatial axis, as in ({kernel}, {kernel}); got {kernel!r}")
    if not 1 <= len(kernel) <= 3 or len(shape) != len(kernel) + 2:
        raise ValueError(
            f"src must be (batch, channels) and 1 to 3 spatial axes, one for each entry of kernel; "
            f"got src {shape} and kernel {tuple(kernel)}"
        )


def pooling_windows(
    shape: Shape, kernel: Sequence[int], stride: PerAxis | None, padding: Padding, dilation: PerAxis, ceil_mode: bool
) -> tuple[Window, ...]:
    check_kernel(shape, kernel)
    windows = make_windows(shape[2:], kernel, kernel if stride is None else stride, padding, dilation, ceil_mode)
    taps = prod(window.kernel for window in windows)
    if taps > MAX_WINDOW and taps > prod(shape[2:]):
        raise ValueError(f"kernel {tuple(kernel)} has more taps than both the image and the limit of {MAX_WINDOW}")
    return windows
