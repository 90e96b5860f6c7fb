"""A call that is repeated gets bound. Whatever then differs must be noticed."""

import gc
import signal
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gpudnn as dnn
from gpudnn import post
from gpudnn.api import dispatch
from gpudnn.planning import binding
from gpudnn.planning.primitive import Primitive
from gpudnn.runtime.observers import observing
from gpudnn.runtime.toolchain import Recent

X = np.arange(16, dtype=np.float32).reshape(4, 4) - 5
IMAGE, WEIGHTS = np.arange(50, dtype=np.float32).reshape(1, 2, 5, 5) % 7 - 3, np.ones((2, 2, 3, 3), np.float32)


@pytest.fixture
def bound(monkeypatch):
    """Repeats a call until it no longer takes the general path, and returns its last result."""
    general, execute = [], Primitive.execute
    monkeypatch.setattr(Primitive, "execute", lambda *arguments: general.append(1) or execute(*arguments))

    def repeat(call):
        for _ in range(20):
            general.clear()
            result = call()
            if not general:
                return result
        raise AssertionError("the call was never bound")

    return repeat


def same(array, expected):
    assert_array_equal(dnn.to_numpy(array), expected, strict=True)


def add(a, b, **keywords):
    return dnn.binary("add", a, b, **keywords)


CALLS = {
    "add": lambda x, image, weights: add(x, x),
    "scales": lambda x, image, weights: add(x, x, scales=[np.float32(2.5), x[1, 2:3]]),
    "conv": lambda x, image, weights: dnn.conv(image, weights, padding=[1, (1, 0)], post=[post.add(1.5), post.relu()]),
    "custom": lambda x, image, weights: dnn.eltwise(x, post.custom(lambda v, y: v * y, x)),
    "indices": lambda x, image, weights: dnn.max_pool(image, (2, 2), return_indices=True)[1],
    "reduce": lambda x, image, weights: dnn.reduce("var", x, 1, correction=0.0),
    "matmul": lambda x, image, weights: dnn.matmul(x, x),
    "quantize": lambda x, image, weights: dnn.reorder(x, dtype=np.int8, quant=dnn.Quant(dst_scale=0.5)),
    "blocked": lambda x, image, weights: dnn.reorder(dnn.reorder(image, "nChw8c"), "nchw"),
    "concat": lambda x, image, weights: dnn.concat([x, x], 0),
    "empty": lambda x, image, weights: add(x[:0], 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_bound_call_on_other_arrays_agrees_with_the_general_path(every_engine, bound, name):
    first, second = ([every_engine.array(x * factor) for x in (X, IMAGE, WEIGHTS)] for factor in (1, -2))
    with observing(lambda call: call.run()):
        expected = CALLS[name](*second)
    bound(lambda: CALLS[name](*first))
    result = CALLS[name](*second)
    assert (type(result), dnn.describe(result)) == (type(expected), dnn.describe(expected))
    same(result, dnn.to_numpy(expected))


def test_other_strides_types_and_shapes(every_engine, bound):
    x = every_engine.array(X)
    bound(lambda: add(x, x))
    for other in (X.T, X.astype(np.int32), X[:1]):
        same(add(x, every_engine.array(other)), X + other)
    same(add(x, 3), X + 3)
    same(dnn.binary("sub", x, x), X - X)
    same(add(x, x, dtype=np.int32), (X + X).astype(np.int32))


def test_a_less_aligned_array(every_engine, bound):
    values = np.arange(1025, dtype=np.float32)
    x, y = every_engine.array(values), every_engine.array(values)
    bound(lambda: add(x[:-1], 1.5, out=y[:-1]))
    same(add(x[1:], 1.5, out=y[:-1]), values[1:] + 1.5)
    same(add(x[:-1], 1.5, out=y[1:]), values[:-1] + 1.5)


@pytest.mark.parametrize("shift", [-1023, -64, 0, 64, 1023])
def test_an_output_that_comes_to_overlap_an_input(every_engine, bound, shift):
    values = np.arange(4096, dtype=np.float32)
    x, y = every_engine.array(values), every_engine.array(values[:1024])
    primitive = dnn.Binary(every_engine, "add", dnn.describe(y), 1)
    for call in (lambda a, out: add(a, 1, out=out), lambda a, out: primitive(a=a, dst=out)):
        bound(lambda: call(x[:1024], y))  # noqa: B023
        x = every_engine.array(values)
        call(x[1024:2048], out := x[1024 + shift : 2048 + shift])
        same(out, values[1024:2048] + 1)


def test_only_a_pointwise_input_may_be_the_output(every_engine, bound):
    x, y = every_engine.array(X), every_engine.array(X)
    bound(lambda: add(y, 1, out=y))
    bound(lambda: dnn.matmul(x, x, out=y))
    same(dnn.matmul(x, x, out=x), X @ X)


def test_a_read_only_output(engine, bound):
    if engine.name == "cuda":
        pytest.skip("its arrays are all writable")
    x, y = engine.array(X), engine.array(X)
    bound(lambda: add(x, x, out=y))
    y.flags["W"] = False
    with pytest.raises(ValueError, match="read-only"):
        add(x, x, out=y)


def test_each_number_is_used_and_its_class_is_noticed(every_engine, bound):
    x = every_engine.array(X.astype(np.int32))
    for warm in (1, 1.0, 7, 2.5, 0.0):
        bound(lambda: dnn.binary("mul", x, warm))  # noqa: B023
        for number in (1, 1.0, True, 7, 9, 2**40, 2.5, 3.5, np.float32(4.5), 0.0, -0.0, float("nan")):
            with observing(lambda call: call.run()):
                expected = dnn.to_numpy(dnn.binary("mul", x, number))
            result = dnn.to_numpy(dnn.binary("mul", x, number))
            assert (result.dtype, result.tobytes()) == (expected.dtype, expected.tobytes())


def test_the_sign_of_a_zero_is_noticed(every_engine, bound):
    x = every_engine.array(np.full(4, -0.0, np.float32))
    for call in (lambda zero: dnn.eltwise(x, [post.linear(1, zero)]), lambda zero: dnn.pad(x, [(4, 0)], value=zero)):
        for zero in (0.0, -0.0):
            with observing(lambda call: call.run()):
                expected = dnn.to_numpy(call(zero))
            bound(lambda: call(-zero))  # noqa: B023
            assert dnn.to_numpy(call(zero)).tobytes() == expected.tobytes()
    assert binding.plan_key("b", 0.0) != binding.plan_key("b", -0.0)


def test_options_that_are_equal_but_invalid(engine, bound):
    image = engine.array(IMAGE)
    bound(lambda: dnn.max_pool(image, (2, 2), stride=1))
    for kernel, stride in (((2.0, 2), 1), ((2, 2), 1.0)):
        with pytest.raises(TypeError):
            dnn.max_pool(image, kernel, stride=stride)


def test_lists_that_change_in_place(every_engine, bound):
    x, image = every_engine.array(X), every_engine.array(IMAGE)
    chain = [post.add(x)]
    bound(lambda: dnn.eltwise(x, chain))
    chain[0] = post.mul(x)
    same(dnn.eltwise(x, chain), X * X)
    chain[0] = post.add(every_engine.array(-X))
    same(dnn.eltwise(x, chain), X - X)
    chain.append(post.add(2.5))
    same(dnn.eltwise(x, chain), X - X + 2.5)
    for kernel in ([2, 2], np.array([2, 2])):
        bound(lambda: dnn.max_pool(image, kernel))  # noqa: B023
        kernel[1] = 1
        assert dnn.max_pool(image, kernel).shape == (1, 2, 2, 5)


def test_a_custom_op_that_closes_over_another_value(engine, bound):
    x = engine.array(X)
    bound(lambda: dnn.eltwise(x, [post.custom(lambda v: v * 5)]))
    same(dnn.eltwise(x, [post.custom(lambda v: v * 7)]), X * 7)


def test_a_primitive_s_operands_scales_and_errors(every_engine, bound):
    x, y, z = (every_engine.array(values) for values in (X, X, -X))
    desc = dnn.describe(x)
    primitive = dnn.Binary(every_engine, "add", desc, desc, scales=(1.5, 1), post=[post.mul(desc)])
    bound(lambda: primitive(a=x, b=x, dst=y, operands=[x]))
    bound(lambda: primitive(a=x, b=x, dst=y, operands=[x], scales=(2.5, 1)))
    for keywords, factor in (({}, 2.5), ({"scales": (3.5, 1)}, 4.5), ({"scales": (2.5, 2)}, 4.5)):
        primitive(dst=y, b=x, a=x, operands=[z], **keywords).wait()
        same(y, factor * X * -X)
    for wrong in ({"b": None}, {"c": x}, {"b": x.T}, {"operands": []}):
        with pytest.raises((TypeError, ValueError)):
            primitive(**{"a": x, "b": x, "dst": y, "operands": [x], **wrong})


def test_a_bound_primitive_follows_its_events(engine, bound):
    x, y, waited = engine.array(X), engine.array(X), []
    primitive = dnn.Binary(engine, "add", dnn.describe(x), 1)
    bound(lambda: primitive(a=x, dst=y))
    primitive(a=x, dst=y, depends=[type("Event", (), {"wait": lambda _: waited.append(1)})()])
    assert waited == [1]


def test_indices_are_checked_on_every_call(engine, bound):
    x, indices, out = engine.array(X), engine.array(np.array([1, 2])), engine.array(X[:2])
    for _ in range(2):
        bound(lambda: dnn.take(x, indices, 0, out=out))
        with pytest.raises(IndexError):
            dnn.take(x, engine.array(np.array([0, 4])), 0, out=out)
        assert_array_equal(dnn.to_numpy(out), X[1:3])
        same(bound(lambda: dnn.take(x, indices, 0)), X[1:3])
        with pytest.raises(IndexError):
            dnn.take(x, engine.array(np.array([0, 4])), 0)


def test_another_queue_or_kind_of_usm(sycl, bound):
    import dpctl
    import dpnp

    x, queue = sycl.array(X), dpctl.SyclQueue(sycl.queue.sycl_device)
    bound(lambda: add(x, x))
    elsewhere, shared = dpnp.asarray(X, sycl_queue=queue), dpnp.asarray(X, usm_type="shared", sycl_queue=sycl.queue)
    assert add(elsewhere, elsewhere).sycl_queue == queue
    assert add(shared, x).usm_type == "shared"
    assert type(add(x.get_array(), x)) is type(x.get_array())
    with pytest.raises(TypeError, match="different queues"):
        add(x, elsewhere)


def test_observers_and_recorders_see_a_call_that_was_bound(engine, bound):
    x, seen = engine.array(X), []
    bound(lambda: add(x, x))
    with observing(lambda call: seen.append(call) or call.run()):
        add(x, x)
    assert len(seen) == 1
    same(dnn.capture(lambda y: add(y, add(x, x)), x)(engine.array(-X)), X)


def test_no_array_is_kept_alive_and_the_lists_are_bounded(host, bound, monkeypatch):
    monkeypatch.setattr(dispatch, "_BOUND", Recent(16))
    monkeypatch.setattr(binding, "_MOST_BOUND", 2)
    x, y = X.copy(), X.copy()
    for number in (1, 2, 3):
        bound(lambda: add(x, number, post=[post.add(x)]))  # noqa: B023, F821
        bound(lambda: add(x, number, out=y))  # noqa: B023, F821
    references = [weakref.ref(x), weakref.ref(y)]
    del x, y
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert len(dispatch._BOUND.find((dnn.Binary.kind, X.shape))) == 2


def test_threads_share_a_bound_call(engine, bound):
    x, results = engine.array(X), {}
    bound(lambda: add(x, 0.5))

    def work(number):
        results[number] = [add(x, number) for _ in range(100)]

    threads = [threading.Thread(target=work, args=(n + 0.5,)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(results) == 4
    for number, arrays in results.items():
        same(dnn.concat(arrays[::25], 0), np.tile(X + number, (4, 1)))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_a_signal_handler_makes_the_call_that_it_interrupted(engine, bound):
    x, inner, outer = engine.array(X), [], []
    bound(lambda: add(x, 0.5))

    def handler(*_):
        inner.append(add(x, 1.5))
        signal.setitimer(signal.ITIMER_REAL, 2e-4 * (len(inner) < 50))

    usual = signal.signal(signal.SIGALRM, handler)
    try:
        handler()
        while len(inner) < 50:
            outer = [*outer[-50:], add(x, 0.5)]
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    for arrays, number in ((inner, 1.5), (outer, 0.5)):
        for array in arrays:
            same(array, X + number)


@pytest.mark.filterwarnings("ignore:Sparse CSR", "ignore:The PyTorch API of nested")
def test_what_torch_s_inspection_refuses_or_resolves(device, bound):
    import torch
    from torch.autograd import forward_ad
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.asarray(X, device=device).clone()
    parameter, freed = torch.nn.Parameter(x.clone()), x.clone()
    freed.untyped_storage().resize_(0)
    bound(lambda: add(x, x))
    with torch.no_grad():
        bound(lambda: add(x, parameter))
    same(add(x, torch._neg_view(x)), X - X)
    same(add(x, torch._efficientzerotensor(X.shape, device=device)), X)
    same(add(x, x.T), X + X.T)
    same(add(x, x.int()), X + X.astype(np.int32))
    odd = [x.to_sparse(), x.to_sparse_csr(), x.to("meta"), torch.nested.nested_tensor([x]), x.cpu().to_mkldnn()]
    for other in (parameter, x.clone().requires_grad_(), freed, torch._to_functional_tensor(x), *odd):
        with pytest.raises(TypeError):
            add(x, other)
    with forward_ad.dual_level(), pytest.raises(TypeError, match="tangent"):
        add(x, forward_ad.make_dual(x, x))
    with FlopCounterMode(display=False), pytest.raises(TypeError, match="dispatch mode"):
        add(x, x)
    for transform in (lambda f: torch.vmap(f)(x[None]), lambda f: torch.jit.trace(f, x)):
        with pytest.raises(TypeError):
            transform(lambda y: add(x, y))
    assert not add(x, x).is_inference()
    with torch.inference_mode():
        assert bound(lambda: add(x, x)).is_inference()


def test_torch_learns_of_every_write(device, bound):
    import torch

    x, y = (torch.asarray(X, device=device).clone() for _ in range(2))
    bound(lambda: add(x, x, out=y))
    version = y._version
    add(x, x, out=y)
    assert y._version > version
    with torch.inference_mode():
        y = x.clone()
        bound(lambda: add(x, x, out=y))
    with pytest.raises(RuntimeError, match="inference tensor"):
        add(x, x, out=y)


def test_torch_compile_runs_a_bound_call_as_plain_python(device, bound):
    import torch

    x = torch.asarray(X, device=device).clone()
    compiled = torch.compile(lambda y: add(y * 2, y) + 1, backend="eager")
    bound(lambda: compiled(x))
    same(compiled(-x), 1 - 3 * X)
