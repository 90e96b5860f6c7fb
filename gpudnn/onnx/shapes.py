"""The operators that make, view, join and index tensors. Most are views, and cost nothing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import ceil, prod
from typing import Any

import numpy as np

from gpudnn.api import shaping
from gpudnn.descriptors.types import DataType, s64
from gpudnn.graph.forms import NotLazy, common_factors
from gpudnn.graph.library.table import checked_axis
from gpudnn.onnx.table import Node, operator
from gpudnn.onnx.values import (
    Value,
    along,
    apply,
    broadcast,
    cast,
    checked_shape,
    concatenate,
    is_known,
    lazy,
    per_axis,
    reshape,
    transpose,
    type_of,
)

Ints = Sequence[int]
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}

operator("Shape", "shape")(lambda x, *, start=0, end=None: np.array(x.shape[start:end], np.int64))
operator("Size", "shape")(lambda x: np.array(x.size, np.int64))
operator("Concat", "fold")(lambda *parts, axis: concatenate(parts, axis))
operator("Transpose", "fold")(lambda x, *, perm=None: transpose(x, perm or range(x.ndim)[::-1]))
operator("Flatten", "fold")(lambda x, *, axis=1: reshape(x, (prod(x.shape[:axis]), prod(x.shape[axis:]))))
operator("Expand", "fold", "shape")(lambda x, shape: broadcast(x, np.broadcast_shapes(x.shape, checked_shape(shape))))


@operator("Constant", "fold")
def constant(
    *,
    value: Value = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    for given, dtype in ((value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")):
        value = value if given is None else np.array(given, dtype)
    return value


@operator("ConstantOfShape", "fold", "shape")
def constant_of_shape(shape: Ints, *, value: Value = None) -> Value:
    return broadcast(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@operator("Range", "fold", "start limit delta")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    (count,) = checked_shape([max(ceil((limit.item() - start.item()) / delta.item()), 0)])
    return (start.item() + np.arange(count) * delta.item()).astype(start.dtype)


@operator("EyeLike", "shape")
def eye_like(x: Value, *, dtype: DataType | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return np.eye(rows, columns, k, (dtype or type_of(x)).dtype)


@operator("OneHot", "fold", "depth")
def one_hot(indices: Value, depth: Any, values: Value, *, axis: int = -1) -> Value:
    """An index that is out of range marks nothing."""
    (count,), rank = checked_shape([int(np.ravel(depth).item())]), indices.ndim + 1
    at, classes = cast(unsqueeze(indices, axis), s64), per_axis(np.arange(count), axis, rank)
    is_marked = apply("logical_or", apply("eq", at, classes), apply("eq", at, classes - count))
    return apply("where", is_marked, along(values, 0, 1), along(values, 0, 0))


@operator("Reshape", "fold", "shape")
def reshape_to(x: Value, shape: Ints, *, allowzero: int = 0) -> Value:
    return reshape(x, [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


def _transpose_groups(x: Value, shape: Ints, perm: Ints) -> Value:
    """The elements of `x.reshape(shape).transpose(perm)`, in its order. Axes are split for that, but not merged."""
    try:
        factors = common_factors(shape, x.shape)
    except NotLazy:
        return transpose(reshape(x, shape), perm)
    firsts = [*accumulate(map(len, factors), initial=0)]
    return transpose(reshape(x, sum(factors, ())), [n for axis in perm for n in range(firsts[axis], firsts[axis + 1])])


@operator("recognized.Rearrange", "fold", "shapes")
def rearrange(x: Value, *shapes: Value, steps: Sequence[Node]) -> Value:
    """A run of reshapes and transposes. Axes that it merges only for a while, as attention's heads, cost no copy."""
    shadow, given = np.broadcast_to(0, x.shape), iter(shapes)
    for node in steps:
        if node.op == "Reshape":
            shadow = reshape_to(shadow, next(given).tolist(), **node.attributes)
        else:
            shape, perm = shadow.shape, node.attributes.get("perm") or range(shadow.ndim)[::-1]
            shadow, x = shadow.transpose(perm), _transpose_groups(x, shape, [axis % len(shape) for axis in perm])
    return reshape(x, shadow.shape)


@operator("Squeeze", "fold", "axes")
def squeeze(x: Value, axes: Any = None) -> Value:
    return reshape(x, np.broadcast_to(0, x.shape).squeeze(None if axes is None else tuple(np.ravel(axes))).shape)


@operator("Unsqueeze", "fold", "axes")
def unsqueeze(x: Value, axes: Any) -> Value:
    return reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), axes).shape)


@operator("Slice", "fold", "starts ends axes steps")
def sliced(x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = x.shape[axis := checked_axis(axis, x.ndim)]
        x = along(x, axis, slice(max(start, -size), end, max(-size - 1, min(step, size + 1))))
    return x


@operator("Split", "fold", "split")
def split(x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> list[Value]:
    size = x.shape[axis := checked_axis(axis, x.ndim)]
    if split and (sum(split) != size or len(split) != outputs or min(split) < 0):
        raise ValueError(f"the sizes {split} do not split {size} elements into {outputs} parts")
    bounds = accumulate(split or [-(-size // outputs)] * outputs, initial=0)
    return [along(x, axis, slice(*pair)) for pair in pairwise(bounds)]


@operator("Tile", "fold", "repeats")
def tile(x: Value, repeats: Ints) -> Value:
    for axis, (count, size) in enumerate(zip(repeats, x.shape, strict=True)):
        outer, inner = x.shape[:axis], x.shape[axis + 1 :]
        copies = broadcast(reshape(x, (*outer, 1, size, *inner)), (*outer, count, size, *inner))
        x = reshape(copies, (*outer, count * size, *inner))
    return x


@operator("DepthToSpace", "fold")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, _, h, w), b = x.shape, blocksize
    shape, order = ((b, b, -1), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((-1, b, b), (0, 1, 4, 2, 5, 3))
    return reshape(transpose(reshape(x, (n, *shape, h, w)), order), (n, -1, h * b, w * b))


@operator("SpaceToDepth", "fold")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return reshape(transpose(reshape(x, (n, c, h // b, b, w // b, b)), order), (n, -1, h // b, w // b))


@operator("Pad", "fold", "pads value axes")
def pad(x: Value, pads: Ints, value: Any = None, axes: Ints | None = None, *, mode: str = "constant") -> Value:
    """Negative pads crop first, so a mirrored border shows what is left. What `x` lacks comes off the other border."""
    axes, pairs = axes or range(x.ndim), [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        size = x.shape[axis := checked_axis(axis, x.ndim)]
        x = along(x, axis, slice(max(-before, 0), min(after, 0) or None))
        (border,) = checked_shape([before + size + after - x.shape[axis]])
        pairs[axis] = (first := min(max(before, 0), border)), border - first
    if mode not in _PAD_MODES:
        raise ValueError(f"mode must be one of {', '.join(_PAD_MODES)}; got {mode!r}")
    shape = checked_shape([size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)])
    if shape == x.shape:
        return x
    fill = np.ravel(value or 0).item() if mode == "constant" else 0
    if is_known(x) or not x.size:
        return np.pad(
            x if x.size else np.empty(x.shape, x.dtype),
            pairs,
            mode,
            **({"constant_values": fill} if mode == "constant" else {}),
        )  # type: ignore[call-overload]
    return shaping.pad(x, pairs, mode=_PAD_MODES[mode], value=fill)


@operator("Trilu", "fold", "k")
def triangle(x: Value, k: Any = None, *, upper: int = 1) -> Value:
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None] - (k or 0)
    return apply("where", diagonals >= 0 if upper else diagonals <= 0, x, 0)


@operator("Gather", "fold")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    """Known indices that count upwards make a view."""
    size = x.shape[axis := checked_axis(axis, x.ndim)]
    if is_known(x, indices):
        return np.take(x, indices, axis)
    if is_known(indices) and indices.size:
        if not -size <= indices.min() <= indices.max() < size:
            raise IndexError(f"indices from {indices.min()} to {indices.max()} are out of range for {size} elements")
        flat = indices.ravel() % size
        if np.all(np.diff(flat) == 1):
            part = along(x, axis, slice(int(flat[0]), int(flat[-1]) + 1))
            return reshape(part, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return shaping.take(lazy(x), lazy(indices), axis)


def gather_points(x: Value, coordinates: Sequence[Value]) -> Value:
    """`x[*coordinates]`. A coordinate that is out of range makes an offset that is too."""
    count, offsets = prod(x.shape[: len(coordinates)]), np.zeros((), np.int64)
    for axis, (at, size) in enumerate(zip((cast(at, s64) for at in coordinates), x.shape, strict=False)):
        is_inside = apply("logical_and", apply("ge", at, -size), apply("lt", at, size))
        at = apply(
            "mul",
            apply("where", apply("lt", at, 0), apply("add", at, size), at),
            prod(x.shape[axis + 1 : len(coordinates)]),
        )
        offsets = apply("add", offsets, apply("where", is_inside, at, count))
    return gather(reshape(x, (count, *x.shape[len(coordinates) :])), offsets)


def positions(shape: Ints, axis: int) -> Value:
    """Each element's index along one axis."""
    return per_axis(np.arange(shape[axis]), axis, len(shape))


@operator("GatherElements", "fold")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = checked_axis(axis, x.ndim)
    return gather_points(x, [indices if a == axis else positions(indices.shape, a) for a in range(x.ndim)])


@operator("GatherND", "fold")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch = [positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return gather_points(x, batch + [along(indices, indices.ndim - 1, i) for i in range(indices.shape[-1])])
