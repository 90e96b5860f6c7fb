"""What gpudnn reads of DLPack itself. The array libraries do the importing."""

from __future__ import annotations

import ctypes
from typing import Any

CPU, CUDA, CUDA_HOST, CUDA_MANAGED, ONEAPI = 1, 2, 3, 13, 14
_VERSIONED, _FLAGS_OFFSET, _READ_ONLY, _COPIED = b"dltensor_versioned", 24, 1, 2
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_type(array: Any) -> int | None:
    return int(array.__dlpack_device__()[0]) if hasattr(array, "__dlpack_device__") else None


class Export:
    """Stands between an array and `from_dlpack`, to see the flags that an importer may drop."""

    def __init__(self, array: Any) -> None:
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__
        self.is_writable = True  # a write to a copy would be lost

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._array.__dlpack__(**options)
        if _is_named(capsule, _VERSIONED):
            flags = ctypes.c_uint64.from_address(capsule_pointer(capsule, _VERSIONED) + _FLAGS_OFFSET).value
            self.is_writable = not flags & (_READ_ONLY | _COPIED)
        return capsule
