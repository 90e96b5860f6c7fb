"""Transposed convolution, which is also the gradient of a convolution's source.

Outputs that are a stride apart meet the same taps. Each such phase is a dense forward convolution, so no inserted zero
is ever multiplied.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

from gpudnn.descriptors.attributes import PostOp
from gpudnn.descriptors.desc import Desc, Shape, as_shape
from gpudnn.descriptors.geometry import check_channels, forward_geometry, grouped_shape
from gpudnn.descriptors.tags import channels_last
from gpudnn.descriptors.window import Padding, PerAxis, Window, transposed_windows
from gpudnn.kernels.gemm.problem import Conv
from gpudnn.planning.gemm.transposed import IMPLEMENTATIONS, Transposed
from gpudnn.primitives.contraction import Contraction, check_math


class _Transposing(Contraction):
    implementations = IMPLEMENTATIONS

    def _plan(
        self,
        name: str,
        windows: tuple[Window, ...],
        grouped: Shape,
        bias: Any,
        post: Any,
        math: str,
        request: Any,
        impl: Any,
    ) -> None:
        src, (groups, inputs, outputs, *kernel) = self.descs[name], grouped
        check_channels(name, src.shape, self.weights.shape, groups * inputs)
        self.windows, self.groups = windows, groups
        shape = (src.shape[0], groups * outputs, *(window.size for window in windows))
        factors, offsets = (src.dtype, self.weights.dtype), self._channel_bias(bias, shape)
        sums = self._sums(factors, src.shape[1], inputs * prod(kernel), offsets, post, shape, src.layout, request)
        operands = self._tensor(name, src), self._tensor("weights", self.weights)
        self._select(
            Transposed(Conv(*operands, windows, sums.output, sums.dtype, None, check_math(math)), groups), impl
        )


class ConvolutionTranspose(_Transposing):
    """`dnn.conv_transpose` as a primitive. Call it with `src=`, `weights=`, `dst=` and perhaps `bias=`."""

    def __init__(
        self,
        engine: Any,
        src: Desc,
        weights: Desc,
        bias: Desc | None = None,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        math: str = "strict",
        post: Sequence[PostOp] = (),
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
        tune: bool = False,
    ) -> None:
        super().__init__(engine, tune)
        self._tensor("src", src, channels_last(getattr(src, "rank", 0)))
        self._tensor("weights", weights)
        grouped = grouped_shape(src.shape, weights.shape, groups)
        windows = transposed_windows(src.shape[2:], grouped[3:], stride, padding, output_padding, dilation)
        self._plan("src", windows, grouped, bias, post, math, (dtype, layout, dst), impl)


class ConvolutionBackwardData(_Transposing):
    """`dnn.conv_backward_data` as a primitive. Call it with `diff_dst=`, `weights=`, and `dst=` for the result."""

    def __init__(
        self,
        engine: Any,
        diff_dst: Desc,
        weights: Desc,
        src_shape: Sequence[int],
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        math: str = "strict",
        dtype: Any = None,
        layout: str | None = None,
        dst: Desc | None = None,
        impl: str | None = None,
        tune: bool = False,
    ) -> None:
        super().__init__(engine, tune)
        self._tensor("diff_dst", diff_dst, channels_last(getattr(diff_dst, "rank", 0)))
        self._tensor("weights", weights)
        grouped, windows = forward_geometry(
            as_shape(src_shape), weights.shape, groups, stride, padding, dilation, diff_dst.shape
        )
        self._plan("diff_dst", windows, grouped, None, (), math, (dtype, layout, dst), impl)
