"""Generators of random calls of the reductions and the norms, for `random_calls`."""

from dataclasses import replace

from harness import Stored

import gpudnn as dnn
from gpudnn.ops.reduction import REDUCTIONS

EXACT = ("sum", "l1", "max", "min", "argmax", "argmin", "any", "all")


def _shape(draw):
    """Some have one long axis, which takes whole bundles, teams or several stages."""
    shape = list(draw.shape()[:5]) or [1]
    if draw.chance(0.4):
        shape = [min(size, 5 if axis != 1 else 40) for axis, size in enumerate(shape[:3])]
        shape[draw.kind.randrange(len(shape))] = draw.size.choice([64, 300, 1001, 4096, 9000])
    return tuple(shape)


def _axes(draw, rank):
    if draw.chance(0.5):
        return draw.kind.randrange(-rank, rank)
    return tuple(draw.kind.sample(range(rank), draw.kind.randint(1, rank)))


def _maybe(draw, shape):
    return draw.tensor(shape, draw.dtype([dnn.f32, dnn.f32, dnn.bf16, dnn.s8])) if draw.chance(0.7) else None


def reduce(draw):
    op, shape = draw.kind.choice(REDUCTIONS), _shape(draw)
    src = draw.tensor(shape, specials=draw.chance(0.2))
    if op in ("prod", "any", "all"):  # whose results would otherwise nearly all be alike
        usual, rare = {"prod": (1, [-1, 2]), "any": (0, [3]), "all": (2, [0])}[op]
        is_rare = draw.values.random(shape) < 1 / max(shape)
        src = replace(src, source=is_rare * (draw.values.choice(rare, shape) - usual) + usual)
    axis = None if draw.chance(0.2) else _axes(draw, len(shape))
    keywords = {"keepdims": draw.chance(0.3), "correction": draw.kind.choice([0, 1])}
    return draw.finish("reduce", op, src, axis, **keywords, like=src, is_exact=op in EXACT)


def log_softmax(draw):
    src = draw.tensor(_shape(draw), specials=draw.chance(0.2))
    function = draw.kind.choice(["log_softmax", "softmax"])
    return draw.finish(function, src, draw.kind.randrange(src.desc.rank), like=src, is_exact=False)


def layer_norm(draw):
    src = draw.tensor(_shape(draw), specials=draw.chance(0.1))
    axis = _axes(draw, src.desc.rank)
    sizes = tuple(src.shape[a] for a in (sorted(axis) if isinstance(axis, tuple) else [axis]))
    function, parameters = draw.kind.choice([("layer_norm", 2), ("rms_norm", 1)])
    affine = [_maybe(draw, sizes) for _ in range(parameters)]
    return draw.finish(function, src, *affine, axis=axis, eps=0.25, like=src, is_exact=False)


def group_norm(draw):
    groups, each = draw.kind.choice([1, 2, 3, 8]), draw.kind.choice([1, 2, 4, 5, 16])
    sizes = [draw.size.choice([1, 4, 7, 16, 30]) for _ in range(draw.kind.choice([0, 1, 2, 2]))]
    src = draw.tensor((draw.size.randint(1, 5), groups * each, *sizes))
    affine = [_maybe(draw, src.shape[1:2]) for _ in range(2)]
    if draw.chance(0.5):
        return draw.finish("group_norm", src, groups, *affine, eps=0.25, like=src, is_exact=False)
    mean, var = (draw.tensor(src.shape[1:2], dnn.f32) for _ in range(2))
    given = (mean, Stored(var.desc, abs(var.source))) if draw.chance(0.4) else (None, None)
    return draw.finish("batch_norm", src, *given, *affine, eps=0.25, like=src, is_exact=False)


GENERATORS = [reduce, log_softmax, reduce, layer_norm, group_norm]
