"""The kernel language on a CPU. The SYCL CPU device shares these instructions."""

from __future__ import annotations

from functools import partial
from typing import Any, cast

from gpudnn.host_fallback import baseline
from gpudnn.kernels.language import Pointer, Target, Value, constant, either, shuffle
from gpudnn.kernels.language.target import builder, suffix
from gpudnn.kernels.math.convert import narrow_float
from llvmlite import ir

from gpudnn.descriptors.types import UNSIGNED, DataType, bf16, f16, f32, f64, s16, u8, u16, u32

_NEEDS = {"fma": {"fma", "neon"}, "rint": {"sse4.1", "avx2", "neon"}}  # one of these features, to be an instruction

# By the bits and the number of the lanes.
_PERMUTES = {
    (32, 16): ("avx512f", "avx512.permvar.si.512"),
    (64, 8): ("avx512f", "avx512.permvar.di.512"),
    (32, 8): ("avx2", "avx2.permd"),
}


class CpuInstructions(Target):
    def alignment(self, element_bytes: int, width: int) -> int:
        return 1

    def has_masks(self, dtype: DataType) -> bool:
        return ("avx2" if dtype.bits >= 32 else "avx512bw") in self.device.features

    def times_power_of_two(self, x: Value, exponent: Value) -> Value | None:
        if "avx512f" not in self.device.features or (x.dtype, x.width) != (f32, 16):
            return None
        operands = [x.ir, exponent.ir, x.ir, ir.IntType(16)(-1), ir.IntType(32)(4)]
        return x.like(self.call("llvm.x86.avx512.mask.scalef.ps.512", x.ir.type, operands))

    def _extreme(self, name: str, a: Any, b: Any) -> Value | None:
        """x86 gives its second operand if either is NaN. The portable form would take four instructions."""
        if not (isinstance(a, Value) and isinstance(b, Value) and a.dtype is f32 and a.width == b.width):
            return None
        if a.width == 16 and "avx512f" in self.device.features:
            winner = self.call(f"llvm.x86.avx512.{name}.ps.512", a.ir.type, [b.ir, a.ir, ir.IntType(32)(4)])
            return b.where(b != b, a.like(winner))
        return None

    def maximum(self, a: Any, b: Any) -> Value | None:
        return self._extreme("max", a, b)

    def minimum(self, a: Any, b: Any) -> Value | None:
        return self._extreme("min", a, b)

    def permute_lanes(self, x: Value, picks: Value) -> Value | None:
        """Elements of less than 32 bits are widened for it."""
        word = UNSIGNED[max(x.dtype.bits, 32)]
        feature, name = _PERMUTES.get((word.bits, x.width), (None, ""))
        if feature not in self.device.features:
            return None
        bits = x.view(UNSIGNED[max(x.dtype.bits, 8)])
        words = bits.cast(word)
        return self._instruction(name, words, words, picks.cast(word)).cast(bits.dtype).view(x.dtype)

    def widen_float(self, x: Value) -> Value | None:
        if x.dtype is not f16 or not self._converts_f16():
            return None
        halves = builder().bitcast(x.ir, _halves(x.width))
        return Value(builder().fpext(halves, self.llvm_type(f32, x.width)), f32, x.width)

    def narrow_float(self, x: Value, dtype: DataType) -> Value | None:
        if dtype is bf16 and x.width == 16 and "avx512bf16" in self.device.features:
            return self._narrow_to_bf16(x)
        if dtype is not f16 or not self._converts_f16():
            return None
        kind, nearest = self.llvm_type(f16, x.width), ir.IntType(32)(0)
        # LLVM 14 takes a vector of `half` apart, lane by lane, if it crosses a branch. These give integers.
        if x.width == 16 and "avx512f" in self.device.features:
            operands = [x.ir, nearest, kind(None), ir.IntType(16)(-1)]
            return Value(self.call("llvm.x86.avx512.mask.vcvtps2ph.512", kind, operands), f16, 16)
        if x.width == 8 and "f16c" in self.device.features:
            return Value(self.call("llvm.x86.vcvtps2ph.256", kind, [x.ir, nearest]), f16, 8)
        halves = builder().fptrunc(x.ir, _halves(x.width))
        return Value(builder().bitcast(halves, kind), f16, x.width)

    def _narrow_to_bf16(self, x: Value) -> Value:
        """The instruction flushes subnormals and keeps a NaN's payload, so vectors with either take the long way."""

        def assembly(text: str, constraints: str, like: Value) -> Value:
            return like.like(
                builder().asm(ir.FunctionType(like.ir.type, [x.ir.type]), text, constraints, [x.ir], False)
            )

        special = assembly("vfpclassps $$0xa1, $1, %k7; kmovw %k7, $0", "=r,v,~{k7}", constant(0, u32))
        usual = partial(assembly, "vcvtneps2bf16 $1, $0", "=v,v", constant(0, u16, 16).view(bf16))
        return either(special == 0, usual, partial(narrow_float.__wrapped__, x, bf16))  # type: ignore

    def dot_bytes(self, total: Value, a: Value, b: Value, signs: tuple[bool, bool]) -> Value | None:
        if signs == (False, True) and self.device.has_byte_products:
            return self._instruction(f"avx512.vpdpbusd.{total.width * 32}", total, total, a, b)
        if total.width != 8 or "avx2" not in self.device.features:
            return None
        words = [x.spread(8).view(s16 if is_signed else u16) for x, is_signed in zip((a, b), signs, strict=True)]
        for halves in ([x << 8 >> 8 for x in words], [x >> 8 for x in words]):
            total += total.like(self.call("llvm.x86.avx2.pmadd.wd", total.ir.type, [x.ir for x in halves]))
        return total

    def dot_shorts(self, total: Value, a: Value, b: Value) -> Value | None:
        if self.device.has_byte_products:
            return self._instruction(f"avx512.vpdpwssd.{total.width * 32}", total, total, a, b)
        if total.width != 8 or "avx2" not in self.device.features:
            return None
        halves = [x.spread(8).view(s16).ir for x in (a, b)]
        return total + total.like(self.call("llvm.x86.avx2.pmadd.wd", total.ir.type, halves))

    def dot_pairs(self, total: Value, a: Value, b: Value) -> Value | None:
        if "avx512bf16" not in self.device.features:
            return None
        return self._instruction(f"avx512bf16.dpbf16ps.{total.width * 32}", total, total, a, b)

    def _instruction(self, name: str, like: Value, *operands: Value) -> Value:
        return like.like(self.call(f"llvm.x86.{name}", like.ir.type, [x.spread(like.width).ir for x in operands]))

    def prefetch(self, pointer: Pointer, level: int = 1) -> None:
        line, reads, locality, data = pointer.view(u8).ir, 0, 4 - level, 1
        hints = [ir.IntType(32)(hint) for hint in (reads, locality, data)]
        self.call(f"llvm.prefetch.p{line.type.addrspace}i8", ir.VoidType(), [line, *hints])

    def settled(self, value: Value) -> Value:
        """Empty assembly that reads the value. No result passes through it, so it cannot spoil one."""
        if register := "w" if "neon" in self.device.features else "v" if "sse2" in self.device.features else None:
            builder().asm(ir.FunctionType(ir.VoidType(), [value.ir.type]), "", register, [value.ir], side_effect=True)
        return value

    def _converts_f16(self) -> bool:
        return bool({"f16c", "neon"} & self.device.features)


def _halves(width: int) -> ir.Type:
    return ir.HalfType() if width == 1 else ir.VectorType(ir.HalfType(), width)


class HostTarget(CpuInstructions):
    """Its code calls nothing, so it runs whichever libraries a process has loaded."""

    takes_group_id = True

    def math(self, name: str, *operands: ir.Value) -> ir.Value:
        kind = operands[0].type
        if name == "sqrt" and isinstance(kind, ir.VectorType):
            # Once a process has loaded SVML, Numba tells LLVM to call it for `llvm.sqrt`, but not for this twin.
            modes = [ir.MetaDataString(builder().module, mode) for mode in ("round.tonearest", "fpexcept.ignore")]
            return self.call(f"llvm.experimental.constrained.sqrt.{suffix(kind)}", kind, [*operands, *modes])
        if name in _NEEDS and not _NEEDS[name] & self.device.features:
            dtype = f32 if getattr(kind, "element", kind) == ir.FloatType() else f64
            return getattr(baseline, name)(*(Value(x, dtype, getattr(kind, "count", 1)) for x in operands)).ir
        return super().math(name, *operands)

    def widen_float(self, x: Value) -> Value | None:
        """Opaque to LLVM, which would move sums and branches onto f16 values, and then take those lane by lane."""
        if x.dtype is not f16 or "f16c" not in self.device.features:
            return super().widen_float(x)
        if x.width < 8:
            filled = shuffle([x], (lane % x.width for lane in range(8)))
            return shuffle([cast(Value, self.widen_float(filled))], range(x.width))
        if x.width * 4 > self.device.vector_bytes:
            halves = (shuffle([x], range(first, first + x.width // 2)) for first in (0, x.width // 2))
            return shuffle([cast(Value, self.widen_float(half)) for half in halves], range(x.width))
        kind = ir.FunctionType(self.llvm_type(f32, x.width), [x.ir.type])
        return Value(builder().asm(kind, "vcvtph2ps $1, $0", "=v,v", [x.ir], side_effect=False), f32, x.width)

    def group_id(self) -> ir.Value:
        return builder().function.args[-1]

    def work_item_id(self) -> ir.Value:
        return ir.IntType(64)(0)
