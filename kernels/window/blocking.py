"""Chooses how many outputs of a sliding window one work-item takes, and sets up the kernel's walk over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.language import argument
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Schedule, power_of_two_above, schedule, widest
from gpudnn.kernels.layout.view import Vectors
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Slide, Sliding

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window

_WORK_ITEMS = 128  # these kernels take many registers, and small work-groups waste fewer of a GPU's


class Blocking(NamedTuple):
    """Register blocking: vectors of `width` along `axis`, for `runs` neighbouring outputs along each spatial axis."""

    axis: int
    width: int
    runs: tuple[int, ...]

    def vectors(self, device: Device) -> Vectors:
        return Vectors(device, self.axis, self.width)

    def sliding(
        self,
        src: Operand,
        windows: Sequence[Window],
        device: Device,
        dtype: DataType,
        fill: Any = 0,
        is_constant: bool = True,
        has_positions: bool = False,
    ) -> Sliding:
        slides, last = [Slide.of(window, is_constant) for window in windows], src.rank - 1
        if device.is_gpu and self.axis == last and self.width > 1:
            slides[-1] = slides[-1]._replace(before=windows[-1].before)
        # Where a pixel's stride follows from the channels alone, compiling it in saves a multiplication for each tap.
        is_pixel = is_constant and src.is_plain(last) and src.stride(last) in (src.shape[1], src.block(1))
        view = self.vectors(device).view(src, [last] * is_pixel)
        plane = tuple(argument(window.size) for window in windows if has_positions)
        return Sliding(view, tuple(slides), self.runs, dtype, fill, not device.is_gpu, plane)

    def schedule(self, src: Operand, dst: Operand, device: Device, work: int) -> Schedule:
        """Visit the blocks of `dst` in the order of the source's memory. An output takes `work` vector operations."""
        steps = {axis: run for axis, run in enumerate(self.runs, FIRST_SPATIAL) if run > 1}
        like, vectors = replace(src, shape=dst.shape), self.vectors(small_groups(device))
        return schedule(
            like, vectors, steps=steps, work=work * prod(self.runs), order=src.order(), is_size_fixed=self.axis == 1
        )


def small_groups(device: Device) -> Device:
    return replace(device, largest_group=min(device.largest_group, _WORK_ITEMS))


def _row_run(window: Window) -> int:
    """Outputs along a row that a GPU's work-item takes. An odd number keeps clear of bank conflicts in L1."""
    overlap = window.kernel // window.stride
    return 15 if overlap >= 64 else 7 if overlap > 9 else 3 if overlap > 1 else 1


def choose_blocking(
    tensors: Sequence[Operand], windows: Sequence[Window], device: Device, runs: Sequence[int] = (), limit: int = 16
) -> Blocking:
    """Vectors along the fastest axis of the first tensor, which is the source.

    `runs` go to the last spatial axes that the vectors leave free. A GPU takes them only where windows overlap.
    """
    src, axis = tensors[0], tensors[0].order()[0]
    limit = min(limit, 8) if device.is_gpu else limit
    if axis < FIRST_SPATIAL:
        width = widest(device, axis, tensors, min(power_of_two_above(src.shape[axis]), limit)).width
    elif device.is_gpu:
        window = windows[-1]
        is_tiled = (
            axis == src.rank - 1 and window.stride <= 2 and window.after >= 0 and window.extent <= 9 and bool(runs)
        )
        sizes = window.size | window.outputs  # the width must divide both
        width = widest(device, axis, [src], min(limit, sizes & -sizes or 1)).width if is_tiled else 1
    else:
        width = widest(device, axis, [src], limit).width if src.is_plain(axis) else 1
    free = [number for number in range(len(windows)) if number + FIRST_SPATIAL != axis]
    chosen = [1] * len(windows)
    is_lone_row = device.is_gpu and width == 1 and bool(runs) and all(windows[number].kernel == 1 for number in free)
    if is_lone_row and axis == src.rank - 1 and windows[-1].dilation == 1:
        return Blocking(axis, 1, (*chosen[1:], _row_run(windows[-1])))
    for number, run in zip(reversed(free), reversed(runs), strict=False):
        chosen[number] = run if windows[number].extent > windows[number].stride or not device.is_gpu else 1
    return Blocking(axis, width, tuple(chosen))
