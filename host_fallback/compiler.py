"""Compiles a kernel with Numba into an object file."""

from __future__ import annotations

from functools import cache
from typing import Any

import llvmlite.binding as llvm
from gpudnn.host_fallback.native import ENTRY, target_machine
from gpudnn.host_fallback.target import HostTarget
from gpudnn.kernels.language import Kernel, numba_types
from llvmlite import ir
from numba.core import codegen, compiler, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from gpudnn.descriptors.device import Device


class _Unoptimized(codegen.AOTCodeLibrary):  # type: ignore[misc]
    """Collects Numba's IR as it is, so that it is optimized only once, and for the processor that we name."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass


@cache
def _context() -> Any:
    numba_types.install(cpu_target.typing_context, cpu_target.target_context)
    return cpu_target.target_context


def compile_kernel(kernel: Kernel, device: Device, machine: llvm.TargetMachine | None = None) -> bytes:
    """An object file that defines `void ENTRY(i64 *arguments, i64 group)`, with eight bytes for each argument."""
    machine = machine or target_machine()
    return machine.emit_object(optimized_module(kernel, device, machine))  # type: ignore[no-any-return]


@global_compiler_lock  # type: ignore[untyped-decorator]
def optimized_module(kernel: Kernel, device: Device, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    context = _context()
    body, record = numba_types.for_numba(kernel, HostTarget(device))
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    library = _Unoptimized(codegen.AOTCPUCodegen("gpudnn"), "kernel")
    compiled = compiler.compile_extra(
        context.typing_context, context, body, (record,), types.none, flags, {}, library=library
    )
    name = compiled.fndesc.llvm_func_name
    library.add_ir_module(_entry(name, context.call_conv.get_function_type(types.none, (record,))))
    library.finalize()

    module = library._final_module
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != ENTRY and not symbol.is_declaration:
            symbol.linkage = "internal"
    _optimize(module, machine)
    return module


def _entry(name: str, signature: ir.FunctionType) -> ir.Module:
    module, word = ir.Module(), ir.IntType(64)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [word.as_pointer(), word]), ENTRY)
    # Without this, LLVM splits 512-bit vectors in two on processors that it deems to prefer 256.
    set.add(entry.attributes, '"min-legal-vector-width"="512"')
    emit, (arguments, group) = ir.IRBuilder(entry.append_basic_block()), entry.args
    result, exception, *parameters, _ = signature.args
    values = [
        emit.load(emit.bitcast(emit.gep(arguments, [word(position)]), kind.as_pointer()))
        for position, kind in enumerate(parameters)
    ]
    unused = [emit.bitcast(emit.alloca(word), kind) for kind in (result, exception)]
    emit.call(ir.Function(module, signature, name), [*unused, *values, group])
    emit.ret_void()
    return module


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Kernels are vectorized and unrolled as they are written, so LLVM is asked for neither."""
    if hasattr(llvm, "PassManagerBuilder"):  # before llvmlite 0.45
        options, passes = llvm.PassManagerBuilder(), llvm.ModulePassManager()
        options.opt_level, options.inlining_threshold, options.disable_unroll_loops = 2, 1000, True
        machine.add_analysis_passes(passes)
        options.populate(passes)
        passes.run(module)
    else:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        pipeline = llvm.create_pass_builder(machine, options)
        pipeline.getModulePassManager().run(module, pipeline)
