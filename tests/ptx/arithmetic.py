"""The instructions that touch only a lane's own registers. A register is a uint64 of bits for each lane."""

import operator

import ml_dtypes
import numpy as np

TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}") for letter, kind in ("bu", "uu", "si") for bits in (8, 16, 32, 64)
}
TYPES |= {"f16": np.dtype("f2"), "f32": np.dtype("f4"), "f64": np.dtype("f8"), "pred": np.dtype(bool)}
TYPES |= {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}

_TESTS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")} | {
    "ne": lambda a, b: (a < b) | (a > b)
}
_TESTS |= {f"{name}u": lambda a, b, test=test: test(a, b) | (a != a) | (b != b) for name, test in _TESTS.items()}
_TESTS |= {"num": lambda a, b: (a == a) & (b == b), "nan": lambda a, b: (a != a) | (b != b)}
_SIMPLE = {"add": np.add, "sub": np.subtract, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_SIMPLE |= {"not": np.invert, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt, "rem": np.fmod, "rcp": np.reciprocal}
_SIMPLE |= {"mov": lambda x: x, "cvta": lambda x: x, "ex2": np.exp2}


def typed(bits, name):
    return bits.astype(f"u{TYPES[name].itemsize}").view(TYPES[name])


def untyped(values):
    """Signed values keep their sign in a wider register."""
    return (
        values.astype(np.uint64) if values.dtype.kind in "iub" else values.view(f"u{values.itemsize}").astype(np.uint64)
    )


def _convert(words, operands):
    to, source = words[-2:]
    if source.endswith("x2"):  # a pair of fp8 to a pair of f16
        operands, source = [operands[0] >> np.uint64(8), operands[0]], source[:-2]
    if to.endswith("x2"):
        high, low = (_convert([*words[:-2], to[:-2], source], [x]) for x in operands)
        return high << np.uint64(8 * TYPES[to[:-2]].itemsize) | low
    x = typed(operands[0], source)
    if "rni" in words or "rzi" in words:
        x = np.rint(x) if "rni" in words else np.trunc(x)
        if TYPES[to].kind in "iu":
            limits = np.iinfo(TYPES[to])
            whole = [0 if v != v else int(min(max(v, limits.min), limits.max)) for v in x.tolist()]
            return untyped(np.array(whole, TYPES[to]))
    return untyped((np.clip(x, -448, 448) if "satfinite" in words else x).astype(TYPES[to]))


def _product(words, a, b):
    if "wide" not in words and "hi" not in words:
        return a * b
    exact = a.astype(object) * b.astype(object)
    return (
        (exact >> 8 * a.itemsize).astype(a.dtype) if "hi" in words else exact.astype(f"{a.dtype.kind}{2 * a.itemsize}")
    )


def _mask(length):
    return (np.uint64(1) << (length & np.uint64(255))) - np.uint64(1)


def compute(words, operands):
    """The bits of an instruction's result, from the words of its name and the bits of its operands."""
    name, kind = words[0], words[-1]
    if name == "cvt":
        return _convert(words, operands)
    values, width = [typed(x, kind) for x in operands], 8 * TYPES[kind].itemsize
    if name in _SIMPLE:
        result = _SIMPLE[name](*values)
    elif name == "setp":
        result = _TESTS[words[1]](*values)
    elif name == "selp":
        result = np.where(typed(operands[2], "pred"), values[0], values[1])
    elif name in ("mul", "mad"):
        result = _product(words, *values[:2])
        result = result + operands[2].astype(result.dtype) if name == "mad" else result
    elif name == "fma":
        result = (values[0].astype(np.longdouble) * values[1] + values[2]).astype(TYPES[kind])
    elif name == "div":
        result = values[0] / values[1] if kind[0] == "f" else (values[0] - np.fmod(*values)) // values[1]
    elif name in ("max", "min"):
        result = getattr(np, f"{name}imum" if "NaN" in words else f"f{name}")(*values)
    elif name in ("shl", "shr"):
        count = np.minimum(typed(operands[1], "u32"), width).astype(values[0].dtype)
        result = values[0] << count if name == "shl" else values[0] >> count
    elif name == "bfe":
        start, length = (x.astype(values[0].dtype) for x in operands[1:])
        result = values[0] << width - start - length >> width - length
    elif name == "bfi":
        field = _mask(operands[3]) << operands[2]
        result = operands[0] << operands[2] & field | operands[1] & ~field
    elif name == "prmt":
        pool = np.stack(values[:2], 1).view(np.uint8)
        picks = values[2][:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        picked = np.take_along_axis(pool, picks & 7, 1)
        result = np.where(picks & 8, (picked >> 7) * np.uint8(255), picked).view(np.uint32)[:, 0]
    else:
        raise NotImplementedError(".".join(words))
    return untyped(result)
