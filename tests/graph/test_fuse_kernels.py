"""What `dnn.fuse` makes one kernel of."""

import tracemalloc

import numpy as np
import pytest
from comparing import module_of, noise, steps_of

import gpudnn as dnn
from gpudnn import post
from gpudnn.runtime.observers import observing

X = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def xp(engine):
    return module_of(engine)


def kinds(steps):
    return [type(step.op).__name__ for step in steps]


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
    line = function.__wrapped__.__wrapped__.__code__.co_firstlineno + 3
    assert f"test_fuse_kernels.py:{line}: its bool" in lines[-2]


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
