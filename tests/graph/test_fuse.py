"""`dnn.fuse` changes a function's speed, and never its meaning."""

import collections
import pickle
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from comparing import module_of, steps_of
from numpy import tanh

import gpudnn as dnn
from gpudnn import post

X = np.arange(24, dtype=np.float32).reshape(4, 6)
GAIN = 2
TABLE = np.zeros(6, np.float32)


@pytest.fixture
def xp(engine):
    return module_of(engine)


def test_an_explicit_cast_is_kept(engine):
    got = dnn.fuse(lambda x: x.astype("f2").astype("f4"))(engine.array(np.float32([2049, 70000])))
    assert dnn.to_numpy(got).tolist() == [2048, np.inf]


def test_operators_keep_their_library_s_meaning(engine):
    def function(a, x):
        return a + a, a // -7, a % 7, (x * 3).astype("i4"), a / 2, a * x, a.sum(), x.astype("f2") * 0.1 > 0.25

    steps_of(function, engine.array(np.int8([100, -128, 5])), engine.array(np.float32([2.5, -0.9, 1])))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.each_engine
def test_a_cast_out_of_range_is_the_library_s_own(engine, dtype):
    if engine.name.startswith("sycl"):
        pytest.skip("dpnp leaves it to the device")
    values = engine.array(np.array([-7.5, -0.5, 300.5, 70000] if engine.name == "cuda" else [-7.5, 300.5], dtype))
    steps_of(lambda x: tuple(map(x.astype, ["u1", "i1", "u2", "i2", "i4", "i8"])), values)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_division_by_a_number_is_the_library_s_to_the_last_bit_on_these_values(engine, dtype):
    values = np.r_[np.random.default_rng(0).normal(size=500), np.arange(0, 2100, 21), -0.0, np.inf, -np.inf, np.nan]
    x, fused = engine.array(values.astype(dtype)), dnn.fuse(lambda x, divisor: x / divisor)
    for divisor in (3, -7.0, 0.1, 1, 2**24 + 1, 0.25, 255, 1 - 2**-24, 1e-11, 1e35, 1e-39, 0.0, np.inf):
        with np.errstate(all="ignore"):
            wanted = values.astype(dtype) / divisor
        got = dnn.to_numpy(fused(x, divisor))
        np.testing.assert_array_equal(got, wanted, strict=True)
        assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()


def test_padding_and_tiling_keep_fortran_s_order_where_numpy_does(host):
    def function(x):
        return np.pad(x, [(1, 0), (2, 3)], "edge"), np.tile(x, 1), np.tile(x, 2), np.tile(x, (2, 1))

    for got, wanted in zip(dnn.fuse(function)(X.T), function(X.T), strict=True):
        assert got.strides == wanted.strides and (got == wanted).all()


def scaled(x):
    return tanh(x) * GAIN


def test_globals_and_closures_are_read_on_every_call(host, monkeypatch):
    shift = 0
    fused = dnn.fuse(lambda x: scaled(x) + shift)
    for gain, shift in [(2, 0), (3, 0.5), (4.5, 7)]:
        monkeypatch.setitem(globals(), "GAIN", gain)
        np.testing.assert_allclose(fused(X), np.tanh(X) * gain + shift, rtol=1e-6)


def test_a_function_may_assign_to_its_globals_and_cells(host, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 2)
    last = None

    @dnn.fuse
    def function(x):
        global GAIN
        nonlocal last
        GAIN, last = GAIN + 1, x + 1
        return scaled(x)

    np.testing.assert_allclose(function(X), np.tanh(X) * 3, rtol=1e-6)
    assert GAIN == 3 and type(last) is np.ndarray and (last == X + 1).all()


def test_an_array_that_is_not_an_argument_is_read_at_once(engine):
    table = engine.array(TABLE)

    def function(x):
        table[...] = 1
        before = table + x * table
        table[...] = 5
        return before, x - table

    steps_of(function, engine.array(X))


def test_an_argument_may_also_be_a_variable(host):
    def run(decorate):
        x = X.copy()
        row = x[1]

        def function(a):
            doubled = a * 2
            row[...] = 0
            a += 1
            return doubled, x + row

        return decorate(function)(x)

    np.testing.assert_array_equal(run(dnn.fuse), run(lambda function: function))


def test_other_code_gets_real_arrays_and_may_write_to_them(host):
    def function(x):
        y = x + 1
        raw, before = np.asarray(memoryview(y.data)), y * 2
        raw[0] = -1
        y[1] = 7
        spectrum = np.fft.fft(y)
        return before, y + raw, abs(spectrum) + x, x[x > 3] * 2, np.diagonal(y) + 1

    steps_of(function, X)


def test_results_are_the_library_s_own_arrays_and_views(engine):
    Pair = collections.namedtuple("Pair", "whole part")

    @dnn.fuse
    def function(x):
        y = x + 1
        assert isinstance(y, kind)
        return {"x": x, "pair": Pair(y, y[1:]), "again": [y], "rank": y.ndim}

    x = engine.array(X)
    kind = type(x)
    found = function(x)
    assert found["x"] is x and found["again"][0] is found["pair"].whole and found["rank"] == 2
    found["pair"].part[...] = 0
    assert type(found["pair"].part) is kind and dnn.to_numpy(found["pair"].whole).sum() == (X[0] + 1).sum()


def test_arrays_that_a_function_leaves_behind_have_their_values(engine):
    @dnn.fuse
    def function(owner, state, history, elsewhere):
        owner.u = state["u"] = state["u"] * 2
        history.append(owner.u + 1)
        elsewhere(owner.u - 1)

    x, hidden = engine.array(X), collections.deque()
    owner, state, history = SimpleNamespace(), {"u": x}, []
    function(owner, state, history, hidden.append)
    assert owner.u is state["u"] and type(owner.u) is type(history[0]) is type(x)
    assert [dnn.to_numpy(y).tolist() for y in (history[0], hidden[0] + 2)] == [(2 * X + 1).tolist()] * 2


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x[:, :2],
        lambda x: x[9],
        lambda x: x.reshape(5),
        lambda x: x.astype("i1") + 1000,
        lambda x: x.astype("i4").__iadd__(0.5),
        lambda x: x & 1,
        lambda x: x.sum(axis=3),
        lambda x: x[:0].max(),
        lambda x: x @ x,
        lambda x: x.missing,
        lambda x: bool(x),
        lambda x: dnn.max_pool(x, (2, 2)),
    ],
)
def test_an_error_is_the_plain_function_s_and_points_at_its_line(engine, mistake):
    def function(x):
        x += 1
        return mistake(x * 2)

    errors, arrays = [], [engine.array(X) for _ in range(2)]
    for each, x in zip((function, dnn.fuse(function)), arrays, strict=True):
        try:
            each(x)
        except Exception as error:
            errors.append(error)
    if engine.name == "cuda" and not errors:
        pytest.skip("CuPy allows it")
    plain, fused = errors
    assert (type(fused), str(fused)) == (type(plain), str(plain))
    assert mistake.__code__.co_firstlineno in [frame.lineno for frame in traceback.extract_tb(fused.__traceback__)]
    assert dnn.to_numpy(arrays[1]).tolist() == (X + 1).tolist()


def test_numpy_raises_the_floating_point_errors_that_it_is_asked_to(host):
    def inside(x):
        with np.errstate(divide="raise"):
            return 1 / x[:1]

    with pytest.raises(FloatingPointError):
        dnn.fuse(inside)(X)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        dnn.fuse(lambda x: 1 / x)(X)


def test_other_threads_see_the_library_as_it_is(engine, xp):
    seen, x = [], engine.array(X)

    def look():
        seen.append((sys.modules[name].sin, type(sys.modules[name].sin(x))))

    @dnn.fuse
    def function(y):
        thread = threading.Thread(target=look)
        thread.start(), thread.join()
        return xp.sin(y)

    name, sine = xp.__name__, xp.sin
    sine(x)
    function(engine.array(X))
    assert seen == [(sine, type(x))]


@dnn.fuse
def shifted(x, by):
    return x * by + 1


def test_fused_functions_nest_pickle_and_serve_several_threads(host):
    assert len(steps_of(lambda x: shifted(shifted(x, 2), 3), X)) == 1
    assert pickle.loads(pickle.dumps(shifted)) is shifted
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: shifted(X, n), range(200)))
    assert all((y == X * n + 1).all() for n, y in enumerate(results))


def test_fuse_and_capture_call_each_other(host):
    captured = dnn.capture(lambda x: shifted(x, 2), X)
    assert (dnn.fuse(lambda x: captured(x + 1) - 1)(X) == 2 * X + 2).all()


def test_tensors_primitives_and_out_work_inside(engine):
    double = dnn.Binary(engine, "mul", dnn.describe(X), 2)

    def function(x):
        narrow = dnn.reorder(x + 1, "aB4b", dtype=dnn.bf16)
        assert isinstance(narrow, dnn.Tensor) and narrow.dtype is dnn.bf16
        y = dnn.reorder(narrow, "ab", dtype=dnn.f32)
        double(a=y, dst=x).wait()
        dnn.binary("add", x[:2], y[2:], post=[post.sum()], out=x[1:3])
        return x - 1

    steps_of(function, engine.array(X))


def test_what_it_cannot_make_lazy_passes_through(host):
    fused = dnn.fuse(lambda x, y=1: x * 2 + y)
    masked = np.ma.masked_array(X, X > 3)
    assert fused(3) == 7 and fused(X.astype(">f4"))[1, 0] == 13 and fused(X, 1j)[0, 1] == 2 + 1j
    assert fused(masked, X).mask.sum() == fused(X, masked).mask.sum() == 20
