"""The random calls again, at the edges: windows far past the image, integers at their limits, and shuffled axes."""

from dataclasses import replace

import numpy as np
import random_calls as calls
from random_calls import COMPARISONS, EXACT_BINARY, FLOATS, Draw

import gpudnn as dnn
from gpudnn import post
from gpudnn.descriptors.tags import Layout

WIDE = [dnn.s16, dnn.u16, dnn.s32, dnn.s32, dnn.u32, dnn.s64, dnn.s64, dnn.u64]
FRACTIONS = [0.5, -1.25, 2.0**31, 16777216.5, 2.0**53, 2.0**63, -(2.0**63), 2.0**64]


class FarWindows(Draw):
    """Windows that lie mostly or wholly in padding, or that skip most of the image."""

    far = 10**7

    def geometry(self, is_pooling=False):
        axes = self.kind.choice([1, 1, 2, 2, 3])
        odd = self.kind.randrange(axes)
        rows = [self._axis(axes, axis == odd or self.chance(0.3), is_pooling) for axis in range(axes)]
        sizes, kernel, stride, dilation, padding = zip(*rows, strict=True)
        return sizes, kernel, {"stride": list(stride), "dilation": list(dilation), "padding": list(padding)}

    def _axis(self, axes, is_extreme, is_pooling):
        """A size, a kernel, a stride, a dilation and a padding."""
        size, kernel, far = self.size.randint(1, [0, 40, 9, 4][axes]), self.kind.choice([1, 2, 3]), self.far
        crop, spare = size + self.size.randint(0, 3), self.size.randint(0, 3)
        long = self.kind.choice([[], [33, 64, 200], [7, 16], [5]][axes])
        extremes = [
            (size, kernel, 1, 1, (crop - size + kernel + spare, -crop)),  # cropped by the whole axis, or more
            (size + 3, kernel, 1, 1, (kernel + spare, -size)),
            (size, kernel, 2, 1, (far + kernel, -far)),
            (size, kernel, far, 1, (far, far + spare)),
            (size, 3, 1, far, (far, far)),
            (size + long * spare, long + self.kind.choice([0, 1, -2]), long, 1, (1, long)),
            (size + 2 * long, kernel, long, 1, (0, spare)),
            (size, long, 1, 1, (long // 2, long // 2)),  # a window larger than the image
        ]
        return self.kind.choice(extremes) if is_extreme else (size + kernel, kernel, 1, 1, (kernel // 2, 0))

    def channels(self):
        return self.kind.choice([1, 3, 8, 16, 19])

    def padding_mode(self):
        return "zeros"  # the reference would make the padded copy


class LongStrides(FarWindows):
    """For a result that grows by the stride."""

    far = 12


class WideIntegers(Draw):
    """Integers of 16 to 64 bits at their limits and at those of f32 and f64, into types that can show every digit."""

    def dtype(self, choices=None):
        return self.kind.choice(WIDE)

    def tensor(self, shape, dtype=None, usual=None, is_input=True, reach=3, specials=False):
        tensor = super().tensor(shape, dtype, usual, is_input, reach)
        dtype = tensor.desc.dtype
        if dtype.is_float:
            return replace(tensor, source=self.values.choice(FRACTIONS, shape))
        edges = [0, 5, 4097, 2**24, 1700000000, 2**31, 2**53, dtype.highest, dtype.lowest]
        near = [sign * edge + step for edge in edges for sign in (1, -1) for step in (-1, 0, 1)]
        near = np.array([n for n in near if dtype.lowest <= n <= dtype.highest], object)
        return replace(tensor, source=np.asarray(self.values.choice(near, shape), object))

    def operand(self, shape, usual, dtype=None):
        if self.chance(0.3):
            return self.kind.choice([3, -70000, 2**31, 2**53 + 1, -(2**63), 2**64 - 1])
        return self.tensor(self.broadcast(shape))

    def chain(self, shape, usual, dtype, is_exact=True):
        """No products, since a step saturates at 128 bits. A float only comes last, so it has nothing to cancel."""
        names = [self.kind.choice(["add", "sub", "max", "min"]) for _ in range(self.kind.choice([0, 1, 2]) * is_exact)]
        ops = [getattr(post, name)(self.operand(shape, usual)) for name in names]
        floats = self.tensor(self.broadcast(shape), self.kind.choice([dnn.f32, dnn.f64 if self.has_f64 else dnn.f32]))
        comparison = getattr(post, self.kind.choice(COMPARISONS))
        last = [comparison(self.kind.choice(FRACTIONS)), comparison(floats), post.clip(0, np.inf), post.abs()]
        return [*ops, self.kind.choice([*last, post.div(3)])] if is_exact and self.chance(0.5) else ops

    def finish(self, function, *arguments, like, is_exact=True, has_post=True, dtypes=None, **keywords):
        call = super().finish(function, *arguments, like=like, is_exact=is_exact, has_post=has_post, **keywords)
        is_whole = is_exact and not any(op.name == "div" for op in call.chain)
        dtype = self.kind.choice([dnn.s64, dnn.s64, dnn.u64, dnn.s32, dnn.f64]) if is_whole else dnn.f64
        dtype = dtype if self.has_f64 or dtype is not dnn.f64 else dnn.f32
        return replace(call, out=self.tensor(call.out.shape, dtype, is_input=False))

    def factors(self):
        return self.dtype(), self.kind.choice([*WIDE, dnn.s8])

    def channels(self):
        return self.kind.choice([1, 1, 2, 3, 16])

    def bias_type(self, src_type):
        return self.dtype()


class ShuffledAxes(Draw):
    """The sizes and types that matrix units take, with many a tensor's axes in an order of its own."""

    def desc(self, shape, dtype, usual=None, is_input=True):
        if self.chance(0.6):
            return super().desc(shape, dtype, usual, is_input)
        return dnn.Desc(shape, dtype, Layout(tuple(self.kind.sample(range(len(shape)), len(shape)))))

    def dtype(self, choices=None):
        return super().dtype([dnn.bf16, dnn.bf16, dnn.f16] if choices is FLOATS and self.chance(0.6) else choices)

    def channels(self):
        return self.kind.choice([3, 16, 24, 32, 64, 64, 72, 128, 136])


def wide_binary(draw):
    shape = draw.shape()
    a, op = draw.tensor(shape), draw.kind.choice([*EXACT_BINARY, *COMPARISONS, "div"])
    b = draw.operand(shape, None)
    if op in COMPARISONS and draw.chance(0.7):
        b = draw.kind.choice([draw.kind.choice(FRACTIONS), draw.tensor(shape, dnn.f32)])
    pair = (a, b) if draw.chance(0.7) else (b, a)
    return draw.finish("binary", op, *pair, like=a, is_exact=op != "div", has_post=op != "mul")


WINDOWED = [
    calls.conv, calls.max_pool, calls.avg_pool, calls.conv_backward_data, calls.conv_backward_weights,
    calls.max_pool_backward, calls.avg_pool_backward,
]  # fmt: skip
PRODUCTS = [calls.conv, calls.matmul, calls.conv_transpose, calls.conv_backward_data, calls.conv_backward_weights]
EXACT = [wide_binary, calls.eltwise, calls.max_pool, calls.avg_pool, wide_binary, *PRODUCTS]
EXTREMES = [
    *((generator, FarWindows) for generator in WINDOWED),
    (calls.conv_transpose, LongStrides),
    *((generator, WideIntegers) for generator in EXACT),
    *((generator, ShuffledAxes) for generator in PRODUCTS),
]


def extreme_call(key, seed=0, has_f64=True):
    generator, draw = EXTREMES[key % len(EXTREMES)]
    return generator(draw(f"extreme {key}", seed, has_f64))
