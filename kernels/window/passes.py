"""`Passes`: a window that is too large to unroll, as a loop over pieces that are not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import mul
from typing import Any, NamedTuple

from gpudnn.kernels.language import Index, all_of, either
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.layout.sweep import Box, ceil_div, unravel
from gpudnn.kernels.layout.view import Place
from gpudnn.kernels.window.blocking import Blocking, choose_blocking
from gpudnn.kernels.window.sliding import FIRST_SPATIAL, Sliding, ravel

from gpudnn.descriptors.device import Device
from gpudnn.descriptors.window import Window

_MOST_PASSES = 1024  # whose plain sum stays accurate
_LONGEST_PIECE = 32  # vector operations for each output
TapNumber = Callable[[int], Index]  # in the whole window, of the tap that has this number in a piece


class Passes(NamedTuple):
    counts: tuple[Any, ...]  # of pieces, along each spatial axis
    piece: tuple[int, ...]
    last: tuple[int, ...]  # the piece that ends a row of them, which is shorter if their length does not divide it
    is_clipped: bool = True  # whether it skips the pieces that read only padding

    @staticmethod
    def by_taps(sliding: Sliding) -> Passes:
        """For a window of any size, which need not be compiled in."""
        tap = (1,) * len(sliding.slides)
        return Passes(tuple(slide.kernel for slide in sliding.slides), tap, tap)

    @staticmethod
    def of(windows: Sequence[Window], blocking: Blocking, work: int = 1) -> Passes:
        """A piece runs along the block of outputs, so that those share loads. A tap takes `work` operations."""
        along = max(range(len(windows)), key=lambda axis: (windows[axis].kernel > 1, blocking.runs[axis], axis))
        kernel, longest = windows[along].kernel, max(_LONGEST_PIECE // work, 1)
        length = max(size for size in range(1, longest + 1) if kernel % size == 0)
        if 3 * length < min(longest, kernel):  # a second shape of piece doubles the code, so it is the last resort
            length = ceil_div(kernel, ceil_div(kernel, longest))
        piece = tuple(length if axis == along else 1 for axis in range(len(windows)))
        counts = tuple(ceil_div(window.kernel, size) for window, size in zip(windows, piece, strict=True))
        last = tuple((window.kernel - 1) % size + 1 for window, size in zip(windows, piece, strict=True))
        return Passes(counts, piece, last, any(window.extent > 2 * window.size for window in windows))

    def objection(self) -> str | None:
        total = prod(self.counts)
        return f"it takes a window in at most {_MOST_PASSES} passes, not {total}" if total > _MOST_PASSES else None

    def reaching(self, whole: Sliding, place: Place) -> Box:
        """The pieces to visit, which include all that reach into the source."""
        box = Box([], [])
        for slide, first, outputs, count, size in zip(
            whole.slides, place.at[FIRST_SPATIAL:], whole.covered(place), self.counts, self.piece, strict=True
        ):
            is_all = not self.is_clipped or (isinstance(count, int) and count == 1)
            box.starts.append(0 if is_all else slide.taps_below(slide.position(first + outputs - 1), 0) // size)
            box.stops.append(count if is_all else ceil_div(slide.taps_below(slide.position(first), slide.size), size))
        return box

    def visit(self, whole: Sliding, piece: Sequence[Index], compute: Callable[[Sliding, TapNumber], Any]) -> Any:
        """`compute` gets the piece as a window of its own."""
        firsts, kernels = list(map(mul, piece, self.piece)), [slide.kernel for slide in whole.slides]

        def of_shape(shape: Sequence[int]) -> Any:
            axes = zip(whole.slides, firsts, shape, strict=True)
            slides = tuple(s._replace(kernel=size, before=s.before - first * s.dilation) for s, first, size in axes)
            return compute(
                whole._replace(slides=slides),
                lambda number: ravel(firsts, kernels) + ravel(unravel(number, shape), kernels),
            )

        is_full = all_of(piece[a] < self.counts[a] - 1 for a in range(len(piece)) if self.last[a] < self.piece[a])
        return either(is_full, partial(of_shape, self.piece), partial(of_shape, self.last))


def blocking_for_passes(tensors: Sequence[Operand], windows: Sequence[Window], device: Device, *runs: int) -> Blocking:
    """Vectors along a row would have to know each tap's alignment on a GPU, and to gather under a long stride."""
    is_scalar = tensors[0].order()[0] != 1 and (device.is_gpu or windows[-1].stride > 4)
    return choose_blocking(tensors, windows, device, runs, 1 if is_scalar else 4 if device.is_gpu else 16)
