"""NumPy's arrays, and those of ml_dtypes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.types import DataType, as_type, u8
from gpudnn.runtime.arrays import Allocator, Library, refuse_masks, strided_desc
from gpudnn.runtime.engine import Data, Engine, new_data
from gpudnn.runtime.pool import Allocation, Lease, Pool
from gpudnn.runtime.source import Source

POOLED_BYTES = 64 << 10  # below this, malloc reuses memory by itself


# `array.ctypes.data` takes as long as half of a small call. NumPy's ABI puts the address first in an array's struct.
_word_at, _ADDRESS_FIELD = ctypes.c_size_t.from_address, object.__basicsize__


def aligned_bytes(size: int) -> tuple[int, np.ndarray[Any, Any]]:
    """An address, and its owner."""
    memory = np.empty(size + 64, np.uint8)
    return _word_at(id(memory) + _ADDRESS_FIELD).value + 63 & -64, memory


POOL = Pool(lambda size: Allocation(size, *aligned_bytes(size)))


@lru_cache(1024)
def _lease_type(size: int) -> Any:
    """A ctypes array has the buffer protocol, which NumPy reads in an eighth of the time of `__array_interface__`."""
    return type("PooledBytes", (Lease, ctypes.Array), {"_type_": ctypes.c_uint8, "_length_": size, "pool": POOL})


@lru_cache(4096)
def _desc(shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Desc | None:
    """None where no `Desc` fits: swapped bytes, extended precision, or strides that split an element."""
    if dtype.char == "g" or not dtype.isnative or any(stride % (dtype.itemsize or 1) for stride in strides):
        return None
    return strided_desc(shape, strides, dtype, dtype.itemsize)


class Numpy(Library):
    array_class, namespace = np.ndarray, np

    @cached_property
    def _engine(self) -> Engine:
        return Engine("host")

    @contextmanager
    def running_on(self, engine: Engine) -> Iterator[None]:
        """Functions use this host engine meanwhile, in every thread."""
        usual, self._engine = self._engine, engine
        try:
            yield
        finally:
            self._engine = usual

    def inspect(self, array: np.ndarray[Any, Any]) -> Data:
        if type(array) is not np.ndarray:
            refuse_masks(array)
        desc = _desc(array.shape, array.strides, array.dtype)
        if desc is None:
            copy = np.array(array, np.float64 if array.dtype.char == "g" else as_type(array.dtype).dtype)
            return self.inspect(copy)._replace(is_writable=False)
        return new_data(
            (desc, _word_at(id(array) + _ADDRESS_FIELD).value, array, self._engine, self, array.flags.writeable)
        )

    def guard(self, source: Source, at: str, array: Any, data: Data, is_written: bool) -> tuple[str, str]:
        if data.owner is not array:
            return super().guard(source, at, array, data, is_written)
        c = source.constant
        source.require_alike(at, array, "shape", "strides")
        source.decline_if(f"{at}.dtype is not {c(array.dtype)} and {at}.dtype != {c(array.dtype)}")
        source.decline_if(f"{c(self)}._engine is not {c(data.engine)}")
        if is_written:
            source.decline_if(f"not {at}.flags.writeable")
        return source.assign(f"{c(_word_at)}(id({at}) + {_ADDRESS_FIELD}).value"), at

    def from_dlpack(self, exporter: Any) -> Any:
        return np.from_dlpack(exporter)

    def has_type(self, engine: Engine, dtype: DataType) -> bool:
        return True

    def native_allocator(self, engine: Engine, desc: Desc, like: type | None) -> Allocator:
        shape, size, dtype, is_c_contiguous = desc.shape, desc.nbytes, desc.dtype.dtype, desc.is_c_contiguous
        strides = [stride * dtype.itemsize for stride in desc.strides]
        lease_type: Any = _lease_type(size) if like and size >= POOLED_BYTES else None

        def small() -> tuple[Any, int, Any]:
            array: Any = np.empty(shape, dtype) if is_c_contiguous else np.ndarray(shape, dtype, None, 0, strides)
            return array, _word_at(id(array) + _ADDRESS_FIELD).value, array

        def pooled() -> tuple[Any, int, Any]:
            allocation = POOL.take(size)
            lease = lease_type.from_address(allocation.address)
            lease.allocation = allocation
            array: Any = np.ndarray(shape, dtype, lease, 0, strides)
            return array, allocation.address, array

        def aligned() -> tuple[Any, int, Any]:
            address, memory = aligned_bytes(size)
            array: Any = np.ndarray(
                shape, dtype, memory, address - _word_at(id(memory) + _ADDRESS_FIELD).value, strides
            )
            return array, address, array

        if size < POOLED_BYTES:
            is_raw = (
                desc.rank == 1 and desc.dtype is u8 and size >= 2048
            )  # as packed weights are, which want whole lines
            return small if desc.is_dense and not is_raw else aligned
        return pooled if like else aligned


LIBRARY = Numpy()
