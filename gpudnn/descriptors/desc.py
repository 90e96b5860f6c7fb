"""`Desc`: the shape, type and layout of a tensor, without its data."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from gpudnn.descriptors.limits import MAX_ELEMENTS, MAX_RANK
from gpudnn.descriptors.tags import Block, Layout, channels_first, channels_last, parse_tag
from gpudnn.descriptors.types import DataType, as_type, f32

Shape = tuple[int, ...]


@dataclass(frozen=True, init=False, repr=False)
class Desc:
    """A tensor's logical shape, its element type, and where each element lies.

    `layout` is a oneDNN format tag (C order if omitted), or "any" to let a primitive choose.
    `strides`, in elements, describe a view instead: they may leave gaps, or be zero or negative.
    """

    shape: Shape
    dtype: DataType
    strides: Shape  # between neighbouring tiles; without inner blocks, a tile is one element
    blocks: tuple[Block, ...]
    is_any: bool

    def __init__(
        self,
        shape: Iterable[int],
        dtype: Any = f32,
        layout: str | Layout | None = None,
        *,
        strides: Iterable[int] | None = None,
    ) -> None:
        shape = as_shape(shape)
        is_any = isinstance(layout, str) and layout == "any"
        if layout is None or is_any:
            layout = channels_first(len(shape))
        elif not isinstance(layout, Layout):
            layout = parse_tag(layout, len(shape))
        vars(self).update(shape=shape, dtype=as_type(dtype), blocks=layout.blocks, is_any=is_any)

        dense = self._dense_strides(layout.order)
        strides = dense if strides is None else tuple(map(operator.index, strides))
        if len(strides) != len(shape):
            raise ValueError(f"shape {shape} needs {len(shape)} strides, got {strides}")
        vars(self)["strides"] = self._canonical(strides)
        if max(prod(filter(None, self.padded_shape)), self.span[1] - self.span[0]) > MAX_ELEMENTS:
            raise ValueError(f"a tensor of shape {shape} and strides {strides} is past the limit of 2**48 elements")

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> Any:
        return partial(Desc, strides=self.strides), (self.shape, self.dtype, "any" if self.is_any else self.layout)

    @cached_property
    def _hash(self) -> int:
        return hash((self.shape, self.dtype, self.strides, self.blocks))

    def __repr__(self) -> str:
        if self.is_any or self.is_dense:
            return f"Desc({self.shape}, {self.dtype}, {'any' if self.is_any else str(self.layout)!r})"
        tag = f"{str(self.layout)!r}, " if self.blocks else ""
        return f"Desc({self.shape}, {self.dtype}, {tag}strides={self.strides})"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def tile(self) -> Shape:
        """The inner tile's size along each axis."""
        return tuple(prod(size for size, on in self.blocks if on == axis) for axis in range(self.rank))

    @cached_property
    def tiles(self) -> Shape:
        """The number of tiles along each axis."""
        return tuple(-(-size // tile) for size, tile in zip(self.shape, self.tile, strict=True))

    @property
    def padded_shape(self) -> Shape:
        return tuple(map(operator.mul, self.tiles, self.tile))

    @cached_property
    def span(self) -> tuple[int, int]:
        """The lowest offset that the tensor uses, and one past the highest, counted from its first element."""
        if not self.size:
            return 0, 0
        reach = [(count - 1) * stride for count, stride in zip(self.tiles, self.strides, strict=True)]
        return sum(min(step, 0) for step in reach), sum(max(step, 0) for step in reach) + prod(self.tile)

    @cached_property
    def nbytes(self) -> int:
        """The size of a buffer that holds the tensor, padding and gaps included."""
        return self.dtype.nbytes(self.span[1] - self.span[0])

    @cached_property
    def layout(self) -> Layout:
        """The nearest dense layout. Where the strides leave a choice, it is channels-first, or else channels-last."""
        return self._nearest_layout(self.strides)

    @property
    def is_dense(self) -> bool:
        return self.strides == self._dense_strides(self.layout.order)

    @cached_property
    def is_c_contiguous(self) -> bool:
        return not self.blocks and self.strides == self._dense_strides(range(self.rank))

    @cached_property
    def is_native(self) -> bool:
        """Whether strides alone describe the layout, and each element has bytes of its own."""
        return not self.blocks and self.dtype.bits >= 8

    def dense(self, dtype: DataType | None = None) -> Desc:
        """The same shape and order of axes, with no gaps."""
        return Desc(self.shape, dtype or self.dtype, self.layout)

    def with_type(self, dtype: DataType) -> Desc:
        return Desc(self.shape, dtype, self.layout, strides=self.strides)

    def _dense_strides(self, order: Sequence[int]) -> Shape:
        strides, step = [0] * self.rank, prod(self.tile)
        for axis in reversed(order):
            strides[axis] = step
            step *= max(1, self.tiles[axis])
        return tuple(strides)

    def _canonical(self, strides: Shape) -> Shape:
        """Strides that address nothing are arbitrary. Settle them, so that equal layouts have equal descriptors."""
        if not self.size:
            return self._dense_strides(range(self.rank))
        dense = self._dense_strides(self._nearest_layout(strides).order)
        return tuple(
            given if count > 1 else usual for count, given, usual in zip(self.tiles, strides, dense, strict=True)
        )

    def _nearest_layout(self, strides: Shape) -> Layout:
        telling = [axis for axis in range(self.rank) if self.tiles[axis] > 1 and strides[axis]]
        telling.sort(key=lambda axis: -abs(strides[axis]))
        for usual in (channels_first(self.rank), channels_last(self.rank)):
            if [axis for axis in usual.order if axis in telling] == telling:
                return Layout(usual.order, self.blocks)
        rest = iter(telling)
        return Layout(tuple(next(rest) if axis in telling else axis for axis in range(self.rank)), self.blocks)


def as_shape(shape: Iterable[int]) -> Shape:
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        raise TypeError(f"a shape is a sequence of integers, got {shape!r}") from None
    if len(sizes) > MAX_RANK:
        raise ValueError(f"a tensor has at most {MAX_RANK} axes, got {len(sizes)}")
    if min(sizes, default=0) < 0:
        raise ValueError(f"shape {sizes} has a negative size")
    return sizes


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """NumPy's broadcasting, or None where it fails."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None
