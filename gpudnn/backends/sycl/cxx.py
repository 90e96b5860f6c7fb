"""The SYCL runtime's C++ functions, by their names on Linux, for what dpctl does not wrap."""

from __future__ import annotations

import ctypes
from ctypes import c_size_t, c_void_p
from functools import cache
from typing import Any

OBJECT_BYTES = 16  # of a `sycl::kernel` or a `sycl::event`: each is one `std::shared_ptr`


@cache
def function(name: str, may_block: bool = False) -> Any:
    """One of the runtime's, or of dpctl's C interface to it. Only one that may block gives up the GIL."""
    from dpctl.program import _program

    found = (ctypes.CDLL if may_block else ctypes.PyDLL)(_program.__file__)[name]
    found.restype = c_void_p
    return found


def new() -> c_void_p:
    """Room for an object, from `operator new`, so that dpctl can delete it."""
    return c_void_p(function("_Znwm")(c_size_t(OBJECT_BYTES)))
