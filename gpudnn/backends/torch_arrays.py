"""torch's tensors, on the CPU, on CUDA and on XPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch._C import _dispatch_tls_is_dispatch_key_included, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from gpudnn.backends.cuda import engine as cuda
from gpudnn.backends.cuda.driver import Stream
from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.errors import DeviceError
from gpudnn.descriptors.types import ALL_TYPES, DataType
from gpudnn.runtime.arrays import Allocator, Library, bytes_desc, lowest_address, strided_desc
from gpudnn.runtime.engine import Data, Engine, new_data
from gpudnn.runtime.source import Source

TORCH_TYPES = {
    t: getattr(torch, str(t.numpy_name)) for t in ALL_TYPES if t.bits > 4 and hasattr(torch, str(t.numpy_name))
}
_OUR_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
_Tensor, _PRE_DISPATCH = torch.Tensor, torch.DispatchKey.PreDispatch
_inductor: Any = torch._C._dynamo.guards  # what the code of `torch.compile` checks and allocates with
_host, _stream = cache(lambda: Engine("host")), lru_cache(256)(Stream)


class _OutOfMemory(MemoryError, torch.cuda.OutOfMemoryError):  # type: ignore[misc]
    """Code that was written for either library catches it."""


def _wrapped(stream: Stream, ordinal: int) -> Any:
    return torch.cuda.ExternalStream(stream.handle, ordinal) if stream.handle else torch.cuda.default_stream(ordinal)


def type_of(dtype: torch.dtype) -> DataType:
    if dtype not in _OUR_TYPES:
        raise TypeError(f"expected a tensor of real numbers, got {dtype}")
    return _OUR_TYPES[dtype]


def _refuse_tracing() -> None:
    if _len_torch_dispatch_stack() or _is_tracing() or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH):
        raise TypeError("torch is tracing, or a dispatch mode is on, and would miss this call; use gpudnn.torch")


def _has_tangent(tensor: torch.Tensor) -> bool:
    return torch._C._is_fwd_grad_enabled() and forward_ad.unpack_dual(tensor).tangent is not None


def _no_memory(tensor: torch.Tensor) -> TypeError:
    return TypeError(
        f"expected a strided tensor with memory of its own on the CPU, CUDA or XPU; got a {type(tensor).__name__} "
        f"on {tensor.device} that is sparse, nested, fake or a wrapper. Under torch.func and tracing, use gpudnn.torch"
    )


def _empty_strided(ordinal: int | None) -> Callable[[Shape, Shape, torch.dtype], Any]:
    """Where it can, one that goes round the dispatcher, which takes longer than the allocation."""
    if ordinal is None:
        return _inductor._empty_strided_cpu  # type: ignore[no-any-return]
    torch.cuda.init()
    on_current_gpu: Callable[..., Any] = _inductor._empty_strided_cuda

    def empty(shape: Shape, strides: Shape, dtype: torch.dtype) -> Any:
        if torch._C._cuda_getDevice() == ordinal:
            return on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=ordinal)

    return on_current_gpu if torch.cuda.device_count() == 1 else empty


class Torch(Library):
    array_class = torch.Tensor

    def inspect(self, tensor: torch.Tensor) -> Data:
        """Kernels go round torch's dispatcher, so this refuses whatever relies on that. It runs for every tensor."""
        _refuse_tracing()
        if tensor.requires_grad and torch.is_grad_enabled():
            raise TypeError("this would cut a tensor off from autograd; use gpudnn.torch, torch.no_grad() or detach()")
        kind = type(tensor)
        if kind is not _Tensor and kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__:
            raise _no_memory(tensor)
        try:
            shape, strides, address, storage = (
                tensor.shape,
                tensor.stride(),
                tensor.data_ptr(),
                tensor.untyped_storage(),
            )
        except RuntimeError:
            raise _no_memory(tensor) from None
        if forward_ad._current_level >= 0 and _has_tangent(tensor):
            raise TypeError("this would drop the tangent of a dual tensor; use gpudnn.torch or detach()")
        if not (tensor.is_cpu or tensor.is_cuda or tensor.is_xpu):
            raise _no_memory(tensor)
        desc = strided_desc(shape, strides, _OUR_TYPES.get(tensor.dtype) or type_of(tensor.dtype))
        offset = tensor.storage_offset() * tensor.itemsize
        if (address == offset or offset + desc.nbytes > storage.nbytes()) and desc.size:  # a null or short storage
            if tensor._is_zerotensor():  # as the gradient of sgn is
                return self._read_only(torch.zeros(shape, dtype=tensor.dtype, device=tensor.device))
            if offset + desc.nbytes <= storage.nbytes():
                raise _no_memory(tensor)
            raise TypeError(f"{desc} at byte {offset} does not fit in its storage of {storage.nbytes()} bytes")
        if tensor.is_neg():
            return self._read_only(tensor.resolve_neg())
        if tensor.is_xpu:
            return _xpu_library(tensor.device).data_of(tensor, desc)
        engine = _host() if tensor.is_cpu else cuda.engine_of(tensor.get_device())
        return new_data((desc, address, tensor, engine, LIBRARY, True))

    def guard(self, source: Source, at: str, tensor: torch.Tensor, data: Data, is_written: bool) -> tuple[str, str]:
        """`torch.compile`'s own guard compares the shape, strides, type, device, `requires_grad` and dispatch keys.

        The keys tell a negated, zero or wrapped tensor from a plain one, and include those of a tracer.
        """
        if type(tensor) not in (_Tensor, torch.nn.Parameter) or data.owner is not tensor or not data.desc.size:
            return super().guard(source, at, tensor, data, is_written)
        sizes, strides, c = [list(tensor.shape)], [list(tensor.stride())], source.constant
        is_alike = _inductor.TensorGuards(tensor, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        source.decline_if(f"{c(_len_torch_dispatch_stack)}() or {c(forward_ad)}._current_level >= 0")
        if tensor.requires_grad:
            source.decline_if(f"{c(torch.is_grad_enabled)}()")
        # `is_alike` would abort the process on a tensor that has no strides: one with no storage, or a nested one.
        source.add(f"try: {(address := source.variable())} = {at}.data_ptr()", "except RuntimeError: return")
        source.decline_if(f"{at}.is_nested or not {c(is_alike)}({at})")
        offset = source.assign(f"{at}.storage_offset() * {c(tensor.itemsize)}")
        source.decline_if(
            f"{address} == {offset} or {offset} + {c(data.desc.nbytes)} > {at}.untyped_storage().nbytes()"
        )
        return address, at

    def _read_only(self, copy: torch.Tensor) -> Data:
        return self.inspect(copy)._replace(is_writable=False)

    def relocated(self, data: Data) -> Data:
        """As `share_memory_` does, and an assignment to `data`."""
        first = lowest_address(data)
        if data.owner.data_ptr() == first and data.owner.untyped_storage().nbytes() >= data.desc.nbytes:
            return data
        moved = self.inspect(data.owner.detach())
        if moved.desc not in (data.desc, bytes_desc(data.desc.nbytes)) or moved.engine is not data.engine:
            raise ValueError(
                f"a captured tensor was {data.desc} on {data.engine}, and is now {moved.desc}; capture again"
            )
        return data._replace(address=data.address + moved.address - first)

    def mark_written(self, data: Data) -> None:
        _refuse_tracing()  # a replay inspects nothing
        self.note_write(data.owner)

    @staticmethod
    def note_write(tensor: torch.Tensor) -> None:
        """Autograd notices by the version counter that a tensor which it saved has changed."""
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("an inference tensor cannot be written outside torch.inference_mode(); write to a clone")
        torch.autograd.graph.increment_version(tensor)

    def has_type(self, engine: Engine, dtype: DataType) -> bool:
        return dtype in TORCH_TYPES

    def current_stream(self, engine: Any) -> Stream:
        """torch never destroys its streams. Its public call takes several microseconds."""
        return _stream(torch._C._cuda_getCurrentRawStream(engine.ordinal))

    def stream_handles(self, engine: Any) -> Callable[[], int]:
        """What returns the handle of `current_stream`."""
        return partial(torch._C._cuda_getCurrentRawStream, engine.ordinal)

    def _empty_strided(self, engine: Any) -> Callable[[Shape, Shape, torch.dtype], Any]:
        return _empty_strided(getattr(engine, "ordinal", None))

    def native_allocator(self, engine: Any, desc: Desc, like: type | None) -> Allocator:
        shape, strides, dtype = desc.shape, desc.strides, TORCH_TYPES[desc.dtype]
        empty = self._empty_strided(engine)

        def allocate() -> tuple[Any, int, Any]:
            try:
                tensor = empty(shape, strides, dtype)
            except RuntimeError as error:
                if isinstance(error, torch.cuda.OutOfMemoryError) or "allocate memory" in str(error):
                    raise _OutOfMemory(str(error)) from error
                raise
            return tensor, tensor.data_ptr(), tensor

        def allocate_own() -> tuple[Any, int, Any]:
            """gpudnn's own memory outlives inference mode."""
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
                return allocate()

        return allocate if like else allocate_own

    def scratch(self, engine: Any, size: int, stream: Stream) -> tuple[int, Any]:
        """An address, and its owner. The memory is free for work on `stream`."""
        allocate = _scratch_allocator(engine, size)
        if stream.handle == self.current_stream(engine).handle:
            return allocate()[1:]
        with torch.cuda.stream(_wrapped(stream, engine.ordinal)):
            return allocate()[1:]

    def as_bytes(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(-1).view(torch.uint8)

    def copy(self, data: Data, to: int, source: int, size: int) -> None:
        (cuda.copy if data.owner.is_cuda else super().copy)(data, to, source, size)


class Xpu(Torch):
    """The tensors of one XPU device. The SYCL engine sees them through DLPack, and launches on the current stream."""

    def __init__(self, device: torch.device) -> None:
        try:
            from gpudnn.backends.sycl.xpu import memory_of
        except ImportError as error:
            raise DeviceError(f"XPU tensors need {error.name}; install gpudnn with its [sycl] extra") from error
        self._device, self._memory_of = device, memory_of

    def data_of(self, tensor: torch.Tensor, desc: Desc) -> Data:
        engine, memory = Engine(torch.xpu.current_stream(self._device)), self._memory_of(tensor)
        return new_data((desc, tensor.data_ptr(), memory, engine, self, True))

    def relocated(self, data: Data) -> Data:
        if Engine(stream := torch.xpu.current_stream(self._device)).memory != data.engine.memory:
            raise TypeError(f"the function was captured on another queue than the current stream's, {stream}")
        moved = super().relocated(data._replace(owner=data.owner.tensor))
        return data if moved.address == data.address else moved._replace(owner=self._memory_of(moved.owner))

    @staticmethod
    def note_write(tensor: Any) -> None:
        Torch.note_write(tensor.tensor)

    def _empty_strided(self, engine: Any) -> Callable[[Shape, Shape, torch.dtype], Any]:
        return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=self._device)

    def native_allocator(self, engine: Any, desc: Desc, like: type | None) -> Allocator:
        allocate_tensor = super().native_allocator(engine, desc, like)

        def allocate() -> tuple[Any, int, Any]:
            tensor, address, _ = allocate_tensor()
            return tensor, address, self._memory_of(tensor)

        return allocate

    def copy(self, data: Data, to: int, source: int, size: int) -> None:
        data.engine.wait()
        data.engine.library.copy(data, to, source, size)


@lru_cache(1024)
def _scratch_allocator(engine: Engine, size: int) -> Allocator:
    return LIBRARY.native_allocator(engine, bytes_desc(size), _Tensor)


LIBRARY, _xpu_library = Torch(), cache(Xpu)
