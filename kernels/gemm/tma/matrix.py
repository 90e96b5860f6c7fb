"""`Matrix`: a tensor as TMA addresses it, in boxes of a few lines by a run of contiguous elements.

Whatever lies outside the tensor reads as zero and is never written, which deals with padding and every ragged edge.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from gpudnn.kernels.gemm.im2col import Im2col
from gpudnn.kernels.gemm.tensor_core.instructions import CHUNK_BYTES
from gpudnn.kernels.gemm.tma import instructions as ptx
from gpudnn.kernels.language import Index, Value, argument, divisor, select
from gpudnn.kernels.language.records import TensorMap, tensor_map
from gpudnn.kernels.layout.operand import Digit, Operand
from gpudnn.kernels.layout.view import SECTOR_BYTES
from gpudnn.kernels.window.sliding import Slide

from gpudnn.descriptors.window import Window

_MOST_AXES, _MOST_STRIDE = 5, 8
_LIMIT = 1 << 30  # of a coordinate
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of im2col mode's corners and offsets, by the number of spatial axes


class Coordinate(NamedTuple):
    """What one digit of an index becomes."""

    extent: Any  # to divide by; None for the last digit
    last: Index | None  # that it counts down from, since TMA takes no negative stride
    is_broadcast: bool


class Matrix(NamedTuple):
    """In tiled mode, its lines are evenly spaced, and the digits of its planes are further coordinates.

    In im2col mode, a line is the pixel under one tap of a window. Its planes are the group and the tap.
    """

    map: Value
    planes: tuple[tuple[Coordinate, ...], ...] = ()
    im2col: Im2col | None = None
    groups: tuple[Index, Index] | None = None  # in im2col mode: the elements from one to the next, and in each

    @property
    def misalignment(self) -> int:
        """For a plan: 0 if its lines are aligned, 1 if they straddle the L2 cache's, and 2 if its sectors too."""
        _, element_bytes, _, (stride, *_), (elements, _), *_ = self.map.ir.tensor_map
        return 2 if stride % SECTOR_BYTES else int(stride % (elements * element_bytes) != 0)

    def _coordinates(self, element: Index, line: Index, planes: Sequence[Index]) -> list[Index]:
        if self.im2col:
            image, positions = self.im2col.locate(line)
            if self.groups:  # a tile's further slabs may lie past the end of its group
                step, length = self.groups
                element = select(element < length, element + planes[0] * step, _LIMIT)
            return [element, *reversed(positions), image]
        found = [element, line]
        for rest, coordinates in zip(planes, self.planes, strict=True):
            for extent, last, is_broadcast in coordinates:
                rest, digit = (0, rest) if extent is None else divmod(rest, extent)
                found += [] if is_broadcast else [digit if last is None else last - digit]
        return found

    def load(self, to: Index, barrier: Index, element: Index, line: Index, planes: Sequence[Index]) -> None:
        offsets = self.im2col.distances(planes[1])[::-1] if self.im2col else ()
        ptx.load_box(to, barrier, self.map, self._coordinates(element, line, planes), offsets)

    def store(self, source: Index, element: Index, line: Index, planes: Sequence[Index]) -> None:
        ptx.store_box(source, self.map, self._coordinates(element, line, planes), self.im2col is not None)


class Lines(NamedTuple):
    """A `Matrix` as a plan sees it. The axes are (group, plane, element, line), and then one for each window."""

    operand: Operand
    windows: tuple[Window, ...] = ()

    def matrix(self, elements: int, lines: int, is_written: bool = False) -> Matrix | None:
        """With boxes of this size, if TMA can address it."""
        axes = tuple(tuple(digit for digit in axis if digit.extent > 1) or axis[:1] for axis in self.operand.axes)
        operand = replace(self.operand, axes=axes)
        is_regular = all(isinstance(digit.stride, int) and not digit.is_block for axis in axes for digit in axis)
        if not (is_regular and operand.is_plain(2) and operand.stride(2) == 1 and operand.dtype.bits in (8, 16, 32)):
            return None
        if is_written and operand.dtype.nbytes(operand.shape[2]) % CHUNK_BYTES:  # a store writes whole chunks
            return None
        found = Lines(operand, self.windows)._with_windows()
        return (found._im2col if found.windows else found._tiled)(elements, lines, is_written)

    def _with_windows(self) -> Lines:
        """Lines with several digits are pixels under windows of one tap."""
        axes, shape = self.operand.axes, self.operand.shape
        _, *sizes = extents = [digit.extent for digit in reversed(axes[3])]
        if self.windows or not sizes:
            return self
        axes = (*axes[:3], *((digit,) for digit in reversed(axes[3])))
        return Lines(replace(self.operand, shape=(*shape[:3], *extents), axes=axes), tuple(Window(n, 1) for n in sizes))

    def _tiled(self, elements: int, lines: int, is_written: bool) -> Matrix | None:
        operand, start, planes = self.operand, 0, []
        axes = [Digit(operand.shape[axis], operand.stride(axis)) for axis in (2, 3)]
        for axis in (0, 1):
            # A lone plane keeps its coordinate, so that a batch of one needs no kernel of its own.
            digits, coordinates = operand.axes[axis] if axis or operand.shape[0] > 1 else (), []
            for number, (extent, stride, _) in enumerate(digits, 1):
                assert isinstance(stride, int)
                axes += [Digit(extent, abs(stride))] * (stride != 0)
                start += min(stride, 0) * (extent - 1)
                modulus = divisor(extent, True) if number < len(digits) else None
                coordinates.append(Coordinate(modulus, argument(extent - 1) if stride < 0 else None, stride == 0))
            planes.append(tuple(coordinates))
        found = self._map(axes, start, is_written, box=(elements, lines))
        return None if found is None else Matrix(found, tuple(planes))

    def _im2col(self, elements: int, lines: int, is_written: bool) -> Matrix | None:
        """It has no coordinate for groups, which follow each other along the elements. No box may straddle two."""
        operand, windows = self.operand, self.windows
        (groups, planes, channels, *_), pixel_axes = operand.shape, range(operand.rank - 1, 2, -1)
        step = operand.stride(0) if groups > 1 else 0
        if planes > 1 or len(windows) not in _CORNER_BITS or not all(map(operand.is_plain, (0, *pixel_axes))):
            return None
        if groups > 1 and (channels % elements or step < 0 or operand.dtype.nbytes(step) % CHUNK_BYTES):
            return None
        corners = tuple((-w.before, w.reach - w.extent + 1 - w.size) for w in reversed(windows))
        half = 1 << _CORNER_BITS[len(windows)] - 1
        if any(w.stride > _MOST_STRIDE or w.extent > 2 * half for w in windows):
            return None
        if not all(-half <= corner < half for pair in corners for corner in pair):
            return None
        axes = [
            Digit((groups - 1) * step + channels, 1),
            *(Digit(operand.shape[a], operand.stride(a)) for a in pixel_axes),
        ]
        steps = tuple(window.stride for window in reversed(windows))
        found = self._map(axes, 0, is_written, box=(elements, lines), corners=corners, steps=steps)
        slides = (Slide.of(w, False)._replace(kernel=divisor(w.kernel, True)) for w in windows)
        outputs = (divisor(w.outputs, True) for w in windows)
        im2col = Im2col(None, tuple(slides), tuple(outputs), False, 0, 0)  # type: ignore[arg-type]
        return (
            None if found is None else Matrix(found, (), im2col, (argument(step), argument(channels)) if step else None)
        )

    def _map(self, axes: Sequence[Any], start: int, is_written: bool, **fields: Any) -> Value | None:
        operand, size = self.operand, self.operand.dtype.nbytes(1)
        start = (start + (operand.start or 0)) * size
        sizes = tuple(axis.extent for axis in axes)
        strides = tuple(axis.stride * size if axis.extent > 1 else CHUNK_BYTES for axis in axes[1:])
        is_aligned = all(x % CHUNK_BYTES == 0 for x in (start, operand.skew * size, *strides))
        if (
            not is_aligned
            or len(axes) > _MOST_AXES
            or min(strides) <= 0
            or max(*sizes, prod(operand.shape[3:])) >= _LIMIT
        ):
            return None
        return tensor_map(operand.name, TensorMap(start, size, sizes, strides, **fields), is_written)
