"""The functions. The arrays decide the engine and the queue or stream, and the result is the same kind of array.

Shapes are always (batch, channels, *spatial); the layout is read from the strides. These keywords are common:

- `post`: a list of `dnn.post` ops, fused into the kernel.
- `dtype`, `layout`: the result's type and format tag. By default the type is inferred, and the layout is the input's.
- `out`: an array to write into. It may overlap the inputs.
- `impl`: forces one implementation, and raises `dnn.Unsupported` if that declines.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpudnn import ops
from gpudnn.api.dispatch import call
from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.window import Padding, PerAxis
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.untraced import untraced

Array = Any  # of NumPy, dpnp, CuPy or torch, or a `dnn.Tensor`


@untraced
def describe(array: Array) -> Desc:
    """The descriptor of an array: its shape, type and strides."""
    return inspect(array).desc


def binary(
    op: str,
    a: Array,
    b: Array,
    *,
    scales: Sequence[Any] | None = None,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`op(scales[0] * a, scales[1] * b)` with NumPy's broadcasting. Each of the four is a number or an array.

    `op` is add, sub, mul, div, max, min, ge, gt, le, lt, eq or ne. Integers stay exact, and saturate.
    """
    return call(ops.Binary, locals())


def where(
    condition: Array,
    a: Array,
    b: Array,
    *,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`a` where `condition` is not zero, and `b` elsewhere, with NumPy's broadcasting. Each may be a number."""
    return call(ops.Where, locals())


def eltwise(
    src: Array,
    post: Sequence[PostOp],
    *,
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """A post-op chain on its own, in one pass."""
    return call(ops.Eltwise, locals())


def conv(
    src: Array,
    weights: Array,
    bias: Array = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    quant: Quant | None = None,
    math: str = "strict",
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """Convolution over 1 to 3 spatial axes, with PyTorch's conventions.

    `weights` is (OC, IC/groups, *kernel) or (groups, OC/groups, IC/groups, *kernel). `padding` is a number, one number
    or (before, after) pair for each axis, "same" or "valid". It holds zeros, or with `padding_mode` the image itself:
    "reflect", "symmetric", "replicate" or "circular". `math="fast"` allows TF32 and Winograd.
    """
    return call(ops.Convolution, locals())


def conv_transpose(
    src: Array,
    weights: Array,
    bias: Array = None,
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
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The transpose of `conv`, with `weights` of (IC, OC/groups, *kernel). With "same", an axis grows by its stride."""
    return call(ops.ConvolutionTranspose, locals())


def matmul(
    a: Array,
    b: Array,
    bias: Array = None,
    *,
    quant: Quant | None = None,
    math: str = "strict",
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`a @ b + bias`, with NumPy's rules for batch axes and vectors."""
    return call(ops.Matmul, locals())


def max_pool(
    src: Array,
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: str = "zeros",
    return_indices: bool = False,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The maximum of each window, or NaN if it holds one. `stride` defaults to `kernel`.

    With `return_indices` the result is a pair, whose second array holds each winner's position in its input plane.
    Padding takes no part, unless `padding_mode` is one of those of `conv` that show the image itself.
    """
    return call(ops.MaxPool, locals())


def min_pool(
    src: Array,
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: str = "zeros",
    return_indices: bool = False,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`max_pool` for the minimum."""
    return call(ops.MinPool, locals())


def avg_pool(
    src: Array,
    kernel: Sequence[int],
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    padding_mode: str = "zeros",
    count_include_pad: bool = True,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """The mean of each window. `stride` defaults to `kernel`."""
    return call(ops.AvgPool, locals())


def reorder(
    src: Array,
    layout: str | Desc | None = None,
    *,
    dtype: Any = None,
    quant: Quant | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """A copy in another layout or type. `layout` is a format tag, or a whole `Desc` such as a primitive's `weights`.

    With `quant` it computes `(src - src_zero_point) * src_scale / dst_scale`, rounds, and adds `dst_zero_point`.
    """
    return call(ops.Reorder, locals())


def zero_pad(tensor: Array) -> Array:
    """Clear the padding of a blocked `Tensor` in place, as one that wraps a buffer of your own may need. Returns it."""
    return call(ops.ZeroPad, {"out": tensor})
