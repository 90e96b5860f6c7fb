"""CuPy's arrays."""

from __future__ import annotations

from typing import Any

import cupy

from gpudnn.backends.cuda import engine as cuda
from gpudnn.backends.cuda.driver import Stream
from gpudnn.descriptors.desc import Desc
from gpudnn.runtime.arrays import Library, strided_desc
from gpudnn.runtime.engine import Data, new_data
from gpudnn.runtime.forks import refuse_after_fork


def _wrapped(stream: Stream) -> Any:
    if hasattr(cupy.cuda.Stream, "from_external"):  # since CuPy 14, which warns of the other way
        return cupy.cuda.Stream.from_external(stream)
    return cupy.cuda.ExternalStream(stream.handle)


class Cupy(Library):
    def inspect(self, array: Any) -> Data:
        desc, memory = strided_desc(array.shape, array.strides, array.dtype, array.itemsize), array.data
        return new_data((desc, memory.ptr, array, cuda.engine_of(max(memory.device_id, 0)), self, True))

    def current_stream(self, engine: Any) -> Stream:
        stream = cupy.cuda.get_current_stream(engine.ordinal)
        return Stream(stream.ptr, stream)

    def _memory(self, engine: Any, size: int) -> Any:
        refuse_after_fork("cuda.bindings")
        if cupy.cuda.runtime.getDevice() == engine.ordinal:
            return cupy.cuda.alloc(size)
        with cupy.cuda.Device(engine.ordinal):
            return cupy.cuda.alloc(size)

    def allocate(self, engine: Any, desc: Desc, like: Data | None = None) -> Any:
        dtype = desc.dtype.dtype
        strides = tuple([stride * dtype.itemsize for stride in desc.strides])
        return cupy.ndarray(desc.shape, dtype, self._memory(engine, desc.nbytes), strides)

    def scratch(self, engine: Any, size: int, stream: Stream) -> tuple[int, Any]:
        """An address, and its owner. The memory is free for work on `stream`."""
        if stream.handle == self.current_stream(engine).handle:
            memory = self._memory(engine, size)
        else:
            with cupy.cuda.Device(engine.ordinal), _wrapped(stream):
                memory = cupy.cuda.alloc(size)
        return memory.ptr, memory

    def copy(self, data: Data, to: int, source: int, size: int) -> None:
        cuda.copy(data, to, source, size)


LIBRARY = Cupy()
