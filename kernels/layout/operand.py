"""`Operand`: a tensor as a plan sees it, free to be reshaped, transposed, sliced and broadcast without a copy."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType
from gpudnn.descriptors.window import Window


class Digit(NamedTuple):
    """An index is a number in a mixed radix. Each digit takes `extent` values, which lie `stride` elements apart.

    A plain axis has one digit, a blocked axis has more, and merged axes have those of them all.
    Where padding keeps an axis from merging evenly, its own digits stand in for the stride.
    """

    extent: int
    stride: int | tuple[Digit, ...]
    is_block: bool = False


Axis = tuple[Digit, ...]  # least significant digit first


@dataclass(frozen=True)
class Operand:
    name: str
    dtype: DataType
    shape: Shape
    axes: tuple[Axis, ...]
    reach: int
    start: int | None = None  # the offset of a slice
    skew: int = 0  # how many elements past an aligned address the tensor is known to start

    @staticmethod
    def of(name: str, desc: Desc) -> Operand:
        axes: list[list[Digit]] = [[] for _ in desc.shape]
        stride = 1
        for size, axis in reversed(desc.blocks):
            axes[axis].append(Digit(size, stride, True))
            stride *= size
        outermost = map(Digit, desc.tiles, desc.strides)
        digits = tuple((*blocks, outer) for blocks, outer in zip(axes, outermost, strict=True))
        return Operand(name, desc.dtype, desc.shape, digits, desc.span[1] - desc.span[0])

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def is_plain(self, axis: int) -> bool:
        """Whether one stride describes the axis."""
        return len(self.axes[axis]) == 1

    def stride(self, axis: int) -> int:
        """The distance between the first two elements of an axis."""
        return next(_strides(self.axes[axis]))

    def block(self, axis: int) -> int | None:
        """The size of an axis's innermost block, if it has one."""
        first = self.axes[axis][0]
        return first.extent if first.is_block else None

    def order(self) -> list[int]:
        """The axes from fastest to slowest. Those along which nothing moves come last."""
        return sorted(
            range(self.rank - 1, -1, -1), key=lambda a: (self.shape[a] == 1 or not self.stride(a), abs(self.stride(a)))
        )

    @property
    def layout(self) -> Layout:
        """A dense layout with the axes in the same order."""
        return Layout(tuple(reversed(self.order())))

    @property
    def is_broadcast(self) -> bool:
        return any(size > 1 and not self.stride(axis) for axis, size in enumerate(self.shape))

    def alignment(self, axis: int) -> int:
        """A number that divides the offset of every run of neighbours along `axis`; 0 if there is only one run."""
        axes = [self.axes[axis][1:], *(self.axes[a] for a in range(self.rank) if a != axis and self.shape[a] > 1)]
        return gcd(self.start or 0, self.skew, *(stride for digits in axes for stride in _strides(digits)))

    def broadcast(self, shape: Shape) -> Operand:
        if shape == self.shape:
            return self
        sizes, axes = (1,) * (len(shape) - self.rank) + self.shape, ((),) * (len(shape) - self.rank) + self.axes
        spread = tuple((Digit(n, 0),) if size == 1 else axis for n, size, axis in zip(shape, sizes, axes, strict=True))
        return replace(self, shape=shape, axes=spread)

    def arranged(self, *groups: int | Sequence[int]) -> Operand:
        """An axis for each group of old ones, which merge in C order. An empty group makes an axis of size 1.

        An old axis that no group names stays at index 0. Digits that follow on without a gap become one.
        """
        lists = [[group] if isinstance(group, int) else list(group) for group in groups]
        shape = tuple(prod(self.shape[axis] for axis in group) for group in lists)
        return replace(self, shape=shape, axes=tuple(self._merged(group) for group in lists))

    def split(self, axis: int, outer: int) -> Operand:
        """An axis as two, the first of size `outer`, which must divide the extent of the axis's last digit."""
        *inner, (extent, stride, _) = self.axes[axis]
        assert isinstance(stride, int) and extent % outer == 0
        axes = (Digit(outer, stride * (extent // outer)),), (*inner, Digit(extent // outer, stride))
        shape = (*self.shape[:axis], outer, self.shape[axis] // outer, *self.shape[axis + 1 :])
        return replace(self, shape=shape, axes=(*self.axes[:axis], *axes, *self.axes[axis + 1 :]))

    def diagonal(self, axis: int, other: int) -> Operand:
        """Of two plain axes of one size. A step along `axis` is then one along `other` too."""
        return self._with(axis, Digit(self.shape[axis], self.stride(axis) + self.stride(other)))

    def sliced(self, axis: int, first: int, count: int, step: int = 1) -> Operand:
        """`count` elements of a plain axis."""
        stride = self.stride(axis)
        return replace(self._with(axis, Digit(count, stride * step)), start=(self.start or 0) + first * stride)

    def unfolded(self, axis: int, window: Window) -> Operand:
        """A plain axis as two that overlap: the window's outputs, and its taps. It must not read padding."""
        stride = self.stride(axis)
        return self._with(
            axis, Digit(window.outputs, stride * window.stride), Digit(window.kernel, stride * window.dilation)
        )

    def _with(self, axis: int, *digits: Digit) -> Operand:
        assert self.is_plain(axis)
        shape = (*self.shape[:axis], *(digit.extent for digit in digits), *self.shape[axis + 1 :])
        return replace(self, shape=shape, axes=(*self.axes[:axis], *((d,) for d in digits), *self.axes[axis + 1 :]))

    def _merged(self, group: list[int]) -> Axis:
        if not group:
            return (Digit(1, 0),)
        # The outermost axis stays even at size 1, so that a batch of one needs no kernel of its own.
        digits: list[Digit] = []
        for axis in [a for a in reversed(group[1:]) if self.shape[a] > 1] + group[:1]:
            own = self.axes[axis]
            if axis != group[0] and prod(digit.extent for digit in own) != self.shape[axis]:
                own = (Digit(self.shape[axis], own),)
            last = digits[-1] if digits else None
            if last and len(own) == 1 and isinstance(last.stride, int) and own[0].stride == last.extent * last.stride:
                digits[-1] = Digit(last.extent * own[0].extent, last.stride)
            else:
                digits += own
        return tuple(digits)


def _strides(digits: Axis) -> Iterator[int]:
    for _, stride, _ in digits:
        yield from [stride] if isinstance(stride, int) else _strides(stride)
