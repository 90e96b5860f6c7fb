"""Max and average pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.geometry import pooling_windows
from gpudnn.descriptors.tags import channels_last
from gpudnn.descriptors.types import f32, s64
from gpudnn.descriptors.window import Padding, PerAxis
from gpudnn.kernels.epilogue.output import Computed
from gpudnn.kernels.reduce.reducers import Pooling
from gpudnn.planning.window.pooling import IMPLEMENTATIONS
from gpudnn.primitives.base import Primitive


class _Pool(Primitive):
    implementations = IMPLEMENTATIONS

    def _plan(
        self,
        src: Desc,
        geometry: Any,
        post: Sequence[PostOp],
        request: Any,
        impl: str | None,
        indexed: bool = False,
        **mean: bool,
    ) -> None:
        source = self._tensor("src", src, channels_last(getattr(src, "rank", 0)))
        self.windows = windows = pooling_windows(src.shape, *geometry)
        shape = (*src.shape[:2], *(window.outputs for window in windows))
        first = Computed(f32 if mean and not src.dtype.is_float else src.dtype)
        output = self._output(first, self._post_links(post, shape), shape, self.src.layout, request)
        indices = self._tensor("indices", self.dst.dense(s64)) if indexed else None
        self._select(Pooling(source, windows, output, indices, **mean), impl)


class MaxPool(_Pool):
    """`dnn.max_pool` as a primitive. Call it with `src=`, `dst=`, and `indices=` if it returns them."""

    outputs = ("dst", "indices")

    def __init__(
        self,
        engine: Any,
        src: Desc,
        kernel: Sequence[int],
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        post: Sequence[PostOp] = (),
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        self._plan(
            src, (kernel, stride, padding, dilation, ceil_mode), post, (dtype, layout, dst), impl, return_indices
        )


class AvgPool(_Pool):
    """`dnn.avg_pool` as a primitive. Call it with `src=` and `dst=`."""

    def __init__(
        self,
        engine: Any,
        src: Desc,
        kernel: Sequence[int],
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        post: Sequence[PostOp] = (),
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
    ) -> None:
        super().__init__(engine)
        geometry = kernel, stride, padding, dilation, ceil_mode
        self._plan(src, geometry, post, (dtype, layout, dst), impl, counts_padding=bool(count_include_pad))
