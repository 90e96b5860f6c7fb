"""Loads object files into this process. It needs llvmlite, but not Numba."""

from __future__ import annotations

from collections.abc import Sequence

import llvmlite.binding as llvm
from gpudnn.host_fallback import symbols
from gpudnn.host_fallback.cpu import feature_flags
from gpudnn.kernels.language.records import ENTRY

from gpudnn.descriptors.errors import DeviceError
from gpudnn.runtime.forks import COMPILING


def processor() -> tuple[str, str]:
    """The name and the features that code is built for."""
    return llvm.get_host_cpu_name(), ",".join("-+"[on] + name for name, on in feature_flags().items())


def target_machine(triple: str | None = None, chip: tuple[str, str] | None = None) -> llvm.TargetMachine:
    """By default, for this process and its `processor`."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple, (name, features) = triple or llvm.get_process_triple(), chip or processor()
    target = llvm.Target.from_triple(triple + "-elf" * ("windows" in triple))  # MCJIT cannot relocate COFF
    return target.create_target_machine(cpu=name, features=features, opt=2, reloc="pic", codemodel="small", jit=True)


class NativeCode:
    """Machine code that stays mapped for as long as this object lives."""

    def __init__(self, source: bytes | str, names: Sequence[str] = (ENTRY,)) -> None:
        """`source` is an object file, or LLVM IR. Every call into LLVM is made here, where no fork can interrupt it."""
        # LLVM would bind such a symbol to whatever this process has loaded, or else to address 0.
        if isinstance(source, bytes) and (outside := symbols.undefined(source)):
            raise DeviceError(f"a kernel must call nothing outside itself, but this one names {sorted(outside)}")
        with COMPILING:
            module = llvm.parse_assembly(source if isinstance(source, str) else "")
            # llvmlite's memory manager maps code and constants together. LLVM's may put them over 2 GiB apart.
            self._jit = llvm.create_mcjit_compiler(module, target_machine(), use_lmm=True)
            if isinstance(source, bytes):
                self._source = source  # LLVM reads it in place
                self._jit.add_object_file(llvm.ObjectFileRef.from_data(source))
            self._jit.finalize_object()
            self._addresses = {name: int(self._jit.get_function_address(name)) for name in names}

    def address(self, name: str = ENTRY) -> int:
        return self._addresses[name]
