"""Compiles a kernel with numba-dpex into SPIR-V."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any, ClassVar
from unittest import mock

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock

from gpudnn.backends.sycl import dpex_adapter
from gpudnn.backends.sycl.engine import BUNDLE_WORDS, ENTRY, missing_compiler
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import CannotCompile
from gpudnn.descriptors.types import INDEX, u64
from gpudnn.host_fallback.target import CpuInstructions
from gpudnn.kernels.language import Kernel, Target, Value, alike, numba_types
from gpudnn.kernels.language.target import Space
from gpudnn.kernels.language.value import compare

_UINT, _WORD = ir.IntType(32), ir.IntType(64)
_BUNDLE = ir.VectorType(_WORD, BUNDLE_WORDS)
_CPU_OPTIONS = (
    "--spirv-allow-unknown-intrinsics=llvm.x86.,llvm.masked.,llvm.prefetch.",
    "--spirv-ext=+SPV_INTEL_inline_assembly",
)


class SpirvTarget(Target):
    """NdItem's own getters crash Intel's GPU compiler of 2022, so this calls the OpenCL builtins."""

    address_spaces: ClassVar[dict[Space, int]] = {"global": 1, "shared": 3, "private": 0}

    def _builtin(self, name: str, returns: ir.Type, operands: Sequence[int], *attributes: str) -> ir.Value:
        call = self.call(name, returns, [_UINT(x) for x in operands])
        call.cconv = call.callee.calling_convention = "spir_func"
        for attribute in ("nounwind", *attributes):
            call.callee.attributes.add(attribute)
        return call

    def _position(self, name: str) -> ir.Value:
        return Value(self._builtin(name, ir.IntType(64), [0], "readnone"), u64).cast(INDEX).ir

    def group_id(self) -> ir.Value:
        return self._position("_Z12get_group_idj")

    def lane_id(self) -> ir.Value:
        return self._position("_Z12get_local_idj")

    def barrier(self) -> None:
        work_group, local_memory = 2, 0x110
        scopes = [work_group, work_group, local_memory]
        self._builtin("_Z22__spirv_ControlBarrierjjj", ir.VoidType(), scopes, "convergent", "noduplicate")

    def compare(self, symbol: str, a: Any, b: Any) -> Value | None:
        """Intel's GPU compiler turns any clamp to [0, 1] into a saturation, which takes NaN to 0.

        It finds none where the comparison is with the float next to 1.
        """
        if not self.device.is_gpu or symbol in ("==", "!=") or _is_one(a) == _is_one(b):
            return None
        x, symbol = (a, symbol) if _is_one(b) else (b, symbol.translate(str.maketrans("<>", "><")))
        if not x.dtype.is_float:
            return None
        step, x = 2.0**-x.dtype.mantissa, alike(a, b)[x is b]
        neighbours = {
            ">": (">=", 1 + step),
            "<=": ("<", 1 + step),
            "<": ("<=", 1 - step / 2),
            ">=": (">", 1 - step / 2),
        }
        return compare(neighbours[symbol][0], x, neighbours[symbol][1])


def _is_one(x: Any) -> bool:
    if not isinstance(x, Value):
        return bool(x == 1)
    return isinstance(x.ir, ir.Constant) and bool(x.ir == x.filled(1).ir)


class SpirvCpuTarget(CpuInstructions, SpirvTarget):
    """The CPU device hands x86 intrinsics and inline assembly on to its own LLVM."""


class _BundledRecord(numba_types.RecordModel):
    """A kernel takes its allocations, then a word for every slot in a few vectors. A pointer's is a byte offset.

    dpctl spends over a microsecond on each argument, and an allocation is all that it can pass of a view.
    """

    def _pointers(self) -> list[int]:
        return [position for position, slot in enumerate(self.fe_type.slots) if slot.space]

    def get_argument_type(self) -> tuple[Any, ...]:
        kinds = self.be_type.elements
        return (*(kinds[i] for i in self._pointers()), *[_BUNDLE] * -(-len(kinds) // BUNDLE_WORDS))

    def from_argument(self, emit: ir.IRBuilder, arguments: Sequence[Any]) -> ir.Value:
        bases, fields = dict(zip(self._pointers(), arguments, strict=False)), []
        for position, kind in enumerate(self.be_type.elements):
            bundle, lane = divmod(position, BUNDLE_WORDS)
            word = emit.extract_element(arguments[len(bases) + bundle], _UINT(lane))
            if position in bases:
                start = emit.bitcast(bases[position], ir.IntType(8).as_pointer(kind.addrspace))
                fields.append(emit.bitcast(emit.gep(start, [word]), kind))
            else:
                fields.append(emit.bitcast(emit.trunc(word, _integer_like(kind)), kind))
        return super().from_argument(emit, fields)

    def as_argument(self, emit: ir.IRBuilder, record: ir.Value) -> tuple[Any, ...]:
        """numba-dpex's wrapper hands the record on to the kernel's body, which is then inlined."""
        fields = [emit.extract_value(record, position) for position in range(len(self.be_type.elements))]
        bundles = [_BUNDLE(None)] * -(-len(fields) // BUNDLE_WORDS)
        for position, field in enumerate(fields):
            if position not in self._pointers():
                bundle, lane = divmod(position, BUNDLE_WORDS)
                word = emit.zext(emit.bitcast(field, _integer_like(field.type)), _WORD)
                bundles[bundle] = emit.insert_element(bundles[bundle], word, _UINT(lane))
        return (*(fields[i] for i in self._pointers()), *bundles)


def _integer_like(kind: ir.Type) -> ir.Type:
    return _UINT if kind in (_UINT, ir.FloatType()) else _WORD


@cache
def _dpex() -> Any:
    if reason := missing_compiler():
        raise CannotCompile(reason)
    dpex = dpex_adapter.load()
    numba_types.install(dpex.target.typing_context, dpex.target.target_context)
    dpex.target.target_context.data_model_manager.register(numba_types.Record, _BundledRecord)
    return dpex


def _simplify(library: Any) -> None:
    """Leave real optimization to the driver. LLVM's would bring in odd widths and intrinsics that SPIR-V lacks."""
    module = library.final_module
    for variable in module.global_variables:
        variable.linkage = "internal"  # Numba's unused environment, which spirv-val rejects
    for function in module.functions:
        if function.name.endswith("dpex_kernel"):
            function.name = ENTRY
    passes = llvm.ModulePassManager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_gvn_pass()
    passes.add_sccp_pass()
    passes.add_aggressive_dead_code_elimination_pass()
    passes.add_global_dce_pass()
    passes.run(module)


@global_compiler_lock  # type: ignore[untyped-decorator]
def compile_kernel(kernel: Kernel, device: Device) -> bytes:
    dpex, is_vectorized = _dpex(), not device.is_gpu and kernel.lanes == 1
    target = (SpirvCpuTarget if is_vectorized else SpirvTarget)(device, kernel.index_bits)
    body, record = numba_types.for_numba(kernel, target)
    options = ["--spirv-max-version=1.2", *(_CPU_OPTIONS if is_vectorized else ())]
    dpex.target.target_context.extra_compile_options[dpex.generator.LLVM_SPIRV_ARGS] = options
    with mock.patch.object(dpex.library, "_optimize_final_module", _simplify):
        compiled = dpex.kernel(body).get_compile_result(types.void(record))
    return compiled.kernel_device_ir_module.kernel_bitcode  # type: ignore[no-any-return]
