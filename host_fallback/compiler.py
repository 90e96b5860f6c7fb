"""Compiles a kernel with Numba into an object file."""

from __future__ import annotations

import llvmlite.binding as llvm
from gpudnn.host_fallback.native import target_machine
from gpudnn.host_fallback.target import HostTarget
from gpudnn.kernels.language import Kernel, lowering
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from gpudnn.descriptors.device import Device

_WORD = ir.IntType(64)
# Windows commits a stack one page at a time, so LLVM calls this to touch the `rax` bytes of a large frame in order.
_STACK_PROBE = """
module asm ".text; __chkstk: lea 8(%rsp), %r10; mov %r10, %r11; sub %rax, %r11"
module asm "1: sub $4096, %r10; test %r10, (%r10); cmp %r11, %r10; ja 1b; ret"
"""


def compile_kernel(kernel: Kernel, device: Device, machine: llvm.TargetMachine | None = None) -> bytes:
    """An object file that defines `void ENTRY(i64 *arguments, i64 group)`, with eight bytes for each argument."""
    machine = machine or target_machine()
    return machine.emit_object(optimized_module(kernel, device, machine))  # type: ignore[no-any-return]


@global_compiler_lock  # type: ignore[untyped-decorator]
def optimized_module(kernel: Kernel, device: Device, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    body = lowering.lower(kernel, HostTarget(device))

    def unpack(emit: ir.IRBuilder) -> list[ir.Value]:
        # Without this, LLVM splits 512-bit vectors in two on processors that it deems to prefer 256.
        set.add(emit.function.attributes, '"min-legal-vector-width"="512"')
        words, group = emit.function.args
        values = [
            emit.load(emit.bitcast(emit.gep(words, [_WORD(position)]), kind.as_pointer()))
            for position, kind in enumerate(body.parameters[:-1])
        ]
        return [*values, group]

    module = body.with_entry([_WORD.as_pointer(), _WORD], unpack)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    if machine.triple.startswith("x86_64") and "windows" in machine.triple:
        module.link_in(llvm.parse_assembly(_STACK_PROBE))
    _optimize(module, machine)
    return module


def _optimize(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Kernels are vectorized and unrolled as they are written, so LLVM is asked for neither."""
    if lowering.HAS_OLD_PASSES:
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
