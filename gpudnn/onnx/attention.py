"""Attention, as one operator and as the chain of operators that exporters write."""

from __future__ import annotations

from collections.abc import Sequence
from math import isfinite, prod
from typing import Any

import numpy as np

from gpudnn.api.attention import attention
from gpudnn.api.reductions import reduce
from gpudnn.descriptors.types import holds
from gpudnn.onnx.table import Node, operator
from gpudnn.onnx.values import SETTINGS, Value, along, apply, distinct, is_known, lazy, reshape, swapped, type_of

_ABSORBING = -1e30  # a score that is added to this, or to less, leaves no trace


@operator("Attention", outputs=1, softcap=0.0, left_window_size=-1, right_window_size=-1)
def attend(
    q: Value,
    k: Value,
    v: Value,
    mask: Value = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 1,
) -> Value:
    """With three axes, the heads lie side by side in the last. Keys beyond the mask's end are masked."""
    is_merged, (q, k, v) = q.ndim == 3, map(lazy, (q, k, v))
    if is_merged:
        counts = zip((q, k, v), (q_num_heads, kv_num_heads, kv_num_heads), strict=True)
        q, k, v = (swapped(reshape(x, (*x.shape[:2], heads, -1)), 1, 2) for x, heads in counts)
    if mask is not None and mask.ndim and mask.shape[-1] > 1:
        k, v = (along(x, 2, slice(mask.shape[-1])) for x in (k, v))
    options: Any = {"mask": lazy(distinct(mask)), "causal": bool(is_causal), "scale": scale, "dtype": type_of(q)}
    y = attention(q, k, v, **options, layout="acbd" if is_merged else None)
    return reshape(swapped(y, 1, 2), (y.shape[0], y.shape[2], -1)) if is_merged else y


def _number(x: Value) -> float:
    return float(x.item()) if is_known(x) and x.size == 1 and x.ndim <= 3 else np.nan


def _unscaled(name: str, scalings: Sequence[Node], values: dict[str, Value]) -> tuple[Value, float]:
    """One side of the scores' product, before the steps that multiply it by a number; and that number."""
    scale = 1.0
    for node in scalings:
        x, y = node.inputs[:: -1 if node.op == "Mul" and isfinite(_number(values[node.inputs[0]])) else 1]
        if name == node.outputs[0] and isfinite(factor := _number(values[y])) and factor:
            name, scale = x, scale * factor ** (1 if node.op == "Mul" else -1)
    return values[name], scale


def _scale_and_mask(scores: str, steps: Sequence[Node], values: dict[str, Value]) -> tuple[float, Value]:
    """What the steps between the product and the softmax come to. The scale is NaN if they are more than that."""
    scale, mask = 1.0, None
    for node in steps:
        position, others = node.inputs.index(scores), [values[name] for name in node.inputs if name != scores]
        if node.op == "Add":
            mask = others[0] if mask is None else apply("add", mask, others[0])
        elif node.op == "Where" and _number(others[1]) <= _ABSORBING:
            sides = [np.zeros((), others[1].dtype) if mask is None else mask, others[1]]
            mask = apply("where", others[0], *sides[:: 1 if position == 1 else -1])
        elif node.op in ("Mul", "Div") and mask is None and _number(others[0]):
            scale *= _number(others[0]) ** (1 if node.op == "Mul" else -1)
        elif node.op != "Cast":
            return np.nan, None
        (scores,) = node.outputs
    return scale, mask


def _fits(q: Value, keys: Value, v: Value, mask: Value) -> bool:
    """Whether `dnn.attention` takes these shapes, without broadcasting anything but the mask and the keys' heads."""
    if not (q.ndim == keys.ndim == v.ndim in (3, 4) and q.size and keys.size and v.size and type_of(q).is_float):
        return False
    scores, shape = (*q.shape[:-1], keys.shape[-1]), getattr(mask, "shape", ())
    is_batch_alike = keys.shape[:-2] == v.shape[:-2] in (q.shape[:-2], (*q.shape[:-3], 1))
    return is_batch_alike and np.broadcast_shapes(shape, scores) == scores


@operator("recognized.Attention")
def attend_by_parts(*inputs: Value, names: Sequence[str], parts: Sequence[Sequence[Node]]) -> Value:
    """One kernel if the sizes and numbers allow it, and otherwise the `parts` as they are. Its heads are merged next.

    They are: what scales the queries and keys, their product, what scales and masks that, the softmax, what casts it
    or turns its NaNs into zeros, and the product with the values.
    """
    values, (scalings, (first,), steps, (softmax,), after, (last,)) = dict(zip(names, inputs, strict=True)), parts
    for node in scalings:
        node.run(values)
    (q, q_scale), (keys, k_scale) = (_unscaled(name, scalings, values) for name in first.inputs)
    (scale, mask), v = _scale_and_mask(first.outputs[0], steps, values), values[last.inputs[1]]
    axis = softmax.attributes.get("axis", -1 if softmax.attributes["opset"] >= 13 else 1)
    converted = SETTINGS.get().converted
    casts = {converted(node.attributes["to"]) for node in (*steps, *after) if node.op == "Cast"}
    is_exact = all(holds(dtype, converted(type_of(q))) and dtype.is_float for dtype in casts)
    is_plain = is_exact and axis in (-1, q.ndim - 1) and isfinite(scale := scale * q_scale * k_scale)
    if not (is_plain and _fits(q, keys, v, mask)):
        for node in (node for part in parts[1:] for node in part):
            node.run(values)
        return values[last.outputs[0]]

    shape, mask = (*q.shape[:-1], v.shape[-1]), distinct(mask)
    q, keys, v = (reshape(lazy(x), (prod(x.shape[:-3]), *x.shape[-3:])) for x in (q, keys, v))
    y = attention(q, swapped(keys), v, mask=lazy(mask), scale=scale, dtype=type_of(v), layout="acbd")
    wants_nan = mask is not None and all(node.op == "Cast" for node in after)
    if wants_nan and not (is_known(mask) and np.isfinite(mask.max(-1 if mask.ndim else ())).all()):
        # A query that sees no key gets zeros from the kernel, and NaN from these operators.
        y = apply("add", y, apply("mul", reduce("max", lazy(mask), -1 if mask.ndim else (), keepdims=True), 0))
    return reshape(y, shape)
