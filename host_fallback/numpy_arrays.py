"""NumPy's arrays, and those of ml_dtypes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc, Shape
from gpudnn.descriptors.types import DataType, as_type
from gpudnn.runtime.arrays import Library, refuse_masks, strided_desc
from gpudnn.runtime.engine import Data, Engine, new_data
from gpudnn.runtime.pool import Allocation, Lease, Pool

_POOLED_BYTES = 64 << 10  # below this, malloc reuses memory by itself


def _allocate(size: int) -> Allocation:
    memory = np.empty(size + 64, np.uint8)
    return Allocation(size, -(-memory.ctypes.data // 64) * 64, memory)


POOL = Pool(_allocate)


class _NumpyLease(Lease):
    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {
            "version": 3,
            "shape": (self.allocation.size,),
            "typestr": "|u1",
            "data": (self.allocation.address, False),
        }


@lru_cache(4096)
def _desc(shape: Shape, strides: Shape, dtype: np.dtype[Any]) -> Desc | None:
    """None where no `Desc` fits: swapped bytes, extended precision, or strides that split an element."""
    if dtype.char == "g" or not dtype.isnative or any(stride % (dtype.itemsize or 1) for stride in strides):
        return None
    return strided_desc(shape, strides, dtype, dtype.itemsize)


# `array.ctypes.data` takes a tenth of a small call. NumPy's ABI puts the address first in an array's struct.
_word_at, _ADDRESS_FIELD = ctypes.c_size_t.from_address, object.__basicsize__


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

    def from_dlpack(self, exporter: Any) -> Any:
        return np.from_dlpack(exporter)

    def has_type(self, engine: Engine, dtype: DataType) -> bool:
        return True

    def allocate(self, engine: Engine, desc: Desc, like: Data | None = None) -> Any:
        size, dtype = desc.nbytes, desc.dtype.dtype
        if size < _POOLED_BYTES and desc.is_c_contiguous:
            return np.empty(desc.shape, dtype)
        if like and size >= _POOLED_BYTES:
            memory, offset = np.asarray(_NumpyLease(POOL, size)), 0
        else:
            _, address, memory = _allocate(size)
            offset = address - memory.ctypes.data
        return np.ndarray(desc.shape, dtype, memory, offset, [stride * dtype.itemsize for stride in desc.strides])


LIBRARY = Numpy()
