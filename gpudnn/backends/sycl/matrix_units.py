"""Asks a device whether it has XMX. dpctl has no such query, so this calls two methods of `sycl::device`."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

_HAS, _EXT_INTEL_MATRIX = "_ZNK4sycl3_V16device3hasENS0_6aspectE", 53
_HAS_EXTENSION = "_ZNK4sycl3_V16device13has_extensionENS0_6detail11string_viewE"
_EXTENSION = b"cl_intel_subgroup_matrix_multiply_accumulate"


def has_matrix_units(device: Any) -> bool:
    """SYCL's aspect covers Level Zero too, but needs a recent driver. OpenCL's extension is older."""
    runtime = ctypes.CDLL(sys.modules[type(device).__module__].__file__)  # which links the SYCL runtime

    def ask(method: str, *arguments: Any) -> bool:
        if not hasattr(runtime, method):  # Windows spells its symbols otherwise
            return False
        function = runtime[method]
        function.restype = ctypes.c_bool
        return bool(function(ctypes.c_void_p(device.addressof_ref()), *arguments))

    return ask(_HAS, _EXT_INTEL_MATRIX) or ask(_HAS_EXTENSION, _EXTENSION, ctypes.c_size_t(len(_EXTENSION)))
