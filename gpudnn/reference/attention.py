"""Attention."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from gpudnn.descriptors.attributes import PostOp
from gpudnn.reference.epilogue import apply_post
from gpudnn.reference.values import Array, load, real

_ROWS = 128  # of scores at a time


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
    queries, keys, values = (real(load(x)) for x in (q, k, v))
    factor, shape = max(q.shape[3], 1) ** -0.5 if scale is None else scale, (*q.shape[:3], k.shape[2])
    masks = None if mask is None else np.broadcast_to(mask if mask.dtype == bool else real(load(mask)), shape)
    result, positions = np.empty((*q.shape[:3], v.shape[3])), np.arange(q.shape[2])
    for batch, head, first in product(*map(range, q.shape[:2]), range(0, q.shape[2], _ROWS)):
        shared, rows = (batch, head * k.shape[1] // q.shape[1]), (batch, head, slice(first, first + _ROWS))
        scores = queries[rows] @ keys[shared].T * factor
        if masks is not None:
            scores = np.where(masks[rows], scores, -np.inf) if masks.dtype == bool else scores + masks[rows]
        if causal:
            scores[positions[rows[2], None] < np.arange(k.shape[2])] = -np.inf
        peaks = scores.max(1, keepdims=True, initial=-np.inf)
        weights = np.exp(scores - np.where(peaks == -np.inf, 0, peaks))
        totals = weights.sum(1, keepdims=True)
        result[rows] = weights @ values[shared] / np.where(totals == 0, 1, totals)
    return apply_post(result, post, out, inputs=[q, k, v], channel_axis=-1)
