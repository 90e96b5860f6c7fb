"""The operations that move data to other positions: concat, pad, take and resize."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from gpudnn.descriptors import resampling
from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.geometry import check_rank
from gpudnn.descriptors.limits import MAX_ELEMENTS
from gpudnn.descriptors.numbers import Number, Scalar, nearest, rounded_to_odd
from gpudnn.descriptors.resampling import Resampling
from gpudnn.descriptors.types import DataType, boolean, f32, s64, u64
from gpudnn.descriptors.window import PerAxis, is_sequence, per_axis
from gpudnn.kernels.elementwise import pad
from gpudnn.kernels.elementwise.interleave import Concatenation
from gpudnn.kernels.elementwise.resize import Resizing
from gpudnn.kernels.elementwise.take import Taking
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.reduce.problem import fractional_type
from gpudnn.ops.chain import Chain
from gpudnn.ops.op import Op
from gpudnn.ops.reduction import checked_axis


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Op):
    name, operands = "concat", ("arrays", "post")

    arrays: Sequence[Desc]
    axis: int
    _: KW_ONLY
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> Concatenation:
        if not isinstance(self.arrays, tuple):
            raise TypeError(f"arrays must be a list or a tuple of arrays, got {self.arrays!r}")
        if not self.arrays:
            raise ValueError("concat needs at least one array")
        parts = tuple(chain.tensor(f"arrays[{i}]", desc) for i, desc in enumerate(self.arrays))
        first = parts[0].shape
        axis = checked_axis(self.axis, first)
        for part in parts:
            if part.rank != len(first) or any(n != first[a] for a, n in enumerate(part.shape) if a != axis):
                raise ValueError(f"{part.name} {part.shape} and arrays[0] {first} may differ only along axis {axis}")
        shape = (*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])
        dtypes = [part.dtype for part in parts]
        dtype = chain.promoted(dtypes) or f32
        layout = chain.tensors[max(parts, key=lambda part: part.shape[axis]).name].layout
        x = chain.post(chain.computed(dtype, *dtypes), self.post, shape)
        return Concatenation(parts, axis, dtype, chain.finish(x, shape, layout))


@dataclass(frozen=True, eq=False, repr=False)
class Pad(Op):
    name, operands = "pad", ("src", "value", "post")

    src: Desc
    padding: Sequence[Sequence[int]]
    _: KW_ONLY
    mode: str = "constant"
    value: Number = 0
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> pad.Padding:
        src = chain.tensor("src", self.src)
        if self.mode not in ("constant", *pad.MODES):
            raise ValueError(f"mode must be one of {', '.join(('constant', *pad.MODES))}; got {self.mode!r}")
        if self.mode != "constant" and self.value != 0:
            raise ValueError(f"value {self.value} is for the mode 'constant', not for {self.mode!r}")
        mode, pairs = "zeros" if self.mode == "constant" else self.mode, self._pairs(src)
        shape = tuple(before + size + after for size, (before, after) in zip(src.shape, pairs, strict=True))
        if min(shape, default=0) < 0 or any(abs(n) > MAX_ELEMENTS for pair in pairs for n in pair):
            raise ValueError(f"padding {self.padding} crops more than src {src.shape} and its padding hold")
        if mode != "zeros" and any(length and not size for size, length in zip(src.shape, shape, strict=True)):
            raise ValueError(f"the mode {mode!r} cannot extend an empty axis of src {src.shape}")
        x = chain.post(chain.computed(src.dtype, src.dtype), self.post, shape)
        output = chain.finish(x, shape, chain.tensors["src"].layout)
        return pad.Padding(src, tuple(before for before, _ in pairs), mode, self._fill(src.dtype), output)

    def _pairs(self, src: Operand) -> list[tuple[int, ...]]:
        is_shaped = isinstance(self.padding, tuple) and len(self.padding) == src.rank
        if not (is_shaped and all(is_sequence(pair) and len(pair) == 2 for pair in self.padding)):
            raise ValueError(
                f"padding needs a (before, after) pair for each axis of src {src.shape}, got {self.padding!r}"
            )
        return [per_axis("padding", pair, 2) for pair in self.padding]

    def _fill(self, dtype: DataType) -> Scalar:
        """The value, in a type from which it rounds to the source's as it would directly."""
        if not isinstance(self.value, Number):
            raise TypeError(f"value must be a number, got {self.value!r}")
        if dtype.is_float or dtype is boolean:
            return Scalar("value", dtype, nearest) if dtype.bits >= 32 else Scalar("value", f32, rounded_to_odd)
        if self.value != self.value:
            raise ValueError(f"value is NaN, which src's type {dtype} does not hold")
        return Scalar("value", u64 if dtype is u64 else s64)


@dataclass(frozen=True, eq=False, repr=False)
class Take(Op):
    name, operands = "take", ("src", "indices", "post")

    src: Desc
    indices: Desc
    axis: int | None = None
    _: KW_ONLY
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> Taking:
        src, indices = chain.tensor("src", self.src), chain.tensor("indices", self.indices)
        if indices.dtype.kind not in ("signed", "unsigned"):
            raise TypeError(f"indices must be integers, got {indices.dtype}")
        layout = chain.tensors["src"].layout if indices.rank == 1 and self.axis is not None else None
        src = src.arranged(range(src.rank)) if self.axis is None else src
        axis = checked_axis(0 if self.axis is None else self.axis, src.shape)
        if indices.size and not src.shape[axis]:
            raise IndexError(f"no index is in range for axis {axis} of src {src.shape}")
        shape, end = (*src.shape[:axis], *indices.shape, *src.shape[axis + 1 :]), axis + indices.rank
        output = chain.finish(chain.post(chain.computed(src.dtype, src.dtype), self.post, shape), shape, layout)
        output = output.arranged(*range(axis), range(axis, end), *range(end, len(shape)))
        return Taking(src, indices.arranged(range(indices.rank)), axis, output)

    @property
    def index_bounds(self) -> Mapping[str, int]:
        return {"indices": self.problem.src.shape[self.problem.axis]} if self.indices.size else {}


@dataclass(frozen=True, eq=False, repr=False)
class Resize(Op):
    name, operands = "resize", ("src", "post")

    src: Desc
    size: PerAxis | None = None
    _: KW_ONLY
    scale: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool = False
    antialias: bool = False
    post: Sequence[PostOp] = ()

    def infer(self, chain: Chain) -> Resizing:
        src, is_nearest = chain.image("src", self.src), self.mode == "nearest"
        check_rank(src.shape)
        if self.mode not in tuple(resampling.MODES):
            raise ValueError(f"mode must be one of {', '.join(resampling.MODES)}; got {self.mode!r}")
        if is_nearest and (self.align_corners or self.antialias):
            raise ValueError("align_corners and antialias are for the modes 'linear' and 'cubic', not for 'nearest'")
        sizes, options = src.shape[2:], (bool(self.align_corners), bool(self.antialias))
        axes = [
            Resampling(n, outputs, self.mode, scale, *options)
            for n, (outputs, scale) in zip(sizes, self._targets(sizes), strict=True)
        ]
        shape = (*src.shape[:2], *(axis.outputs for axis in axes))
        if any(axis.outputs < 0 or (axis.outputs and not axis.size) for axis in axes):
            raise ValueError(f"src {src.shape} cannot be resized to {shape}")
        x = chain.computed(src.dtype if is_nearest or src.dtype.is_float else f32, src.dtype)
        output = chain.finish(chain.post(x, self.post, shape), shape, chain.tensors["src"].layout)
        changes = {a: axis for a, axis in enumerate(axes, 2) if axis.outputs and not axis.is_identity}
        return Resizing(
            src, changes, src.dtype if is_nearest else fractional_type(src.dtype, output, self.has_f64), output
        )

    def _targets(self, sizes: Sequence[int]) -> list[tuple[int, float | None]]:
        """For each spatial axis, its new size and the scale that was given."""
        if (self.size is None) == (self.scale is None):
            raise ValueError(f"give either size or scale, got size={self.size!r} and scale={self.scale!r}")
        if self.size is not None:
            return [(outputs, None) for outputs in per_axis("size", self.size, len(sizes))]
        scales: Any = self.scale if isinstance(self.scale, tuple) else (self.scale,)
        scales = scales * len(sizes) if len(scales) == 1 else scales
        if not all(isinstance(scale, Real) for scale in scales):
            raise TypeError(f"scale must be a number or a sequence of numbers, got {self.scale!r}")
        if len(scales) != len(sizes) or not all(0 < scale <= MAX_ELEMENTS for scale in scales):
            raise ValueError(f"scale needs a positive, finite number for each of {len(sizes)} axes, got {self.scale!r}")
        return [(math.floor(size * float(scale)), float(scale)) for size, scale in zip(sizes, scales, strict=True)]
