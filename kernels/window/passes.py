"""`Passes`: a window that is too large to unroll, as a loop over pieces that are not."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import mul
from typing import NamedTuple

from gpudnn.kernels.language import Index
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import unravel
from gpudnn.kernels.window.patch import Patch, choose_patch
from gpudnn.kernels.window.sliding import Sliding, ravel

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window

_MOST_PASSES = 1024  # whose plain sum stays accurate
_LONGEST_PIECE = 32  # vector operations for each output


class Passes(NamedTuple):
    counts: tuple[int, ...]  # of pieces, along each spatial axis
    piece: tuple[int, ...]

    @staticmethod
    def one(windows: Sequence[Window]) -> Passes:
        return Passes((1,) * len(windows), tuple(window.kernel for window in windows))

    @staticmethod
    def of(windows: Sequence[Window], patch: Patch, work: int = 1) -> Passes:
        """A piece runs the way that the patch does, so that its outputs share loads. A tap takes `work` operations."""
        along = max(range(len(windows)), key=lambda axis: (windows[axis].kernel > 1, patch.runs[axis], axis))
        length = max(size for size in range(1, max(_LONGEST_PIECE // work, 1) + 1) if windows[along].kernel % size == 0)
        piece = tuple(length if axis == along else 1 for axis in range(len(windows)))
        return Passes(tuple(window.kernel // size for window, size in zip(windows, piece, strict=True)), piece)

    @property
    def total(self) -> int:
        return prod(self.counts)

    def objection(self) -> str | None:
        is_too_many = self.total > _MOST_PASSES
        return f"it takes a window in at most {_MOST_PASSES} passes, not {self.total}" if is_too_many else None

    def _first_tap(self, number: Index) -> list[Index]:
        steps = zip(unravel(number, self.counts), self.counts, self.piece, strict=True)
        return [step * size if count > 1 else 0 for step, count, size in steps]

    def tap(self, number: Index, within: int) -> Index:
        """The number in the whole window of a tap of this pass."""
        sizes = list(map(mul, self.counts, self.piece))
        return ravel(self._first_tap(number), sizes) + ravel(unravel(within, self.piece), sizes)

    def sliding(self, whole: Sliding, number: Index) -> Sliding:
        pieces = zip(whole.slides, self._first_tap(number), self.piece, strict=True)
        slides = (s._replace(kernel=size, before=s.before - first * s.dilation) for s, first, size in pieces)
        return whole._replace(slides=tuple(slides))


def patch_for_passes(tensors: Sequence[Operand], windows: Sequence[Window], device: Device, run: int) -> Patch:
    """Vectors along a row would have to know each tap's alignment on a GPU, and to gather under a long stride."""
    is_scalar = tensors[0].order()[0] != 1 and (device.is_gpu or windows[-1].stride > 4)
    return choose_patch(tensors, windows, device, (run,), 1 if is_scalar else 4 if device.is_gpu else 16)
