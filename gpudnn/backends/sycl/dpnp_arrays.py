"""dpnp's arrays, and the `usm_ndarray`s inside them."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import dpctl.memory
import dpctl.utils
import dpnp
import numpy as np
from dpnp.tensor import usm_ndarray

from gpudnn.backends.sycl.engine import engine_of
from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import DataType, f16, f64
from gpudnn.runtime.arrays import Allocator, Library, lowest_address, strided_desc
from gpudnn.runtime.engine import Data, new_data
from gpudnn.runtime.forks import refuse_after_fork
from gpudnn.runtime.source import Source

_POOLED_BYTES = 8 << 10  # from about here on, the CPU driver takes 20 µs to allocate and free


class _Bytes:
    """Shows dpctl a stretch of USM."""

    def __init__(self, queue: Any, address: int, size: int) -> None:
        self.__sycl_usm_array_interface__ = {
            "version": 1,
            "shape": (size,),
            "strides": None,
            "typestr": "|u1",
            "data": (address, True),
            "syclobj": queue,
        }


_default_queue = cache(lambda: dpnp.empty(0).sycl_queue)


class Dpnp(Library):
    def __init__(self, wraps: bool) -> None:
        self._wraps = wraps  # whether results are dpnp arrays, or bare
        self.array_class, self.namespace = (dpnp.ndarray, dpnp) if wraps else (usm_ndarray, None)
        self._last: tuple[Any, Any] = None, None

    def inspect(self, array: Any) -> Data:
        refuse_after_fork("dpctl")
        library, usm = (_BARE, array) if isinstance(array, usm_ndarray) else (LIBRARY, array.get_array())
        desc, memory, queue, (last_queue, engine) = (
            strided_desc(usm.shape, usm.strides, usm.dtype),
            usm.usm_data,
            usm.sycl_queue,
            self._last,
        )
        if queue is not last_queue:  # hashing a queue takes microseconds
            self._last = queue, (engine := engine_of(queue))
        return new_data((desc, usm._pointer, memory, engine, library, usm.flags.writable))

    def guard(self, source: Source, at: str, array: Any, data: Data, is_written: bool) -> tuple[str, str]:
        if self._wraps:
            at, array = source.assign(f"{at}.get_array()"), array.get_array()
        source.require_alike(at, array, "shape", "strides", "dtype")
        queue, memory = source.constant(array.sycl_queue), source.assign(f"{at}.usm_data")
        source.decline_if(f"{at}.sycl_queue is not {queue} and {at}.sycl_queue != {queue}")
        source.decline_if(f"type({memory}) is not {source.constant(type(data.owner))}")
        if is_written:
            source.decline_if(f"not {at}.flags.writable")
        return source.assign(f"{at}._pointer"), memory

    def from_dlpack(self, exporter: Any) -> Any:
        return dpnp.from_dlpack(exporter)

    def is_default(self, engine: Any) -> bool:
        return bool(engine.queue == _default_queue())

    def has_type(self, engine: Any, dtype: DataType) -> bool:
        if dtype in (f16, f64):
            return engine.device.has_f64 if dtype is f64 else engine.queue.sycl_device.has_aspect_fp16  # type: ignore[no-any-return]
        return dtype.is_native

    def native_allocator(self, engine: Any, desc: Desc, like: type | None) -> Allocator:
        """A result is in the same kind of USM as the input.

        A pooled one shares dpctl's ownership of its block. To let go of memory that a Python object owns, dpnp's host
        tasks would take the GIL, and dpnp holds that while oneMKL waits for a host task of its own.
        """
        kind, size, queue = like or dpctl.memory.MemoryUSMDevice, max(desc.nbytes, 8), engine.queue
        is_pooled = like is dpctl.memory.MemoryUSMDevice and size >= _POOLED_BYTES
        shape, strides, wraps = desc.shape, desc.strides or None, self._wraps
        dtype = desc.dtype.dtype.str  # dpnp reads it in half the time of the type itself

        def allocate() -> tuple[Any, int, Any]:
            refuse_after_fork("dpctl")
            try:
                memory = kind((block := engine.pool.take(size)).memory) if is_pooled else kind(size, queue=queue)
            except dpctl.memory.USMAllocationError as error:
                raise MemoryError(f"could not allocate {size} bytes on {engine.hardware}") from error
            usm = usm_ndarray(shape, dtype, strides, memory)
            if is_pooled:
                engine.pool.lend(block, usm)
            return dpnp.ndarray._create_from_usm_ndarray(usm) if wraps else usm, memory._pointer, memory

        return allocate

    def as_bytes(self, array: Any) -> Any:
        data = self.inspect(array)
        usm = usm_ndarray((data.desc.nbytes,), "u1", buffer=data.owner, offset=data.address - data.owner._pointer)
        if not data.is_writable:
            usm.flags.writable = False
        return dpnp.ndarray._create_from_usm_ndarray(usm) if self._wraps else usm

    def copy(self, data: Any, to: int, source: int, size: int) -> None:
        queue, is_upload = data.engine.queue, to == lowest_address(data)
        memory = type(data.owner)(_Bytes(queue, lowest_address(data), size))
        host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(source if is_upload else to))
        data.engine.wait_for(dpctl.utils.SequentialOrderManager[queue].submitted_events)
        memory.copy_from_host(host) if is_upload else memory.copy_to_host(host)


LIBRARY, _BARE = Dpnp(wraps=True), Dpnp(wraps=False)
