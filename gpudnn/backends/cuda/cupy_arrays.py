"""CuPy's arrays, and through them those of any other library on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import cupy

from gpudnn.backends.cuda import engine as cuda
from gpudnn.backends.cuda.driver import GraphMemory, Stream
from gpudnn.descriptors.desc import Desc
from gpudnn.runtime.arrays import Allocator, Library, strided_desc
from gpudnn.runtime.engine import Data, new_data
from gpudnn.runtime.forks import refuse_after_fork
from gpudnn.runtime.source import Source


def _wrapped(stream: Stream) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):  # since CuPy 14, which warns of the other way
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.handle)


class Cupy(Library):
    array_class, namespace, keeps_order = cupy.ndarray, cupy, False

    def is_default(self, engine: Any) -> bool:
        return bool(cupy.cuda.runtime.getDevice() == engine.ordinal)

    def inspect(self, array: Any) -> Data:
        desc, memory = strided_desc(array.shape, array.strides, array.dtype, array.itemsize), array.data
        return new_data((desc, memory.ptr, array, cuda.engine_of(max(memory.device_id, 0)), self, True))

    def guard(self, source: Source, at: str, array: Any, data: Data, is_written: bool) -> tuple[str, str]:
        source.require_alike(at, array, "shape", "strides", "dtype")
        memory = source.assign(f"{at}.data")
        source.require_alike(memory, array.data, "device_id")
        return source.assign(f"{memory}.ptr"), at

    def from_dlpack(self, exporter: Any) -> Any:
        return cupy.from_dlpack(exporter)

    def adopt(self, array: Any) -> tuple[Any, Data]:
        """CuPy drops the read-only flag of `__cuda_array_interface__`, and orders no later work with its stream."""
        if hasattr(array, "__dlpack_device__"):
            (view, data), interface = super().adopt(array), {}
            with suppress(Exception):  # it may have none, or none for its element type
                interface = array.__cuda_array_interface__
        else:
            interface = array.__cuda_array_interface__
            view = cupy.asarray(SimpleNamespace(__cuda_array_interface__={**interface, "stream": None}, owner=array))
            data = self.inspect(view)
        if interface and interface["data"][1]:
            data = data._replace(is_writable=False)
        if interface.get("stream") is not None:
            data = data._replace(library=_OnStream(Stream(int(interface["stream"]), array)))
        return view, data

    def current_stream(self, engine: Any) -> Stream:
        stream = cupy.cuda.get_current_stream(engine.ordinal)
        return Stream(stream.ptr, stream)

    def stream_handles(self, engine: Any) -> Callable[[], int]:
        """What returns the handle of `current_stream`."""
        return lambda: self.current_stream(engine).handle

    def _memory(self, engine: Any, size: int) -> Any:
        refuse_after_fork("cuda.bindings")
        if cupy.cuda.runtime.getDevice() == engine.ordinal:
            return cupy.cuda.alloc(size)
        with cupy.cuda.Device(engine.ordinal):
            return cupy.cuda.alloc(size)

    def native_allocator(self, engine: Any, desc: Desc, like: type | None) -> Allocator:
        shape, size, dtype = desc.shape, desc.nbytes, desc.dtype.dtype
        strides = tuple([stride * dtype.itemsize for stride in desc.strides])

        def allocate() -> tuple[Any, int, Any]:
            refuse_after_fork("cuda.bindings")
            if desc.is_c_contiguous and cupy.cuda.runtime.getDevice() == engine.ordinal:
                array = cupy.ndarray(shape, dtype)  # with no strides to check
            else:
                array = cupy.ndarray(shape, dtype, self._memory(engine, size), strides)
            return array, array.data.ptr, array

        return allocate

    def scratch(self, engine: Any, size: int, stream: Stream) -> tuple[int, Any]:
        """An address, and its owner. The memory is free for work on `stream`.

        CuPy's pool knows nothing of graphs, and would lend the memory again while one still uses it.
        """
        if stream.handle:  # the default stream cannot capture
            with engine.current():
                if stream.is_capturing():
                    owned = GraphMemory(engine.context, stream, size)
                    return owned.address, owned
        if stream.handle == LIBRARY.current_stream(engine).handle:
            memory = self._memory(engine, size)
        else:
            with cupy.cuda.Device(engine.ordinal), _wrapped(stream):
                memory = cupy.cuda.alloc(size)
        return memory.ptr, memory

    def temporary(self, engine: Any, size: int) -> Any:
        stream = engine.stream or LIBRARY.current_stream(engine)
        with engine.current():
            if not stream.is_capturing():
                return super().temporary(engine, size)
            address, owner = self.scratch(engine, size, stream)
        memory = cupy.cuda.UnownedMemory(address, size, owner, engine.ordinal)
        return cupy.ndarray((size,), "u1", cupy.cuda.MemoryPointer(memory, 0))

    def copy(self, data: Data, to: int, source: int, size: int) -> None:
        cuda.copy(data, to, source, size)


class _OnStream(Cupy):
    """For an array that names a stream of its own. The engine orders a call with that stream, before and after."""

    def __init__(self, stream: Stream) -> None:
        self.own_stream: Stream = stream

    def current_stream(self, engine: Any) -> Stream:
        return self.own_stream

    def allocator(self, engine: Any, desc: Desc, like: Data | None = None) -> Allocator:
        """The cache of allocators would keep this object alive, and with it the array."""
        return LIBRARY.allocator(engine, desc, like)

    def fresh(self, engine: Any, desc: Desc, like: Data | None = None) -> tuple[Any, Data]:
        return LIBRARY.fresh(engine, desc, like)


LIBRARY = Cupy()
