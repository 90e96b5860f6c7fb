"""NumPy's arrays, and those of ml_dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpudnn.descriptors.desc import Desc
from gpudnn.descriptors.types import DataType, as_type
from gpudnn.engines.arrays import Library, strided_desc
from gpudnn.engines.base import Data, Engine
from gpudnn.engines.pool import Block, Lease, Pool

_POOLED_BYTES = 64 << 10  # below this, malloc reuses memory by itself


def _allocate(size: int) -> Block:
    memory = np.empty(size + 64, np.uint8)
    return Block(size, -(-memory.ctypes.data // 64) * 64, memory)


POOL = Pool(_allocate)


class _NumpyLease(Lease):
    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.block.size,), "typestr": "|u1", "data": (self.block.address, False)}


def is_irregular(array: np.ndarray[Any, Any]) -> bool:
    """Whether no `Desc` fits: swapped bytes, extended precision, or strides that split an element."""
    dtype = array.dtype
    return not dtype.isnative or dtype.char == "g" or any(stride % dtype.itemsize for stride in array.strides)


def regular(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A copy that a `Desc` fits."""
    return np.array(array, np.float64 if array.dtype.char == "g" else as_type(array.dtype).dtype)


class Numpy(Library):
    def __init__(self) -> None:
        self._engine: Engine | None = None

    def inspect(self, array: np.ndarray[Any, Any]) -> Data:
        self._engine = engine = self._engine or Engine("host")
        dtype, flags = array.dtype, array.flags
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError("a masked array's mask would be ignored; pass array.filled(value)")
        is_writable = flags.writeable
        if dtype.itemsize and (not (flags.forc and dtype.isnative) or dtype.char == "g") and is_irregular(array):
            array, is_writable = regular(array), False
        desc = strided_desc(array.shape, array.strides, array.dtype, array.itemsize)
        return Data(desc, array.ctypes.data, array, engine, self, is_writable)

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
