"""The C++ beneath dpctl, for what it does not show to Python."""

from __future__ import annotations

import ctypes
from ctypes import PYFUNCTYPE, c_char_p, c_int32, c_size_t, c_void_p, py_object
from functools import cache
from typing import Any

from gpudnn.runtime.dlpack import capsule_pointer

OBJECT_BYTES = 16  # of a `sycl::kernel` or a `sycl::event`: each is one `std::shared_ptr`
_name_of = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))


@cache
def function(name: str, may_block: bool = False) -> Any:
    """The runtime's or dpctl's, by its name on Linux. Only one that may block gives up the GIL."""
    from dpctl.program import _program

    found = (ctypes.CDLL if may_block else ctypes.PyDLL)(_program.__file__)[name]
    found.restype = c_void_p
    return found


def new() -> c_void_p:
    """Room for an object, from `operator new`, so that dpctl can delete it."""
    return c_void_p(function("_Znwm")(c_size_t(OBJECT_BYTES)))


@cache
def exported(module: Any, name: str, result: Any, *arguments: Any) -> Any:
    """A function that one of dpctl's Cython modules offers to other extensions."""
    capsule = module.__pyx_capi__[name]
    return PYFUNCTYPE(result, *arguments)(capsule_pointer(capsule, _name_of(capsule)))


def holders(memory: Any) -> c_int32:
    """The live count of the `std::shared_ptr`s that own this USM. Each of dpnp's pending kernels on it has one."""
    from dpctl.memory import _memory

    shared = exported(_memory, "Memory_GetOpaquePointer", c_void_p, py_object)(memory)
    _, control_block = (c_size_t * 2).from_address(shared)
    return c_int32.from_address(control_block + ctypes.sizeof(c_void_p))  # after the vtable's address
