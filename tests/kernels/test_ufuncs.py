"""The op table against NumPy's ufuncs: over every exponent and the special values, in every type that they take."""

import math

import numpy as np
import pytest
from gpudnn.kernels.language.records import spell
from gpudnn.kernels.math.ops import OPS, UFUNCS
from gpudnn.kernels.math.ufuncs import SIMPLE_EXPONENTS
from op_table import call, evaluate, ulps, whole_range

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The errors allowed, in units in the last place. docs/numerics.md has those that were measured.
UNARY = {
    "exp": 1.5, "exp2": 1.5, "expm1": 2.5, "log": 1.5, "log2": 2, "log10": 1, "log1p": 2, "cbrt": 1, "sin": 2, "cos": 2,
    "tan": 4, "arcsin": 2.5, "arccos": 2, "arctan": 3, "sinh": 3, "cosh": 2, "tanh": 3, "arcsinh": 3, "arccosh": 3,
    "arctanh": 3, "erf": 3, "erfc": 10, "ndtr": 10, "expit": 3, "deg2rad": 1.5, "rad2deg": 1.5,
}  # fmt: skip
BINARY = {"power": 1.5, "arctan2": 3, "hypot": 1.5, "logaddexp": 3, "logaddexp2": 3}
EXACT = [
    "add", "subtract", "multiply", "maximum", "minimum", "fmax", "fmin", "clip", "where", "absolute",
    "greater", "greater_equal", "less", "less_equal", "equal", "not_equal",
    "logical_and", "logical_or", "logical_xor", "logical_not", "isnan", "isinf", "isfinite",
]  # fmt: skip
ROUNDING = ["floor", "ceil", "trunc", "rint"]
EXACT_ON_NUMBERS = ["negative", "positive", "square", "sign", "fmod", "remainder", "floor_divide", *ROUNDING]
EXACT_ON_FLOATS = ["divide", "reciprocal", "sqrt", "signbit", "copysign", "heaviside", "nextafter"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor", "invert"]
EXACT_ON_INTEGERS = ["left_shift", "right_shift", "power"]
EITHER_ZERO = ("maximum", "minimum", "fmax", "fmin", "clip")  # NumPy's own choice between 0 and -0 depends on the CPU
FLOATS = [np.float32, np.float64]
SLACK = 0 if np.finfo(np.longdouble).nmant > 52 else 1  # for a reference that is no more precise than f64


def erfc(x):
    """`math.erfc` takes an f64, so its slope makes up for what that lacks of a long double."""
    near = x.astype(np.float64)
    slope = -2 / math.sqrt(math.pi) * np.exp(-x * x)
    return np.vectorize(math.erfc)(near) + np.nan_to_num(slope * (x - near), posinf=0, neginf=0)


REFERENCES = {
    "erf": lambda x: np.vectorize(math.erf)(x.astype(np.float64)),
    "erfc": erfc,
    "ndtr": lambda x: erfc(-x / np.sqrt(np.longdouble(2))) / 2,
    "expit": lambda x: 1 / (1 + np.exp(-x)),
}


def specials(dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        3 * info.smallest_subnormal,
        info.tiny,
        0.1,
        0.5,
        1 - info.epsneg,
        1,
        1.5,
        2,
        3,
    ]
    sizes = np.array([*sizes, 2 / info.eps - 1, 2 / info.eps, info.max / 3, info.max, np.inf, np.nan], dtype)
    return np.concatenate([sizes, -sizes])


def singles(dtype):
    """With floats beside multiples of π/2, the nearest of all among them, and beside ±1."""
    random = np.random.default_rng(1)
    turns = np.rint(np.geomspace(1, 2.0**45, 4000)) * np.arccos(np.longdouble(0))
    hardest = 6381956970095103 * 2.0**797 if dtype is np.float64 else 16367173 * 2.0**72
    ones = 1 + np.geomspace(np.finfo(dtype).eps, 1, 2000) * random.choice([-1, 1], 2000)
    more = np.concatenate([turns, ones, -ones, random.uniform(-2, 2, 20_000), [hardest, -hardest]])
    return np.concatenate([whole_range(dtype), specials(dtype), more.astype(dtype)])


def pairs(dtype):
    """Every two special values; any two codes; neighbours; and bases with exponents that keep their powers finite."""
    random, info, count = np.random.default_rng(2), np.finfo(dtype), 10_000
    codes = np.frombuffer(random.bytes(info.bits // 8 * 2 * count), dtype).reshape(2, count)
    bases = np.concatenate([abs(codes[0]), random.uniform(0.5, 2, count).astype(dtype)])
    groups = [
        [grid.ravel() for grid in np.meshgrid(specials(dtype), specials(dtype))],
        codes,
        [codes[0], codes[0] * random.normal(0, 2, count)],
        [bases, random.uniform(-1.1, 1.1, 2 * count) * math.log(info.max) / np.log(bases)],
        random.normal(0, 3, (2, count)),
        random.integers(-40, 40, (2, count)) / random.choice([1, 2, 10], (2, count)),
        random.integers(0, 2**info.nmant, (2, count)) >> random.integers(0, info.nmant, (2, count)),
    ]
    groups[-1] = groups[-1] * float(info.smallest_subnormal)
    return [np.concatenate(side).astype(dtype) for side in zip(*groups, strict=True)]


def errors_of(name, got, *operands):
    want = (REFERENCES.get(name) or getattr(np, name))(*(x.astype(np.longdouble) for x in operands))
    # Where the two terms of a sum cancel, only the absolute error can be small. A logistic's exponential may overflow.
    floor = (
        1 if name.startswith("logaddexp") else np.finfo(got.dtype).tiny / np.finfo(got.dtype).eps * (name == "expit")
    )
    has_wrong_zero = (got == 0) & (want == 0) & (np.signbit(got) != np.signbit(want)) & (floor == 0)
    return np.where(has_wrong_zero, np.inf, ulps(got, want, floor))


def assert_within(limit, name, got, *operands):
    errors = errors_of(name, got, *operands)
    worst = errors.argmax()
    assert errors[worst] <= limit + SLACK, f"{name}{tuple(x[worst] for x in operands)} is not {got[worst]!r}"


def assert_exact(engine, names, *operands, width=None):
    calls = list(map(call, names))
    for (name, *rows), got in zip(calls, evaluate(engine, calls, *operands, width=width), strict=True):
        given = [operands[row] for row in rows]
        if got.dtype.kind != "f" and name in ROUNDING:
            want = given[0]
        elif name == "power":  # NumPy refuses negative exponents
            a, b = given
            want = np.where((b < 0) & (abs(a) != 1), 0, a ** np.where(b < 0, b & 1, b))
        else:
            want = getattr(np, name)(*given).astype(got.dtype)
        has_sign = (got == 0) & (name not in EITHER_ZERO)
        wrong = (got != want) & ((got == got) | (want == want)) | has_sign & (np.signbit(got) != np.signbit(want))
        at = wrong.argmax()
        assert not wrong[at], f"{name}{tuple(x[at] for x in given)} is {want[at]!r}, not {got[at]!r}"


def test_every_ufunc_is_listed_here():
    exact = [*EXACT, *EXACT_ON_NUMBERS, *EXACT_ON_FLOATS, *BITWISE, *EXACT_ON_INTEGERS]
    assert {UFUNCS[name] for name in (*UNARY, *BINARY, *exact)} == set(UFUNCS.values())
    assert all(name in REFERENCES or getattr(np, name).__name__ == name for name in UFUNCS)


def test_different_ops_have_different_cache_keys():
    functions = {op.function for op in OPS.values()}
    assert len(set(map(spell, functions))) == len(functions)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_float(every_engine, dtype):
    x = singles(dtype)
    for (name, limit), got in zip(UNARY.items(), evaluate(every_engine, list(map(call, UNARY)), x), strict=True):
        assert_within(limit, name, got, x)


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_two_floats(every_engine, dtype):
    a, b = (x * 1 for x in pairs(dtype))  # which quiets every NaN
    calls = [*map(call, BINARY), *(("power", 0, (exponent,)) for exponent in SIMPLE_EXPONENTS), ("power", (2,), 1)]
    for (name, *rows), got in zip(calls, evaluate(every_engine, calls, a, b), strict=True):
        operands = [np.full_like(a, row[0]) if isinstance(row, tuple) else (a, b)[row] for row in rows]
        if isinstance(rows[1], tuple):  # a product of roundings, which is zero or infinite if its inverse is
            inverse = abs(a) ** abs(operands[1])
            is_normal = ~((inverse < np.finfo(dtype).tiny) | (inverse == np.inf)) | (a == 0) | np.isinf(a)
            assert_within(5, name, got[is_normal], *(x[is_normal] for x in operands))
        else:
            assert_within(BINARY[name], name, got, *operands)


@pytest.mark.parametrize("dtype", FLOATS)
def test_exact_functions_of_floats(every_engine, dtype):
    a, b = (x * 1 for x in pairs(dtype))
    assert_exact(every_engine, [*EXACT, *EXACT_ON_NUMBERS, *EXACT_ON_FLOATS], a, b, np.roll(a, 5))


@pytest.mark.parametrize("dtype", FLOATS)
def test_results_that_a_float_holds_are_exact(host, dtype):
    whole, tens = np.arange(1, 200), np.arange(11 if dtype is np.float32 else 23)
    cases = [
        ("log10", [[float(10 ** int(n)) for n in tens]], tens),
        ("log2", [2.0 ** (whole - 100)], whole - 100),
        ("exp2", [whole - 100], 2.0 ** (whole - 100)),
        ("cbrt", [-(whole**3)], -whole),
        ("hypot", [3 * whole, 4 * whole], 5 * whole),
        ("power", [-whole, 0 * whole + 3], -(whole**3)),
        ("power", [whole**2, 0 * whole + 0.5], whole),
        ("power", [0 * tens + 10, tens], [float(10 ** int(n)) for n in tens]),
        ("cos", [[0, math.pi]], [1, -1]),
        ("arcsin", [[1, -1]], [math.pi / 2, -math.pi / 2]),
        ("arctan2", [[0, 1, 1], [-1, 0, 1]], [math.pi, math.pi / 2, math.pi / 4]),
    ]
    names = list(dict.fromkeys(name for name, _, _ in cases))
    for name, operands, want in cases:
        got = evaluate(host, list(map(call, names)), *np.array(operands * 2, dtype)[:2], width=1)[names.index(name)]
        np.testing.assert_array_equal(got, np.array(want, dtype), name)


def test_a_result_does_not_depend_on_the_other_lanes(host):
    x = np.linspace(1, 1000, 1024, dtype=np.float32)
    mixed, calls = np.where(np.arange(1024) % 4, x, -1e30), list(map(call, UNARY))
    alone, beside = (evaluate(host, calls, values)[:, mixed > 0] for values in (x, mixed))
    np.testing.assert_array_equal(alone, beside)


def assert_exact_on_integers(engine, dtype):
    info, random = np.iinfo(dtype), np.random.default_rng(3)
    edges = {0, 1, 2, 3, 7, info.bits - 1, info.bits, info.bits + 1, 127, info.max - 1, info.max, info.max + 1}
    edges = np.array([n for size in edges for n in (size, -size) if info.min <= n <= info.max], dtype)
    codes = random.integers(info.min, info.max, (2, 3000), dtype) >> random.integers(0, info.bits, (2, 3000), dtype)
    a, b = np.concatenate([np.reshape(np.meshgrid(edges, edges), (2, -1)), codes], axis=1)
    assert_exact(engine, [*EXACT, *EXACT_ON_NUMBERS, *BITWISE, *EXACT_ON_INTEGERS], a, b, np.roll(a, 5))


@pytest.mark.parametrize("dtype", ["i1", "u8"])
def test_integers_wrap_and_never_trap(every_engine, dtype):
    assert_exact_on_integers(every_engine, dtype)


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "u4", "i8"])
def test_integers_of_the_other_widths(host, dtype):
    assert_exact_on_integers(host, dtype)


def test_booleans(every_engine):
    operands = np.reshape(np.indices((2, 2, 2)) > 0, (3, 8))
    assert_exact(every_engine, [name for name in (*EXACT, *BITWISE) if name != "subtract"], *operands)
