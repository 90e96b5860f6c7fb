"""Attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpudnn import ops
from gpudnn.api.dispatch import call
from gpudnn.api.functions import Array
from gpudnn.descriptors.attributes import PostOp


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    mask: Array = None,
    causal: bool = False,
    scale: float | None = None,
    post: Sequence[PostOp] = (),
    dtype: Any = None,
    layout: str | None = None,
    out: Array = None,
    impl: str | None = None,
) -> Array:
    """`softmax(scale * q @ k.T + mask) @ v`, on (batch, heads, length, depth), in memory linear in the length.

    `k` and `v` may have fewer heads. A boolean `mask` is true for the keys that count, and with `causal` query `i`
    sees the keys up to `i`. A query that sees no key gets zeros. `scale` defaults to `depth ** -0.5`.
    """
    return call(ops.Attention, locals())
