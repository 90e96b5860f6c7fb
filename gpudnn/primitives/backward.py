"""The gradients of pooling and of eltwise ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, as_shape
from gpudnn.descriptors.geometry import pooling_windows
from gpudnn.descriptors.types import f32
from gpudnn.descriptors.window import Padding, PerAxis
from gpudnn.kernels.epilogue.output import Computed, Link
from gpudnn.kernels.math.derivatives import DERIVATIVES, Gradient
from gpudnn.kernels.math.ops import OPS, ScalarOp
from gpudnn.kernels.window.pooling_backward import PoolingGradient
from gpudnn.planning import elementwise
from gpudnn.planning.window.pooling_backward import IMPLEMENTATIONS
from gpudnn.primitives.base import Primitive


class _PoolBackward(Primitive):
    implementations = IMPLEMENTATIONS

    def _plan(
        self, diff_dst: Desc, src_shape: Sequence[int], geometry: Any, request: Any, impl: str | None, **kind: Any
    ) -> None:
        diff, shape = self._tensor("diff_dst", diff_dst), as_shape(src_shape)
        self.windows = pooling_windows(shape, *geometry)
        expected = (*shape[:2], *(window.outputs for window in self.windows))
        for name, desc in self.descs.items():
            if desc.shape != expected:
                raise ValueError(f"pooling src {shape} gives {expected}, but {name} has shape {desc.shape}")
        first = Computed(diff_dst.dtype if diff_dst.dtype.is_float else f32)
        output = self._output(first, [], shape, diff_dst.layout, request)
        self._select(PoolingGradient(diff, self.windows, output, **kind), impl)


class MaxPoolBackward(_PoolBackward):
    """`dnn.max_pool_backward` as a primitive. Call it with `diff_dst=`, `indices=`, and `dst=` for the result."""

    def __init__(
        self,
        engine: Any,
        diff_dst: Desc,
        indices: Desc,
        src_shape: Sequence[int],
        kernel: Sequence[int],
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        winners = self._tensor("indices", indices)
        if indices.dtype.kind not in ("signed", "unsigned"):
            raise TypeError(f"indices must be integers, got {indices.dtype}")
        geometry = kernel, stride, padding, dilation, ceil_mode
        self._plan(diff_dst, src_shape, geometry, (dtype, layout, dst), impl, indices=winners)


class AvgPoolBackward(_PoolBackward):
    """`dnn.avg_pool_backward` as a primitive. Call it with `diff_dst=`, and `dst=` for the result."""

    def __init__(
        self,
        engine: Any,
        diff_dst: Desc,
        src_shape: Sequence[int],
        kernel: Sequence[int],
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        geometry = kernel, stride, padding, dilation, ceil_mode
        self._plan(diff_dst, src_shape, geometry, (dtype, layout, dst), impl, counts_padding=bool(count_include_pad))


class EltwiseBackward(Primitive):
    """`dnn.eltwise_backward` as a primitive. Call it with `diff_dst=`, `src=`, and `dst=` for the result."""

    implementations = elementwise.IMPLEMENTATIONS

    def __init__(
        self,
        engine: Any,
        diff_dst: Desc,
        src: Desc,
        op: PostOp,
        *,
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        diff, source = self._tensor("diff_dst", diff_dst), self._tensor("src", src)
        if not isinstance(op, PostOp):
            raise TypeError(f"op must be made by a call like dnn.post.relu(), got {op!r}")
        if op.name not in DERIVATIVES:
            raise ValueError(f"{op.name} has no gradient; expected one of {', '.join(DERIVATIVES)}")
        if diff_dst.shape != src.shape:
            raise ValueError(f"diff_dst {diff_dst.shape} and src {src.shape} must have one shape")
        link = Link(ScalarOp(Gradient(op.name), constants=OPS[op.name].constants), (source, *op.operands))
        self._select(self._output(diff, [link], src.shape, diff_dst.layout, (dtype, layout, dst)), impl)
