"""Random calls of concat, pad, take and resize."""

from dataclasses import replace

import gpudnn as dnn
from gpudnn.descriptors.tags import Layout, channels_first


def _shape(draw):
    return draw.shape()[:5] or (draw.size.randint(1, 50),)


def concat(draw):
    shape = _shape(draw)
    axis = draw.kind.randrange(-len(shape), len(shape))
    if is_narrow := draw.chance(0.3):
        shape, axis = (*shape[:-1], draw.kind.choice([1, 2, 3])), -1
    first = draw.tensor(shape, usual=channels_first(len(shape)) if is_narrow else None, specials=True)
    arrays = [first]
    for _ in range(draw.kind.choice([0, 1, 1, 2, 3])):
        sizes, is_alike = list(shape), draw.chance(0.7)
        sizes[axis] = draw.kind.choice([0, 1, 3, shape[axis], 2 if is_narrow else 16])
        arrays.append(draw.tensor(sizes, *[first.desc.dtype, Layout(first.desc.layout.order)] * is_alike))
    return draw.finish("concat", arrays, axis, like=first)


def pad(draw):
    src, mode = (
        draw.tensor(_shape(draw), specials=True),
        draw.kind.choice(["constant", "reflect", "symmetric", "replicate", "circular"]),
    )
    padding, far = [], draw.kind.randrange(src.desc.rank)
    for axis, size in enumerate(src.shape):
        amounts = [0, 1, 1, 2, -(size // 3)] + [size - 1, size, 2 * size + 3, 17] * (axis == far)
        padding.append((draw.kind.choice(amounts), draw.kind.choice(amounts)) if draw.chance(0.6) else (0, 0))
    value = draw.kind.choice([0, 2, -1, 0.75]) if mode == "constant" else 0
    value = 1 if src.desc.dtype is dnn.f4_e3m0 and value else value  # NumPy has no such type to tell the reference
    return draw.finish("pad", src, padding, mode=mode, value=value, like=src)


def take(draw):
    src = draw.tensor(_shape(draw), specials=True)
    axis = draw.kind.choice([None, *range(-1, src.desc.rank)])
    size, dtype = (
        src.desc.size if axis is None else src.shape[axis],
        draw.kind.choice([dnn.s64, dnn.s32, dnn.u8, dnn.u64]),
    )
    shape = draw.kind.choice(
        [(), (draw.size.randint(1, 40),), (draw.size.randint(1, 40),), (3, draw.size.randint(1, 9))]
    )
    values = draw.values.integers(max(-size, dtype.lowest), min(size, dtype.highest), shape)
    return draw.finish("take", src, replace(draw.tensor(shape, dtype), source=values), axis, like=src)


def resize(draw):
    axes, mode = draw.kind.choice([1, 2, 2, 2, 3]), draw.kind.choice(["nearest", "linear", "cubic"])
    sizes = [draw.size.randint(1, [0, 200, 40, 9][axes]) for _ in range(axes)]
    src = draw.tensor((draw.size.randint(1, 2), draw.channels(), *sizes), specials=mode == "nearest")
    scales = [max(draw.kind.choice([0.11, 0.3, 0.5, 0.75, 1, 1.5, 2, 2, 3.7]), 1.01 / size) for size in sizes]
    keywords = (
        {"scale": scales} if draw.chance(0.4) else {"size": [round(n * s) for n, s in zip(sizes, scales, strict=True)]}
    )
    if mode != "nearest":
        keywords |= {"align_corners": draw.chance(0.3), "antialias": draw.chance(0.35)}
    return draw.finish("resize", src, mode=mode, **keywords, like=src, is_exact=mode == "nearest")


GENERATORS = [concat, pad, take, resize]
