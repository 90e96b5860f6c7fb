"""Sliding windows: the geometry that convolution and pooling share."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpudnn.descriptors.desc import Shape
from gpudnn.descriptors.limits import MAX_WINDOW

PerAxis = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Window:
    """A window of `kernel` taps that slides along one axis of `size` elements.

    Tap `k` of output `o` reads position `o * stride + k * dilation - before`.
    """

    size: int
    kernel: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False

    def __post_init__(self) -> None:
        for name in ("kernel", "stride", "dilation"):
            if not 1 <= getattr(self, name) <= MAX_WINDOW:
                raise ValueError(f"{name} must be from 1 to {MAX_WINDOW}, got {getattr(self, name)}")

    @property
    def extent(self) -> int:
        """The distance that the window covers."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        slack = self.size + self.before + self.after - self.extent
        if not self.ceil_mode:
            return slack // self.stride + 1
        outputs = (slack + self.stride - 1) // self.stride + 1
        # None starts past the data. The first test spares torch a guard on a symbolic size, where it can.
        is_past = self.after + self.stride > self.extent and (outputs - 1) * self.stride >= self.size + self.before
        return outputs - 1 if is_past else outputs

    @property
    def reach(self) -> int:
        """One past the last position that any tap reads."""
        return (self.outputs - 1) * self.stride + self.extent - self.before

    @property
    def uncropped(self) -> int:
        """How many elements negative padding leaves. It may crop more than there are."""
        return max(self.size + min(self.after, 0), 0)

    @property
    def reads_padding(self) -> bool:
        return self.before > 0 or self.reach > self.size

    def on_padded(self) -> Window:
        """The same window over a copy that holds all that it reads, padding included."""
        return replace(self, size=self.before + self.reach, before=0, after=0)

    @property
    def is_pointwise(self) -> bool:
        """Whether each output reads just the element at its own position."""
        return self.kernel == self.stride == 1 and self.before == self.after == 0


class Phase(NamedTuple):
    """The positions `first`, `first + stride`, ... of a window's input all meet the same taps.

    So their gradient is a dense convolution of the output's: `window` slides over it, with the taps in `taps`.
    Both are None where no tap reaches these positions.
    """

    first: int
    count: int  # type: ignore[assignment]
    window: Window | None
    taps: range | None


def phases(window: Window) -> list[Phase]:
    found, (stride, dilation) = [], (window.stride, window.dilation)
    shared = math.gcd(stride, dilation)
    for first in range(min(stride, window.size)):
        count, position = -(-(window.size - first) // stride), first + window.before
        lowest = position // shared * pow(dilation // shared, -1, stride // shared) % (stride // shared)
        taps = range(lowest, window.kernel, stride // shared)[::-1]
        if position % shared or not taps:
            found.append(Phase(first, count, None, None))
            continue
        before, reach = (taps[0] * dilation - position) // stride, count + (len(taps) - 1) * dilation // shared
        dense = Window(window.outputs, len(taps), 1, dilation // shared, before, reach - before - window.outputs)
        found.append(Phase(first, count, dense, taps))
    return found


def _repeated(value: Any, axes: int) -> list[Any]:
    """As in torch, one number stands for every axis, whether or not it is in a sequence."""
    entries = list(value) if is_sequence(value) else [value]
    return entries * axes if len(entries) == 1 and not is_sequence(entries[0]) else entries


def per_axis(name: str, value: Any, axes: int) -> tuple[int, ...]:
    """One integer for each of `axes` axes, from a sequence or from one integer that serves them all."""
    if type(value) is int:
        return (value,) * axes
    try:
        values = tuple(map(operator.index, _repeated(value, axes)))
    except TypeError:
        raise TypeError(f"{name} must be an integer or a sequence of integers, got {value!r}") from None
    if len(values) != axes:
        raise ValueError(f"{name} needs {axes} entries, got {values}")
    return values


def padding_pairs(padding: Any, axes: int) -> list[tuple[int, ...]]:
    """`(before, after)` for each axis, from numbers or "valid"."""
    if isinstance(padding, str):
        if padding != "valid":
            raise ValueError(f"padding must be 'same', 'valid' or numbers, got {padding!r}")
        padding = 0
    if type(padding) is int:
        return [(padding, padding)] * axes
    entries = _repeated(padding, axes)
    if len(entries) != axes:
        raise ValueError(f"padding needs a number or a (before, after) pair for each of {axes} axes, got {padding!r}")
    return [per_axis("padding", entry, 2) for entry in entries]


def make_windows(
    sizes: Sequence[int], kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis, ceil_mode: bool = False
) -> tuple[Window, ...]:
    """A window for each spatial axis, from the arguments as a user gives them."""
    axes = len(sizes)
    same = isinstance(padding, str) and padding == "same"
    columns = per_axis("kernel", kernel, axes), per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    windows = []
    for size, k, s, d, (before, after) in zip(
        sizes, *columns, padding_pairs(0 if same else padding, axes), strict=True
    ):
        if not (0 <= before <= MAX_WINDOW and abs(after) <= MAX_WINDOW):
            raise ValueError(
                f"padding must be from 0 to {MAX_WINDOW}, or negative only after the data; got {before, after}"
            )
        window = Window(size, k, s, d, before, after, bool(ceil_mode))
        if same:
            total = max(0, (-(-size // s) - 1) * s + window.extent - size)
            window = replace(window, before=total // 2, after=total - total // 2)
        if window.outputs < (1 if size else 0):
            raise ValueError(
                f"a window that spans {window.extent} (kernel {k}, dilation {d}) does not fit "
                f"in an axis of size {size} with padding {(window.before, window.after)}"
            )
        windows.append(window)
    return tuple(windows)


def transposed_windows(
    sizes: Shape, kernel: Shape, stride: PerAxis, padding: Padding, output_padding: PerAxis, dilation: PerAxis
) -> tuple[Window, ...]:
    """The windows that take the result back to `sizes`. With "same" padding, each axis grows by its stride."""
    axes, same = len(sizes), isinstance(padding, str) and padding == "same"
    strides, dilations = per_axis("stride", stride, axes), per_axis("dilation", dilation, axes)
    extras, pairs, grown, paddings = (
        per_axis("output_padding", output_padding, axes),
        padding_pairs(0 if same else padding, axes),
        [],
        [],
    )
    for size, k, s, d, extra, (before, after) in zip(sizes, kernel, strides, dilations, extras, pairs, strict=True):
        extent = Window(size, k, s, d).extent
        if not 0 <= extra < max(s, d):
            raise ValueError(
                f"output_padding {extra} must be below the stride {s} or the dilation {d}, and not negative"
            )
        if same:
            before = max(extent - s, 0) // 2
            after = extent - s - before
        grown.append((size - 1) * s + extent - before - after + extra)
        paddings.append((before, after - extra))
        if size < 1 or grown[-1] < 1:
            raise ValueError(
                f"an axis of size {size} with kernel {k}, stride {s} and padding {before, after} gives no output"
            )
    return make_windows(grown, kernel, strides, paddings, dilations)


def is_sequence(value: Any) -> bool:
    if isinstance(value, int):  # first, since torch.compile cannot look for the attributes of a symbolic one
        return False
    return isinstance(value, (tuple, list, Sequence)) or getattr(value, "ndim", 0) > 0
