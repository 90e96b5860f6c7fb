"""Compiles a kernel with numba-cuda into PTX, and that into machine code. It needs no GPU."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

import numpy as np
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from gpudnn.backends.cuda.engine import architecture
from gpudnn.backends.cuda.target import PtxTarget
from gpudnn.descriptors.device import Device
from gpudnn.kernels.language import Kernel, numba_types
from gpudnn.kernels.language.records import ENTRY


@cache
def _numba_cuda() -> Any:
    borrows = not hasattr(np, "row_stack")  # numba-cuda 0.30 names a function that NumPy 2.5 removed
    if borrows:
        vars(np)["row_stack"] = np.vstack
    try:
        from numba import cuda
        from numba.cuda.descriptor import cuda_target

        cuda_target.target_context.refresh()
    finally:
        if borrows:
            del vars(np)["row_stack"]
    numba_types.install(cuda_target.typing_context, cuda_target.target_context)
    return cuda


@global_compiler_lock  # type: ignore[untyped-decorator]
def compile_ptx(kernel: Kernel, device: Device) -> str:
    body, record = numba_types.for_numba(kernel, PtxTarget(device, kernel.index_bits, kernel.is_split))
    number, suffix = re.findall(r"sm_(\d+)(a?)", architecture(device))[0]
    capability = (*divmod(int(number), 10), *suffix)
    bounds = (kernel.lanes, kernel.residents) if kernel.residents else kernel.lanes
    ptx, _ = _numba_cuda().compile_ptx(body, types.void(record), cc=capability, launch_bounds=bounds)
    return ptx.replace(re.findall(r"\.entry\s+([\w$]+)", ptx)[0], ENTRY)  # type: ignore[no-any-return]


def compile_kernel(kernel: Kernel, device: Device) -> bytes:
    return assemble(compile_ptx(kernel, device), device)


def assemble(ptx: str, device: Device) -> bytes:
    """Machine code, since a driver refuses PTX from any toolkit that is newer than itself."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, [f"-arch={architecture(device)}"])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        raise RuntimeError(log.decode()) from error
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)
