"""Reductions and norms where they are known to go wrong, and the plans that random calls seldom take."""

from contextlib import suppress

import hardware
import numpy as np
import pytest
from harness import make_call, stored

import gpudnn as dnn
from gpudnn import Desc, ops
from gpudnn.descriptors.expression import Builder
from gpudnn.ops.chain import Fused, Placed
from gpudnn.planning.planner import plan
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.arrays import inspect

RNG = np.random.default_rng(0)
inf, nan = np.inf, np.nan


def run(engine, function, *arguments, **keywords):
    arrays = (engine.array(x) if isinstance(x, np.ndarray) else x for x in arguments)
    return dnn.to_numpy(function(*arrays, **keywords))


def floats(*values):
    return np.array(values, np.float32)


def check_all(engine, call):
    ran = []
    for impl in call.implementations:
        with suppress(dnn.Unsupported):
            ran.append(call.check(engine, impl))
    assert ran


def test_a_long_sum_does_not_drift(every_engine):
    assert run(every_engine, dnn.reduce, "sum", np.full(10**6, 0.1, np.float32)) == pytest.approx(100000, abs=0.016)


def test_argmax_finds_the_first_nan_or_the_first_of_equals(every_engine):
    x = RNG.integers(0, 50, (4, 40000)).astype(np.float32)
    x[0, :4], x[1, [30001, 39000]], x[2] = [1, nan, 7, nan], nan, -inf
    assert run(every_engine, dnn.reduce, "argmax", x, 1).tolist() == [1, 30001, 0, x[3].argmax()]


def test_a_variance_does_not_cancel(every_engine):
    np.testing.assert_allclose(
        run(every_engine, dnn.layer_norm, floats(30000, 30001, 30002)), [-1.2247, 0, 1.2247], atol=1e-4
    )
    x = RNG.normal(1e6, 1, (3, 5000))
    x[1, 0], x[2] = 0, 1e6 + 0.1  # an outlier, and a constant
    check_all(every_engine, make_call("layer_norm", stored(x, dnn.f32)))


@pytest.mark.parametrize("length", [3, 700])
def test_the_variance_of_an_infinity_is_nan_and_one_that_overflows_is_infinite(every_engine, length):
    x = np.ones((6, length), np.float32)
    x[0, 0], x[1, 1], x[2, -1], x[3, 0], x[4, 1], x[5, -1] = inf, -inf, inf, 1e30, -1e30, 1e30
    for lines, axis in ((x, 1), (x.T.copy(), 0)):
        found = dnn.to_numpy(dnn.reduce("var", every_engine.array(lines), axis))
        np.testing.assert_array_equal(found, [nan] * 3 + [inf] * 3)


def test_a_square_does_not_overflow_a_narrow_type(host):
    np.testing.assert_allclose(dnn.rms_norm(np.array([300, 400], np.float16)), [0.8485, 1.1314], rtol=1e-3)


def test_log_softmax_stays_finite_where_softmax_underflows(host):
    assert dnn.log_softmax(floats(0, 200), 0).tolist() == [-200, 0]


def test_softmax_reaches_the_subnormal_numbers(host):
    x = floats(0, -88, -100, -103, -110, -inf)
    np.testing.assert_allclose(dnn.softmax(x, 0), np.exp(x), rtol=1e-6, atol=1.5e-45)


@pytest.mark.parametrize("function", ["softmax", "logsumexp"])
def test_infinities_and_nan_in_exponentials(host, function):
    x = RNG.normal(size=(6, 300))
    x[0], x[1, :200], x[2, 250], x[3, 7], x[4, [5, 280]] = -inf, -inf, inf, nan, [inf, nan]
    arguments = (
        ("softmax", stored(x, dnn.f32), 1) if function == "softmax" else ("reduce", function, stored(x, dnn.f32), 1)
    )
    check_all(host, make_call(*arguments))


def test_integer_sums_are_exact_and_then_saturate(every_engine):
    top = 2**63 - 1
    x = np.zeros((4, 300), np.int64)
    x[:, [0, 100, 150, 299]] = [[top, top, -top, -top + 5], [top, 1, 0, 0], [-top, -top, 0, 0], [2**53, 1, 0, 0]]
    assert run(every_engine, dnn.reduce, "sum", x, 1).tolist() == [5, top, -top - 1, 2**53 + 1]


def test_integer_products_are_exact_and_then_saturate(host):
    x = np.ones((5, 200), np.int16)
    x[0, :39], x[1, :41], x[2, :63], x[3], x[4] = -3, -3, -2, 30000, 30000
    x[4, -1] = 0
    assert dnn.reduce("prod", x, 1).tolist() == [-(3**39), -(2**63), -(2**63), 2**63 - 1, 0]
    assert dnn.reduce("prod", x[1], dtype="f8") == pytest.approx(-(3.0**41))


@pytest.mark.parametrize(
    "average",
    [
        lambda x, **keywords: dnn.reduce("mean", x, **keywords),
        lambda x, **keywords: dnn.avg_pool(x, (3,), **keywords),
        lambda x, **keywords: dnn.avg_pool(x, (3,), impl="vector", **keywords),
    ],
    ids=["mean", "global pooling", "pooling"],
)
def test_an_average_is_as_precise_as_its_source_and_its_result(host, average):
    assert average(np.array([[[1700000001, 1700000002, 1700000003]]], np.int32), dtype="i4").item() == 1700000002
    assert average(np.array([[[1, 0, 0]]], np.uint8), dtype="f8").item() == 1 / 3


def test_softmax_and_a_pooling_gradient_into_f64_are_computed_in_f64(host):
    assert dnn.softmax(floats(2, 2, 2), 0, dtype="f8").tolist() == [1 / 3] * 3
    assert dnn.avg_pool_backward(floats([[1]]), (1, 1, 3), (3,), dtype="f8").tolist() == [[[1 / 3] * 3]]


def test_no_elements(host):
    x = np.zeros((2, 0, 3), np.float32)
    for op, want in {"sum": 0, "prod": 1, "var": nan, "logsumexp": -inf, "all": True}.items():
        np.testing.assert_array_equal(dnn.reduce(op, x, (1, 2)), [want] * 2)
    assert dnn.reduce("max", x, 0).shape == (0, 3)
    assert dnn.layer_norm(x).shape == dnn.group_norm(x, 2).shape == dnn.batch_norm(x).shape == x.shape
    with pytest.raises(ValueError, match=r"argmin .* \(2, 0, 3\)"):
        dnn.reduce("argmin", x, 1)


@pytest.mark.parametrize(
    ("op", "shape", "axis"),
    [("var", (9, 5, 21, 300), (0, 3)), ("argmin", (70, 6, 3), (0, 2)), ("sum", (9000, 72), 0), ("max", (500, 3), 1)],
    ids=["axes that do not merge", "positions over two axes", "few results", "very short lines"],
)
def test_the_ways_of_a_reduction(every_engine, op, shape, axis):
    make_call("reduce", op, stored(RNG.integers(-99, 99, shape), dnn.f32), axis).check(every_engine)


@pytest.mark.parametrize(("op", "shape"), [("argmax", (1001, 3)), ("mean", (2000, 77))])
def test_a_cpu_reduces_columns_that_fill_no_whole_vectors(host, op, shape):
    make_call("reduce", op, stored(RNG.integers(-999, 999, shape), dnn.f32), 0).check(host)


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nChw8c"])
def test_groups_that_are_no_power_of_two(host, layout):
    src, affine = (
        stored(RNG.normal(size=(2, 15, 6, 7)), dnn.f32, layout),
        map(stored, floats(*RNG.normal(size=(2, 15)))),
    )
    check_all(host, make_call("group_norm", src, 3, *affine, layout=layout))


@pytest.mark.parametrize("impl", ["registers", "passes", "general"])
def test_a_norm_works_in_place(host, impl):
    x = RNG.normal(size=(40, 3)).astype(np.float32)
    want = dnn.layer_norm(x, impl=impl)
    np.testing.assert_array_equal(dnn.layer_norm(x, out=x, impl=impl), want)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_sixty_sizes_of_global_pooling_need_at_most_twelve_kernels(layout):
    sizes = np.random.default_rng(0)
    shapes = [(sizes.integers(1, 17), 64, *sizes.integers(8, 121, 2)) for _ in range(60)]
    pools = [ops.AvgPool(Desc(shape, dnn.f32, layout), shape[2:]) for shape in shapes]
    assert len({x.kernel for op in pools for x in plan(op, hardware.HOPPER.device).plan.launches}) <= 12


@pytest.mark.parametrize(("shape", "axis"), [((1 << 24,), 0), ((1 << 20, 16), 0), ((3, 1 << 22), 1), ((1 << 22, 3), 1)])
def test_any_shape_fills_a_gpu(shape, axis):
    device = hardware.HOPPER.device
    for op in (ops.Reduce("sum", Desc(shape), axis), ops.Softmax(Desc(shape), axis)):
        first = plan(op, device).plan.launches[0]
        assert first.groups >= 4 * device.units and first.groups * first.kernel.group_size <= np.prod(shape) // 2


def test_a_graph_s_reduction_computes_its_source_and_may_wrap(every_engine):
    """The sums of the products of all pairs of rows, as NumPy has them."""
    a, b = RNG.integers(-(2**62), 2**62, (20, 1, 7)), RNG.integers(-9, 9, (33, 7))
    builder = Builder()
    product = builder.apply("mul", dnn.s64, *(builder.tensor(Placed(Desc(x.shape, dnn.s64))) for x in (a, b)))
    prologue = Fused(builder.finish(product), (Placed(Desc((20, 33, 7), dnn.s64)),))
    primitive = Primitive.of(ops.Reduce("sum", None, 2, prologue=prologue, wraps=True), every_engine)
    arrays = {"prologue[0]": every_engine.array(a), "prologue[1]": every_engine.array(b)}
    arrays["dst"] = every_engine.empty(primitive.dst)
    primitive.execute({name: inspect(x) for name, x in arrays.items()}, {}).wait()
    np.testing.assert_array_equal(dnn.to_numpy(arrays["dst"]), (a * b).sum(2))
    assert sum(primitive.plan.scratch.values()) == b.nbytes


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "arguments"),
    [
        ("argmax", (9, 49), dnn.f32, (1,)),
        ("var", (3, 20001), dnn.f32, (1,)),
        ("softmax", (2, 9001), dnn.bf16, (1,)),
        ("layer_norm", (11, 197), dnn.f16, [stored(np.arange(197.0), dnn.f16)]),
        ("group_norm", (3, 6, 7, 9), dnn.f32, (2, stored(np.arange(6.0), dnn.f32))),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_gpu_peels_the_ends_of_unaligned_lines(gpu_engine, function, shape, dtype, arguments, monkeypatch):
    monkeypatch.setattr("gpudnn.planning.reduce.lines._LEAST_PEELED", 0)
    src = stored(np.random.default_rng(0).integers(-9, 9, shape), dtype)
    head = ("reduce", function) if function in ("argmax", "var") else (function,)
    call = make_call(*head, src, *arguments, dtype=dnn.s64 if function == "argmax" else dnn.f32)
    for impl in {"softmax": ["passes"], "group_norm": ["registers", "passes"]}.get(function, [None]):
        call.check(gpu_engine, impl)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("gpu", [hardware.HOPPER, hardware.INTEL], ids=["Hopper", "Intel"])
def test_sixty_sizes_of_group_norm_need_at_most_twelve_kernels(gpu, layout):
    sizes = np.random.default_rng(0).integers((1, 8, 8), (17, 121, 121), (60, 3)).tolist()
    norms = (dnn.GroupNorm(gpu, Desc((n, 128, h, w), dnn.bf16, layout), 32, *[Desc((128,))] * 2) for n, h, w in sizes)
    assert len({launch.kernel for norm in norms for launch in norm.plan.launches}) <= 12
