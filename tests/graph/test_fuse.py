"""`dnn.fuse` changes a function's speed, and never its meaning."""

import collections
import pickle
import sys
import threading
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from comparing import module_of, noise, steps_of
from numpy import tanh

import gpudnn as dnn
from gpudnn import post
from gpudnn.runtime.observers import observing

X = np.arange(24, dtype=np.float32).reshape(4, 6)
GAIN = 2
TABLE = np.zeros(6, np.float32)


@pytest.fixture
def xp(engine):
    return module_of(engine)


def kinds(steps):
    return [type(step.op).__name__ for step in steps]


# What fuses.


def test_shifted_slices_broadcasts_and_several_results_take_one_pass(engine, xp):
    def function(u, scale):
        slope = (u[2:, 1:] - u[:-2, 1:]) * scale
        return xp.exp(-abs(slope)) + xp.sin(u[1:-1, :-1]), xp.where(slope > 0, slope, 0.5)

    (step,) = steps_of(function, *noise(engine, (20, 30), 29))
    assert len(step.op.outputs) == 2


def test_an_update_of_the_interior_stores_the_rest_only_on_the_border(engine):
    def function(u, old):
        new = 2 * u - old
        new[1:-1, 1:-1] += 0.1 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
        return new

    steps = steps_of(function, *noise(engine, (200, 210), (200, 210)))
    assert len(steps) == 3 and sum(step.dst.size for step in steps) == 200 * 210


def test_rolls_are_read_in_place(engine, xp):
    def function(u):
        return sum(xp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * u

    steps = steps_of(function, *noise(engine, (20, 30)))
    assert len(steps) <= 5 and sum(step.dst.size for step in steps) == 20 * 30


def test_a_pairwise_distance_never_makes_its_temporary(engine, xp):
    def function(a, b):
        return xp.sqrt(((a[:, None] - b[None]) ** 2).sum(axis=-1))

    assert kinds(steps_of(function, *noise(engine, (40, 9), (30, 9)))) == ["Reduce"]


def test_operators_join_the_epilogue_of_an_operation(engine, xp):
    def function(x, w, shift, m):
        y = xp.maximum(dnn.conv(x, w, padding=1) * 0.5 + shift + x, 0)
        y = dnn.eltwise(dnn.max_pool(y, (2, 2)), [post.tanh()]) - 1
        return dnn.softmax(y.reshape(2, -1) @ m / 4, 1) * 100

    arrays = noise(engine, (2, 8, 6, 6), (8, 8, 3, 3), (8, 1, 1), (72, 5))
    assert kinds(steps_of(function, *arrays, tolerance=1e-3)) == ["Convolution", "MaxPool", "Matmul", "Softmax"]


def test_producers_write_into_their_part_of_a_concatenation_which_is_channels_last(engine, xp):
    def function(x, w, wide):
        skip = xp.maximum(dnn.conv(x, w, padding=1), 0)
        return dnn.conv(xp.concatenate([skip, dnn.avg_pool(skip, (3, 3), stride=1, padding=1)], axis=1), wide)

    steps = steps_of(function, *noise(engine, (1, 8, 6, 6), (8, 8, 3, 3), (4, 16, 1, 1)), tolerance=1e-4)
    assert kinds(steps) == ["Convolution", "AvgPool", "Convolution"]
    assert steps[-1].src == dnn.Desc((1, 16, 6, 6), dnn.f32, "nhwc")


def test_a_group_norm_and_a_pooling_that_are_written_with_reshapes_stay_channels_last(engine, xp):
    def function(x, w):
        y = dnn.conv(x, w)
        groups = y.reshape(2, 4, -1)
        y = ((groups - groups.mean(2, keepdims=True)) / groups.std(2, keepdims=True)).reshape(y.shape)
        return dnn.conv(xp.maximum(y, 0).reshape(2, 16, 3, 2, 4, 2).mean(axis=(3, 5)), w)

    steps = steps_of(function, *noise(engine, (2, 16, 6, 8), (16, 16, 1, 1)), tolerance=1e-4)
    assert steps[0].dst == dnn.Desc((2, 16, 6, 8), dnn.f32, "nhwc") and steps[-1].src.layout == steps[0].dst.layout
    assert [step.dst.size for step in steps[1:]].count(2 * 16 * 6 * 8) == 0


def test_dead_values_are_dropped_and_repeats_computed_once(host):
    def function(x):
        np.cos(x).sum()
        return (x - x.mean()) * (x - x.mean())

    assert kinds(steps_of(function, X)) == ["Reduce", "Elementwise"]


@pytest.mark.parametrize("is_stencil", [True, False])
def test_a_long_loop_compiles_its_body_once_and_keeps_its_memory_level(host, is_stencil):
    def function(u, count):
        for step in range(count):
            if is_stencil:
                u[1:-1] = (u[2:] + u[:-2] + u[1:-1]) / 3 + step * 1e-6
            else:
                u = np.minimum(u * 0.99 + 0.01 * u * u, 1) + step * 1e-6
        return u

    def measure(count):
        u, kernels = np.linspace(0, 1, 100_000, dtype="f4"), set()
        with observing(lambda call: kernels.update(x.kernel for x in call.primitive.plan.launches) or call.run()):
            fused(u.copy(), count)
        tracemalloc.start()
        got = fused(u.copy(), count)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_allclose(got, function(u, count), rtol=1e-3)
        return len(kernels), peak

    fused = dnn.fuse(function)
    kernels, peak = measure(1000)
    assert kernels <= 8 and peak < 10 * 400_000


def test_a_graph_too_large_for_one_kernel_is_split(host):
    def function(*arrays):
        return sum(x * (n + 0.5) for n, x in enumerate(arrays))

    assert 1 < len(steps_of(function, *noise(host, *[5] * 70), tolerance=1e-3)) < 10


def test_explain_lists_the_kernels_and_what_made_it_compute_early(host):
    @dnn.fuse
    def function(x):
        x += 1
        return np.exp(x) if x.max() > 1 else x

    x = X.copy()
    lines = function.explain(x).splitlines()
    assert "add" in lines[0] and "exp" in lines[-1] and (x == X).all()
    assert f"test_fuse.py:{function.__wrapped__.__wrapped__.__code__.co_firstlineno + 3}: its bool" in lines[-2]


# What it must not change.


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


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda a, b, c: (a @ b).reshape(2, 3, 8).transpose(1, 0, 2) * 2, 1),
        (lambda a, b, c: (a @ b).reshape(2, 3, 8) + c, 1),
        (lambda a, b, c: (a @ b).reshape(2, 3, 8) + c[0], 2),  # no strides repeat that along the six rows
        (lambda a, b, c: (a @ b)[::-1] + c.reshape(6, 8), 2),
    ],
)
def test_an_epilogue_may_read_its_result_through_a_view(host, function, count):
    assert len(steps_of(function, *noise(host, (6, 4), (4, 8), (2, 3, 8)))) == count


def test_only_the_rows_that_are_read_are_computed(host):
    def function(x, w):
        y = dnn.layer_norm(np.tanh(x @ w) + x)
        return y[:, 1] * y[:, 2], dnn.layer_norm(x, axis=1)[:, 0] + 0

    steps = steps_of(function, *noise(host, (2, 6, 8), (8, 8)), tolerance=1e-4)
    assert [x.descs["dst"].shape for x in steps if x.op.name in ("matmul", "layer_norm")][:2] == [(2, 2, 8)] * 2
