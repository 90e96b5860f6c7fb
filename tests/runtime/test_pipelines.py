"""gpudnn as one part of a program: between dpnp's calls, in threads and in worker processes."""

import multiprocessing
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from one_layer import W, X, Y, keep_busy, layer, other_queue, primitive
from surroundings import Foreign, python

import gpudnn as dnn
from gpudnn import reference
from gpudnn.api import dispatch
from gpudnn.backends.sycl import engine as sycl_engine
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.toolchain import Recent, Toolchain

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture
def dpnp():
    return pytest.importorskip("dpnp")


@cache
# With dpnp.


@pytest.mark.parametrize("usm_type", ["device", "shared", "host"])
@pytest.mark.parametrize("kind", ["default", "in_order"])
def test_calls_interleave_with_dpnp_s_and_drop_their_inputs(sycl, dpnp, kind, usm_type):
    queue = other_queue(sycl, kind)
    x, w = (dpnp.asarray(values, usm_type=usm_type, sycl_queue=queue) for values in (X, W))
    total = dpnp.zeros_like(x)
    for step in range(20):
        y = layer(x * step, w + 0)
        total += y
        total = dnn.binary("add", total, 1)
    assert (type(y), y.usm_type, y.sycl_queue) == (dpnp.ndarray, usm_type, queue)
    assert_array_equal(total.asnumpy(), Y * sum(range(20)) + 20)


def test_dpnp_does_not_overwrite_what_a_kernel_has_yet_to_read(sycl):
    x, w = sycl.array(X), sycl.array(W)
    keep_busy(sycl)
    y = layer(x, w)
    x -= x
    assert_array_equal(y.asnumpy(), Y)


@pytest.mark.parametrize("filled", ["the result", "a view of it", "the source"])
def test_dpnp_s_strided_fill_waits_for_our_kernels(sycl, filled):
    """It ignores the events that dpnp itself gives it."""
    x, w, expected = sycl.array(X), sycl.array(W), Y.copy()
    sycl.array(X).fill(0)  # its first use takes long enough to hide the race
    keep_busy(sycl)
    y = layer(x, w)
    {"the result": y, "a view of it": y[..., ::2], "the source": x}[filled].fill(0)
    expected[..., :: 1 if filled == "the result" else 2] *= filled == "the source"
    assert_array_equal(y.asnumpy(), expected)


@pytest.mark.parametrize("case", ["it has nothing to compute", "outside Linux"])
def test_a_call_with_no_barrier_waits_for_earlier_work(sycl, monkeypatch, case):
    x, w, conv = sycl.array(X), sycl.array(W), primitive(sycl)
    y, source = sycl.empty(conv.dst), x if case == "outside Linux" else x[:0]
    add = dnn.Binary(sycl, "add", dnn.describe(source), 1)
    keep_busy(sycl)
    earlier = conv(src=x, weights=w, dst=y)
    monkeypatch.setattr(sycl_engine, "_IS_LINUX", case != "outside Linux")
    event = add(a=source, dst=source)
    assert [earlier.execution_status.name, event.execution_status.name] == ["complete"] * 2


@pytest.mark.parametrize("case", ["imported", "empty", "in_order"])
def test_no_kernel_stands_behind_a_host_task_that_needs_the_gil(sycl, case):
    """dpnp holds the GIL while oneMKL's `multiply` waits for its source. An imported array's sine has such a task."""
    script = """
        import dpctl, dpnp

        case, queue = sys.argv[2], dnn.Engine(sys.argv[1]).queue
        if case == "in_order":
            queue = dpctl.SyclQueue(queue.sycl_device, property=case)
        large, x = (dpnp.full(size, 2, dtype="f4", sycl_queue=queue) for size in (1 << 22, 1000))
        large = dnn.binary("max", large, large) if case == "in_order" else dpnp.from_dlpack(large)
        source = x[:0] if case == "empty" else x
        for _ in range(5):
            dpnp.sin(large[::2])
            dnn.binary("max", source, source)
            y = dpnp.maximum(x, x)
            total = float((y * y).sum())
        print(total)
    """
    assert python(script, sycl.name, case) == "4000.0"


def test_dpnp_can_wait_for_a_run_of_our_calls(sycl, dpnp):
    x = sycl.array(X)
    add = dnn.Binary(sycl, "add", dnn.describe(x), 1)
    keep_busy(sycl)
    event = add(a=x, dst=x)
    dpnp.synchronize_array_data(x)
    assert event.execution_status.name == "complete"


def test_a_wait_covers_dpnp_s_product_while_another_thread_waits_too(sycl):
    import dpctl.utils

    x = sycl.array(np.ones((2000, 2000), "f4"))
    (x @ x > x).asnumpy()  # the first use is slow enough to hide the race
    _ = x @ x > x
    events = dpctl.utils.SequentialOrderManager[sycl.queue].submitted_events
    with ThreadPoolExecutor(1) as thread:
        wait([thread.submit(sycl.queue.wait)], timeout=0.005)
        sycl.wait()
        assert {event.execution_status.name for event in events} <= {"complete"}


def test_the_engine_s_queue_is_the_one_that_dpnp_uses(sycl, dpnp):
    assert dpnp.ones(1, device=sycl.queue.sycl_device).sycl_queue == sycl.queue


def test_arrays_of_two_queues_are_refused(sycl):
    x, w = sycl.array(X), dnn.Engine(other_queue(sycl)).array(W)
    with pytest.raises(TypeError, match="different queues"):
        layer(x, w)
    with pytest.raises(TypeError, match="this primitive's queue"):
        primitive(sycl)(src=x, weights=w, dst=sycl.array(X))


def test_an_event_orders_two_queues(sycl):
    second = dnn.Engine(other_queue(sycl))
    x, w, y, z, same_w = sycl.array(X), sycl.array(W), sycl.array(X), second.array(X), second.array(W)
    same_y, first_layer, second_layer = y.to_device(second.queue), primitive(sycl), primitive(second)
    keep_busy(sycl)
    event = first_layer(src=x, weights=w, dst=y)
    second_layer(src=same_y, weights=same_w, dst=z, depends=[event])
    assert_array_equal(z.asnumpy(), reference.conv(Y, W, padding=1))


def test_a_bare_usm_array_gives_a_bare_result(sycl):
    x = sycl.array(X).get_array()
    y = layer(x, sycl.array(W))
    assert type(y) is type(x)
    assert_array_equal(dnn.to_numpy(y), Y)


def test_dlpack_works_both_ways(engine):
    x, w = engine.array(X), engine.array(W)
    y = layer(Foreign(x), Foreign(w))
    again = sys.modules[type(y).__module__.partition(".")[0]].from_dlpack(y)
    assert inspect(again).address == inspect(y).address
    del y
    layer(x, -w)  # would take over the memory, had the export not kept it
    assert_array_equal(dnn.to_numpy(again), Y)


# The host fallback.


@pytest.fixture
def uncompiling(dpnp, monkeypatch):
    """A queue for which no kernel compiles."""
    import dpctl

    if not dpctl.get_num_devices():
        pytest.skip("needs a SYCL device")
    monkeypatch.setattr(sycl_engine, "missing_compiler", lambda: "numba-dpex's translator is not installed")
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(dispatch, "_PRIMITIVES", Recent(16))
    monkeypatch.setattr(dispatch, "_BOUND", Recent(16))
    return dpnp.ones(1).sycl_queue


def test_functions_fall_back_to_the_host_with_one_warning(uncompiling, dpnp):
    x, w, wide = dpnp.asarray(X), dpnp.asarray(W), dpnp.full((2, 16, 32, 64), 7, dtype="f4")
    with pytest.warns(RuntimeWarning, match="computing on the host, since numba-dpex") as caught:
        y = dnn.conv(x + 0, w, padding=1)
        layer(x, w, out=wide[..., ::-2])
        dnn.binary("add", x, 1, out=x)
    assert [warning.filename for warning in caught] == [__file__]
    assert (type(y), y.sycl_queue) == (dpnp.ndarray, uncompiling)
    assert_array_equal((y + x).asnumpy(), Y + X + 1)
    assert_array_equal(wide.asnumpy()[..., ::-2], Y)
    assert_array_equal(wide.asnumpy()[..., ::2], 7)


def test_the_fallback_can_be_made_an_error(uncompiling, dpnp):
    for _ in range(2):
        with warnings.catch_warnings(), pytest.raises(RuntimeWarning):
            warnings.simplefilter("error")
            layer(dpnp.asarray(X), dpnp.asarray(W))


@pytest.mark.filterwarnings("ignore:gpudnn is computing on the host")
def test_nothing_but_a_function_falls_back(uncompiling, dpnp):
    x, w = dpnp.asarray(X), dpnp.asarray(W)
    layer(x, w)
    for attempt in (
        lambda: primitive(uncompiling),
        lambda: dnn.Engine("sycl"),
        lambda: dnn.capture(lambda x: layer(x, w), x),
    ):
        with pytest.raises(dnn.DeviceError, match="numba-dpex"):
            attempt()
    assert_array_equal(layer(x, w).asnumpy(), Y)


# Threads and processes.


def test_threads_share_a_primitive_and_the_functions(engine):
    conv, w = primitive(engine), engine.array(W)

    def work(factor):
        x, y = engine.array(X * factor), engine.empty(conv.dst)
        for _ in range(30):
            conv(src=x, weights=w, dst=y)
            z = layer(dnn.binary("add", x, 0), w)
        return dnn.to_numpy(y), dnn.to_numpy(z)

    with ThreadPoolExecutor(4) as threads:
        for factor, results in enumerate(threads.map(work, range(4))):
            assert_array_equal(results, [Y * factor] * 2)


def test_threads_that_need_the_same_new_kernel_compile_it_once(engine, monkeypatch, tmp_path):
    built, build, gate = [], Toolchain.build, threading.Barrier(4)
    monkeypatch.setenv("GPUDNN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Toolchain, "build", lambda self, kernel: built.append(kernel) or build(self, kernel))

    def work(number):
        x = engine.array(np.full(5, number, np.int16))
        gate.wait()
        return dnn.to_numpy(dnn.eltwise(x, [dnn.post.abs(), dnn.post.square(), dnn.post.abs()], dtype=dnn.u32))[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(4))) == [0, 1, 4, 9]
    assert len(built) == 1


def test_other_threads_run_while_one_waits(engine):
    """With so long an interval, this thread gives up the GIL only where it does so itself."""
    x, w = engine.array(np.tile(X, (32, 1, 1, 1))), engine.array(W)
    conv = dnn.Convolution(engine, dnn.describe(x), dnn.describe(w), padding=1)
    y, gate, ran, interval = engine.empty(conv.dst), threading.Lock(), [], sys.getswitchinterval()
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    other.start()
    sys.setswitchinterval(1000)
    try:
        gate.release()
        assert any(conv(src=x, weights=w, dst=y).wait() or ran for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def convolve_on(name):
    engine = dnn.Engine(name)
    return dnn.to_numpy(layer(engine.array(X), engine.array(W)))


def test_a_spawned_worker_has_engines_of_its_own(engine):
    convolve_on(engine.name)
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        assert_array_equal(workers.apply_async(convolve_on, [engine.name]).get(300), Y)


FORKS = """
    import multiprocessing, warnings
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")

    def total(x):
        try:
            print(float(dnn.to_numpy(dnn.binary("add", x, 1)).sum()), flush=True)
        except dnn.DeviceError as error:
            print(error, flush=True)

    def in_child(x):
        child = multiprocessing.get_context("fork").Process(target=total, args=[x], daemon=True)
        child.start()
        child.join(60)

    ones = np.ones(1 << 20, "f4")
"""


@needs_fork
def test_a_forked_child_works_on_the_host_and_is_told_to_spawn_for_a_device(engine):
    script = """
    x = dnn.Engine(sys.argv[1]).array(ones)
    total(x), total(ones), in_child(ones), in_child(x), total(x)
    """
    *before, child, after = python(FORKS + script, engine.name, GPUDNN_NUM_THREADS=2).splitlines()
    assert [*before, after] == ["2097152.0"] * 4
    assert child == after if engine.name == "host" else "get_context('spawn')" in child


@needs_fork
def test_a_fork_while_another_thread_compiles_does_not_hang(host, tmp_path):
    script = """
    import threading, time
    from gpudnn.host_fallback import compiler

    optimize, is_compiling = compiler._optimize, threading.Event()
    compiler._optimize = lambda *arguments: (is_compiling.set(), time.sleep(0.2), optimize(*arguments))
    threading.Thread(target=dnn.binary, args=["mul", ones, 2]).start()
    is_compiling.wait()
    in_child(ones)
    """
    assert python(FORKS + script, GPUDNN_CACHE_DIR=tmp_path) == "2097152.0"


def test_exit_is_clean_with_work_in_flight(engine):
    script = """
        import atexit
        atexit.register(lambda: print(dnn.to_numpy(dnn.binary("add", x, 1))[-1]))
        x = dnn.Engine(sys.argv[1]).array(np.ones(1 << 22, "f4"))
        for _ in range(50):
            y = dnn.binary("add", x, 1)
    """
    assert python(script, engine.name, GPUDNN_NUM_THREADS=2) == "2.0"
