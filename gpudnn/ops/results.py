"""Settles a primitive's result from what the caller asked for."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.tags import Layout
from gpudnn.descriptors.types import DataType, as_type

_MOST_OFFSETS = 1 << 20  # that are listed to tell whether interleaved strides collide


def settle(shape: Shape, inferred: DataType, usual: Layout | None, dtype: Any, layout: Any, dst: Desc | None) -> Desc:
    """`inferred` and `usual` hold where none of `dtype`, `layout` and `dst` says otherwise."""
    layout = None if isinstance(layout, str) and layout == "any" else layout
    if dst is None:
        return Desc(shape, inferred if dtype is None else dtype, usual if layout is None else layout)
    if not isinstance(dst, Desc):
        raise TypeError(f"dst must be a Desc, got {type(dst).__name__}")
    if dst.shape != shape:
        raise ValueError(f"the result has shape {shape}, but out has {dst.shape}")
    if dtype is not None and as_type(dtype) is not dst.dtype:
        raise ValueError(f"dtype is {as_type(dtype)}, but out is {dst.dtype}")
    if dst.is_any:
        return settle(shape, dst.dtype, usual, None, layout, None)
    if layout is not None and Desc(shape, dst.dtype, layout) != dst.dense():
        raise ValueError(f"layout is {layout!r}, but out is {dst}")
    if may_overlap_itself(dst):
        raise ValueError(f"out may overlap itself: it has shape {dst.shape} and strides {dst.strides}")
    return dst


def may_overlap_itself(desc: Desc) -> bool:
    tile = int(np.prod(desc.tile))
    axes = sorted((abs(stride), count) for stride, count in zip(desc.strides, desc.tiles, strict=True) if count > 1)
    covered, is_nested = tile, True
    for stride, count in axes:
        is_nested, covered = is_nested and stride >= covered, covered + stride * (count - 1)
    if is_nested or not desc.size:
        return False
    if desc.size > _MOST_OFFSETS:
        return True
    offsets = np.sort(sum(np.ix_(*(np.arange(count) * stride for stride, count in axes))), axis=None)
    return bool((np.diff(offsets) < tile).any())
