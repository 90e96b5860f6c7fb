"""Max, min and average pooling, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape, as_shape
from gpudnn.descriptors.geometry import pooling_windows
from gpudnn.descriptors.types import f32, s64
from gpudnn.descriptors.window import Padding, PerAxis, Window
from gpudnn.kernels.elementwise import pad
from gpudnn.kernels.epilogue.output import Output
from gpudnn.kernels.layout.operand import Operand
from gpudnn.kernels.window.pooling import Pooling
from gpudnn.kernels.window.pooling_backward import PoolingGradient
from gpudnn.ops.chain import Chain
from gpudnn.ops.op import Op


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Windowed(Op):
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil_mode: bool = False

    @property
    def _geometry(self) -> tuple[Shape, Sequence[int]]:
        """The source's shape, and the kernel."""
        raise NotImplementedError

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        return pooling_windows(*self._geometry, self.stride, self.padding, self.dilation, self.ceil_mode)

    @property
    def _pooled_shape(self) -> Shape:
        return (*self._geometry[0][:2], *(window.outputs for window in self.windows))


@dataclass(frozen=True, eq=False, repr=False)
class _Pool(_Windowed):
    operands = "src", "post"

    src: Desc
    kernel: Sequence[int]
    padding_mode: str = field(default="zeros", kw_only=True)
    post: Sequence[PostOp] = field(default=(), kw_only=True)

    @property
    def _geometry(self) -> tuple[Shape, Sequence[int]]:
        return self.src.shape, self.kernel

    def _pooled(self, chain: Chain, is_mean: bool) -> tuple[Operand, tuple[Window, ...], Output]:
        src, shape = chain.image("src", self.src), self._pooled_shape
        pad.check_mode(self.padding_mode, src.shape[2:])
        x = chain.computed(f32 if is_mean and not src.dtype.is_float else src.dtype, src.dtype)
        return src, self.windows, chain.finish(chain.post(x, self.post, shape), shape, chain.tensors["src"].layout)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _ExtremePool(_Pool):
    results = "dst", "indices"

    return_indices: bool = False

    def infer(self, chain: Chain) -> Pooling:
        pooled = self._pooled(chain, is_mean=False)
        if self.return_indices and self.padding_mode != "zeros":
            raise ValueError(f"return_indices needs padding_mode 'zeros', got {self.padding_mode!r}")
        indices = chain.tensor("indices", self.tensors["dst"].dense(s64)) if self.return_indices else None
        return Pooling(*pooled, indices, is_max=isinstance(self, MaxPool), padding_mode=self.padding_mode)


class MaxPool(_ExtremePool):
    name = "max_pool"


class MinPool(_ExtremePool):
    name = "min_pool"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AvgPool(_Pool):
    name = "avg_pool"

    count_include_pad: bool = True

    def infer(self, chain: Chain) -> Pooling:
        return Pooling(
            *self._pooled(chain, is_mean=True),
            counts_padding=bool(self.count_include_pad),
            padding_mode=self.padding_mode,
        )


class _PoolBackward(_Windowed):
    diff_dst: Desc
    src_shape: Sequence[int]
    kernel: Sequence[int]

    @property
    def _geometry(self) -> tuple[Shape, Sequence[int]]:
        return as_shape(self.src_shape), self.kernel

    def _gradient(self, chain: Chain, **kind: Any) -> PoolingGradient:
        diff_dst, shape, expected = chain.tensor("diff_dst", self.diff_dst), self._geometry[0], self._pooled_shape
        for name, desc in chain.tensors.items():
            if desc.shape != expected:
                raise ValueError(f"pooling src {shape} gives {expected}, but {name} has shape {desc.shape}")
        x = chain.computed(diff_dst.dtype if diff_dst.dtype.is_float else f32, diff_dst.dtype)
        return PoolingGradient(diff_dst, self.windows, chain.finish(x, shape, self.diff_dst.layout), **kind)


@dataclass(frozen=True, eq=False, repr=False)
class MaxPoolBackward(_PoolBackward):
    name, operands = "max_pool_backward", ("diff_dst", "indices")

    diff_dst: Desc
    indices: Desc
    src_shape: Sequence[int]
    kernel: Sequence[int]

    def infer(self, chain: Chain) -> PoolingGradient:
        indices = chain.tensor("indices", self.indices)
        if indices.dtype.kind not in ("signed", "unsigned"):
            raise TypeError(f"indices must be integers, got {indices.dtype}")
        return self._gradient(chain, indices=indices)


@dataclass(frozen=True, eq=False, repr=False)
class AvgPoolBackward(_PoolBackward):
    name, operands = "avg_pool_backward", ("diff_dst",)

    diff_dst: Desc
    src_shape: Sequence[int]
    kernel: Sequence[int]
    count_include_pad: bool = field(default=True, kw_only=True)

    def infer(self, chain: Chain) -> PoolingGradient:
        return self._gradient(chain, counts_padding=bool(self.count_include_pad))
