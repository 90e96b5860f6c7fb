"""Attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp
from gpudnn.reference.epilogue import apply_post
from gpudnn.reference.values import Array, load, real


@np.errstate(all="ignore")
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    out: Any = None,
) -> Array:
    queries = real(load(q))
    keys, values = (real(load(x)).repeat(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    scores = queries @ keys.swapaxes(2, 3) * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + real(load(mask))
    if causal:
        scores = np.where(np.tri(q.shape[2], k.shape[2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(3, keepdims=True, initial=-np.inf))
    weights = np.where(scores == -np.inf, 0, weights / weights.sum(3, keepdims=True))
    return apply_post(real(weights @ values), post, out, inputs=[q, k, v], channel_axis=-1)
