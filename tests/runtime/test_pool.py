"""The pool of results: what it lends again, when that is safe, and how much it keeps."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numpy.testing import assert_array_equal
from one_layer import W, X, Y, keep_busy, layer, other_queue

import gpudnn as dnn
from gpudnn.runtime.arrays import inspect
from gpudnn.runtime.pool import Allocation, Pool


def address(array):
    return inspect(array).address


@pytest.fixture
def pooling(engine):
    if engine.name == "cuda":
        pytest.skip("CuPy and torch pool their own memory")
    return engine


def test_a_dropped_result_s_memory_serves_the_next(pooling):
    x, w = pooling.array(X), pooling.array(W)
    assert len({address(layer(x, w)) for _ in range(20)}) == 1


def test_memory_is_not_reused_while_a_view_refers_to_it(pooling):
    x, w = pooling.array(X), pooling.array(W)
    view = layer(x, w)[1, ::2]
    gc.collect()
    others = [layer(x, -w) for _ in range(4)]
    assert len(set(map(address, others))) == 4
    assert_array_equal(dnn.to_numpy(view), Y[1, ::2])


@pytest.mark.parametrize("holder", ["its data", "a kernel of dpnp's"])
def test_memory_is_not_reused_while_something_other_than_an_array_holds_it(sycl, holder):
    x, w, minus_w = sycl.array(X), sycl.array(W), sycl.array(-W)
    y = layer(x, w)
    taken = address(y)
    keep_busy(sycl)
    held = y.data if holder == "its data" else abs(y[:, ::2])
    last_read = sycl.queue.submit_barrier()
    del y
    if address(layer(x, minus_w)) == taken:
        assert holder != "its data"
        assert last_read.execution_status.name == "complete"
    del held
    sycl.wait()
    assert taken in map(address, [layer(x, w) for _ in range(64)])


def test_a_pooled_result_is_an_ordinary_array(pooling):
    x = pooling.array(X)
    y = layer(x, pooling.array(W))
    assert type(y) is type(x)
    y += 1
    assert_array_equal(dnn.to_numpy(y.copy().reshape(-1)), Y.reshape(-1) + 1)


@pytest.mark.parametrize("reader", ["gpudnn", "dpnp"])
def test_memory_is_not_reused_while_another_queue_reads_it(sycl, reader):
    second, x, w, minus_w = dnn.Engine(other_queue(sycl)), sycl.array(X), sycl.array(W), sycl.array(-W)
    moved = layer(x, w).to_device(second.queue)
    taken = address(moved)
    sycl.wait()
    keep_busy(second)
    result = dnn.binary("add", moved, 1) if reader == "gpudnn" else moved + 1
    last_read = second.queue.submit_barrier()
    del moved
    is_reused = address(layer(x, minus_w)) == taken
    assert not is_reused or last_read.execution_status.name == "complete"
    assert_array_equal(result.asnumpy(), Y + 1)


def test_threads_share_the_pool_when_each_has_an_order_manager_of_its_own(sycl, monkeypatch):
    """As they will in dpctl's next release. The second thread's result takes memory that the first has yet to read."""
    import dpctl.utils

    class PerThread(threading.local, type(dpctl.utils.SequentialOrderManager)):
        pass

    orders = PerThread()
    monkeypatch.setattr(dpctl.utils, "SequentialOrderManager", orders)
    monkeypatch.setattr(sycl, "_orders", orders)
    x, w, minus_w, total = sycl.array(X), sycl.array(W), sycl.array(-W), sycl.array(Y)
    dnn.binary("add", layer(x, w), 1, out=total)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(lambda: orders[sycl.queue]).result() is not orders[sycl.queue]
        y = layer(x, w)
        lent = address(y)
        keep_busy(sycl)
        dnn.binary("add", y, 1, out=total)
        del y
        other = thread.submit(layer, x, minus_w).result()
    assert address(other) == lent
    assert_array_equal([dnn.to_numpy(total), dnn.to_numpy(other)], [Y + 1, -Y])


def test_the_pool_is_bounded_in_bytes_and_in_blocks():
    pool = Pool(lambda size: Allocation(size, 0, None), most_idle_bytes=10_000)
    for size, count, idle in [(1, 1000, 64), (3000, 10, 9000), (20_000, 1, 9000)]:
        for block in [Allocation(size, 0, None)] * count:
            pool.give(block)
        assert pool.idle_bytes() == idle


def test_the_pool_gives_up_its_idle_memory_before_it_fails():
    def allocate(size):
        if pool.idle_bytes():
            raise MemoryError
        return Allocation(size, 0, None)

    pool = Pool(allocate)
    pool.give(pool.take(1 << 20))
    assert pool.take(1 << 21).size == 1 << 21
