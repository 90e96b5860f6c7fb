"""gpudnn between the calls of CuPy and torch: streams, events, graphs and threads.

A test of order first puts a long delay on the stream, so that wrongly ordered work runs too early and shows.
"""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from surroundings import Foreign

import gpudnn as dnn
from gpudnn import reference

RNG = np.random.default_rng(0)
X = RNG.integers(-3, 4, (2, 32, 12, 12)).astype(np.float32)
W = RNG.integers(-3, 4, (32, 32, 3, 3)).astype(np.float32)
RELU = [dnn.post.relu()]
DELAY = 100_000_000  # clock ticks


def layer(x, w, library=dnn):
    return library.conv(x, w, padding=1, post=RELU)


def expected(x=X, w=W):
    return layer(x, w, reference)


def primitive(engine, x, w, **options):
    return dnn.Convolution(engine, dnn.describe(x), dnn.describe(w), padding=1, post=RELU, **options)


class Cupy:
    def __init__(self):
        self.module = cupy = pytest.importorskip("cupy")
        self.array_type = cupy.ndarray
        spin = "for (long long start = clock64(); clock64() - start < ticks;) {}"
        self._spin = cupy.RawKernel(f'extern "C" __global__ void spin(long long ticks) {{ {spin} }}', "spin")

    def array(self, values):
        array = self.module.asarray(values)
        self.module.cuda.Device().synchronize()
        return array

    def stream(self):
        return self.module.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def delay(self):
        self._spin((1,), (1,), (np.int64(DELAY),))

    def record(self):
        return self.module.cuda.get_current_stream().record()

    @contextmanager
    def graph(self):
        graphs = []
        with self.stream() as stream:
            stream.begin_capture()
            yield lambda: graphs[0].launch()
            graphs.append(stream.end_capture())


class Torch:
    def __init__(self):
        self.module = torch = pytest.importorskip("torch")
        self.array_type = torch.Tensor
        if not torch.cuda.is_available():
            pytest.skip("needs a build of torch for CUDA")

    def array(self, values):
        array = self.module.from_numpy(values).cuda()
        self.module.cuda.synchronize()
        return array

    def stream(self):
        return self.module.cuda.Stream()

    def using(self, stream):
        return self.module.cuda.stream(stream)

    def delay(self):
        self.module.cuda._sleep(DELAY)

    def record(self):
        return self.module.cuda.current_stream().record_event()

    @contextmanager
    def graph(self):
        graph = self.module.cuda.CUDAGraph()
        with self.module.cuda.graph(graph):
            yield graph.replay


@pytest.fixture(params=[Cupy, Torch])
def lib(request, cuda):
    yield request.param()
    cuda.wait()


@pytest.fixture
def x(lib):
    return lib.array(X)


@pytest.fixture
def w(lib, x):
    """With the kernels loaded, since loading one waits for the GPU and would hide a race."""
    w = lib.array(W)
    dnn.to_numpy(layer(x * 2, w) + 1)
    return w


def test_a_result_is_the_same_kind_of_array(lib, x, w):
    y = layer(x, w)
    assert type(y) is lib.array_type
    assert_array_equal(dnn.to_numpy(y), expected())


def test_calls_are_in_order_with_the_current_stream(lib, x, w):
    with lib.using(lib.stream()):
        lib.delay()
        assert_array_equal(dnn.to_numpy(layer(x * 2, w) + 1), expected(X * 2) + 1)


def test_an_engine_of_a_stream_follows_the_library_and_keeps_dropped_inputs(lib, x, w):
    stream, y = lib.stream(), lib.array(X)
    conv = primitive(dnn.Engine(stream), x, w)
    with lib.using(stream):
        lib.delay()
        lib.delay()
    lib.delay()
    event = conv(src=x * 2, weights=w, dst=y)
    litter = [x * 0 for _ in range(4)]  # would take over the memory of `x * 2`
    event.wait()
    assert_array_equal(dnn.to_numpy(y), expected(X * 2))
    del litter


def test_our_events_order_two_streams(lib, x, w):
    first, second, y, z = lib.stream(), lib.stream(), lib.array(X), lib.array(X)
    with lib.using(first):
        lib.delay()
    event = primitive(dnn.Engine(first), x, w)(src=x, weights=w, dst=y)
    primitive(dnn.Engine(second), x, w)(src=y, weights=w, dst=z, depends=[event]).wait()
    assert_array_equal(dnn.to_numpy(z), expected(expected()))


def test_the_library_s_events_are_awaited(cuda, lib, x, w):
    y = lib.array(X)
    with lib.using(lib.stream()):
        lib.delay()
        x *= 2
        event = lib.record()
    primitive(cuda, x, w)(src=x, weights=w, dst=y, depends=[event])
    assert_array_equal(dnn.to_numpy(y), expected(X * 2))


def test_an_event_outlives_the_object_of_its_stream(cuda, lib, x, w):
    y = lib.array(X)
    with lib.using(lib.stream()):
        lib.delay()
        event = primitive(cuda, x, w)(src=x, weights=w, dst=y)
    gc.collect()
    event.wait()
    assert_array_equal(dnn.to_numpy(y), expected())


@pytest.mark.parametrize("way", ["function", "primitive", "captured"])
def test_a_cuda_graph_replays_on_new_values(cuda, lib, x, w, way):
    conv, y = primitive(cuda, x, w), lib.array(X)
    captured = dnn.capture(lambda x: layer(x, w), x)
    captured(x)
    cuda.wait()
    with lib.graph() as replay:
        if way == "primitive":
            conv(src=x, weights=w, dst=y)
        else:
            y = layer(x, w) if way == "function" else captured(x)
    x *= 2
    replay()
    assert_array_equal(dnn.to_numpy(y), expected(X * 2))


def test_work_in_flight_on_another_stream_does_not_spoil_a_graph(lib, x, w):
    stream, y = lib.stream(), lib.array(X)
    conv = primitive(dnn.Engine(stream), x, w)
    with lib.using(stream):
        lib.delay()
    conv(src=x, weights=w, dst=y)
    with lib.graph() as replay:
        z = layer(x, w)
        time.sleep(0.1)  # for the thread that releases finished work to look at its events
    replay()
    assert_array_equal(dnn.to_numpy(z), expected())


def test_weights_that_change_in_place_are_read_again(x, w):
    layer(x, w)
    w *= -1
    assert_array_equal(dnn.to_numpy(layer(x, w)), expected(w=-W))


def test_misaligned_views_as_source_and_destination(lib, w):
    flat = np.pad(X.reshape(-1), (1, 3))
    x, y = lib.array(flat), lib.array(flat)
    dnn.conv(x[1:-3].reshape(X.shape), w, padding=1, post=RELU, out=y[3:-1].reshape(X.shape))
    flat[3:-1] = expected().reshape(-1)
    assert_array_equal(dnn.to_numpy(y), flat)


def test_a_convolution_in_place_on_an_engine_of_a_stream(lib, x, w):
    primitive(dnn.Engine(lib.stream()), x, w)(src=x, weights=w, dst=x).wait()
    assert_array_equal(dnn.to_numpy(x), expected())


def test_a_captured_function_moves_between_streams(lib, x, w):
    captured, results = dnn.capture(lambda x: layer(layer(x, w), w), x), {}
    for factor in (1, 2, 3):
        with lib.using(lib.stream()):
            if factor == 1:
                lib.delay()
            results[factor] = captured(x * factor)
    captured.engine.wait()
    for factor, y in results.items():
        assert_array_equal(dnn.to_numpy(y), expected(expected(X * factor)))


def test_a_tuned_primitive_is_right(lib, x, w):
    y = lib.array(X)
    primitive(dnn.Engine(lib.stream()), x, w, tune=True)(src=x, weights=w, dst=y).wait()
    assert_array_equal(dnn.to_numpy(y), expected())


def test_threads_share_a_primitive_each_on_its_own_stream(cuda, lib, x, w):
    conv = primitive(cuda, x, w)

    def work(factor):
        with lib.using(lib.stream()):
            src, dst = x * factor, x * 0
            for _ in range(50):
                conv(src=src, weights=w, dst=dst)
            return dnn.to_numpy(dst)

    with ThreadPoolExecutor(4) as threads:
        for factor, y in enumerate(threads.map(work, range(4))):
            assert_array_equal(y, expected(X * factor))


def test_a_thread_that_has_no_context_yet(x, w):
    with ThreadPoolExecutor(1) as thread:
        assert_array_equal(thread.submit(lambda: dnn.to_numpy(layer(x, w))).result(), expected())


def test_a_failed_allocation_leaves_the_engine_usable(lib, x, w):
    huge = lib.module.broadcast_to(x[0, 0, 0, :1], (1 << 20, 1 << 20))
    with pytest.raises(MemoryError):
        dnn.binary("add", huge, 1)
    assert_array_equal(dnn.to_numpy(layer(x, w)), expected())


def test_arrays_of_the_host_are_refused(w):
    with pytest.raises(TypeError, match="move them to one"):
        layer(X, w)


def test_cupy_and_torch_mix_only_on_one_stream(cuda):
    cupy, torch = Cupy(), Torch()
    x, w = cupy.array(X), torch.array(W)
    assert_array_equal(dnn.to_numpy(layer(x, w)), expected())
    with cupy.stream(), pytest.raises(TypeError, match="current streams differ"):
        layer(x, w)


@pytest.mark.parametrize("has_dlpack", [True, False])
def test_arrays_of_other_libraries_come_in_without_a_copy(cuda, has_dlpack):
    cupy = Cupy()
    x, w = cupy.array(X), cupy.array(W)
    foreign = Foreign(x) if has_dlpack else SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
    dnn.conv(foreign, w, padding=1, post=RELU, out=foreign)
    assert_array_equal(dnn.to_numpy(x), expected())


def described(array, is_read_only=False, stream=None):
    """An array of a library that gpudnn knows only through `__cuda_array_interface__`."""
    changes = {"data": (array.data.ptr, is_read_only), "stream": stream and stream.ptr}
    return SimpleNamespace(__cuda_array_interface__=array.__cuda_array_interface__ | changes, memory=array)


def test_a_read_only_array_interface_is_read_and_never_written(cuda):
    cupy = Cupy()
    x, w = cupy.array(X), cupy.array(W)
    foreign = described(x, is_read_only=True)
    assert_array_equal(dnn.to_numpy(layer(foreign, w)), expected())
    for out in (foreign, dnn.Tensor(dnn.describe(x), foreign)):
        with pytest.raises(ValueError, match="read-only"):
            dnn.binary("add", x, 1, out=out)
    assert_array_equal(dnn.to_numpy(x), X)


def test_indices_that_name_a_stream_are_checked_and_not_kept_alive(cuda):
    cupy = Cupy()
    x, own, references = cupy.array(np.int32([10, 20, 30])), cupy.stream(), []
    for _ in range(4):
        indices = cupy.array(np.int64([2, 0]))
        assert dnn.to_numpy(dnn.take(x, described(indices, stream=own), 0)).tolist() == [30, 10]
        references.append(weakref.ref(indices))
    with pytest.raises(IndexError, match="is 3"):
        dnn.take(x, described(cupy.array(np.int64([3, 0])), stream=own), 0)
    gc.collect()
    assert [reference() is None for reference in references[:-1]] == [True] * 3


@pytest.mark.parametrize("late", ["its own stream", "the current stream"])
@pytest.mark.parametrize("role", ["src", "out"])
def test_a_call_is_in_order_with_the_stream_that_an_array_interface_names(cuda, role, late):
    cupy = Cupy()
    x, y, own, current = cupy.array(X), cupy.array(X), cupy.stream(), cupy.stream()
    src, out = (described(x, stream=own), y) if role == "src" else (x, described(y, stream=own))
    x_stream, y_stream = (own, current) if role == "src" else (current, own)
    for factor in (1, 2):  # the first round loads the kernels, which waits for the GPU and would hide a race
        with own if late == "its own stream" else current:
            cupy.delay()
        with x_stream:
            x *= factor
        with y_stream:
            y *= 0
        with current:
            dnn.binary("add", src, 1, out=out)
        with x_stream:
            x *= -1
        with y_stream:
            y *= 3
        cuda.wait()
    assert_array_equal(dnn.to_numpy(y), 3 * (1 - 2 * X))


@pytest.mark.parametrize("way", ["scratch", "overlap"])
def test_a_graph_s_temporary_memory_is_not_lent_to_later_arrays(cuda, way):
    cupy = Cupy()
    x, w, y, stream = cupy.array(X.astype("f2")), cupy.array(W.astype("f2")), cupy.array(X), cupy.stream()
    conv = primitive(cuda, x, w, dst=dnn.describe(y))
    assert conv.plan.scratch

    def work():
        conv(src=x, weights=w, dst=y)
        if way == "overlap":
            dnn.binary("add", y[::-1], 0, out=y)

    with stream:
        work()
        stream.begin_capture()
        work()
        graph = stream.end_capture()
        sizes = [*conv.plan.scratch.values(), y.nbytes] * 4
        later = [cupy.module.full(size, 7, "u1") for size in sizes]
        for _ in range(2):
            y.fill(0)
            graph.launch()
        assert all(bool((array == 7).all()) for array in later)
        assert_array_equal(dnn.to_numpy(y), expected()[:: -1 if way == "overlap" else 1])
