"""Random calls of attention, with the layouts, types and post-ops of `random_calls.py`."""

from dataclasses import replace

import numpy as np
from random_calls import FLOATS, Draw

import gpudnn as dnn
from gpudnn.descriptors.tags import Layout


def _mask(draw, shape):
    if draw.chance(0.5):
        return None
    sizes = draw.kind.choice([(shape[0], 1, 1, shape[3]), draw.broadcast(shape), shape[2:]])
    mask = draw.tensor(
        sizes, draw.dtype([dnn.boolean, dnn.boolean, dnn.f32, dnn.bf16]), Layout(tuple(range(len(sizes))))
    )
    is_seen = draw.values.random(sizes) < draw.size.choice([0.05, 0.7])
    return replace(mask, source=is_seen if mask.desc.dtype is dnn.boolean else np.where(is_seen, mask.source, -np.inf))


def attention_call(key, seed=0, has_f64=True):
    draw = Draw(f"attention {key}", seed, has_f64)
    dtype, depth = draw.dtype(FLOATS), draw.kind.choice([1, 3, 16, 32, 40, 64, 64, 72, 128, 136])
    columns, sharers = depth if draw.chance(0.7) else draw.kind.choice([1, 9, 48]), draw.kind.choice([1, 1, 2, 3])
    batch, heads = (draw.size.randint(1, 3) for _ in range(2))
    queries, keys = (draw.size.choice([1, 2, 7, 16, 49, 64, 129, 197, 260]) for _ in range(2))
    if draw.chance(0.2):
        batch, heads, queries, keys = 1, 1, draw.size.choice([1, 20]), draw.size.randint(500, 2000)
    shapes = (batch, heads * sharers, queries, depth), (batch, heads, keys, depth), (batch, heads, keys, columns)
    usual = Layout(draw.kind.choice([(0, 1, 2, 3), (0, 2, 1, 3)]))
    q, k, v = (draw.tensor(shape, dtype if draw.chance(0.95) else draw.dtype(FLOATS), usual) for shape in shapes)
    options = {"mask": _mask(draw, (*q.shape[:3], keys)), "causal": draw.chance(0.3)}
    options["scale"] = draw.kind.choice([None] * 5 + [0.25, 0, -0.125])
    return draw.finish("attention", q, k, v, like=q, is_exact=False, **options)
