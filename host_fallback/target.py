"""The kernel language on a CPU. The SYCL CPU device shares these instructions."""

from __future__ import annotations

from typing import Literal

from llvmlite import ir

from gpudnn.descriptors.types import DataType, f16, f32, s32
from gpudnn.kernels.language import Target, Value
from gpudnn.kernels.language.target import builder


class CpuInstructions(Target):
    def alignment(self, element_bytes: int, width: int) -> int:
        return 1

    def masks(self, dtype: DataType) -> Literal["free", "slow", None]:
        if "avx512bw" in self.device.features:
            return "free"
        return "slow" if "avx2" in self.device.features and dtype.bits >= 32 else None

    def times_power_of_two(self, x: Value, exponent: Value) -> Value | None:
        if "avx512f" not in self.device.features or (x.dtype, x.width) != (f32, 16):
            return None
        operands = [x.ir, exponent.ir, x.ir, ir.IntType(16)(-1), ir.IntType(32)(4)]
        return x.like(self.call("llvm.x86.avx512.mask.scalef.ps.512", x.ir.type, operands))

    def widen_float(self, x: Value) -> Value | None:
        if x.dtype is not f16 or not self._converts_f16():
            return None
        halves = builder().bitcast(x.ir, _halves(x.width))
        return Value(builder().fpext(halves, self.llvm_type(f32, x.width)), f32, x.width)

    def narrow_float(self, x: Value, dtype: DataType) -> Value | None:
        """AVX-512's conversion to bf16 is left out, as it flushes subnormals to zero."""
        if dtype is not f16 or not self._converts_f16():
            return None
        halves = builder().fptrunc(x.ir, _halves(x.width))
        return Value(builder().bitcast(halves, self.llvm_type(f16, x.width)), f16, x.width)

    def dot_bytes(self, total: Value, a: Value, b: Value, signs: tuple[bool, bool]) -> Value | None:
        if signs != (False, True) or not has_vnni(self.device.features) or total.width < 4:
            return None
        operands = [x.spread(total.width).ir for x in (total, a, b)]
        name = f"llvm.x86.avx512.vpdpbusd.{total.width * 32}"
        return Value(self.call(name, total.ir.type, operands), s32, total.width)

    def _converts_f16(self) -> bool:
        return bool({"f16c", "neon"} & self.device.features)


def has_vnni(features: frozenset[str]) -> bool:
    return bool({"avx512vnni", "avxvnni"} & features)


def _halves(width: int) -> ir.Type:
    return ir.HalfType() if width == 1 else ir.VectorType(ir.HalfType(), width)


class HostTarget(CpuInstructions):
    takes_group_id = True

    def group_id(self) -> ir.Value:
        return builder().function.args[-1]

    def lane_id(self) -> ir.Value:
        return ir.IntType(64)(0)
