"""`Form`: how a lazy array lies in its buffer. NumPy works out each view, on an array whose memory is never touched."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.limits import MAX_RANK
from gpudnn.graph.views import View, intersection, whole_box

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
    """Raises `NotLazy` where NumPy would have to copy."""
    wanted = np.broadcast_to(0, shadow.shape).reshape(shape).shape  # checked, and with any -1 worked out
    try:
        if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
            return shadow.reshape(wanted, copy=False)
        rows = np.lib.stride_tricks.as_strided(_NOWHERE, shadow.shape, shadow.strides, writeable=False)
        if not _merges_evenly(rows, wanted):
            raise ValueError
        return shadow.reshape(wanted)
    except ValueError:
        raise NotLazy("needs a copy") from None


def _merges_evenly(array: Any, shape: Shape) -> bool:
    """Whether the axes that a reshape merges follow on without gaps. Asked to, an older NumPy would try to copy."""
    kept = {prod(shape[axis:]) for axis in range(len(shape) + 1)}
    axes = [(size, stride) for size, stride in zip(array.shape, array.strides, strict=True) if size != 1]
    return not array.size or all(
        prod(size for size, _ in axes[inner:]) in kept or axes[inner - 1][1] == prod(axes[inner])
        for inner in range(1, len(axes))
    )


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


class Form:
    """Equal forms are nearly always one object, so a trace looks them up by identity."""

    __slots__ = ("_derived", "_offset", "desc", "is_scalar", "is_writable", "shape", "view")

    def __init__(self, desc: Desc, view: View, offset: int, is_scalar: bool, is_writable: bool) -> None:
        """A scalar is what NumPy returns in place of an array without axes: it is a value, and has no views."""
        self.desc, self.shape, self.view, self._offset = desc, desc.shape, view, offset
        self.is_scalar, self.is_writable = is_scalar, is_writable
        self._derived: dict[Hashable, Form] = {}

    @staticmethod
    @lru_cache(1 << 14)
    def whole(desc: Desc, is_scalar: bool = False, is_writable: bool = True) -> Form:
        return Form(desc, View.whole(0, desc.shape), 0, is_scalar, is_writable and not is_scalar)

    def derived(self, key: Hashable, change: Callable[[Any], Any], is_writable: bool = True) -> Form:
        """The view that `change` makes of a NumPy array. `key` stands for the change."""
        found = self._derived.get(key)
        if found is None:
            if len(self._derived) > _MOST_DERIVED:
                self._derived.clear()
            found = self._derived[key] = self._derive(change, is_writable)
        return found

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
