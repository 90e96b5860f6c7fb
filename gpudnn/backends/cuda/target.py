"""The kernel language on NVIDIA's GPUs."""

from __future__ import annotations

from collections.abc import Callable
from fractions import Fraction
from typing import Any

from llvmlite import ir

from gpudnn.descriptors.types import INDEX, DataType, bf16, f8_e4m3, f8_e5m2, f16, f32, f64, s8, s32, s64, u8, u16, u32
from gpudnn.kernels.language import Pointer, Target, Value, fma, maximum, minimum, select, shuffle, vector
from gpudnn.kernels.language.ptx import ptx
from gpudnn.kernels.language.target import builder, emitting
from gpudnn.kernels.math.elementary import LN2, LOG2_E, exponent_limit, times_exp
from gpudnn.kernels.math.floats import parts, quotient
from gpudnn.kernels.math.gaussian import log_tail_coefficients
from gpudnn.kernels.math.series import horner

_EXP_LIMIT = exponent_limit(f32)
_TAIL_END = 13.0  # where the normal distribution's tail is subnormal, and so flushed to zero


def _words(x: Value, word: DataType) -> list[Value]:
    """The lanes of `x` in pairs. A lone one is paired with itself."""
    return (x if x.width > 1 else x.spread(2)).view(word).lanes()


def _travels_in_words(dtype: DataType, width: int) -> bool:
    return 8 <= dtype.bits < 32 <= dtype.bits * width


def _opaque(words: Value) -> Value:
    return vector([ptx("mov.b32 $0, $1;", [u32], word)[0] for word in words.lanes()])


def _each_lane(text: str, x: Value) -> Value:
    return vector([ptx(text, [x.dtype], lane)[0] for lane in x.lanes()])


def _exponential(x: Value, instruction: str) -> tuple[Value, Value]:
    """`p` and `e` with `exp(x) == p * (1 + e)`. The second makes up for the rounding of the instruction's argument."""
    x, (ln2, ln2_low) = maximum(x, -_EXP_LIMIT), parts(Fraction(LN2), f32)
    exponent = x * LOG2_E
    return _each_lane(f"{instruction} $0, $1;", exponent), fma(exponent, -ln2_low, fma(exponent, -ln2, x))


class PtxTarget(Target):
    def _register(self, name: str) -> ir.Value:
        return Value(self.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", ir.IntType(32), []), u32).cast(INDEX).ir

    def group_id(self) -> ir.Value:
        return self._register("ctaid")

    def work_item_id(self) -> ir.Value:
        return self._register("tid")

    def barrier(self) -> None:
        self.call("llvm.nvvm.barrier0", ir.VoidType(), [])

    def exchange(self, word: ir.Value, distance: int) -> ir.Value:
        text = f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, 0xffffffff;"
        return ptx(text, [u32], Value(word, u32), is_pure=False)[0].ir

    def shared_memory(self, element: ir.Type, count: int) -> ir.Value:
        return builder().addrspacecast(super().shared_memory(element, count), element.as_pointer())

    def math(self, name: str, *operands: ir.Value) -> ir.Value:
        kind = operands[0].type
        if name == "fma" and not isinstance(kind, ir.VectorType):
            return super().math(name, *operands)
        if not isinstance(kind, ir.VectorType):  # NVVM has few of LLVM's own functions
            t = f64 if isinstance(kind, ir.DoubleType) else f32
            instruction = {"sqrt": f"sqrt.rn.{t}", "rint": f"cvt.rni.{t}.{t}", "fabs": f"abs.{t}"}[name]
            return ptx(f"{instruction} $0, $1;", [t], Value(operands[0], t))[0].ir
        result = ir.Constant(kind, ir.Undefined)
        for lane in map(ir.IntType(32), range(kind.count)):
            scalar = self.math(name, *(builder().extract_element(x, lane) for x in operands))
            result = builder().insert_element(result, scalar, lane)
        return result

    def load_vector(self, pointer: Pointer, width: int) -> Value | None:
        """NVVM would move narrow elements four at a time. As words that it cannot see through, they move together."""
        if not _travels_in_words(pointer.dtype, width):
            return None
        return _opaque(pointer.view(u32).load(0, width * pointer.dtype.bits // 32)).view(pointer.dtype)

    def store_vector(self, pointer: Pointer, value: Value) -> bool | None:
        if not _travels_in_words(pointer.dtype, value.width):
            return None
        pointer.view(u32).store(0, _opaque(value.view(u32)))
        return True

    def _extreme(self, name: str, a: Any, b: Any) -> Value | None:
        like = a if isinstance(a, Value) else b
        if getattr(like, "dtype", None) is not f32 or "sm_80" not in self.device.features:
            return None
        a, b = (x if isinstance(x, Value) else like.filled(x) for x in (a, b))
        lanes = range(max(a.width, b.width))
        return vector([ptx(f"{name}.NaN.f32 $0, $1, $2;", [f32], a[lane], b[lane])[0] for lane in lanes])

    def maximum(self, a: Any, b: Any) -> Value | None:
        return self._extreme("max", a, b)

    either_maximum = maximum

    def minimum(self, a: Any, b: Any) -> Value | None:
        return self._extreme("min", a, b)

    def quotient(self, dividend: Any, divisor: Value) -> Value | None:
        """One Newton step, where `div.rn` takes two and a branch. `min` drops the NaN that an infinity leaves."""
        if divisor.dtype is not f32:
            return None
        inverse = _each_lane("rcp.approx.ftz.f32 $0, $1;", divisor)
        estimate = dividend * inverse
        return fma(-_each_lane("min.f32 $0, $1, 0f7F000000;", fma(estimate, divisor, -dividend)), inverse, estimate)  # type: ignore[no-any-return]

    def times_exp(self, factor: Any, x: Value) -> Value | None:
        if x.dtype is not f32:
            return None
        power, excess = _exponential(minimum(x, _EXP_LIMIT), "ex2.approx.ftz.f32")
        return power * (factor + excess * factor)  # type: ignore[no-any-return]

    def exp_of_nonpositive(self, x: Value) -> Value | None:
        if x.dtype is not f32:
            return None
        power, excess = _exponential(x, "ex2.approx.f32")
        return fma(power, excess, power)  # type: ignore[no-any-return]

    def quick_exp2(self, x: Value) -> Value | None:
        return _each_lane("ex2.approx.ftz.f32 $0, $1;", x) if x.dtype is f32 else None

    def coarsely(self, compute: Callable[[], Any]) -> Any:
        with emitting(_CoarseTarget(**vars(self)), builder()):
            return compute()

    def widen_float(self, x: Value) -> Value | None:
        if x.dtype is bf16:
            halves = [half.view(f32) for word in _words(x, u32) for half in (word << 16, word & 0xFFFF0000)]
            return vector(halves[: x.width])
        if x.dtype is f16:
            words = _words(x, u32)
        elif x.dtype in (f8_e4m3, f8_e5m2) and "sm_89" in self.device.features:
            words = [ptx(f"cvt.rn.f16x2.{x.dtype.name[3:]}x2 $0, $1;", [u32], pair)[0] for pair in _words(x, u16)]
        else:
            return None
        text = "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b;}"
        return vector([half for word in words for half in ptx(text, [f32, f32], word)][: x.width])

    def to_double(self, x: Value) -> Value:
        """NVVM would fold the conversion into a vector's load, as an instruction that does not exist."""
        return vector([ptx("cvt.f64.f32 $0, $1;", [f64], lane)[0] for lane in x.lanes()])

    def narrow_float(self, x: Value, dtype: DataType) -> Value | None:
        """The instruction for f8_e5m2 is left out: it saturates, though that type has infinity."""
        spelt = {
            bf16: ("sm_80", "bf16x2", u32),
            f16: ("sm_80", "f16x2", u32),
            f8_e4m3: ("sm_89", "satfinite.e4m3x2", u16),
        }
        if dtype not in spelt or spelt[dtype][0] not in self.device.features:
            return None
        _, name, word = spelt[dtype]
        pairs = [ptx(f"cvt.rn.{name}.f32 $0, $2, $1;", [word], x[i], x[i + 1])[0] for i in range(0, x.width, 2)]
        return shuffle([vector(pairs).view(dtype)], range(x.width))

    def whole_part(self, x: Value, dtype: DataType) -> Value:
        """As in CuPy, it saturates, so a negative value becomes an unsigned 0."""
        via = dtype if dtype.bits in (32, 64) else s64 if dtype.bits > 64 else s32 if dtype.lowest else u32
        return vector([ptx(f"cvt.rzi.{via}.{x.dtype} $0, $1;", [via], lane)[0] for lane in x.lanes()])

    def round_to_integer(self, x: Value, dtype: DataType) -> Value | None:
        """These instructions saturate, and take NaN to 0."""
        if x.dtype is not f32 or dtype not in (s8, u8, s32):
            return None
        return vector([ptx(f"cvt.rni.sat.{dtype}.f32 $0, $1;", [s32], lane)[0] for lane in x.lanes()]).cast(dtype)


class _CoarseTarget(PtxTarget):
    """The special function unit's results, uncorrected. Activations in 16 bits are otherwise bound by arithmetic."""

    def quotient(self, dividend: Any, divisor: Value) -> Value | None:
        return dividend * _each_lane("rcp.approx.ftz.f32 $0, $1;", divisor) if divisor.dtype is f32 else None

    def times_exp(self, factor: Any, x: Value) -> Value | None:
        return factor * _each_lane("ex2.approx.ftz.f32 $0, $1;", x * LOG2_E) if x.dtype is f32 else None

    def exp(self, x: Value) -> Value | None:
        return _each_lane("ex2.approx.f32 $0, $1;", x * LOG2_E) if x.dtype is f32 else None

    exp_of_nonpositive = exp

    def gelu_erf(self, x: Value) -> Any:
        """The tail as one power of two takes 14 instructions, not 22, and those bound a short product's epilogue."""
        if x.dtype is not f32:
            return None
        size = minimum(abs(x), _TAIL_END)
        tail = _each_lane("ex2.approx.ftz.f32 $0, $1;", horner(size, log_tail_coefficients(10, _TAIL_END)))
        return fma(-size, tail, maximum(x, 0))

    def tanh(self, x: Value) -> Any:
        if x.dtype is not f32:
            return None
        square, far = x * x, fma(quotient(1, times_exp(1, x + x) + 1), -2, 1)
        return select(square < 1 / 64, x * fma(fma(square, 2 / 15, -1 / 3), square, 1), far)
