"""`Form`: how a lazy array lies in its buffer. NumPy works out each view, on an array whose memory is never touched."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from operator import itemgetter, mul
from typing import Any, TypeVar

import numpy as np

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.limits import MAX_RANK
from gpudnn.graph.views import View, intersection, whole_box

T = TypeVar("T")
_MOST_DERIVED = 4096
_NOWHERE = np.zeros(1, np.uint8)


class NotLazy(Exception):
    """This cannot be recorded, so the array's own library has to compute it, or to say what is wrong with it."""


def _changed(shape: Shape, strides: Shape, change: Callable[[Any], Any]) -> tuple[int, Shape, Shape]:
    """The offset, shape and strides of a view."""
    shadow = np.lib.stride_tricks.as_strided(_NOWHERE, shape, strides, writeable=False)
    view = change(shadow)
    return view.ctypes.data - shadow.ctypes.data, view.shape, view.strides


def reshaped(shadow: Any, shape: Any) -> Any:
    """Raises `NotLazy` where NumPy would have to copy, which is where it would merge axes with a gap between them."""
    wanted = np.broadcast_to(0, shadow.shape).reshape(shape).shape  # checked, and with any -1 worked out
    cuts = set(accumulate(wanted, mul))
    axes = [(size, stride) for size, stride in zip(shadow.shape, shadow.strides, strict=True) if size != 1]
    for cut, ((_, outer), (size, inner)) in zip(accumulate((n for n, _ in axes), mul), pairwise(axes), strict=False):
        if shadow.size and cut not in cuts and outer != size * inner:
            raise NotLazy("it needs a copy")
    return shadow.reshape(wanted)


def common_factors(shape: Sequence[int], other: Sequence[int]) -> list[Shape]:
    """Each axis in factors, such that the axes of another shape of that size are products of them too."""
    cuts = sorted({1, *accumulate(shape, mul), *accumulate(other, mul)})
    if not cuts[0] or any(high % low for low, high in pairwise(cuts)) or len(cuts) > MAX_RANK + 1:
        raise NotLazy("the shapes have no factors in common")
    bounds = pairwise(accumulate(shape, mul, initial=1))
    return [tuple(high // low for low, high in pairwise(cuts) if first <= low < last) for first, last in bounds]


def _as_map(shape: Shape, change: Callable[[Any], Any]) -> View | None:
    """The change as a map of indices, if it is one. With gaps between the axes, an offset spells one index."""
    radices = tuple(prod(size + 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))

    def index(offset: int) -> tuple[int, ...]:
        digits = (abs(offset) // radix % (size + 1) for radix, size in zip(radices, shape, strict=True))
        return tuple(digit if offset > 0 else -digit for digit in digits)

    try:
        offset, new_shape, strides = _changed(shape, radices, change)
    except NotLazy:
        return None
    view = View.of(0, new_shape, index(offset), map(index, strides))
    return view if view.size and intersection(view.bounds(), whole_box(shape)) == view.bounds() else None


def _remember(known: dict[Hashable, T], key: Hashable, value: T) -> T:
    if len(known) > _MOST_DERIVED:
        known.clear()
    return known.setdefault(key, value)


class Form:
    """Equal forms are nearly always one object, so a trace looks them up by identity."""

    __slots__ = ("_derived", "_indexed", "_offset", "desc", "is_scalar", "is_writable", "shape", "view")

    def __init__(self, desc: Desc, view: View, offset: int, is_scalar: bool, is_writable: bool) -> None:
        """A scalar is what NumPy returns in place of an array without axes: it is a value, and has no views."""
        self.desc, self.shape, self.view, self._offset = desc, desc.shape, view, offset
        self.is_scalar, self.is_writable = is_scalar, is_writable
        self._derived: dict[Hashable, Form] = {}
        self._indexed: dict[Hashable, tuple[Form, Callable[[Any], Any]]] = {}

    @staticmethod
    @lru_cache(1 << 14)
    def whole(desc: Desc, is_scalar: bool = False, is_writable: bool = True) -> Form:
        return Form(desc, View.whole(0, desc.shape), 0, is_scalar, is_writable and not is_scalar)

    def derived(self, key: Hashable, change: Callable[[Any], Any], is_writable: bool = True) -> Form:
        """The view that `change` makes of a NumPy array. `key` stands for the change."""
        return self._derived.get(key) or _remember(self._derived, key, self._derive(change, is_writable))

    def has_view(self, key: Hashable, change: Callable[[Any], Any]) -> bool:
        try:
            return bool(self.derived(key, change))
        except NotLazy:
            return False

    def indexed(self, key: tuple[Any, ...]) -> tuple[Form, Callable[[Any], Any]]:
        """The view for a basic index whose slices are tuples, and the function that takes it of an array."""
        if found := self._indexed.get(key):
            return found
        entries = tuple(slice(*entry) if type(entry) is tuple else entry for entry in key)
        change: Callable[[Any], Any] = itemgetter(entries if ... in key else (*entries, ...))
        return _remember(self._indexed, key, (self._derive(change, True), change))

    def _derive(self, change: Callable[[Any], Any], is_writable: bool) -> Form:
        if not self.desc.is_native or self.is_scalar:
            raise NotLazy(f"{self.desc} has no views")
        offset, shape, strides = _changed(self.shape, self.desc.strides, change)
        if len(shape) > MAX_RANK:
            raise NotLazy(f"it has more than {MAX_RANK} axes")
        offset, inner = self._offset + offset if prod(shape) else 0, _as_map(self.shape, change)
        flat = View.of(0, shape, (offset,), ((stride,) for stride in strides), is_flat=True)
        view = flat if inner is None else self.view.through(inner)
        return Form(
            Desc(shape, self.desc.dtype, strides=strides), view, offset, False, is_writable and self.is_writable
        )
