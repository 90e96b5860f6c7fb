"""Runs one call on an engine inside guard bands, and holds it against the reference."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

import gpudnn as dnn
from gpudnn import reference
from gpudnn.runtime.arrays import inspect, lowest_address, read_bytes

GUARD = 256
POISON = 0xFF  # NaN in every float type that has one
VANISHING = {"logistic", "soft_relu", "swish", "mish", "gelu_erf", "gelu_tanh"}
TINY = 2.0**-100  # near the subnormal range, those are held only to an absolute error
CLASSES = {
    "binary": dnn.Binary,
    "eltwise": dnn.Eltwise,
    "reorder": dnn.Reorder,
    "softmax": dnn.Softmax,
    "reduce": dnn.Reduce,
    "log_softmax": dnn.LogSoftmax,
    "layer_norm": dnn.LayerNorm,
    "rms_norm": dnn.RmsNorm,
    "group_norm": dnn.GroupNorm,
    "batch_norm": dnn.BatchNorm,
    "concat": dnn.Concat,
    "pad": dnn.Pad,
    "take": dnn.Take,
    "resize": dnn.Resize,
    "conv": dnn.Convolution,
    "matmul": dnn.Matmul,
    "attention": dnn.Attention,
    "max_pool": dnn.MaxPool,
    "min_pool": dnn.MinPool,
    "avg_pool": dnn.AvgPool,
    "conv_transpose": dnn.ConvolutionTranspose,
    "conv_backward_data": dnn.ConvolutionBackwardData,
    "conv_backward_weights": dnn.ConvolutionBackwardWeights,
    "max_pool_backward": dnn.MaxPoolBackward,
    "avg_pool_backward": dnn.AvgPoolBackward,
    "eltwise_backward": dnn.EltwiseBackward,
}


@dataclass(frozen=True, eq=False)
class Stored:
    """Values, and how they are to lie in memory: `skew` elements past an aligned address."""

    desc: dnn.Desc
    source: np.ndarray
    skew: int = 0

    def __repr__(self):
        return f"{self.desc}{f' + {self.skew}' * bool(self.skew)}"

    @property
    def shape(self):
        return self.desc.shape

    @cached_property
    def values(self):
        """What is really stored: zero strides make elements share a value."""
        return reference.unpack(reference.pack(reference.convert(self.source, self.desc.dtype), self.desc), self.desc)

    def image(self, is_poisoned=False):
        """The bytes of the tensor and of its guard bands. Gaps are poisoned too."""
        content = reference.pack(self.values, self.desc) | ~owned_bits(self.desc)
        before = np.full(GUARD + self.desc.dtype.nbytes(self.skew), POISON, np.uint8)
        return np.concatenate([before, content | (POISON if is_poisoned else 0), before[:GUARD]])

    def place(self, engine, is_poisoned=False):
        buffer = engine.array(self.image(is_poisoned))
        return dnn.Tensor(self.desc, buffer[len(buffer) - GUARD - self.desc.nbytes :]), buffer


def bit_mask(desc):
    """The bits of a buffer that hold the logical elements of `desc`."""
    bits = np.zeros((desc.span[1] - desc.span[0], max(desc.dtype.bits // 4, 1)), np.uint8)
    bits[reference.offsets(desc) - desc.span[0]] = 15
    nibbles = np.append(bits, np.zeros(bits.size % 2, np.uint8))
    return nibbles[::2] | nibbles[1::2] << 4


def owned_bits(desc):
    """Those bits, and the padding's. A dense tensor also owns the spare half of its last byte."""
    if desc.is_dense:
        return np.full(desc.nbytes, 255, np.uint8)
    return bit_mask(dnn.Desc(desc.padded_shape, desc.dtype, desc.layout, strides=desc.strides))


def stored(values, dtype=None, layout=None):
    values = np.asarray(values)
    return Stored(dnn.Desc(values.shape, dtype or values.dtype, layout), values)


def each_tensor(value, change):
    """`value` with every `Stored` in it changed."""
    if isinstance(value, Stored):
        return change(value)
    if isinstance(value, dnn.PostOp):
        return value._replace(operands=each_tensor(value.operands, change))
    if isinstance(value, dnn.Quant):
        return replace(value, **{f.name: each_tensor(getattr(value, f.name), change) for f in fields(value)})
    if isinstance(value, dict):
        return {key: each_tensor(item, change) for key, item in value.items()}
    return type(value)(each_tensor(item, change) for item in value) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Call:
    """A function's name, and its arguments with a `Stored` for each array. `out` holds what a sum post-op adds to."""

    function: str
    arguments: tuple
    keywords: dict
    out: Stored

    @cached_property
    def expected(self):
        arguments, keywords = each_tensor((self.arguments, self.keywords), lambda x: x.values)
        keywords.pop("math", None)
        if "post" in keywords or "quant" in keywords or self.function == "eltwise":
            keywords |= {"out": self.out.values, "dtype": self.out.desc.dtype}
        results = getattr(reference, self.function)(*arguments, **keywords)
        return results if isinstance(results, tuple) else (results,)

    @property
    def implementations(self):
        return [implementation.name for implementation in CLASSES[self.function].implementations]

    def primitive(self, engine, impl=None):
        arguments, keywords = each_tensor((self.arguments, self.keywords), lambda x: x.desc)
        return CLASSES[self.function](engine, *arguments, **keywords, dst=self.out.desc, impl=impl)

    @property
    def chain(self):
        return self.arguments[1] if self.function == "eltwise" else self.keywords.get("post", ())

    @property
    def reads_out(self):
        return any(op.name == "sum" for op in self.chain)

    def tolerance(self, engine):
        """A result with more digits than an f32 must show no step in f32, but for quantization and fast math."""
        dtype, is_excused = self.out.desc.dtype, self.keywords.get("quant") or self.keywords.get("math") == "fast"
        is_precise = dtype.bits == 64 and engine.device.has_f64 and not is_excused
        rounds_weights = self.function == "attention" and {"sm_80", "amx-bf16", "xmx"} & engine.device.features
        inner = self.primitive(engine).op.inner_rounding if rounds_weights else 0
        return max(reference.tolerance(dnn.f64 if is_precise else dnn.f32), inner)

    def _compare(self, results, tolerance, how):
        for result, want in zip(results if isinstance(results, tuple) else [results], self.expected, strict=True):
            got, dtype = dnn.to_numpy(result), dnn.describe(result).dtype
            assert got.shape == want.shape
            vanishes = any(op.name in VANISHING for op in self.chain) and np.all(abs(want) < TINY)
            error = reference.error(got, want, dtype, scale=TINY if vanishes else None)
            limit = tolerance if dtype is self.out.desc.dtype else max(tolerance, reference.tolerance(dtype))
            assert error <= limit, f"{how} is off by {error} on {self}"

    def check(self, engine, impl=None, tolerance=None):
        """Raises `dnn.Unsupported` if `impl` declines."""
        desc, is_poisoned = self.out.desc, not self.reads_out
        arguments, keywords = each_tensor((self.arguments, self.keywords), lambda x: x.place(engine)[0])
        out, buffer = self.out.place(engine, is_poisoned)
        results = getattr(dnn, self.function)(*arguments, **keywords, out=out, impl=impl)
        self._compare(results, tolerance or self.tolerance(engine), impl)

        image, before = dnn.to_numpy(buffer), self.out.image(is_poisoned)
        owned, logical = (
            np.pad(bits(desc), (len(image) - GUARD - desc.nbytes, GUARD)) for bits in (owned_bits, bit_mask)
        )
        assert not ((image ^ before) & ~owned).any(), f"{impl} wrote outside the destination of {self}"
        assert not (image & owned & ~logical).any(), f"{impl} left padding that is not zero on {self}"

    def _allocating(self, engine):
        """The call's arrays, and a function of them that allocates a result of the type and layout of `out`."""
        arrays, desc = [], self.out.desc
        each_tensor((self.arguments, self.keywords), lambda x: arrays.append(x.place(engine)[0]) or x)

        def function(*given):
            remaining = iter(given)
            arguments, keywords = each_tensor((self.arguments, self.keywords), lambda _: next(remaining))
            return getattr(dnn, self.function)(*arguments, **keywords, dtype=desc.dtype, layout=desc.layout)

        return arrays, function

    def check_allocating(self, engine):
        """Every byte of a result is decided by its values, even in memory that held something else."""
        arrays, function = self._allocating(engine)
        for _ in range(2):
            results = function(*arrays)
            self._compare(results, self.tolerance(engine), "a new result")
            for data in map(inspect, results if isinstance(results, tuple) else [results]):
                content = read_bytes(data)
                assert not (content & ~bit_mask(data.desc)).any(), f"a new result has stale bits on {self}"
                poison = np.full_like(content, POISON)  # which the next result finds, if the memory is pooled
                data.library.copy(data, lowest_address(data), poison.ctypes.data, poison.size)
            del results, data

    def check_captured(self, engine):
        """With every array as an argument, and then with only the first."""
        arrays, function = self._allocating(engine)
        for count in {len(arrays), 1}:
            captured = dnn.capture(lambda *given, rest=arrays[count:]: function(*given, *rest), *arrays[:count])
            for _ in range(2):
                self._compare(captured(*arrays[:count]), self.tolerance(engine), "a capture")


def make_call(function, *arguments, dtype=dnn.f32, layout=None, **keywords):
    """A call with a dense destination. Only its shape is taken from gpudnn, and the reference checks that too."""
    described, options = each_tensor((arguments, keywords), lambda x: x.desc)
    shape = CLASSES[function].kind(*described, **options).tensors["dst"].shape
    return Call(function, arguments, keywords, stored(np.ones(shape), dtype, layout))
