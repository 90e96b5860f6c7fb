"""Seeded random calls of every function.

One generator decides what a kernel is compiled for, and another the sizes and values. So a long run can draw many
problems from few kernels. Values are small multiples of a quarter, whose sums are exact in any order.
"""

import random
from dataclasses import replace

import numpy as np
import random_reductions
import random_shaping
from gpudnn.kernels.math.derivatives import DERIVATIVES
from harness import Stored, make_call

import gpudnn as dnn
from gpudnn import post
from gpudnn.descriptors.tags import Block, Layout, channels_first, channels_last
from gpudnn.descriptors.types import ALL_TYPES

FLOATS = [dnn.f32] * 5 + [dnn.bf16] * 3 + [dnn.f16, dnn.f16, dnn.f64, dnn.f8_e4m3, dnn.f8_e5m2]
EXACT_BINARY = ["add", "sub", "mul", "max", "min"]
COMPARISONS = ["ge", "gt", "le", "lt", "eq", "ne"]
# These magnify no rounding error, so they may follow anything.
SMOOTH = [
    post.relu(), post.relu(negative_slope=0.25), post.elu(0.5), post.linear(0.5, -1), post.clip(-1, 2),
    post.clip_v2(-2, 0.5), post.abs(), post.square(), post.tanh(), post.logistic(), post.soft_relu(),
    post.soft_relu(-2), post.swish(), post.swish(1.5), post.mish(), post.gelu_erf(), post.gelu_tanh(),
    post.hardsigmoid(0.25), post.hardswish(0.25), post.pow(3, scale=0.5),
]  # fmt: skip
SENSITIVE = [post.round(), post.sqrt(), post.log(), post.pow(1.5), post.pow(-1)]


class Draw:
    def __init__(self, key, seed, has_f64=True):
        self.kind, self.size = random.Random(key), random.Random(f"{key} {seed}")
        self.values, self.has_f64 = np.random.default_rng(self.size.getrandbits(32)), has_f64

    def chance(self, probability):
        return self.kind.random() < probability

    def dtype(self, choices=None):
        dtype = self.kind.choice(choices or (FLOATS if self.chance(0.6) else ALL_TYPES))
        return dtype if self.has_f64 or dtype is not dnn.f64 else dnn.f32

    def desc(self, shape, dtype, usual=None, is_input=True):
        rank, roll = len(shape), self.kind.random()
        order = tuple(self.kind.sample(range(rank), rank))
        if roll < 0.65 or not rank:
            return dnn.Desc(shape, dtype, usual or self.kind.choice([channels_first, channels_last])(rank))
        if roll < 0.75 and rank > 1:
            return dnn.Desc(shape, dtype, Layout(tuple(range(rank)), (Block(self.kind.choice([4, 8, 16]), 1),)))
        if roll < 0.85:
            count = self.kind.randint(0, 3)
            blocks = tuple(Block(self.kind.choice([2, 3, 4, 8]), self.kind.randrange(rank)) for _ in range(count))
            return dnn.Desc(shape, dtype, Layout(order, blocks))
        roomy = dnn.Desc(
            [2 * size + self.kind.choice([0, 0, 1]) for size in shape], dtype, Layout(usual.order if usual else order)
        )
        factors = [1, 1, 2] + [-1] * (dtype.bits > 4) + [0] * is_input
        return dnn.Desc(shape, dtype, strides=[stride * self.kind.choice(factors) for stride in roomy.strides])

    def tensor(self, shape, dtype=None, usual=None, is_input=True, reach=3, specials=False):
        dtype = dtype or self.dtype()
        values = self.values.integers(-4 * reach, 4 * reach + 1, shape) / (4 if dtype.is_float else 1)
        if dtype.kind == "unsigned" or dtype is dnn.e8m0:
            values = abs(values) + (dtype is dnn.e8m0)
        if specials and dtype.is_float and dtype.specials == "ieee":
            odd = self.values.choice([np.nan, np.inf, -np.inf], shape)
            values = np.where(self.values.random(shape) < 0.02, odd, values)
        return Stored(self.desc(shape, dtype, usual, is_input), np.asarray(values), self.kind.choice([0] * 7 + [2]))

    def broadcast(self, shape):
        pattern = self.kind.choice(["full", "full", "channel", "scalar", "any"])
        keeps = {"full": lambda _: True, "channel": lambda axis: axis == 1, "scalar": lambda _: False}
        keep = keeps.get(pattern, lambda _: self.chance(0.5))
        return tuple(size if keep(axis) else 1 for axis, size in enumerate(shape))[
            self.kind.choice([0, 0, 0, 1]) * (pattern != "full") :
        ]

    def operand(self, shape, usual, dtype=None):
        if self.chance(0.25):
            # The reference sees f4_e3m0 as f32, and so cannot round a number to it for a comparison.
            return self.kind.choice([2, -4, 0.5] if dtype is dnn.f4_e3m0 else [2, -3, 0.75])
        shape = self.broadcast(shape)
        return self.tensor(
            shape, dtype if self.chance(0.7) else None, usual if len(shape) == len(usual.order) else None
        )

    def chain(self, shape, usual, dtype, is_exact=True):
        ops = []
        for _ in range(self.kind.choice([0, 1, 1, 2, 3])):
            roll = self.kind.random()
            if roll < 0.35:
                name = self.kind.choice(EXACT_BINARY + ([*COMPARISONS, "div"] if is_exact else []))
                ops.append(getattr(post, name)(self.operand(shape, usual, dtype)))
                is_exact &= name != "div"
            elif roll < 0.45:
                ops.append(post.sum(self.kind.choice([1, 0.5]), self.kind.choice([0, 0, 1])))
            elif roll < 0.5:
                ops.append(post.prelu(self.tensor(self.broadcast(shape)[-1:] if len(shape) == 1 else (1,), dtype)))
            else:
                ops.append(self.kind.choice(SMOOTH + SENSITIVE * is_exact))
                is_exact = False
        return ops

    def finish(self, function, *arguments, like, is_exact=True, has_post=True, dtypes=None, **keywords):
        """Add a destination and a chain. `like` is the input whose type and layout they will most often share."""
        is_exact &= keywords.get("math") != "fast" or not like.desc.dtype.is_float
        shape = make_call(function, *arguments, **keywords, **({"post": []} if function == "eltwise" else {})).out.shape
        usual = Layout(like.desc.layout.order) if len(shape) == like.desc.rank else channels_first(len(shape))
        dtype = self.dtype(dtypes) if self.chance(0.3) or dtypes else like.desc.dtype
        chain = self.chain(shape, usual, like.desc.dtype, is_exact) if has_post else []
        if dtype in (dnn.boolean, dnn.e8m0) and not (is_exact and not chain):
            dtype = dnn.f32  # these turn a rounding error near zero into a wrong answer
        if function == "eltwise":
            arguments += (chain,)
        elif has_post:
            keywords["post"] = chain
        out = self.tensor(shape, dtype, usual if self.chance(0.8) else None, is_input=False)
        return replace(make_call(function, *arguments, **keywords), out=out)

    def shape(self):
        rank = self.kind.choice([0, 1, 2, 2, 3, 4, 4, 4, 5, 6])
        fixed = [self.kind.choice([1, 2, 3, 8, 16, 17, 40] if axis == 1 else [None] * 5 + [1]) for axis in range(rank)]
        return tuple(size or self.size.randint(2, [0, 3000, 90, 24, 12, 6, 4][rank]) for size in fixed)

    def channels(self):
        return self.kind.choice([1, 2, 3, 4, 5, 8, 16, 16, 19, 24, 32, 64, 72])

    def geometry(self, is_pooling=False):
        """Spatial sizes, a kernel, and the keywords that go with them."""
        if self.chance(0.15):
            sizes = self.size.randint(3, 22), self.size.randint(3, 22)
            return sizes, (3, 3), {"stride": [1, 1], "dilation": [1, 1], "padding": self.kind.choice([0, 1])}
        axes = self.kind.choice([1, 2, 2, 2, 3])
        is_pointwise = not is_pooling and self.chance(0.25)
        kernel = [1 if is_pointwise else self.kind.choice([1, 2, 3, 3, 3, 4, 7][: 7 - axes + 1]) for _ in range(axes)]
        stride = [self.kind.choice([1, 1, 2, 2, 3]) for _ in range(axes)]
        dilation = [self.kind.choice([1, 1, 1, 2]) for _ in range(axes)]
        padding = [
            (self.kind.choice([0, k // 2, k // 2, k + 1]), self.kind.choice([0, k // 2, k // 2, 2, -1])) for k in kernel
        ]
        sizes = [
            (k - 1) * d + 2 + self.size.randint(0, [0, 70, 22, 5][axes]) for k, d in zip(kernel, dilation, strict=True)
        ]
        padding = 0 if is_pointwise else self.kind.choice([padding, padding, "same", 0])
        return tuple(sizes), tuple(kernel), {"stride": stride, "dilation": dilation, "padding": padding}

    def convolution(self):
        """The shapes of a source and of its weights, and the keywords."""
        sizes, kernel, keywords = self.geometry()
        groups, inputs, outputs = 1, self.channels(), self.channels()
        if self.chance(0.4):
            groups = self.kind.choice([2, 3, 8, 20])
            inputs, outputs = self.kind.choice([(1, 1), (1, 1), (1, 1), (4, 4), (1, 2), (8, 3), (16, 16)])
        weights = (groups, outputs, inputs) if self.chance(0.2) else (groups * outputs, inputs)
        keywords |= {"groups": groups, "math": self.kind.choice(["strict", "strict", "fast"])}
        return (self.size.randint(1, 3), groups * inputs, *sizes), (*weights, *kernel), keywords

    def factors(self):
        if self.chance(0.25):
            return self.dtype([dnn.u8, dnn.u8, dnn.s8, dnn.u4]), self.dtype([dnn.s8, dnn.s8, dnn.s8, dnn.u8, dnn.s4])
        return (self.dtype(), self.dtype()) if self.chance(0.15) else (self.dtype(FLOATS),) * 2

    def bias_type(self, src_type):
        return src_type if src_type.is_float else dnn.f32

    def padding_mode(self):
        return self.kind.choice(["zeros"] * 9 + ["reflect", "symmetric", "replicate", "circular"])

    def quant(self, dtype, inputs, outputs):
        if dtype not in (dnn.u8, dnn.s8) or self.chance(0.3):
            return {}
        zero_points = [0, 3, 200, self.tensor((1,), dtype), self.tensor((inputs,), dnn.s32)]
        scales = Stored(dnn.Desc((outputs,)), self.values.choice([0.25, 0.5, 1], outputs))
        fields = (
            0.5,
            self.kind.choice([0.25, scales]),
            self.kind.choice([1, 4]),
            self.kind.choice(zero_points),
            self.kind.choice([0, 5]),
        )
        return {"quant": dnn.Quant(*fields)}


def binary(draw):
    shape = draw.shape()
    a = draw.tensor(shape if draw.chance(0.8) else draw.broadcast(shape), specials=True)
    b = draw.operand(
        shape, Layout(a.desc.layout.order) if a.desc.rank == len(shape) else channels_first(len(shape)), a.desc.dtype
    )
    op, scales = (
        draw.kind.choice([*EXACT_BINARY, *COMPARISONS, "div"]),
        draw.kind.choice([None, None, (0.5, draw.tensor((1,))), (1, 2)]),
    )
    return draw.finish(
        "binary", op, *((a, b) if draw.chance(0.8) else (b, a)), scales=scales, like=a, is_exact=op != "div"
    )


def eltwise(draw):
    src = draw.tensor(draw.shape(), specials=True)
    return draw.finish("eltwise", src, like=src)


def reorder(draw):
    src = draw.tensor(draw.shape(), specials=True)
    quant = {"quant": dnn.Quant(0.5, 1, 0.25, 1, 3)} if draw.chance(0.3) else {}
    call = draw.finish("reorder", src, like=src, has_post=False, **quant)
    return replace(call, out=draw.tensor(src.shape, call.out.desc.dtype, is_input=False))


def softmax(draw):
    src = draw.tensor((*draw.shape()[:4], draw.size.choice([1, 7, 40])), draw.dtype(FLOATS))
    return draw.finish("softmax", src, draw.kind.randrange(src.desc.rank), like=src, is_exact=False)


def _pooling(draw):
    sizes, kernel, keywords = draw.geometry(is_pooling=True)
    keywords["ceil_mode"] = draw.chance(0.3)
    if draw.chance(0.2):
        kernel, keywords = sizes, {}
    return (draw.size.randint(1, 3), draw.channels(), *sizes), kernel, keywords


def max_pool(draw, name="max_pool"):
    shape, kernel, keywords = _pooling(draw)
    src = draw.tensor(shape, draw.dtype([*FLOATS, dnn.u8, dnn.s8, dnn.s32, dnn.s4]), specials=True)
    has_post = src.desc.dtype is not dnn.s32  # whose least value, in a window of padding, is no f32
    return draw.finish(name, src, kernel, **keywords, return_indices=draw.chance(0.4), like=src, has_post=has_post)


def min_pool(draw):
    return max_pool(draw, "min_pool")


def avg_pool(draw):
    shape, kernel, keywords = _pooling(draw)
    src = draw.tensor(shape, specials=True)
    return draw.finish(
        "avg_pool", src, kernel, **keywords, count_include_pad=draw.chance(0.5), like=src, is_exact=False
    )


def conv(draw):
    (src_shape, weights_shape, keywords), (src_type, weights_type) = draw.convolution(), draw.factors()
    src, weights = draw.tensor(src_shape, src_type, reach=1), draw.tensor(weights_shape, weights_type, reach=1)
    outputs = np.prod(weights_shape[: len(weights_shape) - len(src_shape) + 1])
    bias = draw.tensor((outputs,), draw.bias_type(src_type)) if draw.chance(0.5) else None
    keywords |= draw.quant(src_type, src_shape[1], outputs)
    keywords["padding_mode"] = draw.padding_mode()
    return draw.finish("conv", src, weights, bias, **keywords, like=src)


def matmul(draw):
    (a_type, b_type), batch = draw.factors(), draw.kind.choice([(), (), (3,), (2, 3)])
    rows, depth, columns = (draw.size.randint(2, 20) * draw.kind.choice([1, 1, 8]) for _ in range(3))
    a_shape = draw.kind.choice([(*batch, rows, depth)] * 4 + [(depth,)])
    b_shape = draw.kind.choice(
        [(depth, columns), (depth, columns), (*batch[-1:], depth, columns), (*batch, depth, columns), (depth,)]
    )
    swapped = Layout((*range(len(b_shape) - 2), *reversed(range(len(b_shape))[-2:])))
    a = draw.tensor(a_shape, a_type, channels_first(len(a_shape)) if draw.chance(0.7) else None, reach=1)
    b = draw.tensor(b_shape, b_type, swapped if draw.chance(0.5) else channels_first(len(b_shape)), reach=1)
    bias = draw.tensor((columns,), draw.bias_type(dnn.f32)) if len(b_shape) > 1 and draw.chance(0.5) else None
    return draw.finish("matmul", a, b, bias, **(draw.quant(a_type, depth, columns) if len(b_shape) > 1 else {}), like=a)


def _gradient_of_conv(draw):
    src_shape, weights_shape, keywords = draw.convolution()
    dtype = draw.dtype(FLOATS)
    src, weights = draw.tensor(src_shape, dtype, reach=1), draw.tensor(weights_shape, dtype, reach=1)
    diff_dst = draw.tensor(
        make_call("conv", src, weights, **keywords).out.shape, dtype, Layout(src.desc.layout.order), reach=1
    )
    return src, weights, diff_dst, keywords


def conv_backward_data(draw):
    src, weights, diff_dst, keywords = _gradient_of_conv(draw)
    return draw.finish("conv_backward_data", diff_dst, weights, src.shape, **keywords, like=diff_dst, has_post=False)


def conv_backward_weights(draw):
    src, weights, diff_dst, keywords = _gradient_of_conv(draw)
    return draw.finish(
        "conv_backward_weights", src, diff_dst, weights.shape, **keywords, like=src, has_post=False, dtypes=FLOATS
    )


def conv_transpose(draw):
    _, weights, src, keywords = _gradient_of_conv(draw)
    keywords["padding"] = draw.kind.choice([0, "same", [(1, -1)] * len(keywords["stride"])])
    keywords["output_padding"] = [draw.kind.randrange(stride) for stride in keywords["stride"]]
    return draw.finish("conv_transpose", src, weights, **keywords, like=src)


def max_pool_backward(draw):
    (shape, kernel, keywords), dtype = _pooling(draw), draw.dtype(FLOATS)
    _, indices = make_call("max_pool", draw.tensor(shape, dnn.f32), kernel, **keywords, return_indices=True).expected
    diff_dst = draw.tensor(indices.shape, dtype)
    indices = Stored(draw.desc(indices.shape, dnn.s64, diff_dst.desc.layout, is_input=False), indices)
    return draw.finish("max_pool_backward", diff_dst, indices, shape, kernel, **keywords, like=diff_dst, has_post=False)


def avg_pool_backward(draw):
    (shape, kernel, keywords), dtype = _pooling(draw), draw.dtype(FLOATS)
    diff_dst = draw.tensor(make_call("avg_pool", draw.tensor(shape), kernel, **keywords).out.shape, dtype)
    keywords["count_include_pad"] = draw.chance(0.5)
    return draw.finish(
        "avg_pool_backward", diff_dst, shape, kernel, **keywords, like=diff_dst, has_post=False, is_exact=False
    )


def eltwise_backward(draw):
    src = draw.tensor(draw.shape(), draw.dtype(FLOATS), specials=True)
    op = draw.kind.choice([op for op in (*SMOOTH, *SENSITIVE, post.exp()) if op.name in DERIVATIVES])
    diff_dst = draw.tensor(src.shape, src.desc.dtype, src.desc.layout)
    return draw.finish("eltwise_backward", diff_dst, src, op, like=src, has_post=False, is_exact=False)


GENERATORS = [
    binary, conv, max_pool, reorder, matmul, conv_backward_data, avg_pool, conv, eltwise, conv_backward_weights,
    softmax, max_pool_backward, binary, conv_transpose, avg_pool_backward, conv, eltwise_backward,
    *random_reductions.GENERATORS, *random_shaping.GENERATORS, min_pool,
]  # fmt: skip


def random_call(key, seed=0, has_f64=True):
    return GENERATORS[key % len(GENERATORS)](Draw(key, seed, has_f64))
