"""Binary, eltwise and reorder: the primitives whose result has the shape of their sources."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp, Quant
from gpudnn.reference.epilogue import apply_post, compared_with, per_channel, quantize, running_type
from gpudnn.reference.formulas import COMPARISONS, derivative, evaluate
from gpudnn.reference.values import Array, exactly, load, real, settle


def binary(
    op: str,
    a: Any,
    b: Any,
    *,
    scales: Sequence[Any] | None = None,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    inputs = (a, b, *(scales or ()))
    if scales is not None:
        a, b = (
            x if scale is None else evaluate("mul", x, np.reshape(scale, ()))
            for x, scale in zip((a, b), scales, strict=True)
        )
    if op in COMPARISONS:
        a, b = (compared_with(x, running_type(load(other), *inputs)) for x, other in ((a, b), (b, a)))
    return apply_post(evaluate(op, a, b), post, out, inputs=inputs)


def where(condition: Any, a: Any, b: Any, *, post: Sequence[PostOp] = (), dtype: Any = None, out: Any = None) -> Array:
    return apply_post(exactly(partial(np.where, load(condition) != 0), a, b), post, out, inputs=(a, b))


def zero_pad(out: Any) -> Array:
    """Its values stay as they are."""
    return settle(out)


def eltwise(src: Any, post: Sequence[PostOp], *, dtype: Any = None, out: Any = None) -> Array:
    return apply_post(load(np.array(src)), post, out, inputs=[src])


@np.errstate(all="ignore")
def eltwise_backward(diff_dst: Any, src: Any, op: PostOp) -> Array:
    return real(real(diff_dst) * derivative(op.name, real(src), *op.operands))


@np.errstate(all="ignore")
def reorder(src: Any, *, dtype: Any = None, quant: Quant | None = None, out: Any = None) -> Array:
    """The values that a reorder stores. With neither `dtype` nor `out`, it stores them in the type of `src`."""
    src = np.array(src)
    if quant is None:
        return settle(src)
    centred = real(src) - real(per_channel(quant.src_zero_point, src.ndim))
    values = centred * real(per_channel(quant.src_scale, src.ndim))
    return quantize(values, quant, dtype, src if out is None else out)
