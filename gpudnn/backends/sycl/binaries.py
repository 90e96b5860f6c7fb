"""Keeps the CPU driver's machine code in the kernel cache. It would otherwise compile each kernel in every process.

Intel's GPU driver has a cache of its own. dpctl builds only from SPIR-V and source, so this goes through OpenCL.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_void_p, sizeof
from functools import cache
from typing import Any

from gpudnn.backends.sycl import cxx
from gpudnn.host_fallback import native
from gpudnn.kernels.language.records import ENTRY
from gpudnn.runtime import cache as kernel_cache

_KERNEL_PROGRAM, _PROGRAM_BINARY_SIZES, _PROGRAM_BINARIES = 0x1194, 0x1165, 0x1166  # OpenCL's queries
_MAKE_KERNEL = "_ZN4sycl3_V16kernelC1EP10_cl_kernelRKNS0_7contextE"


def load(queue: Any, code: bytes, options: str, build: Callable[[], Any]) -> Any:
    """The `dpctl.SyclKernel` that `build` makes of this SPIR-V with these options."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith("CL_CONFIG_"))
    target = queue.sycl_device.driver_version, native.processor(), settings, options
    key = f"binary; {target}; {hashlib.sha256(code).hexdigest()}"
    kernel = (binary := kernel_cache.read(key)) and _from_binary(queue, binary, options)
    if not kernel:
        kernel_cache.write(key, _binary_of(kernel := build()))
    return kernel


@cache
def _opencl() -> Any:
    return ctypes.CDLL("libOpenCL.so.1")


def _pointer(library: Any, name: str, *arguments: Any) -> Any:
    function = library[name]
    function.restype = c_void_p
    return c_void_p(function(*arguments))


def _handle(kind: str, thing: Any) -> Any:
    """A new reference to the OpenCL object behind one of dpctl's."""
    return c_void_p(cxx.function(f"_ZNK4sycl3_V1{len(kind)}{kind}9getNativeEv")(c_void_p(thing.addressof_ref())))


def _binary_of(kernel: Any) -> bytes:
    """dpctl builds a program for one device, so it has one binary."""
    opencl, handle = _opencl(), _handle("kernel", kernel)

    def ask(query: Any, owner: Any, name: int, answer: Any) -> Any:
        query(owner, name, c_size_t(sizeof(answer)), byref(answer), None)
        return answer

    program = ask(opencl.clGetKernelInfo, handle, _KERNEL_PROGRAM, c_void_p())
    binary = ctypes.create_string_buffer(ask(opencl.clGetProgramInfo, program, _PROGRAM_BINARY_SIZES, c_size_t()).value)
    ask(opencl.clGetProgramInfo, program, _PROGRAM_BINARIES, c_void_p(ctypes.addressof(binary)))
    opencl.clReleaseKernel(handle)
    return binary.raw


def _from_binary(queue: Any, binary: bytes, options: str) -> Any:
    """None if the driver refuses it. Each of OpenCL's calls fails in turn then, so only the last is checked."""
    from dpctl.program import _program

    opencl, wrap = _opencl(), cxx.exported(_program, "SyclKernel_Make", ctypes.py_object, c_void_p, c_char_p)
    context, device = _handle("context", queue.sycl_context), _handle("device", queue.sycl_device)
    sources = byref(c_size_t(len(binary))), byref(c_char_p(binary))
    program = _pointer(opencl, "clCreateProgramWithBinary", context, 1, byref(device), *sources, None, None)
    opencl.clBuildProgram(program, 1, byref(device), options.encode(), None, None)
    handle, kernel = _pointer(opencl, "clCreateKernel", program, ENTRY.encode(), None), None
    if handle:
        made = cxx.new()
        cxx.function(_MAKE_KERNEL)(made, handle, c_void_p(queue.sycl_context.addressof_ref()))
        kernel = wrap(made, ENTRY.encode())
        cxx.function("DPCTLKernel_Delete")(made)
        opencl.clReleaseKernel(handle)
    opencl.clReleaseProgram(program)
    opencl.clReleaseDevice(device)
    opencl.clReleaseContext(context)
    return kernel
