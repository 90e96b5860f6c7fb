"""torch's XPU tensors, as far as a stand-in allows: CPU tensors in the SYCL CPU device's memory that pose as such."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from one_layer import W, X, Y, keep_busy, layer, other_queue, primitive

import gpudnn as dnn

torch, dpnp = pytest.importorskip("torch"), pytest.importorskip("dpnp")
ALLOCATIONS = {}  # by address


class StandIn(torch.Tensor):
    is_cpu, is_xpu, device = False, True, "xpu:0"

    def _usm(self):
        memory, dtype = ALLOCATIONS[self.untyped_storage().data_ptr()], str(self.dtype).removeprefix("torch.")
        return dpnp.tensor.usm_ndarray(self.shape, dtype, self.stride(), memory, self.storage_offset())

    def __dlpack__(self, **options):
        return self._usm().__dlpack__(**options)

    def __dlpack_device__(self):
        return self._usm().__dlpack_device__()


class Stream:
    device, wait_stream = StandIn.device, None

    def __init__(self, sycl):
        self.queue = other_queue(sycl, "in_order")
        self.sycl_queue = self.queue.addressof_ref()


@pytest.fixture
def streams(sycl, monkeypatch):
    """The last is the current one."""
    if sycl.device.is_gpu:
        pytest.skip("the stand-in needs a device whose memory is the host's")
    import dpctl.memory

    def empty_strided(shape, strides, dtype, device):
        size = torch.ops.aten.empty_strided(shape, strides, dtype=dtype).untyped_storage().nbytes()
        memory = dpctl.memory.MemoryUSMDevice(size := max(size, 8), queue=sycl.queue)
        ALLOCATIONS[memory._pointer] = memory
        flat = torch.frombuffer((ctypes.c_char * size).from_address(memory._pointer), dtype=dtype)
        return flat.as_strided(shape, strides).detach().as_subclass(StandIn)

    made = [Stream(sycl)]
    monkeypatch.setattr(torch, "empty_strided", empty_strided)
    monkeypatch.setattr(torch.xpu, "current_stream", lambda device=None: made[-1])
    yield made
    for stream in made:
        stream.queue.wait()
    ALLOCATIONS.clear()


def on_xpu(values, dtype=torch.float32):
    values = torch.from_numpy(values)
    return torch.empty_strided(values.shape, values.stride(), dtype, StandIn.device).copy_(values)


def read(tensor):
    """As torch would: with a copy on the current stream, which waits for nothing else."""
    copy = np.empty(tensor.untyped_storage().nbytes(), np.uint8)
    memory = ALLOCATIONS[tensor.untyped_storage().data_ptr()]
    torch.xpu.current_stream().queue.memcpy(copy, memory, copy.size)
    return torch.from_numpy(copy).view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).float().numpy()


def test_calls_are_in_order_with_the_current_stream(streams, sycl):
    for factor in (1, 2, 3, 4):  # calls that repeat are bound, and must still notice a new stream
        streams += [Stream(sycl)] * (factor == 4)
        x, w, later = on_xpu(X * 0), on_xpu(W), on_xpu(X * factor)
        keep_busy(dnn.Engine(streams[-1].queue))
        streams[-1].queue.memcpy_async(x._usm().usm_data, later._usm().usm_data, X.nbytes)
        y = layer(x, w)
        assert type(y) is StandIn
        assert_array_equal(read(y), Y * factor)


def test_views_a_type_that_dpnp_lacks_and_out(streams):
    values = np.arange(48.0).reshape(6, 8)
    x, y = on_xpu(values, torch.bfloat16), on_xpu(values * 0, torch.bfloat16)
    version = y._version
    dnn.binary("add", x[1:, 2::2], 1, out=y[:5, 1:4])
    assert y._version > version
    assert_array_equal(dnn.to_numpy(y)[:5, :5].astype("f4"), np.pad(values[1:, 2::2] + 1, [(0, 0), (1, 1)]))
    assert dnn.binary("add", x[:0], 1).shape == (0, 8)


def test_a_primitive_and_a_capture_belong_to_a_stream(streams, sycl):
    x, w, y = on_xpu(X), on_xpu(W), on_xpu(X)
    conv, captured = primitive(dnn.Engine(streams[0])), dnn.capture(lambda x: layer(x, w), x)
    conv(src=x, weights=w, dst=y)
    assert_array_equal([read(y), -read(captured(on_xpu(-X)))], [Y, Y])
    streams.append(Stream(sycl))
    for call in (lambda: conv(src=x, weights=w, dst=y), lambda: captured(x)):
        with pytest.raises(TypeError, match="queue"):
            call()


def test_autograd_is_not_cut_off_in_silence(streams):
    with pytest.raises(TypeError, match="autograd"):
        layer(on_xpu(X).requires_grad_(), on_xpu(W))


def test_another_sycl_runtime_is_refused(streams, monkeypatch):
    def refuse(exporter):
        raise BufferError("it is not bound to the default context")

    monkeypatch.setattr(dpnp, "from_dlpack", refuse)
    with pytest.raises(dnn.DeviceError, match="same SYCL runtime"):
        dnn.Engine(streams[0])
