"""Draws problems like those of networks and of scientific images, as the words of a command.

Each function takes about how many elements the source should have, and returns a descriptor and its options.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import gcd
from random import Random

from gpudnn.descriptors.desc import Shape
from gpudnn.tools.notation import ImageProblem

Drawn = tuple[str, dict[str, str]]

_CHANNELS = (
    1, 1, 3, 3, 4, 8, 16, 24, 32, 32, 40, 48, 64, 64, 96, 128, 128, 144, 192, 256, 256, 320, 512, 672, 1024, 2048,
)  # fmt: skip
_WIDTHS = (10, 64, 64, 80, 128, 197, 256, 384, 512, 768, 768, 1000, 1024, 1280, 2048, 3072, 4096, 11008)
_FLOATS = ("f32",) * 6 + ("bf16", "bf16", "f16", "f64")
_NUMBERS = (*_FLOATS, "u8", "s16", "s32")
_ACTIVATIONS = (
    "relu", "relu", "relu:0.1", "gelu_erf", "gelu_tanh", "swish", "logistic", "tanh", "hardswish", "clip:0:6",
)  # fmt: skip


def _image(random: Random, elements: int, smallest: int = 1) -> Shape:
    rank, channels = random.choice((1, 2, 2, 2, 2, 2, 3)), random.choice(_CHANNELS)
    batch = max(random.choice((1, 1, 1, 2, 4, 8, 16, 32, 64)), elements >> 19 if elements > 2**22 else 1)
    side = (elements / batch / channels) ** (1 / rank)
    sizes = [side * random.uniform(0.7, 1.4) for _ in range(rank)] if random.random() < 0.3 else [side] * rank
    step = random.choice((1, 7, 8)) if side > 16 else 1
    return (batch, channels, *(max(round(size / step) * step, smallest) for size in sizes))


def _rows(random: Random, elements: int) -> Shape:
    width = random.choice([width for width in _WIDTHS if width <= max(elements, 10)])
    rows, batch = max(elements // width, 1), random.choice((1, 8, 32))
    return (batch, rows // batch, width) if 1 < batch < rows else (rows, width)


def _either(random: Random, elements: int) -> tuple[Shape, str]:
    """An image or rows, and a layout for it."""
    return (_image(random, elements), _layout(random)) if random.random() < 0.6 else (_rows(random, elements), "abx")


def _layout(random: Random) -> str:
    return random.choices(("axb", "abx", "aBx16b"), (10, 9, 1))[0]


def _spelt(*shapes: Sequence[int]) -> str:
    return ":".join("x".join(map(str, shape)) for shape in shapes)


def _post(random: Random, dtype: str, share: float = 0.5) -> str:
    if random.random() > share or dtype not in _FLOATS:
        return ""
    return f"add:{dtype}:per_tensor+relu" if random.random() < 0.25 else random.choice(_ACTIVATIONS)


def _windows(shape: Shape, kernel: int, stride: int, padding: int, dilation: int = 1) -> str:
    def axis(name: str, size: int) -> str:
        steps = f"s{name}{stride}" * (stride > 1) + f"d{name}{dilation - 1}" * (dilation > 1)
        return f"_i{name}{size}k{name}{kernel}{steps}p{name}{padding}"

    return "".join(map(axis, "dhw"[5 - len(shape) :], shape[2:]))


def _product_options(random: Random) -> dict[str, str]:
    dtype = random.choice((*_FLOATS, "u8"))
    quantized = {"dtype": "u8:s8:u8", "attr-scales": "src:common:0.125+wei:per_oc+dst:common:4"}
    return quantized if dtype == "u8" else {"dtype": dtype, "post": _post(random, dtype)}


def _conv(random: Random, elements: int) -> Drawn:
    shape, options = _image(random, elements, 3), _product_options(random)
    channels, style = shape[1], random.choices(("dense", "depthwise", "grouped"), (7, 2, 1))[0]
    groups = {"dense": 1, "depthwise": channels, "grouped": gcd(channels, random.choice((2, 8, 32)))}[style]
    outputs = (
        channels if groups > 1 else random.choice([c for c in _CHANNELS if channels / 6 <= c <= max(6 * channels, 64)])
    )
    kernel = random.choice((1, 1, 3, 3, 3, 3, 5, 7) if groups == 1 and channels > 4 else (3, 3, 5, 7, 11))
    kernel = min(kernel, 5) if len(shape) == 5 else kernel
    stride = random.choice((1, 1, 1, 2))
    dilation = random.choice((1,) * 8 + (2, 4)) if stride == 1 < kernel else 1
    direction = random.choice(("FWD_B",) * 4 + ("FWD_I",) * 2 + ("BWD_D", "BWD_WB"))
    if "BWD" in direction:
        options = {"dtype": random.choice(_FLOATS)}
    geometry = _windows(shape, kernel, stride, kernel // 2 * dilation, dilation)
    text = f"{f'g{groups}' * (groups > 1)}mb{shape[0]}ic{channels}oc{outputs}{geometry}"
    return text, {**options, "layout": _layout(random), "dir": direction}


def _deconv(random: Random, elements: int) -> Drawn:
    shape, dtype = _image(random, elements // 4, 2), random.choice(_FLOATS)
    outputs = random.choice((max(shape[1] // 2, 1), shape[1], 3))
    geometry = _windows(shape, *random.choice(((2, 2, 0), (2, 2, 0), (4, 2, 1), (3, 2, 1), (3, 1, 1))))
    options = {"dtype": dtype, "layout": _layout(random), "post": _post(random, dtype, 0.3)}
    return f"mb{shape[0]}ic{shape[1]}oc{outputs}{geometry}", options


def _matmul(random: Random, elements: int) -> Drawn:
    options, style = _product_options(random), random.choices(("layer", "attention", "square"), (6, 3, 1))[0]
    if style == "attention":
        length, depth = random.choice((16, 49, 77, 128, 197, 512, 1024)), random.choice((32, 64, 64, 80, 128))
        batch, heads = max(elements // length**2 // 12, 1), min(12, max(elements // length**2, 1))
        inner, columns = random.choice(((depth, length), (length, depth)))
        text = _spelt((batch, heads, length, inner), (batch, heads, inner, columns))
        return text, {**options, "post": "", "layout": random.choice(("abcd:abcd", "abcd:abdc"))}
    if style == "square":
        side = max(round(elements**0.5 / 2), 2)
        return _spelt((side, side), (side, side)), options
    depth = random.choice([width for width in _WIDTHS if width <= max(4 * elements, 10)])
    columns = random.choice([width for width in _WIDTHS if width <= 4 * depth])
    rows = random.choice((1, 4, 16)) if random.random() < 0.2 else max(elements // depth, 1)
    bias = options["dtype"] if options["dtype"] in _FLOATS else "f32"
    options |= {"layout": random.choice(("ab:ab", "ab:ba")), "bia-dt": random.choice((bias, ""))}
    return _spelt((rows, depth), (depth, columns)), options


def _pool(random: Random, elements: int) -> Drawn:
    shape, algorithm = _image(random, elements, 3), random.choice(("max", "max", "max", "min", "avg_p", "avg_np"))
    geometry = _windows(shape, *random.choice(((2, 2, 0), (2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2), (3, 3, 0))))
    if random.random() < 0.15:
        geometry = "".join(f"_i{x}{size}k{x}{size}" for x, size in zip("dhw"[5 - len(shape) :], shape[2:], strict=True))
    direction = random.choice(("FWD_I",) * 4 + ("FWD_D", "BWD_D"))
    dtype = random.choice(_NUMBERS if (algorithm, direction) == ("max", "FWD_I") else _FLOATS)
    options = {"dtype": dtype, "layout": _layout(random), "alg": algorithm, "dir": direction}
    return f"mb{shape[0]}ic{shape[1]}{geometry}", options


def _binary(random: Random, elements: int) -> Drawn:
    (shape, layout), dtype = _either(random, elements), random.choice(_NUMBERS)
    kept = random.choice(([*range(len(shape))],) * 3 + ([1], [len(shape) - 1], [0, 1], [], [0, *range(2, len(shape))]))
    other = [size if axis in kept else 1 for axis, size in enumerate(shape)]
    algorithm = random.choice(("add", "add", "mul", "sub", "max", "select", *["div"] * (dtype in _FLOATS)))
    return _spelt(shape, other), {"dtype": dtype, "layout": layout, "alg": algorithm, "post": _post(random, dtype, 0.3)}


def _eltwise(random: Random, elements: int) -> Drawn:
    (shape, layout), is_backward = _either(random, elements), random.random() < 0.2
    algorithm = random.choice(
        (*_ACTIVATIONS[:-1], "exp", "elu", "mish", *["abs", "square", "clip:0:6"] * (not is_backward))
    )
    return _spelt(shape), {
        "dtype": random.choice(_FLOATS),
        "layout": layout,
        "alg": algorithm,
        "dir": "BWD_D" * is_backward,
    }


def _reorder(random: Random, elements: int) -> Drawn:
    shape, layout = _either(random, elements)
    types = random.choice((*_NUMBERS, "f32:bf16", "bf16:f32", "f32:f16", "u8:f32", "f64:f32", "f32:s8"))
    others = [tag for tag in ("abx", "axb" if len(shape) > 2 else "ba", "aBx16b") if tag != layout or ":" in types]
    return _spelt(shape), {
        "dtype": types,
        "layout": f"{layout}:{random.choices(others, [4 - 3 * ('B' in x) for x in others])[0]}",
    }


def _zero_pad(random: Random, elements: int) -> Drawn:
    batch, channels, *sizes = _image(random, elements)
    return _spelt((batch, channels + (channels % 16 == 0), *sizes)), {"dtype": random.choice(_NUMBERS)}


def _reduction(random: Random, elements: int) -> Drawn:
    shape, layout = _either(random, elements)
    algorithm = random.choice(("sum", "sum", "mean", "mean", "max", "min", "var", "l1", "l2", "logsumexp", "argmax"))
    every, last = [*range(len(shape))], [len(shape) - 1]
    choices = [[0], [1], last, last, *[every, every[2:] or last, [0, *every[2:]]] * (algorithm != "argmax")]
    axes = random.choice([axes for axes in choices if any(shape[axis] > 1 for axis in axes)] or [every])
    reduced = [1 if axis in axes else size for axis, size in enumerate(shape)]
    dtype = random.choice(_NUMBERS if algorithm in ("max", "min", "argmax") else _FLOATS)
    return _spelt(shape, reduced), {"dtype": dtype, "layout": layout, "alg": algorithm}


def _softmax(random: Random, elements: int) -> Drawn:
    is_image = random.random() < 0.3
    shape, layout = (_image(random, elements), _layout(random)) if is_image else (_rows(random, elements), "abx")
    options = {"alg": random.choice(("", "", "logsoftmax")), "axis": str(1 if is_image else len(shape) - 1)}
    return _spelt(shape), {"dtype": random.choice(_FLOATS), "layout": layout, **options}


def _layer_norm(random: Random, elements: int) -> Drawn:
    options = {"dtype": random.choice(_FLOATS), "flags": random.choice(("CH", "CH", "CM"))}
    if random.random() < 0.25:
        return _spelt(_image(random, elements)), {**options, "layout": _layout(random), "axis": "1"}
    return _spelt(_rows(random, elements)), options


def _group_norm(random: Random, elements: int) -> Drawn:
    shape = _image(random, elements, 2)
    problem = ImageProblem(shape, groups=gcd(shape[1], random.choice((1, 8, 32, 32, shape[1]))))
    return str(problem), {
        "dtype": random.choice(_FLOATS),
        "layout": _layout(random),
        "post": random.choice(("", "swish")),
    }


def _batch_norm(random: Random, elements: int) -> Drawn:
    options = {
        "dtype": random.choice(_FLOATS),
        "layout": _layout(random),
        "flags": random.choice(("GCH", "GCHR", "CH")),
    }
    return str(ImageProblem(_image(random, elements, 2))), options


def _concat(random: Random, elements: int) -> Drawn:
    count = random.choice((2, 2, 2, 3, 4, 8))
    shape, layout = _either(random, elements // count)
    axis = random.choice((0, len(shape) - 1, 1, 1, 1))
    sizes = [shape[axis], *(max(shape[axis] // random.choice((1, 1, 2, 4)), 1) for _ in range(count - 1))]
    shapes = ((*shape[:axis], size, *shape[axis + 1 :]) for size in sizes)
    return _spelt(*shapes), {"dtype": random.choice(_NUMBERS), "layout": layout, "axis": str(axis)}


def _pad(random: Random, elements: int) -> Drawn:
    shape, mode = (
        _image(random, elements, 4),
        random.choice(("constant", "constant", "reflect", "replicate", "circular")),
    )
    amounts = [0, 0, *[min(random.choice((1, 1, 2, 3, 16)), min(shape[2:]) - 1)] * (len(shape) - 2)]
    return _spelt(shape, amounts, amounts), {"dtype": random.choice(_NUMBERS), "layout": _layout(random), "alg": mode}


def _take(random: Random, elements: int) -> Drawn:
    (shape, layout), style = _either(random, elements), random.choice(("rows", "rows", "channels", "elements"))
    shape, layout = ((elements,), "") if style == "elements" else (shape, layout)
    axis = int(style == "channels")
    count = max(round(shape[axis] * random.choice((0.1, 0.5, 1, 2))), 1)
    return _spelt(shape, [count]), {"dtype": random.choice(_NUMBERS), "layout": layout, "axis": str(axis)}


def _resampling(random: Random, elements: int) -> Drawn:
    scale = random.choice((2, 2, 2, 4, 0.5, random.uniform(0.2, 1), random.uniform(1, 3)))
    shape = _image(random, round(elements / max(scale, 1) ** 2), 2)
    mode = random.choice(("nearest", "linear", "linear", *["cubic"] * (len(shape) == 4)))
    flags = "" if mode == "nearest" else random.choice(("", "", "A", "S" * (scale < 1 and len(shape) == 4)))
    problem = ImageProblem(shape, tuple(max(round(size * scale), 1) for size in shape[2:]))
    dtype = random.choice((*_FLOATS, *["u8"] * (mode == "nearest")))
    return str(problem), {"dtype": dtype, "layout": _layout(random), "alg": mode, "flags": flags}


def _attention(random: Random, elements: int) -> Drawn:
    heads, depth = random.choice((4, 6, 8, 12, 16)), random.choice((32, 40, 64, 64, 128))
    length = min(random.choice((77, 128, 197, 512, 1500)), max(elements // (heads * depth), 1))
    batch = max(elements // (heads * length * max(length, depth)), 1)
    q, k = ((batch, count, length, depth) for count in (heads, heads // random.choice((1, 1, 2))))
    return _spelt(q, k, k), {"dtype": random.choice(_FLOATS), "flags": random.choice(("", "C"))}


# By kind, how to draw one, and how many of them each round of a survey has.
DRAWS: dict[str, tuple[Callable[[Random, int], Drawn], int]] = {
    "conv": (_conv, 6),
    "deconv": (_deconv, 2),
    "matmul": (_matmul, 4),
    "pool": (_pool, 3),
    "binary": (_binary, 3),
    "eltwise": (_eltwise, 2),
    "reorder": (_reorder, 2),
    "zeropad": (_zero_pad, 1),
    "reduction": (_reduction, 3),
    "softmax": (_softmax, 2),
    "lnorm": (_layer_norm, 2),
    "gnorm": (_group_norm, 2),
    "bnorm": (_batch_norm, 2),
    "concat": (_concat, 2),
    "pad": (_pad, 2),
    "take": (_take, 2),
    "resampling": (_resampling, 2),
    "attention": (_attention, 1),
}
