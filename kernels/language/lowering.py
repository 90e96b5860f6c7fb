"""From a kernel to one LLVM module with one entry point. The compilers for the host and for SYCL share these steps.

Only they import this module, since it imports Numba.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from gpudnn.kernels.language import numba_types
from gpudnn.kernels.language.records import ENTRY, Kernel
from gpudnn.kernels.language.target import Target
from llvmlite import ir
from numba.core import codegen, compiler, types
from numba.core.registry import cpu_target

HAS_OLD_PASSES = hasattr(llvm, "PassManagerBuilder")  # before llvmlite 0.45


class Unoptimized:
    """Makes one of Numba's code libraries collect IR as it is, so that it is optimized once, and for our target."""

    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass


class _Library(Unoptimized, codegen.AOTCodeLibrary):  # type: ignore[misc]
    def add_ir_module(self, module: ir.Module) -> None:
        for function in module.functions:
            if not function.is_declaration:  # llvmlite's own `add` takes no string attributes
                set.add(function.attributes, '"no-builtins"')  # or LLVM turns loops into calls of memset and memcpy
        super().add_ir_module(module)


class Body(NamedTuple):
    """A kernel's body as Numba compiled it: a function of some result pointers, and then of `parameters`."""

    library: Any
    name: str
    signature: ir.FunctionType
    parameters: Sequence[ir.Type]
    convention: str = ""

    @classmethod
    def of(cls, compiled: Any, convention: str = "") -> Body:
        """`compiled` is one of Numba's compile results."""
        context, record = compiled.target_context, compiled.signature.args
        signature = context.call_conv.get_function_type(types.none, record)
        parameters = context.get_arg_packer(record).argument_types
        return cls(compiled.library, compiled.fndesc.llvm_func_name, signature, parameters, convention)

    def with_entry(
        self, parameters: Sequence[ir.Type], unpack: Callable[[ir.IRBuilder], Sequence[ir.Value]]
    ) -> llvm.ModuleRef:
        """A module that exports only `void ENTRY(parameters)`. In it, `unpack` makes the arguments of the body."""
        module = ir.Module()
        emit = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), ENTRY).append_basic_block())
        body = ir.Function(module, self.signature, self.name)
        body.calling_convention = self.convention
        unused = [emit.alloca(kind.pointee) for kind in self.signature.args[: -len(self.parameters)]]
        emit.call(body, [*unused, *unpack(emit)])
        emit.ret_void()
        self.library.add_ir_module(module)
        self.library.finalize()
        linked = self.library._final_module
        for symbol in (*linked.functions, *linked.global_variables):
            if symbol.name != ENTRY and not symbol.is_declaration:
                symbol.linkage = "internal"
        return linked


@cache
def _context() -> Any:
    numba_types.install(cpu_target.typing_context, cpu_target.target_context)
    return cpu_target.target_context


def lower(kernel: Kernel, target: Target) -> Body:
    """Numba's CPU target compiles the kernel's loops and branches, which name no processor."""
    context, flags = _context(), compiler.Flags()
    body, record = numba_types.for_numba(kernel, target)
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.error_model = "numpy"
    library = _Library(codegen.AOTCPUCodegen("gpudnn"), "kernel")
    return Body.of(
        compiler.compile_extra(context.typing_context, context, body, (record,), types.none, flags, {}, library=library)
    )
