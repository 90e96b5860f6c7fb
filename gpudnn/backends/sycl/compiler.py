"""Compiles a kernel into SPIR-V: with numba-dpex where it installs, and else with plain Numba and its translator."""

from __future__ import annotations

import re
import subprocess
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from gpudnn.backends.sycl import dpex_adapter
from gpudnn.backends.sycl.engine import missing_compiler
from gpudnn.backends.sycl.launches import BUNDLE_WORDS, takes_a_table, takes_allocations
from gpudnn.descriptors.device import Device
from gpudnn.descriptors.errors import CannotCompile
from gpudnn.descriptors.types import INDEX, f32, u64
from gpudnn.host_fallback.target import CpuInstructions
from gpudnn.kernels.language import Kernel, Target, Value, alike, lowering
from gpudnn.kernels.language.target import Space, builder
from gpudnn.kernels.language.value import compare

_UINT, _WORD = ir.IntType(32), ir.IntType(64)
_BUNDLE = ir.VectorType(_WORD, BUNDLE_WORDS)
_TRIPLE = "spir64-unknown-unknown"
_LAYOUT = "e-i64:64-v16:16-v24:32-v32:32-v48:64-v96:128-v192:256-v256:256-v512:512-v1024:1024"
_HIDDEN = "hidden."  # in place of "llvm."
_INLINER_HINTS = re.compile(r"^.*@llvm\.(lifetime|experimental\.noalias)\..*$", re.MULTILINE)
_GPU_OPTIONS = ("--spirv-ext=+SPV_INTEL_subgroups",)
_CPU_OPTIONS = (
    "--spirv-allow-unknown-intrinsics=llvm.x86.,llvm.masked.,llvm.prefetch.",
    "--spirv-ext=+SPV_INTEL_inline_assembly,+SPV_INTEL_vector_compute",  # the second allows over 16 lanes
)


class SpirvTarget(Target):
    """NdItem's own getters crash Intel's GPU compiler of 2022, so this calls the OpenCL builtins."""

    address_spaces: ClassVar[dict[Space, int]] = {"global": 1, "shared": 3, "private": 0}

    def call(self, name: str, returns: ir.Type, operands: Sequence[ir.Value]) -> ir.Value:
        """A new LLVM would give an intrinsic attributes and operands that the translator's LLVM 19 cannot read."""
        return super().call(name if lowering.HAS_OLD_PASSES else name.replace("llvm.", _HIDDEN, 1), returns, operands)

    def builtin(self, name: str, returns: ir.Type, operands: Sequence[Any], *attributes: str) -> ir.Value:
        call = self.call(name, returns, [_UINT(x) if isinstance(x, int) else x for x in operands])
        call.cconv = call.callee.calling_convention = "spir_func"
        for attribute in ("nounwind", *attributes):
            call.callee.attributes.add(attribute)
        return call

    def _position(self, name: str) -> ir.Value:
        return Value(self.builtin(name, ir.IntType(64), [0], "readnone"), u64).cast(INDEX).ir

    def group_id(self) -> ir.Value:
        return self._position("_Z12get_group_idj")

    def work_item_id(self) -> ir.Value:
        return self._position("_Z12get_local_idj")

    def barrier(self) -> None:
        work_group, local_memory = 2, 0x110
        scopes = [work_group, work_group, local_memory]
        self.builtin("_Z22__spirv_ControlBarrierjjj", ir.VoidType(), scopes, "convergent", "noduplicate")

    def exchange(self, word: ir.Value, distance: int) -> ir.Value:
        return self.builtin("_Z27intel_sub_group_shuffle_xorjj", _UINT, [word, distance], "convergent")

    def quick_exp2(self, x: Value) -> Value | None:
        """A GPU has an instruction for it."""
        is_native = self.device.is_gpu and (x.dtype, x.width) == (f32, 1)
        return x.like(self.builtin("_Z4exp2f", x.ir.type, [x.ir], "readnone")) if is_native else None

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

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value | None:
        """The intrinsic's types have changed between the translator's LLVM and the driver's."""
        if "avx512bf16" not in self.device.features:
            return None
        operands = [x.spread(total.width).ir for x in (total, a, b)]
        signature = ir.FunctionType(total.ir.type, [x.type for x in operands])
        return total.like(builder().asm(signature, "vdpbf16ps $3, $2, $0", "=v,0,v,v", operands, side_effect=False))


def _with_entry(body: lowering.Body, kernel: Kernel, device: Device) -> llvm.ModuleRef:
    """The entry point takes the arguments that `launches.py` describes."""
    has_table, sub_group = takes_a_table(kernel, device), kernel.sub_group
    pointers = [kind for kind in body.parameters if kind.is_pointer and takes_allocations(device)]
    words = [_WORD.as_pointer(1)] if has_table else [_BUNDLE] * -(-len(body.parameters) // BUNDLE_WORDS)

    def unpack(emit: ir.IRBuilder) -> list[ir.Value]:
        emit.function.calling_convention = "spir_kernel"
        if sub_group:
            emit.function.set_metadata("intel_reqd_sub_group_size", emit.module.add_metadata([_UINT(sub_group)]))
        allocations, sources, values = iter(emit.function.args), emit.function.args[len(pointers) :], []
        for position, kind in enumerate(body.parameters):
            if has_table:
                word = emit.load(emit.gep(sources[0], [_WORD(position)]))
            else:
                word = emit.extract_element(sources[position // BUNDLE_WORDS], _UINT(position % BUNDLE_WORDS))
            if kind.is_pointer and not pointers:
                values.append(emit.inttoptr(word, kind))
            elif kind.is_pointer:
                start = emit.bitcast(next(allocations), ir.IntType(8).as_pointer(kind.addrspace))
                values.append(emit.bitcast(emit.gep(start, [word]), kind))
            else:
                values.append(emit.bitcast(emit.trunc(word, _UINT if kind in (_UINT, ir.FloatType()) else _WORD), kind))
        return values

    module = body.with_entry([*pointers, *words], unpack)
    module.triple, module.data_layout = _TRIPLE, _LAYOUT
    return module


def _simplify(module: llvm.ModuleRef) -> None:
    """Leave real optimization to the driver. LLVM's would bring in odd widths and intrinsics that SPIR-V lacks."""
    passes = llvm.ModulePassManager()
    passes.add_sroa_pass()  # before inlining too, or a record survives: the translator mistypes a pointer in a struct
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    if lowering.HAS_OLD_PASSES:
        passes.add_gvn_pass()
        passes.add_sccp_pass()
        passes.add_aggressive_dead_code_elimination_pass()
        passes.add_global_dce_pass()
        passes.run(module)
    else:
        passes.add_sccp_pass()
        passes.add_aggressive_dce_pass()
        passes.add_global_dead_code_eliminate_pass()
        machine = llvm.Target.from_default_triple().create_target_machine()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def _translate(module: llvm.ModuleRef, options: Sequence[str]) -> bytes:
    """The translator reads only bitcode, and only what LLVM 19 knew."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the package warns about its own syntax
        from dpcpp_llvm_spirv import get_llvm_spirv_path

    module = llvm.parse_assembly(_INLINER_HINTS.sub("", str(module)))
    for function in module.functions:
        function.name = function.name.replace(_HIDDEN, "llvm.")
    command = [get_llvm_spirv_path(), "--spirv-max-version=1.2", *options, "-o", "-", "-"]
    done = subprocess.run(command, input=module.as_bitcode(), capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return bytes(done.stdout)


@global_compiler_lock  # type: ignore[untyped-decorator]
def compile_kernel(kernel: Kernel, device: Device) -> bytes:
    if reason := missing_compiler():
        raise CannotCompile(reason)
    is_vectorized = not device.is_gpu and kernel.group_size == 1
    target = (SpirvCpuTarget if is_vectorized else SpirvTarget)(device, kernel.index_bits, kernel.is_split)
    body = (dpex_adapter if dpex_adapter.is_usable() else lowering).lower(kernel, target)
    module = _with_entry(body, kernel, device)
    _simplify(module)
    return _translate(module, _CPU_OPTIONS if is_vectorized else _GPU_OPTIONS)
