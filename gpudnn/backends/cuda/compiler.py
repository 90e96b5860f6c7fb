"""Compiles a kernel with numba-cuda into PTX, and that into machine code. It needs no GPU."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from gpudnn.backends.cuda.engine import architecture, starts_early
from gpudnn.backends.cuda.launcher import FEW_GROUPS
from gpudnn.backends.cuda.target import PtxTarget
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.types import TENSOR_MAP
from gpudnn.kernels.language import Kernel, numba_types
from gpudnn.kernels.language.records import ENTRY

_RESIDENTS = ".minnctapersm"
_AWAIT_EARLIER = "griddepcontrol.wait;"
_ADMIT_NEXT = (
    f"{{.reg .pred few; .reg .b32 groups; mov.u32 groups, %nctaid.x; setp.lt.u32 few, groups, {FEW_GROUPS}; "
    "@few griddepcontrol.launch_dependents;}"
)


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
    bounds = (kernel.group_size, kernel.residents) if kernel.residents else kernel.group_size
    ptx, _ = _numba_cuda().compile_ptx(body, types.void(record), cc=capability, launch_bounds=bounds)
    ptx = ptx.replace(re.findall(r"\.entry\s+([\w$]+)", ptx)[0], ENTRY)
    if starts_early(device):
        if _AWAIT_EARLIER not in ptx:  # a kernel may have found a later place for it
            ptx = re.sub(r"\.entry[^{]*\{", rf"\g<0>\n{_AWAIT_EARLIER}", ptx)
        ptx = ptx.replace(_AWAIT_EARLIER, _AWAIT_EARLIER + _ADMIT_NEXT)
    for position, slot in enumerate(kernel.slots):
        if slot.dtype is TENSOR_MAP:
            ptx = _by_value(ptx, f"{ENTRY}_param_{position}")
    return ptx  # type: ignore[no-any-return]


def _by_value(ptx: str, parameter: str) -> str:
    """Makes a parameter hold its tensor map, so that a graph captures it. Numba can only declare a pointer to one."""
    ptx = re.sub(rf"\.param \.\w64 {parameter}\b", f".param .align 64 .b8 {parameter}[128]", ptx)
    return re.sub(
        rf"ld\.param\.\w64\s+(%\w+), \[{parameter}\];", rf"mov.b64 \1, {parameter}; cvta.param.u64 \1, \1;", ptx
    )


def compile_kernel(kernel: Kernel, device: Device) -> bytes:
    return assemble(compile_ptx(kernel, device), device).cubin


class Assembled(NamedTuple):
    cubin: bytes
    log: str  # the assembler's

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))


def assemble(ptx: str, device: Device) -> Assembled:
    """Machine code, since a driver refuses PTX from any toolkit that is newer than itself.

    A plan can only estimate how many work-groups' registers fit a multiprocessor. Where a tensor-core kernel would
    spill, it gets those of one work-group fewer.
    """
    assembled, residents = _link(ptx, device), re.search(rf"{_RESIDENTS} (\d+)", ptx)
    if assembled.spilled_bytes and "mma" in ptx and residents and (fewer := int(residents[1]) - 1):
        return assemble(ptx.replace(residents[0], f"{_RESIDENTS} {fewer}"), device)
    return assembled


def _link(ptx: str, device: Device) -> Assembled:
    from cuda.bindings import nvjitlink

    kind, code = nvjitlink.InputType.PTX, ptx.encode()
    options = [f"-arch={architecture(device)}", "-Xptxas=-v", "-verbose"]
    # In a whole program, a kernel that names no residents gets too few registers to batch its loads.
    if _RESIDENTS in ptx or "wgmma" in ptx:
        kind, code, options = nvjitlink.InputType.LTOIR, _whole_program(ptx, device), [*options, "-lto"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, kind, code, len(code), "kernel")
        nvjitlink.complete(linker)
        cubin = _read(linker, nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
        return Assembled(cubin, _read(linker, nvjitlink.get_info_log_size, nvjitlink.get_info_log).decode())
    except nvjitlink.nvJitLinkError as error:
        raise RuntimeError(_read(linker, nvjitlink.get_error_log_size, nvjitlink.get_error_log).decode()) from error
    finally:
        nvjitlink.destroy(linker)


def _whole_program(ptx: str, device: Device) -> bytes:
    """The PTX as the inline assembly of a module for link-time optimization.

    Given PTX itself, the linker makes relocatable code. There it drops `setmaxnreg`, and a division becomes a call,
    around which every `wgmma` is serialized.
    """
    from cuda.bindings import nvvm
    from numba.cuda.cudadrv.nvvm import NVVM, add_ir_version

    module, body = ir.Module(), ptx.partition(".address_size 64")[2].replace('"', r"\22")
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", NVVM().data_layout
    add_ir_version(module)
    text, program = f'{module}\nmodule asm "{body}"\n'.encode(), nvvm.create_program()
    try:
        nvvm.add_module_to_program(program, text, len(text), "kernel")
        nvvm.compile_program(program, 2, [f"-arch=compute_{architecture(device)[3:]}", "-gen-lto"])
        return _read(program, nvvm.get_compiled_result_size, nvvm.get_compiled_result)
    finally:
        nvvm.destroy_program(program)


def _read(handle: int, size: Callable[[int], int], copy: Callable[[int, bytearray], None]) -> bytes:
    copy(handle, content := bytearray(size(handle)))
    return bytes(content)
